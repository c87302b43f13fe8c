"""Telling a mask from a picture. A mask's values are labels or measurements, so a blend of two is a wrong value."""

import re
from typing import Any

import numpy as np

# Whole words only, since "masked" and "unlabeled" name photos.
_MASK_NAME = re.compile(
    r"(?<![a-z])(seg|segm|semseg|segmentation|mask|label|depth|disparity|panoptic|semantic|trimap)"
    r"(s|maps?|masks?|ids?)?(?![a-z])"
)
_FEW_VALUES = 32  # no photo has so few
_PALETTE = 256
_MOST_COLOURS = 1 << 14  # no colour-coded mask has more
_SHORTEST_GRADIENT = 5  # values


def names_a_mask(field: str) -> bool:
    return bool(_MASK_NAME.search(field.lower()))


def has_many_colours(image: Any) -> bool:
    """As smoothed text and lines have, and as the masks of few data sets do."""
    return _count_values(image) > _PALETTE


def looks_like_labels(image: Any) -> bool:
    """Whether a Pillow image has few values, or flat areas that meet at hard edges. A gradient has neither."""
    count = _count_values(image)
    if not 1 < count <= _MOST_COLOURS:
        return False
    pixels = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    if count <= min(_FEW_VALUES, image.width * image.height // 4):
        return count < _SHORTEST_GRADIENT or not _is_gradient(pixels)
    hard_step = 2
    if image.mode == "P":  # a photo with a palette has flat areas too, but their colours are close
        pixels = np.asarray(image.convert("RGBA"))
        hard_step = 32
    edges = 0
    hard_edges = 0
    for steps in _steps(pixels):
        flat = steps == 0
        edges += int(np.count_nonzero(steps))
        hard_edges += int(np.count_nonzero(flat[:-2] & (steps[1:-1] >= hard_step) & flat[2:]))
    return 3 * hard_edges >= edges


def is_continuous(image: Any) -> bool:
    """Whether a 16-bit grey image has no sharp edge and no hole, so that blending neighbours invents nothing."""
    pixels = np.atleast_3d(np.asarray(image))
    values = np.unique(pixels)
    gaps = np.diff(values)
    if len(gaps) and values[0] == 0 and gaps[0] > 2 * np.median(gaps):  # 0 stands apart, for "not measured"
        return False
    steepest = max(int(steps.max(initial=0)) for steps in _steps(pixels))
    return 16 * steepest <= int(values[-1] - values[0])


def _count_values(image: Any) -> int:
    """Stops counting past `_MOST_COLOURS`, which a colour photo reaches early."""
    if image.mode.startswith("I;16"):
        return len(np.unique(np.asarray(image)))
    colours = image.getcolors(_MOST_COLOURS)
    return len(colours) if colours else _MOST_COLOURS + 1


def _steps(pixels: np.ndarray) -> list[np.ndarray]:
    """How far neighbours differ in any channel, down and across. In both arrays the first axis is that direction."""
    steps = []
    for lines in (pixels, pixels.swapaxes(0, 1)):
        differences = np.maximum(lines[1:], lines[:-1]) - np.minimum(lines[1:], lines[:-1])
        steps.append(np.maximum.reduce([differences[..., channel] for channel in range(pixels.shape[2])]))
    return steps


def _is_gradient(pixels: np.ndarray) -> bool:
    """Whether the slope never changes by more than rounding."""
    signed = pixels.astype(np.int16 if pixels.itemsize == 1 else np.int32)
    return all(np.abs(np.diff(signed, 2, axis)).max(initial=0) <= 1 for axis in (0, 1))
