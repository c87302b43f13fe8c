"""What one kind of storage provides. A backend makes a single attempt; `Storage` does the retrying."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from shardflow.errors import Cancelled, StorageError

T = TypeVar("T")


class Transient(Exception):
    """A failure that another attempt may not meet."""


class Changed(Exception):
    """The object is no longer the version that was asked for."""


class File(NamedTuple):
    """What a listing says of a file. `version` is what a `Body` of it would have, where the listing tells."""

    size: int | None  # None for a link to nothing
    version: str | None = None


class Body:
    """An open read. `offset` is where it really starts: 0 where the server ignored the range."""

    offset: int = 0
    size: int | None = None  # of the whole object
    version: str | None = None
    ranged: bool = True

    def read(self, count: int, stop: threading.Event) -> bytes:
        """Up to `count` bytes; none only at the end."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Backend:
    """Errors raised here give the cause and the fix; `Storage` adds the URL."""

    def open(self, url: str, start: int, end: int | None, version: str | None, stop: threading.Event) -> Body:
        raise NotImplementedError

    def list(self, folder: str, prefix: str, deep: bool, stop: threading.Event) -> dict[str, File] | None:
        """The files whose path below `folder` starts with `prefix`. None where nothing can be listed."""
        return None

    def put(self, path: str, url: str, stop: threading.Event) -> None:
        """Make the local file appear at `url`, whole or not at all."""
        raise StorageError("this kind of URL cannot be written to")

    def delete(self, url: str, stop: threading.Event) -> None:
        raise StorageError("this kind of URL cannot be written to")


def wait(future: "concurrent.futures.Future[T]", stop: threading.Event) -> T:
    """The future's result, unless `stop` is set first."""
    while True:
        try:
            future.exception(0.05)
        except concurrent.futures.TimeoutError:
            if not stop.is_set():
                continue
            future.cancel()
        except concurrent.futures.CancelledError:
            pass
        else:
            return future.result()
        raise Cancelled


def run(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], stop: threading.Event) -> T:
    return wait(asyncio.run_coroutine_threadsafe(work, loop), stop)


class AsyncBody(Body):
    """An aiohttp response being received on fsspec's event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, response: Any) -> None:
        self._loop, self._response = loop, response

    async def _gather(self, count: int) -> list[bytes]:
        content, parts = self._response.content, []
        try:
            while count and (part := await content.read(count)):
                parts.append(part)
                count -= len(part)
        except Exception as error:
            # aiohttp raises a broken connection ahead of the bytes that it still holds. They are good, and without
            # them a link that always breaks early would never get anywhere. The error comes again at the next call.
            with contextlib.suppress(Exception):
                parts.append(content._read_nowait(count))
            if not any(parts):
                raise Transient(describe(error)) from None
        return parts

    def read(self, count: int, stop: threading.Event) -> bytes:
        return b"".join(run(self._loop, self._gather(count), stop))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.release)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def range_header(start: int, end: int | None) -> str:
    return f"bytes={start}-{'' if end is None else end - 1}"


def place(body: Body, content_range: str | None, content_length: int | None) -> None:
    """Note where a response starts and how large the object is."""
    if content_range:
        span, _, total = content_range.rpartition(" ")[2].partition("/")
        body.offset, body.size = int(span.partition("-")[0]), int(total) if total.isdigit() else None
    else:
        body.size, body.ranged = content_length, False


class Empty(Body):
    """What a range past the end of an object holds."""

    def __init__(self, size: int, version: str | None = None) -> None:
        self.offset, self.size, self.version = size, size, version

    def read(self, count: int, stop: threading.Event) -> bytes:
        return b""
