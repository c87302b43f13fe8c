"""Keeping what was loaded lately, for threads that want the same things."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

_OVERHEAD = 64  # each entry's objects, as a number of samples


class Room(NamedTuple):
    """How much to keep: values that describe this many samples, and in any case `fewest` of them."""

    samples: int
    fewest: int = 20  # more than the spans in a lane, so that a few giant shards do not evict each other


class Sized(Protocol):
    """Describes a number of samples, in `size_in_memory` bytes."""

    @property
    def size_in_memory(self) -> int: ...

    def __len__(self) -> int: ...


T = TypeVar("T", bound=Sized)


class Turns:
    """Threads that want the same bytes go one by one, so that only the first fetches them."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}

    @contextlib.contextmanager
    def __call__(self, key: Hashable) -> Iterator[None]:
        with self._locks.setdefault(key, threading.Lock()):
            try:
                yield
            finally:
                self._locks.pop(key, None)


class Recent(Generic[T]):
    """The values that were used last, as many as there is room for. Safe to share among threads."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._samples = 0
        self._lock = threading.Lock()
        self._turn = Turns()
        self.size_in_memory = 0

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        with self._turn(key):
            value = self._values.get(key)
            if value is None:
                value = load()
            with self._lock:
                if key not in self._values:
                    self._count(value, 1)
                self._values[key] = value
                self._values.move_to_end(key)
                while self._samples > self._room.samples and len(self._values) > self._room.fewest:
                    self._count(self._values.popitem(last=False)[1], -1)
            return value

    def _count(self, value: T, sign: int) -> None:
        self._samples += sign * (len(value) + _OVERHEAD)
        self.size_in_memory += sign * value.size_in_memory
