"""Image decoders for `Pipeline.decode`, and normalization for the device."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardflow.fields.aspects import AspectBuckets
from shardflow.fields.crops import CenterCrop, RandomResizedCrop, Views
from shardflow.fields.followers import Boxes, Mask
from shardflow.fields.images import Decode
from shardflow.stages.places import Place, tensor_places

__all__ = ["AspectBuckets", "Boxes", "CenterCrop", "Decode", "Mask", "Normalize", "RandomResizedCrop", "Views"]

log = logging.getLogger("shardflow")


class Normalize:
    """Turns uint8 images into `(x / 255 - mean) / std`. Give it to the Loader, and images cross to the GPU as uint8.

    An image is a uint8 tensor of shape [..., len(mean), H, W], where a batch's own dimension does not count. A stack
    of three masks has that shape too, so the Loader warns when several fields have it; `only` then names those that
    are images, by their keys in dicts or their positions in a tuple. The defaults are ImageNet's, and the result
    has the type `dtype`.
    """

    def __init__(
        self,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        dtype: torch.dtype = torch.float32,
        *,
        only: str | int | Iterable[str | int] | None = None,
    ) -> None:
        if len(mean) != len(std) or not all(std) or not dtype.is_floating_point:
            raise ValueError(
                "mean and std need one value for each channel, no std may be 0, and dtype must be floating"
            )
        self._mean = tuple(map(float, mean))
        self._std = tuple(map(float, std))
        self._dtype = dtype
        self._only = None if only is None else frozenset([only] if isinstance(only, (str, int)) else only)
        self._warned = False
        scale = torch.tensor([1 / (255 * s) for s in std], device="cpu").view(-1, 1, 1)
        shift = torch.tensor([-m / s for m, s in zip(mean, std)], device="cpu").view(-1, 1, 1)
        self._channels = len(mean)
        self._on = {torch.device("cpu"): (scale, shift)}

    def __repr__(self) -> str:
        only = "" if self._only is None else f", only={sorted(self._only, key=str)}"
        return f"Normalize({self._mean}, {self._std}, {self._dtype}{only})"

    def _has_image_shape(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype == torch.uint8 and tensor.ndim >= 3 and tensor.shape[-3] == self._channels

    def _for_item(self, item: Any, collated: bool | None) -> Callable[[torch.Tensor], torch.Tensor]:
        """The function to apply to each tensor of one item that the Loader hands out.

        `collated` is True for a batch as the built-in collate made it, False for a sample, and None for a batch that
        the user's code has made or changed.
        """
        places = [place for place in tensor_places(item, self._only is not None) if self._has_image_shape(place.tensor)]
        if self._only is None:
            images = self._guess(places, collated)
        else:
            images = [place for place in places if not self._only.isdisjoint(place.names)]
            if not images:
                self._warn(f"an item has no uint8 image in only={sorted(self._only, key=str)}")
        others = {id(place.tensor) for place in places} - {id(place.tensor) for place in images}
        if not others:
            return self
        return lambda tensor: tensor if id(tensor) in others else self(tensor)

    def _guess(self, places: list[Place], collated: bool | None) -> list[Place]:
        if collated:  # [3, H, W] is then three samples' masks, unless it is one entry in a list of samples
            places = [place for place in places if place.tensor.ndim > 3 or place.in_list]
        images = places
        if collated is not False and any(p.tensor.ndim > 3 and len(p.tensor) == self._channels for p in places):
            images = [place for place in places if place.tensor.ndim > 3]  # the batch holds three, as the masks do
        if len({place.path for place in places}) > 1:
            shapes = {place.path: list(place.tensor.shape) for place in places}
            fields = ", ".join(f"item{path} {shape}" for path, shape in list(shapes.items())[:8])
            chosen = "all" if len(images) == len(places) else "those of four or more dimensions"
            self._warn(
                f"several fields are shaped like images ({fields}), and {chosen} are turned into floats. "
                "Name the images with Normalize(only=...), so that no mask is taken for one"
            )
        return images

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("normalize: %s", message)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if not self._has_image_shape(images):
            return images
        if images.device not in self._on:
            scale, shift = self._on[torch.device("cpu")]
            self._on[images.device] = scale.to(images.device), shift.to(images.device)
        scale, shift = self._on[images.device]
        return (images * scale).add_(shift).to(self._dtype)
