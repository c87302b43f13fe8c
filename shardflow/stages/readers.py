"""Taking items from the node before. What was pulled but not yet taken is part of the reading node's state."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.graph.memory import CHUNK, Account, Allowance, Ledger
from shardflow.graph.node import Node


class Pending(NamedTuple):
    """The items that were waiting in a reader at some moment."""

    pulled: Sequence[Address]
    taken: int
    saved: list[Address]
    restored: int

    def addresses(self) -> list[Address]:
        return [*self.pulled[self.taken :], *self.saved[self.restored :]]


class _Reader:
    """Gives the items of a saved state first, made again a few at a time, and then the upstream's."""

    def __init__(self, upstream: Node, saved: list[Address], ledger: Ledger, capacity: int) -> None:
        """`capacity` is how many items the node holds anyway, and so may get back at once."""
        if not all(map(upstream.knows, saved)):
            raise ValueError("it holds items that are not this pipeline's")
        self._upstream = upstream
        self._saved = saved
        self._restored = 0
        self._capacity = capacity
        self._item_size: int | None = None
        self._account = Account(ledger)

    def _next_chunk(self, allowance: Allowance) -> Chunk | None:
        if self._restored == len(self._saved):
            return self._upstream.pull(allowance)
        count = self._capacity
        if self._item_size is not None:
            count = max(count, Allowance(CHUNK, allowance.size).fitting(self._item_size))
        chunk = self._upstream.derive(self._saved[self._restored : self._restored + count])
        self._restored += len(chunk)
        self._item_size = chunk.size // len(chunk)
        return chunk

    def close(self) -> None:
        self._account.close()


class ChunkReader(_Reader):
    """Cuts chunks so that none has more items than were asked for."""

    _rest: Chunk | None = None

    def __len__(self) -> int:
        return len(self._rest or ()) + len(self._saved) - self._restored

    def read(self, allowance: Allowance) -> Chunk | None:
        chunk = self._rest or self._next_chunk(allowance)
        self._rest = None
        if chunk and len(chunk) > allowance.items:
            self._rest = chunk.select(slice(allowance.items, None))
            chunk = chunk.select(slice(allowance.items))
        self._account.set(self._rest.size if self._rest else 0)
        return chunk

    def pending(self) -> Pending:
        pulled = self._rest.addresses if self._rest else ()
        return Pending(pulled, 0, self._saved, self._restored)


class ItemReader(_Reader):
    """Gives items one by one."""

    def __init__(self, upstream: Node, saved: list[Address], ledger: Ledger, pull_bytes: int, capacity: int) -> None:
        super().__init__(upstream, saved, ledger, capacity)
        self._allowance = Allowance(CHUNK, pull_bytes)
        self._items: deque[Item] = deque()
        self._addresses: Sequence[Address] = ()
        self._received = 0
        self.pulls = 0  # the upstream's state changes only with this

    def __len__(self) -> int:
        """How many items it can give without a pull."""
        return len(self._items)

    def next(self) -> Item | None:
        """None at the end, and from then on."""
        if not self._items:
            self._account.set(0)
            self.pulls += 1
            chunk = self._next_chunk(self._allowance)
            if not chunk:
                return None
            self._items += chunk.split()
            self._received += len(chunk)
            self._addresses = chunk.addresses
        return self._items.popleft()

    @property
    def given(self) -> int:
        return self._received - len(self._items)

    def put_back(self, item: Item) -> None:
        """Undo the last `next`."""
        self._items.appendleft(item)

    def report(self) -> None:
        """Tell the ledger what is waiting. Doing so for each item would cost too much."""
        self._account.set(len(self._items) * self._items[0].size if self._items else 0)

    def pending(self) -> Pending:
        taken = len(self._addresses) - len(self._items)
        return Pending(self._addresses, taken, self._saved, self._restored)
