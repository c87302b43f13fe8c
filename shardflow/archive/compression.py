"""Recognizing and unpacking a compressed TAR, whatever it is named."""

import bz2
import gzip
import io
import lzma
import zlib
from typing import Any

from shardflow.archive.tar import Readable, is_header
from shardflow.archive.zstandard import zstd
from shardflow.errors import ShardError

_FORMATS: dict[bytes, tuple[str, Any]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
    b"\x50\x2a\x4d\x18": ("zstd", zstd.open),  # a frame to pass over, which pzstd puts first
}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # what the decompressors raise
_PIECE = 1 << 16


def compression(head: bytes) -> str | None:
    """The format that a file's first 512 bytes announce."""
    if not is_header(head):  # a member's name can start like a signature
        for magic, (name, _) in _FORMATS.items():
            if head.startswith(magic):
                return name
    return None


class _Rejoined(io.RawIOBase):
    """A stream, with the bytes that were read to recognize its compression put back in front."""

    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def read(self, count: int = -1) -> bytes:
        data = self._head[:count]
        self._head = self._head[count:]
        return data or self._rest.read(count)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Unpacked:
    """The TAR bytes of a stream that is read from its start."""

    def __init__(self, stream: Readable, name: str) -> None:
        head = b""
        while len(head) < 512 and (more := stream.read(512 - len(head))):
            head += more
        self.format = compression(head)
        self._name = name
        self._position = 0
        self._damage = ""
        self._stream: Any = _Rejoined(head, stream)
        if self.format:
            # The decompressors ask for 8 KiB at a time, which is too little for a network.
            self._stream = dict(_FORMATS.values())[self.format](io.BufferedReader(self._stream, 1 << 20))

    def read(self, count: int) -> bytes:
        """The bytes that precede damage are given first, and every read after them raises."""
        if not self.format:
            return self._stream.read(count)
        parts = []
        try:
            # Piece by piece, because the decompressor's own `read` drops what it has gathered when it fails.
            while count > 0 and not self._damage and (part := self._stream.read1(min(count, _PIECE))):
                parts.append(part)
                count -= len(part)
                self._position += len(part)
        except DAMAGE as error:
            self._damage = f"after byte {self._position:,}: the {self.format} data is cut or damaged ({error})"
        if self._damage and not parts:
            raise ShardError(f"{self._name}: {self._damage}")
        return b"".join(parts)
