"""Packing and unpacking the fields that end in `.gz` or `.zst`."""

import gzip
import io
import zlib

from shardflow.archive.zstandard import zstd
from shardflow.fields import base
from shardflow.limits import Limits, refusal

DEFLATE_RATIO = 1032  # the most that deflated bytes can grow
_READ_SIZE = 1 << 20


def inner_field(field: str) -> str:
    """The name without its last suffix: "a.json" for "a.json.gz"."""
    return field.rpartition(".")[0]


def compress(field: str, data: bytes) -> bytes:
    if base.extension(field) == "zst":
        return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})
    packed = gzip.compress(data, 6, mtime=0)
    return packed[:9] + b"\xff" + packed[10:]  # the system byte differs between Python versions


def decompress(field: str, data: bytes, limits: Limits) -> bytes:
    """Raises ValueError for data that is damaged, or that would grow past `limits.unpacked`."""
    is_zstd = base.extension(field) == "zst"
    try:
        return _from_zstd(data, limits) if is_zstd else _from_gzip(data, limits)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        raise ValueError(f"it is cut short, damaged, or not {'zstd' if is_zstd else 'gzip'} data") from None


def _too_large(limits: Limits) -> ValueError:
    return ValueError(refusal(limits, "unpacked", "it unpacks to too many bytes"))


def _from_gzip(data: bytes, limits: Limits) -> bytes:
    # The trailer states the size, which refuses an honest file at once. It may lie, so the reads count too.
    stated = int.from_bytes(data[-4:], "little")
    parts = []
    size = 0
    with gzip.open(io.BytesIO(data)) as file:
        while part := file.read(_READ_SIZE):
            parts.append(part)
            size += len(part)
            if size > limits.unpacked or (len(parts) > 1 and limits.unpacked < stated <= DEFLATE_RATIO * len(data)):
                raise _too_large(limits)
    return b"".join(parts)


def _zstd_frames(data: bytes) -> list[memoryview]:
    """Raises unless the data is one or more whole frames, and nothing else."""
    frames: list[memoryview] = []
    rest = memoryview(data)
    while rest or not frames:
        size = zstd.get_frame_size(rest)
        frames.append(rest[:size])
        rest = rest[size:]
    return frames


def _from_zstd(data: bytes, limits: Limits) -> bytes:
    frames = _zstd_frames(data)
    # A frame that was written as a stream states no size, so the reads count too.
    if sum(zstd.get_frame_info(frame).decompressed_size or 0 for frame in frames) > limits.unpacked:
        raise _too_large(limits)
    parts = []
    room = limits.unpacked
    for frame in frames:
        decompressor = zstd.ZstdDecompressor()
        parts.append(decompressor.decompress(frame, room + 1))
        room -= len(parts[-1])
        if room < 0:
            raise _too_large(limits)
        if not decompressor.eof:
            raise EOFError
    return b"".join(parts)
