"""The base of stages that keep items for a while. It saves, restores, deals and weighs what they hold."""

import functools
import itertools
from collections.abc import Callable, ItemsView
from typing import Any, NamedTuple

from shardflow.batches.chunk import Chunk, Item
from shardflow.graph.memory import Account, Allowance
from shardflow.graph.node import Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import Journal, LazyState
from shardflow.graph.states import State, is_count, read_count, read_list
from shardflow.graph.step import Setting, Step
from shardflow.stages.readers import ItemReader, Pending


class HoldingStep(Step):
    """Its state has the addresses of its items under "held", and each of its `counters`."""

    counters: tuple[str, ...] = ()  # at another world size, each goes on from the largest

    def reshard(self, resharding: Resharding) -> tuple[State, Resharding]:
        counters = {name: resharding.largest(name) for name in self.counters}
        return {"held": resharding.dealt("held"), **counters}, resharding.upstream()


class Holdings:
    """A node's items, under keys of its choice. They are saved in the order of those keys."""

    def __init__(self) -> None:
        self._items: dict[Any, Item] = {}
        self.journal = Journal()
        self.size = 0

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Item:
        return self._items[key]

    def items(self) -> ItemsView[Any, Item]:
        return self._items.items()

    def hold(self, key: Any, item: Item) -> None:
        if key in self._items:
            raise KeyError(f"an item is held under {key!r} already, and would be lost")
        self._items[key] = item
        self.journal.set(key, item.address)
        self.size += item.size

    def exchange(self, key: Any, item: Item) -> Item:
        """Hold an item in the place of another, and give that."""
        old = self._items[key]
        self._items[key] = item
        self.journal.set(key, item.address)
        self.size += item.size - old.size
        return old

    def release(self, key: Any) -> Item:
        item = self._items.pop(key)
        self.journal.remove(key)
        self.size -= item.size
        return item


class HoldingNode(Node):
    """A subclass writes `emit`: it takes items from `incoming`, keeps them in `held`, and counts in `counters`.

    After a resume `held` is empty, and `incoming` first gives what it held, in the order of their keys. So taking
    those in again must rebuild what the node had, and whatever else it needs to know must be in `counters`.
    When `emit` returns, each item that it took must have been emitted, be in `held`, or be counted in `dropped`.
    """

    def __init__(self, step: HoldingStep, upstream: Node, state: State | None, setting: Setting) -> None:
        capacity = step.capacity
        self.upstream = upstream
        self.incoming = ItemReader(upstream, read_list(state, "held"), setting.ledger, setting.pull_bytes, capacity)
        self.held = Holdings()
        self.counters = {name: read_count(state, name) for name in step.counters}
        self.dropped = 0
        self._emitted = 0
        self._counter_names = set(step.counters)
        self._makes_items = type(self).derive is not Node.derive
        self._account = Account(setting.ledger, buffer=step.signature() if capacity > 1 else "")

    def emit(self, allowance: Allowance) -> Chunk | None:
        """As `Node.pull`."""
        raise NotImplementedError

    def pull(self, allowance: Allowance) -> Chunk | None:
        chunk = self.emit(allowance)
        self._emitted += len(chunk or ())
        self._check_nothing_is_lost()
        self.held.journal.compact()
        self.incoming.report()
        self._account.set(self.held.size)
        return chunk

    def _check_nothing_is_lost(self) -> None:
        """These mistakes would show only after a resume, and then in silence."""
        if self.counters.keys() != self._counter_names:
            raise RuntimeError(
                f"{type(self).__name__} counts {list(self.counters)}; name each in its step's `counters`"
            )
        if not self._makes_items and self.incoming.given != self._emitted + len(self.held) + self.dropped:
            raise RuntimeError(
                f"{type(self).__name__} has taken items that it has not emitted, held or counted in `dropped`; "
                "a node that makes new items of them needs its own `derive`, `knows`, `stand_in` and `locate`"
            )

    def save(self) -> LazyState:
        return functools.partial(_state, self.held.journal.mark(), self.incoming.pending(), self.counters.copy())

    def close(self) -> None:
        self._account.close()
        self.incoming.close()
        self.upstream.close()


def _state(held: Callable[[], dict[Any, Any]], pending: "Pending | _PendingWithUsed", counters: State) -> State:
    entries = held()
    return {"held": [entries[key] for key in sorted(entries)] + pending.addresses(), **counters}


class PiecewiseNode(HoldingNode):
    """For a node that gives out an item bit by bit. It saves `[address, used]` for each: how much is gone."""

    def __init__(self, step: HoldingStep, upstream: Node, state: State | None, setting: Setting) -> None:
        entries = read_list(state, "held")
        self._saved_used = [used for _, used in entries]
        if not all(map(is_count, self._saved_used)):
            raise ValueError("its places in held items are not counts")
        addresses = None if state is None else state | {"held": [address for address, _ in entries]}
        super().__init__(step, upstream, addresses, setting)
        self._taken_in = 0

    def take_in(self) -> tuple[int, Item, int] | None:
        """The next item, after a key under which to hold it, and before how much of it is gone."""
        item = self.incoming.next()
        if not item:
            return None
        key = self._taken_in
        self._taken_in += 1
        return key, item, self._saved_used[key] if key < len(self._saved_used) else 0

    def note_used(self, key: int, item: Item, used: int) -> None:
        """Call this for an item in `held`, after holding it and whenever more of it has gone."""
        self.held.journal.set(key, [item.address, used])

    def save(self) -> LazyState:
        pending = _PendingWithUsed(self.incoming.pending(), self._saved_used, self._taken_in)
        return functools.partial(_state, self.held.journal.mark(), pending, self.counters.copy())


class _PendingWithUsed(NamedTuple):
    """As `Pending`, with how much of each item is gone."""

    pending: Pending
    saved_used: list[int]
    taken_in: int

    def addresses(self) -> list[Any]:
        used = itertools.chain(self.saved_used[self.taken_in :], itertools.repeat(0))
        return list(map(list, zip(self.pending.addresses(), used)))
