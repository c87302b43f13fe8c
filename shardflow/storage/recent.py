"""Small things that backends keep, and renew: addresses for a while, and clients when credentials expire."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_KEPT = 4096  # far more shards than a loader has open
_RENEWAL_SECONDS = 1.0


class Addresses(Generic[T]):
    """Something for each URL, for so many seconds. Threads use it without a lock."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds = seconds
        self._kept: dict[str, tuple[T, float]] = {}

    def get(self, url: str) -> T | None:
        found = self._kept.get(url)
        return found[0] if found and time.monotonic() - found[1] < self._seconds else None

    def put(self, url: str, value: T) -> T:
        if len(self._kept) >= _MOST_KEPT:
            self._kept = dict(list(self._kept.copy().items())[_MOST_KEPT // 2 :])
        self._kept[url] = value, time.monotonic()
        return value

    def forget(self, url: str) -> None:
        self._kept.pop(url, None)


class Renewal:
    """All threads learn of an expiry at once, and one new client is enough for them."""

    def __init__(self) -> None:
        self._last = -math.inf
        self._lock = threading.Lock()

    def run(self, connect: Callable[[], None]) -> None:
        with self._lock:
            if time.monotonic() - self._last > _RENEWAL_SECONDS:
                self._last = time.monotonic()
                connect()
