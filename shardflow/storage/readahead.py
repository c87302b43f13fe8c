"""A remote object as a file that is read from start to end, with ranges fetched ahead in parallel."""

import io
import threading
from collections import Counter, deque
from typing import Any

from shardflow.limits import MiB
from shardflow.pools.threads import Task, Threads
from shardflow.storage import urls
from shardflow.storage.store import Storage

_RANGE = 4 * MiB
_AHEAD = 8


class ReadAhead(io.RawIOBase):
    """Owns the threads that fetch the ranges, or one download where the server gives no ranges."""

    _threads: Threads | None = None
    _download = None

    def __init__(self, storage: Storage, url: str) -> None:
        self._storage = storage.scoped(threading.Event(), Counter())
        self.name = urls.redact(url)
        self._held = memoryview(b"")
        self._tasks: deque[Task] = deque()
        size, _, ranged = self._storage.info(url)
        if not ranged or size is None:
            self._download = self._storage.open(url)
            return
        # The threads must not refer to this object, or dropping it would never close it.
        storage = self._storage
        self._starts = iter(range(0, size, _RANGE))
        self._threads = Threads(
            _AHEAD, lambda _, at, task: storage.read_range(url, at, min(at + _RANGE, size), size), "io"
        )

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def readable(self) -> bool:
        return True

    def _next(self) -> bytes:
        if self._download:
            return self._download.read(_RANGE)
        while self._threads and len(self._tasks) < _AHEAD and (start := next(self._starts, None)) is not None:
            self._tasks.append(self._threads.submit(start))
        if not self._tasks:
            self._release()
            return b""
        data = self._tasks[0].result()  # a failed range stays, and fails again
        self._tasks.popleft()
        return data

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(self._next())
        count = min(len(buffer), len(self._held))
        buffer[:count] = self._held[:count]
        self._held = self._held[count:]
        return count

    def _release(self) -> None:
        self._storage.stop.set()
        if self._threads:
            self._threads.close()
            self._threads = None
        if self._download:
            self._download.close()

    def close(self) -> None:
        self._release()
        super().close()
