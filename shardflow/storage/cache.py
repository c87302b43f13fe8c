"""A bounded disk cache that a node's processes share. Any failure in it is a miss."""

import contextlib
import logging
import os
import re
import time

import filelock
import xxhash

from shardflow.limits import MiB
from shardflow.storage import urls
from shardflow.storage.download import Download
from shardflow.storage.store import Storage

log = logging.getLogger("shardflow")

_OWN = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{8}\.partial)?")
_PAGE = 4 * MiB


class DiskCache:
    """Entries are files named by a hash of their key, each ending in a checksum of key and data.

    A key must name the content (an index hash, an ETag), so that an entry is never stale.
    """

    def __init__(self, folder: str | os.PathLike[str], size: int) -> None:
        if urls.scheme(urls.normalize(folder)) != "file":
            raise ValueError(f"cache_dir must be a local folder, not {urls.redact(os.fspath(folder))!r}")
        self._folder = os.path.join(urls.normalize(folder), "shardflow-cache")
        self._size = size
        self._warned = False

    def _locate(self, key: tuple[object, ...]) -> tuple[str, int]:
        digest = xxhash.xxh3_128(ascii(key).encode())
        return os.path.join(self._folder, digest.hexdigest()), digest.intdigest() % 2**64

    def get(self, key: tuple[object, ...]) -> bytes | None:
        path, seed = self._locate(key)
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            data = file.read(max(0, os.fstat(file.fileno()).st_size - 8))
            if file.read(8) == xxhash.xxh3_64_digest(data, seed):
                with contextlib.suppress(OSError):
                    _touch(path)
                return data
        return None

    def put(self, key: tuple[object, ...], data: bytes) -> None:
        size = len(data) + 8
        if size > self._size:
            return
        path, seed = self._locate(key)
        partial = f"{path}.{os.urandom(4).hex()}.partial"
        try:
            os.makedirs(self._folder, exist_ok=True)
            with filelock.FileLock(os.path.join(self._folder, "lock"), timeout=10, poll_interval=0.002):
                self._make_room(size)
                # Full size from the start, so that another process's recount includes it.
                with open(partial, "wb") as file:
                    file.truncate(size)
            with open(partial, "r+b") as file:
                file.write(data)
                file.write(xxhash.xxh3_64_digest(data, seed))
            _touch(partial)
            os.replace(partial, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            if not self._warned and not isinstance(error, FileNotFoundError):  # that one was evicted meanwhile
                self._warned = True
                log.warning("%s: cannot add to the cache (%s); reading from the source instead", self._folder, error)

    def _make_room(self, size: int) -> None:
        """The ledger only ever overcounts (after a kill, say), and each eviction counts afresh."""
        with open(os.open(os.path.join(self._folder, "used"), os.O_RDWR | os.O_CREAT, 0o666), "r+b") as ledger:
            text = ledger.read().strip()
            used = int(text) if text.isdigit() else self._evict(self._size)
            if used + size > self._size:
                used = self._evict(self._size - max(size, self._size // 10))
            ledger.seek(0)
            ledger.write(b"%20d" % (used + size))

    def _evict(self, keep: int) -> int:
        files = []
        for entry in os.scandir(self._folder):
            if _OWN.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= keep:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used


def _touch(path: str) -> None:
    now = time.time_ns()  # the kernel's own stamps are too coarse to order by
    os.utime(path, ns=(now, now))


class CachedDownload:
    """Reads like a `Download`, a page at a time through the cache."""

    def __init__(self, storage: Storage, cache: DiskCache, url: str, start: int, size: int, version: str) -> None:
        self._storage = storage
        self._cache = cache
        self._url = url
        self._size = size
        self._version = version
        self._position = start
        self._download: Download | None = None
        self._page = (-1, b"")

    def _load(self, start: int) -> bytes:
        key = (self._url, self._size, self._version, start)
        if (data := self._cache.get(key)) is not None:
            self._storage.counts["cache_hits"] += 1
            self.close()
            return data
        self._storage.counts["cache_misses"] += 1
        if not self._download:
            self._download = self._storage.open(self._url, start, None, self._size, self._version)
        data = self._download.read(_PAGE)
        self._cache.put(key, data)
        return data

    def read(self, count: int) -> bytes:
        parts = []
        while count > 0 and self._position < self._size:
            start = self._position - self._position % _PAGE
            if self._page[0] != start:
                self._page = start, self._load(start)
            parts.append(self._page[1][self._position - start :][:count])
            self._position += len(parts[-1])
            count -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        if self._download:
            self._download.close()
            self._download = None
