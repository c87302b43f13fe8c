"""An image file's pixels, as stored or as a picture. What Pillow would read wrongly is refused."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardflow.fields import headers, pillow
from shardflow.limits import Limits

log = logging.getLogger("shardflow")

Colour = tuple[int, int, int]

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_READ_TIFF = "read it with decode(tif=lambda data: tifffile.imread(io.BytesIO(data)))"


def check_background(background: int | Sequence[int] | None, mode: str | None) -> Colour | None:
    if background is None:
        return None
    if mode is None:
        raise ValueError("background does not apply with mode=None, which keeps the stored channels")
    levels = tuple(background) if isinstance(background, Sequence) else (background,) * 3
    if len(levels) != 3 or not all(type(level) is int and 0 <= level <= 255 for level in levels):
        raise ValueError(f"background is a grey level or (red, green, blue), from 0 to 255, not {background!r}")
    return levels[0], levels[1], levels[2]


def opened(data: bytes, limits: Limits) -> Any:
    """Only the header is read. A TIFF's other pages would go unseen."""
    try:
        image = pillow.open_image(data, limits)
    except (SyntaxError, OSError) as error:
        if data.startswith(_TIFF_STARTS):
            raise ValueError(f"Pillow cannot read this TIFF ({error}); if it is sound, {_READ_TIFF}") from None
        raise
    if image.format == "TIFF" and headers.has_frames(image):
        raise ValueError(f"the TIFF has {image.n_frames} pages; {_READ_TIFF}")
    return image


@functools.cache
def _tell_of_transparency() -> None:
    log.warning(
        "some images are partly transparent, and show whatever colour is stored there, which is often black; "
        "sf.image's decoders take background=255 to lay them on white"
    )


def opened_as_picture(data: bytes, limits: Limits) -> Any:
    """Refuses what would not be a picture in 8 bits."""
    image = opened(data, limits)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        _refuse_unread(image, data, "RGB")
        values = np.asarray(image)
        if image.mode == "I" or not np.array_equal(values, values.round().clip(0, 255)):
            raise ValueError("its values have no scale as colours; keep them with mode=None, or sf.image.Mask")
    # Of interleaved 16-bit colour, Pillow keeps the high bytes, which are all that a crop wants.
    elif image.format == "TIFF" and not (image.tile and str(image.tile[0][3][0]).startswith(("RGB;16", "RGBA;16"))):
        _refuse_unread(image, data, "RGB")
    return image


def picture(image: Any, mode: str, background: Colour | None) -> Any:
    """In 8 bits, and with no transparency."""
    if image.has_transparency_data and not pillow.is_deep(image):
        if background:
            ground = Image.new("RGBA", image.size, background)
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        elif not _tell_of_transparency.cache_info().currsize and image.convert("RGBA").getextrema()[3][0] < 255:
            _tell_of_transparency()
    return pillow.to_8_bits(image, mode)


def whole(data: bytes, mode: str | None, exif: bool, background: Colour | None, limits: Limits) -> np.ndarray:
    """CHW, at the stored depth. A `mode` of None keeps the stored channels and values."""
    image = opened(data, limits)
    if image.format != "PNG" and (mode is None or image.format == "TIFF"):
        _refuse_unread(image, data, mode)
    elif mode is None and headers.has_frames(image):
        raise ValueError(f"it has {image.n_frames} frames, and only the first would be kept")
    if mode and image.has_transparency_data and not pillow.is_deep(image):
        shown = picture(pillow.orient(image, exif), mode, background)
        if background or data[24:25] != b"\x10":  # a PNG's 16 bits are kept where nothing is blended
            return np.array(np.atleast_3d(np.asarray(shown)).transpose(2, 0, 1), order="C")
    values = pillow.whole(data, mode, exif, limits)
    if mode is None and image.format == "PNG" and image.mode == "L" and data[24] < 8:
        values //= 255 // (2 ** data[24] - 1)  # Pillow has scaled them up
    return values


def _refuse_unread(image: Any, data: bytes, mode: str | None) -> None:
    part = headers.unread_part(image, data)
    if part and not (mode and part.endswith("bands")):  # whoever asks for RGB wants no more
        advice = _READ_TIFF if image.format == "TIFF" else "give decode a function that reads them"
        raise ValueError(f"it has {part}, which Pillow would not keep; {advice}")
