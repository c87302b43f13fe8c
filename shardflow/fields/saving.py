"""Saving a Pillow image, and checking what the file holds. Pillow converts what a format cannot hold, with no word."""

import io
from typing import Any

import numpy as np

from shardflow.fields import pillow
from shardflow.limits import Limits

LOSSY = ("JPEG", "WEBP", "AVIF")
# What stops a format from blurring pixels, renumbering a palette, or taking over a lossy TIFF's compression.
EXACT_OPTIONS: dict[str, dict[str, Any]] = {
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"optimize": False},
    "TIFF": {"compression": "tiff_adobe_deflate"},
}


def is_transparent(image: Any) -> bool:
    """Whether some pixel is. An alpha channel that is opaque all over can be dropped with no loss."""
    return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema()[0] < 255


def is_jpeg_tiff(image: Any) -> bool:
    """Whether it came from a TIFF with JPEG compression, which Pillow uses again when it saves a TIFF."""
    return image.info.get("compression") in ("jpeg", "tiff_jpeg")


def save(image: Any, image_format: str, options: dict[str, Any]) -> bytes | None:
    """None if Pillow refuses the image in this format."""
    buffer = io.BytesIO()
    try:
        image.save(buffer, image_format, **options)
    except (OSError, ValueError, KeyError):
        return None
    return buffer.getvalue()


def save_exactly(image: Any, image_format: str, options: dict[str, Any], is_mask: bool) -> bytes | None:
    """None if the format cannot hold every pixel as it is. A mask must keep its palette's numbers too."""
    attempts = [options]
    if image_format in EXACT_OPTIONS:
        attempts.append(options | EXACT_OPTIONS[image_format])
    for attempt in attempts:
        data = save(image, image_format, attempt)
        if data and _holds(data, image, is_mask):
            return data
    return None


def _holds(data: bytes, image: Any, is_mask: bool) -> bool:
    try:
        stored = pillow.orient(pillow.open_image(data, Limits(pixels=image.width * image.height)), exif=False)
        stored.load()
    except (OSError, ValueError, SyntaxError):
        return False
    if pillow.is_deep(image):
        return np.array_equal(np.asarray(stored), np.asarray(image), equal_nan=image.mode == "F")
    if is_mask and "P" in (image.mode, stored.mode) and not np.array_equal(np.asarray(stored), np.asarray(image)):
        return False
    if stored.mode == image.mode != "P" and "transparency" not in image.info:
        return stored.tobytes() == image.tobytes()
    return stored.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()
