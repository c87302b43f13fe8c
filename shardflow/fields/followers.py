"""Decoders for what belongs to an image, and must be cropped and flipped with it: masks, depth and boxes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardflow.fields import base, pixels, resampling
from shardflow.fields.base import Decoder, Seeds
from shardflow.fields.compressed import decompress
from shardflow.fields.crops import Views
from shardflow.fields.decode import decoder_for
from shardflow.fields.images import ImageDecoder
from shardflow.fields.resampling import Cut
from shardflow.limits import Limits, one_of

_MOST_STRETCH = 1.02  # between an image and its mask, besides a pixel of rounding


class Stored(NamedTuple):
    """A follower's field of one sample."""

    field: str
    data: bytes
    limits: Limits
    allow_pickle: bool

    def decoded(self) -> Any:
        decoder = decoder_for(self.field, self.allow_pickle)
        if not decoder:
            raise ValueError("its extension does not say what it holds; rename the field, as to boxes.json")
        return decoder.one(self.data, 0, self.limits)


class Follower:
    """`of` names the image's field, which the same `decode` must give one of sf.image's decoders."""

    objects = False

    def __init__(self, of: str) -> None:
        if not isinstance(of, str):
            raise TypeError(f'{type(self).__name__} takes the name of its image\'s field, such as "jpg", not {of!r}')
        self.of = of

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def follow(self, stored: Stored, size: tuple[int, int], cuts: list[Cut]) -> list[Any]:
        """A value for each cut of an image with this width and height."""
        raise NotImplementedError


class Following(Decoder):
    """A follower with the images of some samples."""

    tensors = True

    def __init__(
        self, follower: Follower, field: str, leader: ImageDecoder, images: Sequence[Any], allow_pickle: bool
    ) -> None:
        self._allow_pickle = allow_pickle
        self._follower = follower
        self._field = field
        self._leader = leader
        self._images = images
        self.objects = follower.objects

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        values: list[Any] = [None] * len(datas)
        failed = {}
        for i, (data, image) in enumerate(zip(datas, self._images)):
            try:
                if type(image) is not bytes:
                    raise ValueError(f'its image "{self._follower.of}" was decoded earlier, so its crop is not known')
                size = self._leader.measure(image, limits)
                cuts = self._leader.cuts(*size, int(seeds[i]))
                made = self._follower.follow(Stored(self._field, data, limits, self._allow_pickle), size, cuts)
                values[i] = made if isinstance(self._leader, Views) else made[0]
            except Exception as error:
                failed[i] = base.cause(error)
        return values, failed


class Mask(Follower):
    """Labels or depth, cropped and flipped as the image in the field `of` is, with no two values blended.

    The field is an image or an npy array of shape [H, W] or [C, H, W], and may have another resolution than its image.
    It comes as a CHW tensor of the stored type.
    """

    def _values(self, stored: Stored) -> np.ndarray:
        field, data, limits, _ = stored
        if base.inner_extension(field) != "npy":
            is_packed = base.extension(field) in base.COMPRESSED
            return pixels.whole(decompress(field, data, limits) if is_packed else data, None, False, None, limits)
        values = stored.decoded()
        if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
            raise ValueError(f"a mask is numbers of shape [H, W] or [C, H, W], not {values.dtype} of {values.shape}")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return values if values.ndim == 3 else values[None]

    def follow(self, stored: Stored, size: tuple[int, int], cuts: list[Cut]) -> list[Any]:
        values = self._values(stored)
        height, width = values.shape[1:]
        across = width / size[0]
        down = height / size[1]
        if (width - 1) / size[0] > down * _MOST_STRETCH or (height - 1) / size[1] > across * _MOST_STRETCH or not down:
            raise ValueError(
                f'it has {width} x {height} pixels, and its image "{self.of}" has {size[0]} x {size[1]}, which is '
                "another shape. An array must be [C, H, W], and an image that its EXIF tag rotates needs exif=True"
            )
        return [
            resampling.cut_values(values, cut.scaled(across, down)._replace(interpolation="nearest")) for cut in cuts
        ]


class Boxes(Follower):
    """Bounding boxes, moved with the crop and flip of the image in the field `of`, and clipped to it.

    The field holds an [N, 4] array or list, a dict that has one under `key`, or a list of dicts that each have a box
    there. `format` is "xyxy" or "xywh", in the image's pixels. It comes as a dict: float32 boxes in that format under
    `key`, "visible" for those that still have an area, and the other entries. None is removed, so labels still match.
    """

    objects = True

    def __init__(self, of: str, key: str = "boxes", format: str = "xyxy") -> None:
        super().__init__(of)
        self.key = key
        self.format = one_of(format, "format", ("xyxy", "xywh"))

    def _as_dict(self, value: Any) -> Mapping[str, Any]:
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            names = dict.fromkeys(name for each in value for name in each)
            value = {name: [each.get(name) for each in value] for name in names}
        if not isinstance(value, Mapping):
            return {self.key: value}
        if self.key not in value:
            raise ValueError(f'it has no "{self.key}", but {", ".join(map(str, value))}; name the boxes with key=')
        return value

    def _corners(self, boxes: Any, size: tuple[int, int]) -> np.ndarray:
        corners = np.array(boxes, np.float64)
        corners = corners.reshape(-1, 4) if corners.shape in ((0,), (4,)) else corners
        if corners.shape[1:] != (4,) or not np.isfinite(corners).all():
            raise ValueError(f"boxes are 4 finite numbers each, and these have the shape {corners.shape}")
        if self.format == "xywh":
            corners[:, 2:] += corners[:, :2]
        if (corners[:, 2:] < corners[:, :2]).any():
            raise ValueError(f'a box ends before it starts, so its format is not "{self.format}"')
        if 0 < corners.max(initial=0) <= 2 < min(size) and (corners % 1).any():
            raise ValueError("its boxes look like shares of the image's size; store them in pixels")
        return corners

    def follow(self, stored: Stored, size: tuple[int, int], cuts: list[Cut]) -> list[Any]:
        import torch

        value = self._as_dict(stored.decoded())
        corners = self._corners(value[self.key], size)
        made = []
        for (left, top, right, bottom), flip, (height, width), _ in cuts:
            xs = ((corners[:, ::2] - left) * width / (right - left)).clip(0, width)
            ys = ((corners[:, 1::2] - top) * height / (bottom - top)).clip(0, height)
            xs = width - xs[:, ::-1] if flip else xs
            boxes = np.stack([xs[:, 0], ys[:, 0], xs[:, 1], ys[:, 1]], axis=1).astype(np.float32)
            visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            visible &= np.broadcast_to(np.array(value.get("visible", True), bool), visible.shape)
            if self.format == "xywh":
                boxes[:, 2:] -= boxes[:, :2]
            made.append({**value, self.key: torch.from_numpy(boxes), "visible": torch.from_numpy(visible)})
        return made
