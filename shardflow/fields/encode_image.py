"""Encoding an image. What the field's format cannot hold is refused."""

from typing import Any

import numpy as np
from PIL import Image

from shardflow.fields import base, headers, masks, pillow, saving
from shardflow.fields.arrays import is_tensor, to_array

_QUALITY = 95
_HOLD_16_BITS = ("PNG", "TIFF", "PPM", "JPEG2000")  # in one channel


def encode_image(field: str, value: Any) -> bytes:
    """A Pillow image, an HWC array or a CHW tensor. Floats run from 0 to 1, except in a grey TIFF."""
    image_format = base.IMAGE[base.extension(field)]
    if isinstance(value, Image.Image):
        image = _from_pillow(value, image_format)
        is_mask = pillow.is_deep(value)
    else:
        pixels = _pixels(value)
        image = _from_array(pixels, image_format)
        is_mask = pixels.ndim == 2 and pixels.dtype.kind != "f" and pixels.dtype != np.uint8
    if not image.width or not image.height:
        raise ValueError("the image has no pixels; leave the field out")
    if masks.names_a_mask(field) and not is_mask:
        # These two formats refuse a mask, so there the name alone must not stop a colour photo.
        may_be_photo = image_format in ("JPEG", "AVIF") and len(image.getbands()) > 1
        is_mask = not may_be_photo or masks.looks_like_labels(image)
    data = _saved(image, image_format, is_mask)
    if data is None:
        raise ValueError(_refusal(image, image_format, is_mask))
    return data


def _saved(image: Image.Image, image_format: str, is_mask: bool) -> bytes | None:
    options = {"quality": _QUALITY} if image_format in saving.LOSSY else {}
    if image_format == "JPEG":
        if saving.is_transparent(image):
            return None
        if image.mode in ("P", "1", "RGBA", "LA"):
            image = image.convert("RGBA").convert("RGB")
    is_lossy = image_format in saving.LOSSY or (image_format == "TIFF" and saving.is_jpeg_tiff(image))
    surely_fits = image_format in ("PNG", "TIFF") and image.mode in ("L", "RGB", "RGBA")
    if (is_lossy and not is_mask) or (surely_fits and not image.info):
        return saving.save(image, image_format, options)
    return saving.save_exactly(image, image_format, options, is_mask)


def _refusal(image: Image.Image, image_format: str, is_mask: bool) -> str:
    if image.mode in ("I", "F"):
        return f"{image_format} cannot hold 32-bit values; use a tiff or npy field"
    if saving.is_transparent(image):
        return f'{image_format} cannot hold its transparency; use a png field, or drop it with .convert("RGB")'
    if is_mask and image_format in (*saving.LOSSY, "GIF"):
        return f"{image_format} would change the values of a mask or depth map; use a png field"
    if image_format == "GIF" and image.mode in ("RGB", "RGBA"):
        return "GIF cannot hold its colours; use a png field, or reduce them with .quantize()"
    return (
        f"{image_format} cannot hold an image of mode {image.mode} and {image.width:,} x {image.height:,} pixels; "
        'use a png or tiff field, or .convert("RGB")'
    )


def _from_pillow(image: Image.Image, image_format: str) -> Image.Image:
    if image.tell() == 0 and headers.has_frames(image):  # one who has moved to a later frame means that frame
        raise ValueError("the image has several frames; give its file's bytes, or one frame with .copy()")
    fits = image_format == "TIFF" or (image_format == "PNG" and image.mode in ("I;16", "I;16B"))
    if image.mode.startswith("I") and not fits:
        return _from_array(np.asarray(image), image_format)
    return image


def _pixels(value: Any) -> np.ndarray:
    """[height, width] for one channel, and otherwise [height, width, channels]."""
    pixels = to_array(value)
    if pixels.dtype.kind not in "biuf":
        raise TypeError(f"expected an image, an array of numbers or an image file's bytes, not {type(value).__name__}")
    if is_tensor(value) and pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] == (1,):
        return pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (2,), (3,), (4,)):
        raise ValueError(
            f"an image is an HWC array or a CHW tensor of at most 4 channels, and this has the shape {pixels.shape}; "
            "transpose it, or use an npy field"
        )
    return pixels


def _from_array(pixels: np.ndarray, image_format: str) -> Image.Image:
    if pixels.dtype.kind == "f":
        pixels = _storable_floats(pixels, image_format)
    elif pixels.dtype != np.uint8 and (pixels.dtype != bool or pixels.ndim == 3):
        pixels = _storable_integers(pixels, image_format)
    return Image.fromarray(pixels)


def _storable_floats(pixels: np.ndarray, image_format: str) -> np.ndarray:
    if image_format == "TIFF" and pixels.ndim == 2:
        with np.errstate(over="ignore"):
            single = pixels.astype(np.float32)
        if not np.array_equal(single, pixels, equal_nan=True):
            raise ValueError(f"a tiff holds float32, not {pixels.dtype}; convert it, or use an npy field")
        return single
    if not ((pixels > -0.001) & (pixels < 1.001)).all():
        raise ValueError(
            "a float image must lie between 0 and 1; give labels as integers, "
            "and put other values in an npy field or a tiff of one channel"
        )
    levels = (pixels * 255).round()
    if image_format == "TIFF" and not np.allclose(levels, pixels * 255, rtol=0, atol=0.001):
        raise ValueError("a tiff holds floats only in one channel; use an npy field, or convert them to uint8")
    return levels.astype(np.uint8)


def _storable_integers(pixels: np.ndarray, image_format: str) -> np.ndarray:
    """The same values, in a type that the format has."""
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * 255  # as one channel of them is read
    is_16_bits = pixels.dtype.name == "uint16"
    if is_16_bits and pixels.shape[2:] == (3,) and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]  # grey, as decode() hands it out
    types: list[Any]
    if pixels.ndim == 3:
        if is_16_bits:
            raise ValueError("16-bit colour cannot be encoded; use an npy field, or give an image file's bytes")
        types = [np.uint8]
    elif image_format not in _HOLD_16_BITS:
        types = [np.uint8]
    elif image_format == "TIFF":
        types = [pixels.dtype if is_16_bits else np.int32]
    elif is_16_bits or image_format == "PPM":
        types = [np.uint16]
    else:
        types = [np.uint8, np.uint16]
    low = int(pixels.min(initial=0))
    high = int(pixels.max(initial=0))
    for dtype in types:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return pixels.astype(dtype)
    raise ValueError(
        f"{image_format} cannot hold the value {low if low < np.iinfo(types[-1]).min else high}; use an npy field, "
        "or for one channel png (0 to 65,535) or tiff (32 bits with a sign)"
    )
