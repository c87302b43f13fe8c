"""Any file system that fsspec knows, through its own methods."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import fsspec

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.storage.backend import Body, File, Remote, Retry, Transient, describe
from shardflow.storage.transport.answers import Refusal, sort_refusal
from shardflow.storage.waiting import Watch

T = TypeVar("T")

_VERSIONS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "updated", "created")
_LISTED_VERSIONS = ("generation", "blob_id")  # a listing may spell the others differently from `info`


def refusal_behind(error: BaseException | None) -> Refusal | None:
    """The HTTP answer that a library's error, or its cause, stands for."""
    while error:
        response = getattr(error, "response", None)
        statuses = [
            getattr(response, "status_code", None),
            getattr(error, "status", None),
            getattr(error, "code", None),
        ]
        if "aiohttp.http_exceptions" in (type(error).__module__, type(error.__cause__).__module__):
            return None  # aiohttp gives a broken answer the status 400
        if status := next((each for each in statuses if isinstance(each, int) and 400 <= each < 600), None):
            headers = getattr(response, "headers", None) or {}
            return Refusal(status, {name.lower(): value for name, value in headers.items()})
        error = error.__cause__
    return None


class _Ranges(Body):
    """Makes a call for each read."""

    def __init__(self, fetch: Callable[[int, int], bytes], start: int, info: dict[str, Any]) -> None:
        self._fetch = fetch
        self._at = start
        self._end = info["size"]
        self.offset = start
        self.size = info["size"]
        self.version = next((str(info[name]) for name in _VERSIONS if info.get(name)), None)

    def read(self, count: int, watch: Watch) -> bytes:
        count = min(count, self._end - self._at)
        if count <= 0:
            return b""
        data = self._fetch(self._at, self._at + count)
        if len(data) > count:
            raise StorageError("the file system returned more than the range asked for")
        self._at += len(data)
        return data


class Generic(Remote):
    """The clouds' backends build on it, and leave to it what they cannot do faster."""

    access = "pass credentials in storage_options"
    commits_at_once = False  # an upload is never seen in part

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__()
        self._url = url
        self._options = {"use_listings_cache": False, **options}
        self._connect()

    def _connect(self) -> None:
        with self._translated():
            self._fs = fsspec.url_to_fs(self._url, **self._options)[0]

    def _sort_error(self, error: Exception) -> Exception:
        if refusal := refusal_behind(error):
            return sort_refusal(refusal, self.access, describe(error)[:300])
        if isinstance(error, FileNotFoundError):
            return NotFound("not found; check the URL")
        if isinstance(error, PermissionError):
            return Denied(f"access denied ({describe(error)}); {self.access}")
        if isinstance(error, (ImportError, ValueError, TypeError, NotImplementedError)):
            return StorageError(describe(error))
        return Transient(describe(error))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, Transient):
            raise
        except Exception as error:
            raise self._sort_error(error) from None

    def _call(self, call: Callable[[], T], watch: Watch) -> T:
        """For a library that may block for long, and that may be used from any thread."""
        with self._translated():
            return watch.in_thread(call)

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        fs = self._fs

        def fetch(low: int, high: int) -> bytes:
            with self._translated():
                return fs.cat_file(path, start=low, end=high)

        with self._translated():
            path = fs._strip_protocol(url)
            info = fs.info(path)
            if info["type"] == "directory":
                raise FileNotFoundError
            return _Ranges(fetch, start, info)

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        found = {}
        with contextlib.suppress(NotFound), self._translated():
            root = self._fs._strip_protocol(folder).rstrip("/") + "/"
            for path, info in self._fs.find(root, maxdepth=None if deep else 1, detail=True).items():
                if path.startswith(root + prefix):
                    version = next((str(info[name]) for name in _LISTED_VERSIONS if info.get(name)), None)
                    found[path[len(root) :]] = File(info["size"], version)
        return found

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        retry(lambda: self._put(path, url))

    def _put(self, path: str, url: str) -> None:
        fs = self._fs
        with self._translated():
            target = fs._strip_protocol(url)
            fs.makedirs(fs._parent(target), exist_ok=True)
            if self.commits_at_once:
                fs.put_file(path, target)
                return
            fs.put_file(path, target + ".partial")
            if fsspec.core.has_magic(target):  # `mv` would take it for a pattern
                fs.cp_file(target + ".partial", target)
                fs.rm_file(target + ".partial")
            else:
                fs.mv(target + ".partial", target)

    def delete(self, url: str, watch: Watch) -> None:
        with contextlib.suppress(NotFound), self._translated():
            self._fs.rm_file(self._fs._strip_protocol(url))
