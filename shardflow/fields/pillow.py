"""Decoding images with Pillow, without touching its process-wide settings."""

import io
from typing import Any

import numpy as np
from PIL import Image

from shardflow.limits import Limits, refusal

# Not every format that Pillow has: EPS, for one, runs Ghostscript.
# The last two are there only if a plugin has been registered.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF", "JXL")
_ORIENTATION = 0x0112
_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_UPRIGHT |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}
_INVERSE = {6: 8, 8: 6}
# Pillow keeps only the high byte of a 16-bit colour PNG. Read with these modes, it yields the low one.
_LOW_BYTES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}


def check_pixels(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.pixels:
        raise ValueError(refusal(limits, "pixels", f"the image has {width:,} x {height:,} pixels"))


def open_image(data: bytes, limits: Limits) -> Any:
    """Reads the header only. Not `Image.open`, which applies Pillow's own pixel limit."""
    Image.init()
    for name in _FORMATS:
        factory, accept = Image.OPEN.get(name, (None, None))
        if factory and accept and accept(data[:16]) is True:
            image = factory(io.BytesIO(data), "")
            check_pixels(*image.size, limits)
            return image
    is_heic = data[4:8] == b"ftyp" and data[8:12] in (b"heic", b"heix", b"mif1")
    hint = "; for HEIC, register pillow-heif's opener" if is_heic else ""
    raise ValueError(f"it is not an image in a known format{hint}")


def is_rotated(image: Any) -> bool:
    return image.getexif().get(_ORIENTATION) in _UPRIGHT


def orient(image: Any, exif: bool) -> Any:
    """The pixels as stored, or turned upright if `exif`. Pillow turns a TIFF itself, and nothing else."""
    if exif == (image.format == "TIFF") or not is_rotated(image):
        return image
    orientation = image.getexif()[_ORIENTATION]
    return image.transpose(_UPRIGHT[orientation if exif else _INVERSE.get(orientation, orientation)])


def oriented_size(image: Any, exif: bool) -> tuple[int, int]:
    """That of `orient`'s result. Other than a TIFF, it need not be loaded for this."""
    if image.format == "TIFF":
        return orient(image, exif).size
    is_on_its_side = exif and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
    return image.size[::-1] if is_on_its_side else image.size


def is_deep(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def to_8_bits(image: Any, mode: str) -> Any:
    if image.mode.startswith("I"):  # convert() would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def whole(data: bytes, mode: str | None, exif: bool, limits: Limits) -> np.ndarray:
    """CHW. A `mode` of None keeps the stored channels and values."""
    source = open_image(data, limits)
    low_bytes = source.format == "PNG" and mode != "L" and _LOW_BYTES.get(source.tile[0][3])
    image = orient(source, exif)
    if is_deep(image):
        pixels = np.asarray(image)
        if image.mode.startswith("I;16") or (image.mode == "I" and source.format != "TIFF"):
            pixels = pixels.astype(np.uint16)
        return np.stack([pixels] * (3 if mode == "RGB" else 1))
    pixels = np.atleast_3d(np.asarray(to_8_bits(image, mode) if mode else image))
    if low_bytes:
        again = open_image(data, limits)
        tile = again.tile[0]
        again.tile = [tile._replace(args=low_bytes[0]) if hasattr(tile, "_replace") else (*tile[:3], low_bytes[0])]
        low = np.asarray(orient(again, exif))[..., low_bytes[1][: pixels.shape[2]]]
        pixels = pixels.astype(np.uint16) << 8 | low
    return np.array(pixels.transpose(2, 0, 1), np.uint8 if pixels.dtype == bool else None, order="C")
