"""Any other file system that fsspec knows."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import fsspec

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.storage.backend import Backend, Body, File, Transient, describe

_VERSIONS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "updated", "created")
_LISTED_VERSIONS = ("generation", "blob_id")  # a listing may spell the others differently from `info`


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFound("not found; check the URL") from None
    except PermissionError as error:
        raise Denied(f"access denied ({error}); pass credentials in storage_options") from None
    except (ImportError, ValueError, TypeError, NotImplementedError) as error:
        raise StorageError(describe(error)) from None
    except Exception as error:
        raise Transient(describe(error)) from None


class _Ranges(Body):
    def __init__(self, fs: Any, path: str, start: int, info: dict[str, Any]) -> None:
        self._fs, self._path, self._at, self._end = fs, path, start, info["size"]
        self.offset, self.size = start, info["size"]
        self.version = next((str(info[name]) for name in _VERSIONS if info.get(name)), None)

    def read(self, count: int, stop: threading.Event) -> bytes:
        count = min(count, self._end - self._at)
        if count <= 0:
            return b""
        with _translated():
            data = self._fs.cat_file(self._path, start=self._at, end=self._at + count)
        if len(data) > count:
            raise StorageError("the file system returned more than the range asked for")
        self._at += len(data)
        return data


class Generic(Backend):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        with _translated():
            self._fs = fsspec.url_to_fs(url, **{"use_listings_cache": False, **options})[0]

    def open(self, url: str, start: int, end: int | None, version: str | None, stop: threading.Event) -> Body:
        with _translated():
            path = self._fs._strip_protocol(url)
            info = self._fs.info(path)
            if info["type"] == "directory":
                raise FileNotFoundError
            return _Ranges(self._fs, path, start, info)

    def list(self, folder: str, prefix: str, deep: bool, stop: threading.Event) -> dict[str, File]:
        found = {}
        with contextlib.suppress(NotFound), _translated():
            root = self._fs._strip_protocol(folder).rstrip("/") + "/"
            for path, info in self._fs.find(root, maxdepth=None if deep else 1, detail=True).items():
                if path.startswith(root + prefix):
                    version = next((str(info[name]) for name in _LISTED_VERSIONS if info.get(name)), None)
                    found[path[len(root) :]] = File(info["size"], version)
        return found

    def put(self, path: str, url: str, stop: threading.Event) -> None:
        # Not every file system commits an upload at once, so it gets its name afterwards.
        with _translated():
            target = self._fs._strip_protocol(url)
            self._fs.makedirs(self._fs._parent(target), exist_ok=True)
            self._fs.put_file(path, target + ".partial")
            self._fs.mv(target + ".partial", target)

    def delete(self, url: str, stop: threading.Event) -> None:
        with contextlib.suppress(NotFound), _translated():
            self._fs.rm_file(self._fs._strip_protocol(url))
