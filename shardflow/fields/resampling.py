"""Cutting a box out of an image and resizing it, with Pillow and NumPy. The C extension does the same for JPEGs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Box = tuple[float, float, float, float]  # left, top, right and bottom

# In the order in which the C extension numbers them.
FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
}


class Cut(NamedTuple):
    """What a crop takes of one image."""

    box: Box
    flip: bool
    size: tuple[int, int]  # height and width
    interpolation: str

    def scaled(self, across: float, down: float) -> "Cut":
        """For the same picture at another resolution."""
        left, top, right, bottom = self.box
        return self._replace(box=(left * across, top * down, right * across, bottom * down))


def drafted(image: Any, cuts: Sequence[Cut]) -> list[Cut]:
    """Have a JPEG decoded at the smallest scale that serves all the cuts. Gives them at that scale."""
    shrink = min(
        min((right - left) / size[1], (bottom - top) / size[0]) if interpolation == "bilinear" else 1
        for (left, top, right, bottom), _, size, interpolation in cuts
    )
    width, height = image.size
    if shrink < 2 or not (draft := image.draft(None, (math.ceil(width / shrink), math.ceil(height / shrink)))):
        return list(cuts)
    scale = draft[1][2] / width
    return [cut.scaled(scale, scale) for cut in cuts]


def _resized(image: Any, cut: Cut) -> np.ndarray:
    left, top, right, bottom = cut.box
    box = left, top, min(right, image.width), min(bottom, image.height)  # scaling may have rounded it up
    pixels = np.asarray(image.resize(cut.size[::-1], FILTERS[cut.interpolation], box))
    return pixels[:, ::-1] if cut.flip else pixels


def cut_picture(image: Any, cut: Cut) -> np.ndarray:
    """Of an 8-bit Pillow image, as CHW."""
    return np.atleast_3d(_resized(image, cut)).transpose(2, 0, 1)


def _nearest(low: float, high: float, extent: int, size: int) -> np.ndarray:
    step = (high - low) / size
    centres = np.cumsum([low + step / 2, *[step] * (size - 1)])
    return centres.astype(np.int64).clip(0, extent - 1)


def cut_values(pixels: np.ndarray, cut: Cut) -> np.ndarray:
    """Of a CHW array of any type, in that type."""
    if cut.interpolation == "nearest":
        left, top, right, bottom = cut.box
        rows = _nearest(top, bottom, pixels.shape[1], cut.size[0])
        columns = _nearest(left, right, pixels.shape[2], cut.size[1])
        return pixels.take(rows, 1).take(columns[::-1] if cut.flip else columns, 2)
    planes = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    blended = np.stack([_resized(Image.fromarray(plane), cut) for plane in planes])
    if pixels.dtype.kind == "f":
        return blended
    bounds = np.iinfo(pixels.dtype)
    return blended.astype(np.float64).round().clip(bounds.min, bounds.max).astype(pixels.dtype)
