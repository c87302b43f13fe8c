"""What an image file's header says it holds, where Pillow would read less and not say so."""

from typing import Any

from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, SAMPLESPERPIXEL

from shardflow.fields import pillow

_SUBFILE_TYPE = 254  # a TIFF tag; its lowest bit marks a preview of another page
_UNSIGNED = 1
_SIGNED = 2


def has_frames(image: Any) -> bool:
    """Whether it is an animation or has pages. The previews in a camera's JPEG (MPO) or in a TIFF do not count."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    current = image.tell()
    previews = []
    for page in range(1, image.n_frames):
        image.seek(page)
        previews.append(image.tag_v2.get(_SUBFILE_TYPE, 0) & 1)
    image.seek(current)
    return not all(previews)


def unread_part(image: Any, data: bytes) -> str | None:
    """What the file has that `image`, opened from it and not yet loaded, will lack."""
    if has_frames(image):
        return f"{image.n_frames} frames"
    bits = _bits_per_sample(image, data)
    if bits > 8 and not pillow.is_deep(image):
        return "more than 8 bits in each channel"
    if image.format == "JPEG2000" and bits > 16:
        return "more than 16 bits in a pixel"
    if image.format == "TIFF":
        bands = image.tag_v2.get(SAMPLESPERPIXEL, 1)
        if bands > len(image.getbands()):
            return f"{bands} bands"
        if image.mode in ("I", "F") and data.startswith(b"MM") and image.info.get("compression") != "raw":
            return "compressed big-endian values"  # whose bytes Pillow swaps twice
        kind = image.tag_v2.get(SAMPLEFORMAT, (_UNSIGNED,))[0]
        if (kind, bits) == (_SIGNED, 8):
            return "signed 8-bit values"
        if (kind, bits) == (_UNSIGNED, 32) and image.getextrema()[0] < 0:  # Pillow reads them as signed
            return "values of 2**31 or more"
    return None


def _bits_per_sample(image: Any, data: bytes) -> int:
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return max(image.tag_v2.get(BITSPERSAMPLE, (1,)))
    if image.format == "PPM":
        decoder, _, _, arguments = image.tile[0]
        is_scaled = decoder != "raw" and isinstance(arguments, tuple)
        return arguments[-1].bit_length() if is_scaled else 8
    if image.format == "JPEG2000":
        components = data.index(b"\xff\x4f\xff\x51") + 42  # in the SIZ segment, 3 bytes for each
        return max((data[components + 3 * i] & 0x7F) + 1 for i in range(len(image.getbands())))
    if image.format == "AVIF":
        high_bit_depth = data[data.index(b"av1C") + 6] & 0x40
        return 10 if high_bit_depth else 8
    return 8


def is_lossless_webp(data: bytes) -> bool:
    """Whether the chunk that holds the pixels is of the lossless kind."""
    offset = 12
    while offset < len(data) and data[offset : offset + 4] not in (b"VP8 ", b"VP8L"):
        size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + size + size % 2
    return data[offset : offset + 4] == b"VP8L"
