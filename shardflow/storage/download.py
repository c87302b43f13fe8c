"""Reading a range of an object in order, through faults and stragglers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardflow.errors import ShardError
from shardflow.limits import MiB
from shardflow.storage import urls
from shardflow.storage.backend import Backend, Body, Changed, Retry, Transient
from shardflow.storage.hedging import Race
from shardflow.storage.waiting import Watch

_LARGEST_SKIP = 4 * MiB
_ASKS_FOR_A_REPLICA = 64  # of eight, all miss a certain one in 1 case of 5,000


class Versions:
    """The version in which each object was first seen, and the objects that were since seen in another."""

    def __init__(self) -> None:
        self.first: dict[str, str] = {}
        self.varying: set[str] = set()


@dataclass
class _Open:
    """A body, and its own position. That is behind the download's where the server ignored the range."""

    body: Body
    at: int


def open_hedged(backend: Backend, url: str, open_body: Callable[[Watch], Body], watch: Watch) -> Body:
    if not (pace := backend.pace(url)):
        return open_body(watch)
    race = Race(watch, pace, pace.answer_patience, open_body, lambda body: body.close())
    body = race.run(open_body)
    pace.note_answer(race.waited.seconds)
    return body


class Download:
    """After a fault it goes on at the byte where it stopped. It owns one open body at a time."""

    def __init__(
        self,
        url: str,
        find_backend: Callable[[], Backend],
        retry: Retry,
        watch: Watch,
        span: tuple[int, int | None],
        size: int | None,
        versions: Versions,
        version: str | None,
        any_replica: bool = False,
    ) -> None:
        """The object must have `size`, and `version` or else the one that `versions` first noted.

        With `any_replica`, a web server may give another, since the reader can tell whether the bytes are right.
        """
        self._url = url
        self._find_backend = find_backend
        self._retry = retry
        self._watch = watch
        self.position, self._end = span
        self.size = size
        self._versions = versions
        self._version = version or versions.first.get(url)
        self._any_replica = any_replica
        self.encoding: str | None = None
        self._open: _Open | None = None

    def __enter__(self) -> "Download":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._open:
            self._open.body.close()
            self._open = None

    def read(self, count: int) -> bytes:
        """Exactly `count` bytes, or fewer at the end."""
        parts = []
        while count > 0 and self.position != self._end and self.position != self.size:
            wanted = count if self._end is None else min(count, self._end - self.position)
            part = self._retry(functools.partial(self._attempt, wanted))
            if not part:
                break
            parts.append(part)
            self.position += len(part)
            count -= len(part)
        return b"".join(parts)

    def _attempt(self, count: int) -> bytes:
        try:
            if self._open and self._open.at == self._open.body.end:
                self.close()  # the server sent less than was asked for, as it may
            if not self._open:
                ask = functools.partial(self._ask, self.position)
                body = open_hedged(self._find_backend(), self._url, ask, self._watch)
                self._open = _Open(body, body.offset)
                self._accept(body, self.position)
            return self._read_hedged(self._open, count)
        except BaseException:
            self.close()
            raise

    def _read_hedged(self, current: _Open, count: int) -> bytes:
        pace = self._find_backend().pace(self._url)
        position = self.position
        if not pace or not current.body.ranged:
            return self._read(current, position, count, self._watch)[1]
        expected = count if self.size is None else min(count, self.size - position)
        patience = functools.partial(pace.bytes_patience, expected)
        hedge = functools.partial(self._read_anew, position, count)
        race: Race[Any] = Race(self._watch, pace, patience, hedge, lambda result: result[0].body.close())
        self._open, data = race.run(functools.partial(self._read, current, position, count))
        if self._open is not current:
            current.body.close()
        pace.note_bytes(len(data), race.waited.seconds, streamed=self._end is None)
        return data

    def _read_anew(self, position: int, count: int, watch: Watch) -> tuple[_Open, bytes]:
        """In a hedge's thread."""
        body = self._ask(position, watch)
        try:
            self._accept(body, position)
            return self._read(_Open(body, body.offset), position, count, watch)
        except BaseException:
            body.close()
            raise

    def _read(self, current: _Open, position: int, count: int, watch: Watch) -> tuple[_Open, bytes]:
        while current.at < position and _pull(current, min(position - current.at, _LARGEST_SKIP), watch):
            pass
        data = _pull(current, count, watch) if current.at == position else b""
        end = current.body.end if self.size is None else self.size
        if not data and end is not None and current.at < end:
            raise Transient(f"the data stopped at byte {current.at:,} of {end:,}")
        return current, data

    def _ask(self, position: int, watch: Watch) -> Body:
        """For the version that is wanted. A web server's replicas may each have an ETag of their own for equal bytes.

        Nothing tells those from a file that is being replaced, so it is asked until the right replica answers.
        """
        backend = self._find_backend()
        for _ in range(_ASKS_FOR_A_REPLICA if backend.has_replicas else 1):
            watch.counts["requests"] += 1
            body = backend.open(self._url, position, self._end, self._version, watch)
            if body.version:
                self._version = self._version or self._versions.first.setdefault(self._url, body.version)
            if body.version in (None, self._version):
                return body
            if backend.has_replicas and self._any_replica:
                self._versions.varying.add(self._url)
                return body
            body.close()  # unread, so its connection ends, and the next may reach another replica
        raise Changed

    def _accept(self, body: Body, position: int) -> None:
        if None not in (body.size, self.size) and body.size != self.size:
            raise ShardError(
                f"{urls.redact(self._url)}: the shard has {body.size:,} bytes where {self.size:,} were expected, so it "
                "was cut short or replaced; restore it, or run `shardflow index` again"
            )
        if body.offset > position:
            raise Transient(f"the server sent bytes from {body.offset:,} on, not from {position:,}")
        self.encoding = body.encoding
        if body.size is not None:
            self.size = body.size


def _pull(current: _Open, count: int, watch: Watch) -> bytes:
    data = current.body.read(count, watch)
    current.at += len(data)
    watch.counts["bytes_read"] += len(data)
    return data
