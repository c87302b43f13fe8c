"""What one kind of storage provides. A backend makes a single attempt; `Storage` does the retrying."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardflow.errors import StorageError
from shardflow.storage import urls
from shardflow.storage.pace import Pace
from shardflow.storage.waiting import Watch

Retry = Callable[[Callable[[], Any]], Any]  # repeats one attempt through passing faults, and gives its result


class Transient(Exception):
    """A failure that another attempt may not meet."""


class Throttled(Transient):
    """The server asks for fewer requests, and with `seconds`, for none at all in that time."""

    def __init__(self, cause: str, seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.seconds = seconds


class Changed(Exception):
    """The object is no longer the version that was asked for."""


class File(NamedTuple):
    """What a listing says of a file. `version` is what a `Body` of it would have, where the listing tells."""

    size: int | None  # None for a link to nothing
    version: str | None = None


class Body:
    """An open read. `offset` is where it really starts: 0 where the server ignored the range."""

    offset: int = 0
    end: int | None = None  # where it stops, if the server said so; that may be short of what was asked for
    size: int | None = None  # of the whole object
    version: str | None = None
    ranged: bool = True
    encoding: str | None = None  # HTTP's Content-Encoding. Offsets and sizes count the encoded bytes

    def read(self, count: int, watch: Watch) -> bytes:
        """Up to `count` bytes; none only at the end."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class EmptyBody(Body):
    """What a range past the end of an object holds."""

    def __init__(self, size: int, version: str | None = None) -> None:
        self.offset = size
        self.size = size
        self.version = version

    def read(self, count: int, watch: Watch) -> bytes:
        return b""


class Backend:
    """Errors raised here give the cause and the fix, with no secret in them; `Storage` adds the URL."""

    has_replicas = False  # equal bytes may come under different versions

    def for_source(self) -> "Backend":
        """Sources share a backend. One that remembers what a new source must see afresh gives a copy."""
        return self

    def pace(self, url: str) -> Pace | None:
        """That of the server which holds `url`. None where a read is never asked for twice."""
        return None

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        raise NotImplementedError

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File] | None:
        """The files whose path below `folder` starts with `prefix`. None where nothing can be listed."""
        return None

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        """Make the local file appear at `url`, whole or not at all. Each step goes through `retry` by itself."""
        retry(_refuse_writing)

    def delete(self, url: str, watch: Watch) -> None:
        _refuse_writing()


class Remote(Backend):
    """A backend that keeps a pace for each host or bucket."""

    def __init__(self) -> None:
        self._paces: dict[str, Pace] = {}

    def pace(self, url: str) -> Pace:
        root = urls.root(url)
        return self._paces.get(root) or self._paces.setdefault(root, Pace())


def _refuse_writing() -> None:
    raise StorageError("this kind of URL cannot be written to")


def describe(error: BaseException) -> str:
    """A library's error, without the secrets that can be recognized in it."""
    return urls.scrub(f"{type(error).__name__}: {error}".removesuffix(": "))
