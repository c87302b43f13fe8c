"""The one door to storage, and the one retry layer."""

import contextlib
import copy
import logging
import os
import random
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from shardflow.errors import Cancelled, ShardError, StorageError
from shardflow.limits import Limits, MiB, refusal
from shardflow.storage import urls
from shardflow.storage.backend import Backend, Body, Changed, File, Transient
from shardflow.storage.local import Local
from shardflow.storage.pipe import Pipe

T = TypeVar("T")
log = logging.getLogger("shardflow")

SCRATCH = "the scratch space (TMPDIR moves it)"  # names temporary files in errors
RETRY_DEADLINE = 300.0
# Until storage has answered once, a mistyped endpoint is likelier than an outage.
_FIRST_CONTACT_DEADLINE = 30.0
_LONGEST_STALL = 15.0
_SCHEMES = ("file", "pipe", "s3", "s3a", "http", "https")
_jitter = random.SystemRandom()


class Info(NamedTuple):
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
        self.stop = threading.Event()
        self.counts: Counter[str] = Counter()
        self._backends: dict[tuple[int, str], Backend] = {}
        self._versions: dict[str, str] = {}
        self._answered: set[str] = set()
        self._last_warning = [0.0]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "stop": None, "_backends": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, stop=threading.Event())

    def scoped(self, stop: threading.Event, counts: Counter[str]) -> "Storage":
        """The same clients, for one owner: its calls end when it sets `stop`, and add to its counts."""
        other = copy.copy(self)
        other.stop, other.counts, other._backends = stop, counts, self._backends
        return other

    def options_for(self, url: str) -> dict[str, Any]:
        """As in fsspec, options under a scheme's name, such as {"s3": {...}}, are for that scheme alone."""
        scheme = urls.scheme(url)
        scoped = {name: value for name, value in self.options.items() if name in (scheme, *_SCHEMES)}
        common = {name: value for name, value in self.options.items() if name not in scoped}
        return common | scoped.get(scheme, scoped.get({"s3a": "s3", "https": "http"}.get(scheme, ""), {}))

    def backend(self, url: str) -> Backend:
        scheme = urls.scheme(url)
        # A parent's clients stay in the table after a fork: collecting them would touch its sockets.
        key = os.getpid(), scheme if scheme in _SCHEMES else "/".join(url.split("/")[:3])
        if key not in self._backends:
            self._backends.setdefault(key, self._connect(scheme, url))
        return self._backends[key]

    def _connect(self, scheme: str, url: str) -> Backend:
        stall = min(_LONGEST_STALL, max(1.0, self.retry_deadline / 10))
        if scheme in ("file", "pipe"):
            return Local() if scheme == "file" else Pipe()
        # The clients are slow to import, and local work needs none of them.
        if scheme in ("s3", "s3a"):
            from shardflow.storage.s3 import S3

            return S3(self.options_for(url), stall)
        if scheme in ("http", "https"):
            from shardflow.storage.web import Web

            return Web(self.options_for(url), stall)
        from shardflow.storage.generic import Generic

        return Generic(url, self.options_for(url))

    def retry(self, url: str, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` through passing faults, with backoff, until the deadline."""
        started, pause = time.monotonic(), 0.05
        while True:
            if self.stop.is_set():
                raise Cancelled
            try:
                result = attempt()
                self._answered.add(urls.scheme(url))
                return result
            except StorageError as error:
                raise type(error)(f"{urls.redact(url)}: {_clean(error, url)}") from None
            except Changed:
                raise ShardError(
                    f"{urls.redact(url)}: the shard changed while it was in use; restore it, or open the shards anew"
                ) from None
            except Transient as error:
                cause = _clean(error, url)
            now = time.monotonic()
            answered = urls.scheme(url) in self._answered
            deadline = self.retry_deadline if answered else min(self.retry_deadline, _FIRST_CONTACT_DEADLINE)
            if now - started > deadline:
                fix = "retry_deadline= waits longer" if answered else "check the endpoint and the network"
                raise StorageError(f"{urls.redact(url)}: gave up after {now - started:.0f} s: {cause}; {fix}")
            self.counts["retries"] += 1
            if now - started > 2 and now - self._last_warning[0] > 20:
                self._last_warning[0] = now
                log.warning("%s: %s; retrying for up to %.0f s", urls.redact(url), cause, deadline)
            self.stop.wait(_jitter.uniform(pause / 2, pause))
            pause = min(pause * 2, 5.0, self.retry_deadline / 10)

    def open(
        self, url: str, start: int = 0, end: int | None = None, size: int | None = None, version: str | None = None
    ) -> "Download":
        """Read a shard. It must have the `size` and `version` given, and stay the version that was first seen."""
        if version:
            return Download(self, url, start, end, size, {url: version})
        # A local file may be touched or copied back between reads; its size and checksums guard it.
        return Download(self, url, start, end, size, {} if urls.scheme(url) == "file" else self._versions)

    def read_range(self, url: str, start: int, end: int, size: int | None = None) -> bytes:
        with self.open(url, start, end, size) as download:
            data = download.read(end - start)
        if len(data) != end - start:
            raise ShardError(f"{urls.redact(url)}: the shard ends at byte {start + len(data):,}, before byte {end:,}")
        return data

    def read_ranges(self, url: str, ranges: Sequence[tuple[int, int]], size: int | None = None) -> Sequence[bytes]:
        """A local file is opened once for all."""
        backend = self.backend(url)
        if isinstance(backend, Local) and (parts := self.retry(url, lambda: backend.read_ranges(url, ranges, size))):
            self.counts["requests"] += len(parts)
            self.counts["bytes_read"] += sum(map(len, parts))
            return parts
        return [self.read_range(url, start, end, size) for start, end in ranges]

    def read(self, url: str, limits: Limits) -> bytes:
        """A whole manifest or index."""
        with Download(self, url, 0, None, None, {}) as download:
            parts: list[bytes] = []
            while part := download.read(4 * MiB if parts else 1 << 16):
                parts.append(part)
                if (size := download.size or download.position) > limits.index:
                    raise ShardError(f"{urls.redact(url)}: " + refusal(limits, "index", f"it has {size:,} bytes"))
        return b"".join(parts)

    def info(self, url: str) -> Info:
        def attempt() -> Info:
            # A one-byte GET: a signed URL does not allow HEAD, and HEAD does not show whether ranges work.
            with contextlib.closing(self.backend(url).open(url, 0, 1, None, self.stop)) as body:
                if body.ranged:
                    body.read(2, self.stop)  # lets the connection be used again
                return Info(body.size, body.version, body.ranged)

        return self.retry(url, attempt)

    def files(self, folder: str, prefix: str = "", deep: bool = False) -> dict[str, File] | None:
        """The files whose path below `folder` starts with `prefix`. None where nothing can be listed."""
        return self.retry(folder, lambda: self.backend(folder).list(folder, prefix, deep, self.stop))

    def list(self, folder: str, prefix: str = "", deep: bool = False) -> dict[str, int] | None:
        """The sizes of `files`."""
        files = self.files(folder, prefix, deep)
        return None if files is None else {name: file.size or 0 for name, file in files.items()}

    def delete(self, url: str) -> None:
        self.retry(url, lambda: self.backend(url).delete(url, self.stop))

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
            self.retry(url, lambda: self.backend(url).put(path, url, self.stop))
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


def _clean(error: Exception, url: str) -> str:
    query = urls.split_query(url)[1]
    return re.sub(r"\s+", " ", urls.scrub(str(error).replace(query, "")))


class Download:
    """A byte range read in order. After a fault it goes on at the byte where it stopped."""

    def __init__(
        self, storage: Storage, url: str, start: int, end: int | None, size: int | None, versions: dict[str, str]
    ) -> None:
        self._storage, self._url, self._end, self._versions = storage, url, end, versions
        self.position, self.size = start, size
        self._body: Body | None = None
        self._at = 0  # the body's own position, which is behind where the range was ignored

    def __enter__(self) -> "Download":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._body:
            self._body.close()
            self._body = None

    def read(self, count: int) -> bytes:
        """Exactly `count` bytes, or fewer at the end."""
        parts = []
        while count > 0 and self.position != self._end and self.position != self.size:
            wanted = count if self._end is None else min(count, self._end - self.position)
            part = self._storage.retry(self._url, lambda: self._attempt(wanted))  # noqa: B023
            if not part:
                break
            parts.append(part)
            self.position += len(part)
            count -= len(part)
        return b"".join(parts)

    def _attempt(self, count: int) -> bytes:
        try:
            body = self._body or self._open()
            while self._at < self.position and self._pull(body, min(self.position - self._at, 4 * MiB)):
                pass
            data = self._pull(body, count) if self._at == self.position else b""
            if not data and self.size is not None and self._at < self.size:
                raise Transient(f"the data stopped at byte {self._at:,} of {self.size:,}")
            return data
        except BaseException:
            self.close()
            raise

    def _pull(self, body: Body, count: int) -> bytes:
        data = body.read(count, self._storage.stop)
        self._at += len(data)
        self._storage.counts["bytes_read"] += len(data)
        return data

    def _open(self) -> Body:
        storage, url = self._storage, self._url
        body = self._body = storage.backend(url).open(
            url, self.position, self._end, self._versions.get(url), storage.stop
        )
        storage.counts["requests"] += 1
        if body.version and self._versions.setdefault(url, body.version) != body.version:
            raise Changed
        if None not in (body.size, self.size) and body.size != self.size:
            raise ShardError(
                f"{urls.redact(url)}: the shard has {body.size:,} bytes where {self.size:,} were expected, so it was "
                "cut short or replaced; restore it, or run `shardflow index` again"
            )
        if body.offset > self.position:
            raise Transient(f"the server sent bytes from {body.offset:,} on, not from {self.position:,}")
        self._at, self.size = body.offset, body.size if body.size is not None else self.size
        return body
