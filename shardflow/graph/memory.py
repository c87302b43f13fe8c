"""The memory budget: what a pull may bring, and a ledger of what each part holds."""

import logging
import threading
from typing import NamedTuple

from shardflow.limits import format_size

log = logging.getLogger("shardflow")

CHUNK = 256  # the most items in a chunk, unless a batch asks for more


class Allowance(NamedTuple):
    """What one pull should bring at most. One item is always allowed, whatever its size."""

    items: int
    size: int  # in bytes

    def fitting(self, item_size: int) -> int:
        """How many items of this size it allows."""
        return max(1, min(self.items, self.size // max(1, item_size)))


class Ledger:
    """The bytes that one loader holds, added up over the accounts of its parts."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.total = 0
        self.peak = 0
        self._buffered = 0
        self._warned = False
        self._lock = threading.Lock()

    def room(self) -> int:
        """What is left for reading ahead. Buffers are the user's choice, and take none of it."""
        return self.budget - (self.total - self._buffered)

    def change(self, account: "Account", size: int, relative: bool, close: bool = False) -> None:
        with self._lock:
            if account.closed:
                return
            account.closed = close
            difference = size if relative else size - account.size
            account.size += difference
            self.total += difference
            if self.total > self.peak:
                self.peak = self.total
            if account.buffer:
                self._buffered += difference
        if account.buffer and self._buffered > self.budget and not self._warned:
            self._warned = True
            log.warning(
                "%s and any other buffers hold more than the loader's memory=%s. They are sized in items, and come on "
                "top of it; make them smaller, or decode after them",
                account.buffer,
                format_size(self.budget),
            )


class Account:
    """What one part holds. `buffer` names the stage, where the user sized it in items."""

    __slots__ = ("_ledger", "buffer", "closed", "size")

    def __init__(self, ledger: Ledger, buffer: str = "") -> None:
        self._ledger = ledger
        self.buffer = buffer
        self.size = 0
        self.closed = False

    def set(self, size: int) -> None:
        if size != self.size:
            self._ledger.change(self, size, relative=False)

    def add(self, size: int) -> None:
        self._ledger.change(self, size, relative=True)

    def close(self) -> None:
        """Work that is still running in other threads then adds nothing."""
        self._ledger.change(self, 0, relative=False, close=True)
