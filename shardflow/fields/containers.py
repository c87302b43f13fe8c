"""Whether an audio or video file is whole, by the sizes that it states. Decoders take a cut one for a shorter one."""

import struct

_UNSTATED = (0, 0x7FFF0000)  # a RIFF size of the first, or from the second on, was written to a pipe
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"styp", b"moof")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_OGG_HEADER = 27
_OGG_LAST = 4
_TRANSPORT_PACKET = 188
# By the header's number: for MPEG-1, and for MPEG-2 and 2.5.
_MP3_KILOBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
)
_MP3_RATES = (44100, 48000, 32000, 0)


def refuse_cut(data: bytes) -> None:
    if _is_cut(data):
        raise ValueError("the file is cut short")


def _is_cut(data: bytes) -> bool:
    if data.startswith(b"RIFF"):
        return _riff_is_cut(data)
    if data.startswith(b"OggS"):
        return _ogg_is_cut(data)
    if data.startswith(_MATROSKA):
        return _matroska_is_cut(data)
    if data[4:8] in _BOXES:
        return _mp4_is_cut(data)
    if data[: 3 * _TRANSPORT_PACKET : _TRANSPORT_PACKET] == b"GGG":
        return bool(len(data) % _TRANSPORT_PACKET)
    return _mp3_is_cut(data)


def _riff_is_cut(data: bytes) -> bool:
    """A WAV goes by its samples' chunk, since writers often get the outer size wrong."""
    at = 12 if data[8:12] == b"WAVE" else 0
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name in (b"data", b"RIFF") and at + 8 + size > len(data):
            return _UNSTATED[0] < size < _UNSTATED[1]
        if name == b"data":
            break
        at += 8 + size + size % 2
    return False


def _ogg_is_cut(data: bytes) -> bool:
    at = 0
    flags = 0
    while data.startswith(b"OggS", at) and at + _OGG_HEADER <= len(data):
        flags = data[at + 5]
        table = at + _OGG_HEADER
        at = table + data[table - 1] + sum(data[table : table + data[table - 1]])
    return at > len(data) or not flags & _OGG_LAST


def _ebml_size(data: bytes, at: int) -> tuple[int | None, int]:
    """None where it is left open, as in a live recording. Also gives where the content starts."""
    width = 9 - data[at].bit_length() if at < len(data) else 9
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width], "big") & unknown
    return None if size == unknown else size, at + width


def _matroska_is_cut(data: bytes) -> bool:
    """Elements of unknown size are entered, and the others passed over."""
    at = 0
    while at < len(data) and data[at] >= 0x10:
        is_segment = data.startswith(_SEGMENT, at)
        size, at = _ebml_size(data, at + 9 - data[at].bit_length())
        at += size or 0
        if is_segment and size is not None:
            break
    return at > len(data)


def _mp4_is_cut(data: bytes) -> bool:
    at = 0
    while at + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16], "big")
        if size < 8:  # it runs to the end
            return False
        at += size
        if at > len(data):
            return name in _BOXES  # some cameras append data that is no box
    return False


def _mp3_frame_size(header: bytes) -> int:
    """0 unless it starts a frame of layer III."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2 or header[1] & 0x18 == 8:
        return 0
    halvings = (2, 0, 1, 0)[header[1] >> 3 & 3]
    kilobits = _MP3_KILOBITS[bool(halvings)][header[2] >> 4]
    rate = _MP3_RATES[header[2] >> 2 & 3] >> halvings
    return kilobits and rate and (72_000 if halvings else 144_000) * kilobits // rate + (header[2] >> 1 & 1)


def _mp3_is_cut(data: bytes) -> bool:
    """By the size in its first frame if it has one, and otherwise by its last frame."""
    at = 0
    if data.startswith(b"ID3"):
        at = 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0)))
    if not _mp3_frame_size(data[at : at + 3]):
        return False
    tag = max(data.find(name, at, at + 44) for name in (b"Xing", b"Info"))
    if tag >= 0 and data[tag + 7 : tag + 8] and data[tag + 7] & 3 == 3:
        return int.from_bytes(data[tag + 12 : tag + 16], "big") > len(data)
    while size := _mp3_frame_size(data[at : at + 3]):
        at += size
    return at > len(data)
