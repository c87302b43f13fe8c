"""Values by key, in memory that a process shares with its workers. It fills up to a size, and then stays as it is.

The file has a token, the offset of its end, and then records of a key, a length and a value. A record is written before
the end moves past it, so readers take no lock.
"""

import fcntl
import os
import struct
import tempfile
import threading
import weakref
from typing import Any

KEY_BYTES = 16

_TOKEN_BYTES = 16
_END = struct.Struct("Q")
_RECORD = struct.Struct(f"{KEY_BYTES}sQ")
_FIRST = _TOKEN_BYTES + _END.size


class _Opened:
    """One process's way into the file, and its table of the records that it has seen."""

    def __init__(self, file: int) -> None:
        self.file = file
        self.lock = threading.Lock()
        self.places: dict[bytes, tuple[int, int]] = {}
        self.end = _FIRST

    def stored_end(self) -> int:
        return _END.unpack(os.pread(self.file, _END.size, _TOKEN_BYTES))[0]

    def catch_up(self) -> None:
        stop = self.stored_end()
        while self.end < stop:
            key, length = _RECORD.unpack(os.pread(self.file, _RECORD.size, self.end))
            self.places[key] = self.end + _RECORD.size, length
            self.end += _RECORD.size + length


class SharedStore:
    """It lasts as long as the object that made it. A copy that cannot reach that one's file holds nothing."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._token = os.urandom(_TOKEN_BYTES)
        if os.path.isdir(f"/proc/{os.getpid()}/fd"):
            file = os.memfd_create("shardflow-cache")
            self._path = f"/proc/{os.getpid()}/fd/{file}"
        else:
            file, self._path = tempfile.mkstemp(prefix="shardflow-cache")
            weakref.finalize(self, _remove, self._path, os.getpid())
        weakref.finalize(self, os.close, file)
        os.pwrite(file, self._token + _END.pack(_FIRST), 0)
        self._by_process: dict[int, _Opened | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_by_process": {}}

    def _open(self) -> _Opened | None:
        """Anew for each copy and each process, so that their locks exclude each other."""
        try:
            file = os.open(self._path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
            weakref.finalize(self, os.close, file)
            return _Opened(file) if os.pread(file, _TOKEN_BYTES, 0) == self._token else None
        except OSError:
            return None

    def _opened(self) -> _Opened | None:
        process = os.getpid()  # a parent's lock may have been held when it forked
        if process not in self._by_process:
            self._by_process.setdefault(process, self._open())
        return self._by_process[process]

    @property
    def size(self) -> int:
        opened = self._opened()
        return opened.stored_end() - _FIRST if opened else 0

    def get(self, key: bytes) -> bytes | None:
        if not (opened := self._opened()):
            return None
        if key not in opened.places:
            with opened.lock:
                opened.catch_up()
        if place := opened.places.get(key):
            value = os.pread(opened.file, place[1], place[0])
            return value if len(value) == place[1] else None  # one read brings at most 2 GiB
        return None

    def has_room(self, length: int) -> bool:
        return self.size + _RECORD.size + length <= self.capacity

    def add(self, key: bytes, value: bytes) -> None:
        if not (opened := self._opened()):
            return
        with opened.lock:
            fcntl.flock(opened.file, fcntl.LOCK_EX)
            try:
                opened.catch_up()
                if key not in opened.places and self.has_room(len(value)):
                    written = os.pwritev(opened.file, [_RECORD.pack(key, len(value)), value], opened.end)
                    if written == _RECORD.size + len(value):
                        os.pwrite(opened.file, _END.pack(opened.end + written), _TOKEN_BYTES)
            finally:
                fcntl.flock(opened.file, fcntl.LOCK_UN)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        os.remove(path)
