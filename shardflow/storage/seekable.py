"""A remote object as a file, for libraries that read tables."""

import io
import os
from typing import Any

from shardflow.limits import MiB
from shardflow.storage import urls
from shardflow.storage.download import Download
from shardflow.storage.store import Info, Storage

_LONGEST_REQUEST = 64 * MiB


class SeekableFile(io.RawIOBase):
    """After a seek it asks for just what is read. While reads follow each other, its requests double."""

    def __init__(self, storage: Storage, url: str, info: Info) -> None:
        self._storage = storage
        self._url = url
        self._info = info
        self.name = urls.redact(url)
        self._position = 0
        self._read_in_a_row = 0
        self._download: Download | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._info.size is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size or 0}[whence]
        if position < 0:
            raise OSError(f"cannot seek to byte {position}")
        if position != self._position:
            self._position = position
            self._read_in_a_row = 0
            self._end_download()
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        self._read_in_a_row += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        if self._download and (data := self._download.read(count)):
            return data
        size, version, ranged = self._info
        if not count or (size is not None and self._position >= size) or (self._download and not ranged):
            return b""
        self._end_download()
        end = self._position + max(count, min(self._read_in_a_row, _LONGEST_REQUEST))
        self._download = self._storage.open(self._url, self._position, end if ranged else None, size, version)
        return self._download.read(count)

    def _end_download(self) -> None:
        if self._download:
            self._download.close()
            self._download = None

    def close(self) -> None:
        self._end_download()
        super().close()
