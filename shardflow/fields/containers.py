"""Whether an audio or video file is whole, by the sizes that it states. Decoders take a cut one for a shorter one."""

import itertools
import struct
from collections.abc import Iterator

from shardflow.fields import mp3

_UNSTATED = (0, 0x7FFF0000)  # a RIFF size of the first, or from the second on, was written to a pipe
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"styp", b"moof")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_CLUSTER = b"\x1f\x43\xb6\x75"
_SEGMENT = b"\x18\x53\x80\x67"
_OGG_HEADER = 27
_OGG_FIRST = 2
_OGG_LAST = 4
_WAV_HEADER = 4096
_TRANSPORT_PACKET = 188


def refuse_cut(data: bytes) -> None:
    if _is_cut(data):
        raise ValueError("the file is cut short or damaged")


def for_libsndfile(data: bytes) -> bytes:
    """A sound file, in a form of which that library reads all. Raises ValueError where there is none."""
    refuse_cut(data)
    flags = [flags for flags, _, _ in _ogg_pages(data)]
    if mp3.is_joined(data) or any(each & _OGG_LAST and after & _OGG_FIRST for each, after in itertools.pairwise(flags)):
        raise ValueError("it is several recordings end to end, of which only the first would be read; encode it anew")
    at = data.find(b"data\0\0\0\0", 12, _WAV_HEADER) if data.startswith(b"RIFF") else -1
    if at > 0 and int.from_bytes(data[4:8], "little") <= at < len(data) - 8:  # its sizes were never filled in
        return data[: at + 4] + b"\xff" * 4 + data[at + 8 :]
    return mp3.with_length(data)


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
        return data.startswith(b"G", len(data) - len(data) % _TRANSPORT_PACKET)
    return mp3.is_cut(data)


def _riff_is_cut(data: bytes) -> bool:
    """A WAV goes by its samples' chunk, since writers often get the outer size wrong."""
    at = 12 if data[8:12] == b"WAVE" else 0
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name in (b"data", b"RIFF") and at + 8 + size > len(data):
            is_outer_size = (
                name == b"data" and size in (len(data), len(data) - 8) and data[4:8] == data[at + 4 : at + 8]
            )
            return _UNSTATED[0] < size < _UNSTATED[1] and not is_outer_size
        if name == b"data":
            return False
        at += 8 + size + size % 2
    return data[8:12] == b"WAVE" and int.from_bytes(data[4:8], "little") > len(data)


def _ogg_pages(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each one's flags, the count of samples up to its end, and where it ends."""
    at = 0
    while data.startswith(b"OggS", at) and at + _OGG_HEADER <= len(data):
        flags, samples = struct.unpack_from("<Bq", data, at + 5)
        table = at + _OGG_HEADER
        at = table + data[table - 1] + sum(data[table : table + data[table - 1]])
        yield flags, samples, at


def _ogg_is_cut(data: bytes) -> bool:
    pages = list(_ogg_pages(data))
    if not pages:
        return True
    flags, _, end = pages[-1]
    return end > len(data) or not flags & _OGG_LAST


def samples_before_last_ogg_page(data: bytes) -> int:
    return max((samples for flags, samples, _ in _ogg_pages(data) if not flags & _OGG_LAST), default=0)


def _ebml_size(data: bytes, at: int) -> tuple[int | None, int]:
    """None where it is left open, as in a live recording. Also gives where the content starts."""
    width = 9 - data[at].bit_length() if at < len(data) else 9
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width], "big") & unknown
    return None if size == unknown else size, at + width


def _matroska_is_cut(data: bytes) -> bool:
    """The segment and its clusters are entered, since a demuxer passes over a damaged part without a word."""
    at = 0
    end = len(data)
    has_size = False
    while at < end:
        if data[at] < 0x10:  # no element starts so
            return has_size or bool(data[at:].strip(b"\0"))
        name = data[at : at + 4]
        size, at = _ebml_size(data, at + 9 - data[at].bit_length())
        if at + (size or 0) > len(data):
            return True
        if name == _SEGMENT and size is not None:
            end = at + size
            has_size = True
        if name not in (_SEGMENT, _CLUSTER):
            at += size or 0
    return False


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
