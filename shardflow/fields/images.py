"""Image decoders. JPEG goes through the C extension where it was built, and all else through Pillow."""

import functools
import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow import native
from shardflow.fields import pillow
from shardflow.fields.base import Decoder, Seeds, cause
from shardflow.fields.pillow import Box
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of


@functools.cache
def _tell_of_slow_path() -> None:
    warnings.warn(
        "shardflow's C extension is not built, so Pillow decodes images, at about half the speed. Install a C "
        "compiler and libjpeg-turbo's headers (Debian and Ubuntu: apt install gcc libjpeg-dev; macOS: brew install "
        "jpeg-turbo), then install shardflow again with pip's --force-reinstall --no-deps --no-cache-dir.",
        stacklevel=4,
    )


class _ImageDecoder(Decoder):
    tensors = True
    exif: bool

    def __call__(self, data: bytes) -> Any:
        """Decode outside of `Pipeline.decode`. Randomness then comes from Python's global generator."""
        import torch

        return torch.from_numpy(self.one(data, random.getrandbits(64), DEFAULT_LIMITS))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _native_size(self, data: bytes, limits: Limits) -> tuple[int, int] | None:
        size = native.extension and native.extension.measure(data)
        if not size or (self.exif and pillow.is_rotated(pillow.open_image(data, limits))):
            return None
        pillow.check_pixels(size[0], size[1], limits)
        return size


class Decode(_ImageDecoder):
    """A whole image as a CHW tensor: uint8, or uint16 for a 16-bit file. What `decode()` uses for images.

    `mode` is "RGB", "L" (grey), or None to keep the stored channels and values, such as a mask's palette
    indices. EXIF orientation is ignored unless `exif=True`.
    """

    def __init__(self, mode: str | None = "RGB", *, exif: bool = False) -> None:
        self.mode, self.exif = one_of(mode, "mode", ("RGB", "L", None)), exif

    def one(self, data: bytes, seed: int, limits: Limits) -> np.ndarray:
        size = self._native_size(data, limits) if self.mode == "RGB" else None
        if not size:
            return pillow.whole(data, self.mode, self.exif, limits)
        out = np.empty((3, size[1], size[0]), np.uint8)
        if error := native.extension.decode(((data, (0, 0, *size), False, *size, out.ctypes.data),))[0]:
            raise ValueError(f"the JPEG is damaged: {error}")
        return out


class _Crop(_ImageDecoder):
    def __init__(self, size: int | Sequence[int], exif: bool) -> None:
        height, width = size if isinstance(size, Sequence) else (size, size)
        self.size, self.exif = (check_int(height, "size"), check_int(width, "size")), exif
        if not native.extension:
            _tell_of_slow_path()

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        """The box to keep, and whether to mirror it."""
        raise NotImplementedError

    def one(self, data: bytes, seed: int, limits: Limits) -> np.ndarray:
        out, failed = self.column([data], [seed], limits)
        if failed:
            raise ValueError(failed[0])
        return out[0]

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        out = np.empty((len(datas), 3, *self.size), np.uint8)
        address, jobs, failed = out.ctypes.data, {}, {}
        for i, data in enumerate(datas):
            try:
                if size := self._native_size(data, limits):
                    jobs[i] = (data, *self._choose(*size, int(seeds[i])), *self.size[::-1], address + i * out[0].size)
                else:
                    image = pillow.orient(pillow.open_image(data, limits), self.exif)
                    pillow.crop(image, *self._choose(image.width, image.height, int(seeds[i])), out[i])
            except Exception as error:
                failed[i] = cause(error)
        if jobs:
            errors = native.extension.decode(tuple(jobs.values()))
            failed |= {i: f"the JPEG is damaged: {error}" for i, error in zip(jobs, errors) if error}
        return out, failed


def _uniform(seed: int) -> Iterator[float]:
    return ((xxh3_64_intdigest(b"%d" % count, seed) >> 11) / 2**53 for count in itertools.count())


class RandomResizedCrop(_Crop):
    """Decode a random part of an image and resize it to `size` (a side, or height and width), as uint8 RGB, CHW.

    The part is drawn as torchvision draws it: a share of the area within `scale`, with an aspect within `ratio`.
    `flip` mirrors half of the images. EXIF orientation is ignored unless `exif=True`.
    """

    draws = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        *,
        exif: bool = False,
    ) -> None:
        super().__init__(size, exif)
        for name, (low, high) in (("scale", scale), ("ratio", ratio)):
            if not 0 < low <= high:
                raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {(low, high)}")
        self.scale, self.ratio, self.flip = scale, ratio, one_of(flip, "flip", (False, True))

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        draws = _uniform(seed)
        flip = next(draws) < 0.5 and self.flip
        for _ in range(10):
            area = width * height * (self.scale[0] + (self.scale[1] - self.scale[0]) * next(draws))
            aspect = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** next(draws)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(next(draws) * (width - w + 1)), int(next(draws) * (height - h + 1))
                return (left, top, left + w, top + h), flip
        w = max(1, min(width, round(height * self.ratio[1])))
        h = max(1, min(height, round(width / self.ratio[0])))
        left, top = (width - w) // 2, (height - h) // 2
        return (left, top, left + w, top + h), flip


class CenterCrop(_Crop):
    """Scale the shorter side to `resize` and keep the middle `size` pixels, as uint8 RGB, CHW.

    Without `resize` the image is scaled until it just covers `size`. EXIF orientation is ignored unless `exif=True`.
    """

    def __init__(self, size: int | Sequence[int], resize: int | None = None, *, exif: bool = False) -> None:
        super().__init__(size, exif)
        self.resize = None if resize is None else check_int(resize, "resize", max(self.size))

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        h, w = self.size
        side, of = (w, width) if w * height >= h * width else (h, height)
        if self.resize:
            side, of = self.resize, min(width, height)
        # Whole pixels of the scaled image, rounded as torchvision rounds them.
        across, down = side * width // of, side * height // of
        left, top = round((across - w) / 2), round((down - h) / 2)
        return (
            left * width / across,
            top * height / down,
            (left + w) * width / across,
            (top + h) * height / down,
        ), False
