"""The decoders that keep a part of an image, at a fixed size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow.fields.base import Empty, Seeds, uniform
from shardflow.fields.images import Cutting
from shardflow.fields.resampling import FILTERS, Box, Cut
from shardflow.limits import Limits, check_int, one_of

Size = int | Sequence[int]
Background = int | Sequence[int] | None


def check_size(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, Sequence) else (size, size)
    return check_int(height, "size"), check_int(width, "size")


def other_seed(seed: int, number: int) -> int:
    """For draws that are independent of those of `seed`, unless `number` is 0."""
    return xxh3_64_intdigest(b"view %d" % number, seed) if number else seed


class Crop(Cutting):
    """One cut."""

    def __init__(self, size: Size, interpolation: str, mode: str | None, background: Background, exif: bool) -> None:
        self.size = check_size(size)
        self.interpolation = one_of(interpolation, "interpolation", tuple(FILTERS))
        super().__init__(mode, background, exif)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [self.size]

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        """The box to keep, and whether to mirror it."""
        raise NotImplementedError

    def cuts(self, width: int, height: int, seed: int) -> list[Cut]:
        return [Cut(*self._choose(width, height, seed), self.size, self.interpolation)]

    def one(self, data: bytes, seed: int, limits: Limits) -> np.ndarray:
        return self._all(data, seed, limits)[0]

    def stack_for(self, count: int, empty: Empty = np.empty) -> np.ndarray | None:
        """An array for `fill`. None where the channels and the type differ from file to file."""
        return self._empty_stacks(count, empty)[0] if self.mode else None

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        stack = self.stack_for(len(datas))
        if stack is None:
            return super().column(datas, seeds, limits)
        return stack, self.fill([stack], datas, seeds, limits)


class RandomResizedCrop(Crop):
    """Decode a random part of an image and resize it, as uint8 RGB, CHW. The part is drawn as torchvision draws it.

    The options that are not listed here are those of `Decode`.

    Args:
        size: A side, or (height, width).
        scale: The bounds of the part's share of the area.
        ratio: The bounds of its aspect ratio.
        flip: Mirror half of the images.
        interpolation: "bilinear", "bicubic" or "nearest".
    """

    draws = True

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        *,
        interpolation: str = "bilinear",
        mode: str | None = "RGB",
        background: Background = None,
        exif: bool = False,
    ) -> None:
        super().__init__(size, interpolation, mode, background, exif)
        for name, (low, high) in (("scale", scale), ("ratio", ratio)):
            if not 0 < low <= high:
                raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {(low, high)}")
        self.scale = scale
        self.ratio = ratio
        self.flip = one_of(flip, "flip", (False, True))

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        draws = uniform(seed)
        flip = next(draws) < 0.5 and self.flip
        for _ in range(10):
            area = width * height * (self.scale[0] + (self.scale[1] - self.scale[0]) * next(draws))
            aspect = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** next(draws)
            w = round(math.sqrt(area * aspect))
            h = round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left = int(next(draws) * (width - w + 1))
                top = int(next(draws) * (height - h + 1))
                return (left, top, left + w, top + h), flip
        w = max(1, min(width, round(height * self.ratio[1])))
        h = max(1, min(height, round(width / self.ratio[0])))
        left = (width - w) // 2
        top = (height - h) // 2
        return (left, top, left + w, top + h), flip


class CenterCrop(Crop):
    """Scale the shorter side to `resize` and keep the middle `size` pixels, as uint8 RGB, CHW.

    Without `resize` the image is scaled until it just covers `size`. The other options are those of
    `RandomResizedCrop`.
    """

    def __init__(
        self,
        size: Size,
        resize: int | None = None,
        *,
        interpolation: str = "bilinear",
        mode: str | None = "RGB",
        background: Background = None,
        exif: bool = False,
    ) -> None:
        super().__init__(size, interpolation, mode, background, exif)
        self.resize = None if resize is None else check_int(resize, "resize", max(self.size))

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        h, w = self.size
        side, of = (w, width) if w * height >= h * width else (h, height)
        if self.resize:
            side = self.resize
            of = min(width, height)
        # Whole pixels of the scaled image, rounded as torchvision rounds them.
        across = side * width // of
        down = side * height // of
        left = round((across - w) / 2)
        top = round((down - h) / 2)
        return (
            left * width / across,
            top * height / down,
            (left + w) * width / across,
            (top + h) * height / down,
        ), False


class Views(Cutting):
    """A list of independent crops from one decode: `Views([large] * 2 + [small] * 8)`.

    In a batch it is a list with a tensor for each crop. The crops must agree in `mode`, `background` and `exif`.
    """

    def __init__(self, crops: Sequence[Crop]) -> None:
        if not isinstance(crops, Sequence) or not crops or not all(isinstance(crop, Crop) for crop in crops):
            raise TypeError("Views takes a list of sf.image.RandomResizedCrop or sf.image.CenterCrop")
        kind, *others = {(crop.mode, crop.background, crop.exif) for crop in crops}
        if others:
            raise ValueError("the crops of Views come from one decode, so they need one mode, background and exif")
        super().__init__(*kind)
        self.crops = list(crops)
        self.draws = any(crop.draws for crop in crops)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [crop.size for crop in self.crops]

    def cuts(self, width: int, height: int, seed: int) -> list[Cut]:
        return [crop.cuts(width, height, other_seed(seed, number))[0] for number, crop in enumerate(self.crops)]

    def one(self, data: bytes, seed: int, limits: Limits) -> list[np.ndarray]:
        return self._all(data, seed, limits)
