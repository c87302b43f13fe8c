"""Image decoders. JPEG goes through the C extension where it was built, and all else through Pillow."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardflow import native
from shardflow.fields import pillow, pixels, resampling
from shardflow.fields.base import Empty, Media, Seeds, cause
from shardflow.fields.resampling import FILTERS, Cut
from shardflow.limits import Limits, one_of

_FILTER_NUMBERS = {name: number for number, name in enumerate(FILTERS)}


@functools.cache
def _tell_of_slow_path() -> None:
    warnings.warn(
        "shardflow's C extension is not built, so Pillow decodes images, at about half the speed. Install a C "
        "compiler and libjpeg-turbo's headers (Debian and Ubuntu: apt install gcc libjpeg-dev; macOS: brew install "
        "jpeg-turbo), then install shardflow again with pip's --force-reinstall --no-deps --no-cache-dir.",
        stacklevel=5,
    )


def _job(data: bytes, cuts: Sequence[Cut], addresses: Sequence[int]) -> tuple[bytes, tuple[Any, ...]]:
    crops = (
        (box, flip, width, height, _FILTER_NUMBERS[interpolation], address)
        for (box, flip, (height, width), interpolation), address in zip(cuts, addresses)
    )
    return data, tuple(crops)


class ImageDecoder(Media):
    """What they all have: the kind of pixels to give."""

    def __init__(self, mode: str | None, background: int | Sequence[int] | None, exif: bool) -> None:
        self.mode = one_of(mode, "mode", ("RGB", "L", None))
        self.background = pixels.check_background(background, mode)
        self.exif = exif

    def cuts(self, width: int, height: int, seed: int) -> list[Cut]:
        """What it takes of an image of this size."""
        raise NotImplementedError

    def _native_size(self, data: bytes, limits: Limits) -> tuple[int, int] | None:
        size = self.mode == "RGB" and native.extension and native.extension.measure(data)
        if not size or (self.exif and pillow.is_rotated(pillow.open_image(data, limits))):
            return None
        pillow.check_pixels(size[0], size[1], limits)
        return size

    def measure(self, data: bytes, limits: Limits) -> tuple[int, int]:
        """The width and height that its cuts refer to, from the header."""
        return self._native_size(data, limits) or pillow.oriented_size(pillow.open_image(data, limits), self.exif)


class Decode(ImageDecoder):
    """A whole image as a CHW tensor: uint8, or uint16 for a 16-bit file. What `decode()` uses for images.

    Args:
        mode: "RGB" or "L" (grey), in which a crop scales 16 bits to 8. None keeps the stored channels, values and
            depth, such as a mask's palette indices.
        background: The grey level or colour that a transparent image is laid on. Without it the stored colours show,
            which are often black, and a warning says so.
        exif: Turn the image upright. EXIF orientation is otherwise ignored.
    """

    def __init__(
        self, mode: str | None = "RGB", *, background: int | Sequence[int] | None = None, exif: bool = False
    ) -> None:
        super().__init__(mode, background, exif)

    def cuts(self, width: int, height: int, seed: int) -> list[Cut]:
        return [Cut((0, 0, width, height), False, (height, width), "bilinear")]

    def one(self, data: bytes, seed: int, limits: Limits) -> np.ndarray:
        size = self._native_size(data, limits)
        if not size:
            return pixels.whole(data, self.mode, self.exif, self.background, limits)
        out = np.empty((3, size[1], size[0]), np.uint8)
        if error := native.extension.decode((_job(data, self.cuts(*size, seed), [out.ctypes.data]),))[0]:
            raise ValueError(f"the JPEG is damaged: {error}")
        return out


class Cutting(ImageDecoder):
    """Makes one or more crops of fixed sizes out of one decode."""

    def __init__(self, mode: str | None, background: int | Sequence[int] | None, exif: bool) -> None:
        super().__init__(mode, background, exif)
        if not native.extension:
            _tell_of_slow_path()

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The height and width of each cut."""
        raise NotImplementedError

    def _stored(self, data: bytes, seed: int, limits: Limits) -> list[np.ndarray]:
        """With `mode=None`, where the channels and the type differ from file to file."""
        values = pixels.whole(data, None, self.exif, None, limits)
        cuts = self.cuts(values.shape[2], values.shape[1], seed)
        if any(cut.interpolation != "nearest" for cut in cuts) and pillow.open_image(data, limits).mode in ("P", "1"):
            raise ValueError('its values are labels, which must not be blended; pass interpolation="nearest"')
        return [resampling.cut_values(values, cut) for cut in cuts]

    def _shown(self, data: bytes, seed: int, limits: Limits) -> list[np.ndarray]:
        image = pillow.orient(pixels.opened_as_picture(data, limits), self.exif)
        cuts = resampling.drafted(image, self.cuts(image.width, image.height, seed))
        image = pixels.picture(
            image, "L" if image.mode == "L" and not self.background else str(self.mode), self.background
        )
        return [resampling.cut_picture(image, cut) for cut in cuts]

    def _empty_stacks(self, count: int, empty: Empty = np.empty) -> list[np.ndarray]:
        return [empty((count, len(str(self.mode)), *size), np.dtype(np.uint8)) for size in self.sizes]

    def fill(self, stacks: list[np.ndarray], datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> dict[int, str]:
        """Each cut has an array with a row for each image. Gives the causes of those that failed."""
        places = [(stack.ctypes.data, stack.strides[0]) for stack in stacks]
        jobs = {}
        failed = {}
        for i, data in enumerate(datas):
            try:
                if size := self._native_size(data, limits):
                    addresses = [address + i * stride for address, stride in places]
                    jobs[i] = _job(data, self.cuts(*size, int(seeds[i])), addresses)
                    continue
                for stack, shown in zip(stacks, self._shown(data, int(seeds[i]), limits)):
                    stack[i] = shown
            except Exception as error:
                failed[i] = cause(error)
        if jobs:
            errors = native.extension.decode(tuple(jobs.values()))
            failed |= {i: f"the JPEG is damaged: {error}" for i, error in zip(jobs, errors) if error}
        return failed

    def _all(self, data: bytes, seed: int, limits: Limits) -> list[np.ndarray]:
        if self.mode is None:
            return self._stored(data, seed, limits)
        stacks = self._empty_stacks(1)
        if failed := self.fill(stacks, [data], [seed], limits):
            raise ValueError(failed[0])
        return [stack[0] for stack in stacks]
