"""Image decoders for `Pipeline.decode`, and normalization for the device."""

from collections.abc import Sequence

import torch

from shardflow.fields.images import CenterCrop, Decode, RandomResizedCrop

__all__ = ["CenterCrop", "Decode", "Normalize", "RandomResizedCrop"]


class Normalize:
    """Turns uint8 images into `(x / 255 - mean) / std`. Give it to the Loader, and images cross to the GPU as uint8.

    It acts on every uint8 tensor of shape [..., len(mean), H, W], and leaves other tensors alone. The defaults are
    ImageNet's.
    """

    def __init__(
        self,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if len(mean) != len(std) or not all(std) or not dtype.is_floating_point:
            raise ValueError(
                "mean and std need one value for each channel, no std may be 0, and dtype must be floating"
            )
        self._dtype = dtype
        scale = torch.tensor([1 / (255 * s) for s in std], device="cpu").view(-1, 1, 1)
        shift = torch.tensor([-m / s for m, s in zip(mean, std)], device="cpu").view(-1, 1, 1)
        self._channels, self._on = len(mean), {torch.device("cpu"): (scale, shift)}

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8 or images.ndim < 3 or images.shape[-3] != self._channels:
            return images
        if images.device not in self._on:
            scale, shift = self._on[torch.device("cpu")]
            self._on[images.device] = scale.to(images.device), shift.to(images.device)
        scale, shift = self._on[images.device]
        return (images * scale).add_(shift).to(self._dtype)
