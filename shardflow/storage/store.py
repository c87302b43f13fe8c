"""The one door to storage."""

import contextlib
import copy
import functools
import gzip
import io
import os
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from shardflow.errors import ShardError, StorageError
from shardflow.limits import Limits, MiB, refusal
from shardflow.storage import clients, urls
from shardflow.storage.backend import Backend, Body, File
from shardflow.storage.download import Download, Versions, open_hedged
from shardflow.storage.retrying import Retrier
from shardflow.storage.services.local import read_plainly
from shardflow.storage.waiting import Watch

T = TypeVar("T")

SCRATCH = "the scratch space (TMPDIR moves it)"  # names temporary files in errors
RETRY_DEADLINE = 300.0
_LONGEST_STALL = 15.0


class Info(NamedTuple):
    """What one request tells of an object."""

    size: int | None
    version: str | None
    ranged: bool


class Storage:
    """Reads and writes URLs. Safe to share among threads, to pickle, and to use after a fork."""

    def __init__(self, options: dict[str, Any] | None = None, retry_deadline: float = RETRY_DEADLINE) -> None:
        if not retry_deadline > 0:
            raise ValueError(f"retry_deadline must be a positive number of seconds, not {retry_deadline!r}")
        self.options = dict(options or {})
        self.retry_deadline = retry_deadline
        self._watch = Watch(threading.Event(), Counter())
        self._retrier = Retrier(retry_deadline)
        self._versions = Versions()
        # The shared backend is there so that it lives on. A parent's stay after a fork: collecting them would touch
        # its sockets.
        self._backends: dict[tuple[int, str], tuple[Backend, Backend]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_watch": None, "_backends": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _watch=Watch(threading.Event(), Counter()))

    @property
    def stop(self) -> threading.Event:
        return self._watch.stop

    @property
    def counts(self) -> Counter[str]:
        return self._watch.counts

    def scoped(self, stop: threading.Event, counts: Counter[str]) -> "Storage":
        """The same clients, for one owner: its calls end when it sets `stop`, and add to its counts."""
        other = copy.copy(self)
        other._watch = Watch(stop, counts)
        other._backends = self._backends
        return other

    def _backend(self, url: str) -> Backend:
        key = os.getpid(), clients.service(url)
        if key not in self._backends:
            stall = min(_LONGEST_STALL, max(1.0, self.retry_deadline / 10))
            shared = clients.backend_for(url, clients.options_for(self.options, url), stall)
            self._backends.setdefault(key, (shared.for_source(), shared))
        return self._backends[key][0]

    def _retry(self, url: str, attempt: Callable[[], T]) -> T:
        return self._retrier.run(url, attempt, self._watch, lambda: self._backend(url).pace(url))

    def _download(
        self,
        url: str,
        span: tuple[int, int | None],
        size: int | None,
        versions: Versions,
        version: str | None = None,
        any_replica: bool = False,
    ) -> Download:
        find_backend = functools.partial(self._backend, url)
        retry = functools.partial(self._retry, url)
        return Download(url, find_backend, retry, self._watch, span, size, versions, version, any_replica)

    def _versions_for(self, url: str) -> Versions:
        """A local file may be touched or copied back between reads; its size and checksums guard it."""
        return Versions() if urls.scheme(url) == "file" else self._versions

    def open(
        self, url: str, start: int = 0, end: int | None = None, size: int | None = None, version: str | None = None
    ) -> Download:
        """Read a shard. It must have the `size` and `version` given, and stay the version that was first seen."""
        return self._download(url, (start, end), size, self._versions_for(url), version)

    def has_varied(self, url: str) -> bool:
        """Whether a read with `any_replica` has met another version than the first."""
        return url in self._versions.varying

    def read_range(self, url: str, start: int, end: int, size: int | None = None, any_replica: bool = False) -> bytes:
        """`any_replica` is for a caller who has checksums, and who reads again without it if those fail."""
        return self.read_ranges(url, [(start, end)], size, any_replica)[0]

    def _download_range(self, url: str, start: int, end: int, size: int | None, any_replica: bool) -> bytes:
        with self._download(url, (start, end), size, self._versions_for(url), None, any_replica) as download:
            data = download.read(end - start)
        if len(data) != end - start:
            raise ShardError(f"{urls.redact(url)}: the shard ends at byte {start + len(data):,}, before byte {end:,}")
        return data

    def read_ranges(
        self, url: str, ranges: Sequence[tuple[int, int]], size: int | None = None, any_replica: bool = False
    ) -> Sequence[bytes]:
        """A local file is opened once for all."""
        self._watch.check()
        if size and urls.scheme(url) == "file" and (parts := read_plainly(url, ranges, size)):
            self.counts["requests"] += len(parts)
            self.counts["bytes_read"] += sum(map(len, parts))
            return parts
        return [self._download_range(url, start, end, size, any_replica) for start, end in ranges]

    def read(self, url: str, limits: Limits) -> bytes:
        """A whole manifest or index."""
        with self._download(url, (0, None), None, Versions()) as download:
            parts: list[bytes] = []
            while part := download.read(4 * MiB if parts else 1 << 16):
                parts.append(part)
                _check_size(url, download.size or download.position, limits)
        data = b"".join(parts)
        return _unpack(url, data, limits) if _is_gzip(download.encoding) else data

    def info(self, url: str) -> Info:
        return self.probe(url)[0]

    def probe(self, url: str) -> tuple[Info, bool]:
        """Also whether the object is served with Content-Encoding: gzip."""

        def open_body(watch: Watch) -> Body:
            # A one-byte GET: a signed URL does not allow HEAD, and HEAD does not show whether ranges work.
            return self._backend(url).open(url, 0, 1, None, watch)

        def attempt() -> tuple[Info, bool]:
            with contextlib.closing(open_hedged(self._backend(url), url, open_body, self._watch)) as body:
                if body.end == 1:
                    body.read(2, self._watch)  # lets the connection be used again
                return Info(body.size, body.version, body.ranged), _is_gzip(body.encoding)

        return self._retry(url, attempt)

    def files(self, folder: str, prefix: str = "", deep: bool = False) -> dict[str, File] | None:
        """The files whose path below `folder` starts with `prefix`. None where nothing can be listed."""
        return self._retry(folder, lambda: self._backend(folder).list(folder, prefix, deep, self._watch))

    def list(self, folder: str, prefix: str = "", deep: bool = False) -> dict[str, int] | None:
        """The sizes of `files`."""
        files = self.files(folder, prefix, deep)
        return None if files is None else {name: file.size or 0 for name, file in files.items()}

    def delete(self, url: str) -> None:
        self._retry(url, lambda: self._backend(url).delete(url, self._watch))

    def staging_path(self, url: str) -> str:
        """Where to build the local file that `publish` will move to `url`."""
        if urls.scheme(url) != "file":
            return os.path.join(tempfile.gettempdir(), f"shardflow-{os.urandom(8).hex()}.partial")
        folder, name = os.path.split(url)
        with as_storage_error(folder):
            os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, f".{name}.{os.urandom(4).hex()}.partial")

    def publish(self, path: str, url: str) -> None:
        try:
            backend = self._retry(url, lambda: self._backend(url))
            backend.put(path, url, self._watch, functools.partial(self._retry, url))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def write(self, url: str, data: bytes) -> None:
        path = self.staging_path(url)
        with as_storage_error(urls.redact(url)), open(path, "wb") as file:
            file.write(data)
        self.publish(path, url)


@contextlib.contextmanager
def as_storage_error(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{name}: {error.strerror or error}") from None


def _is_gzip(encoding: str | None) -> bool:
    return (encoding or "").lower() in ("gzip", "x-gzip")


def _check_size(url: str, size: int, limits: Limits) -> None:
    if size > limits.index:
        raise ShardError(f"{urls.redact(url)}: " + refusal(limits, "index", f"it has {size:,} bytes"))


def _unpack(url: str, data: bytes, limits: Limits) -> bytes:
    """A file that is stored with Content-Encoding: gzip."""
    parts = []
    size = 0
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while part := file.read(4 * MiB):
                parts.append(part)
                size += len(part)
                _check_size(url, size, limits)
    except (OSError, EOFError, zlib.error) as error:
        raise ShardError(f"{urls.redact(url)}: its Content-Encoding says gzip, but it is not ({error})") from None
    return b"".join(parts)
