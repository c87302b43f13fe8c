"""Batches of items that are alike: of similar cost under a budget, or with the same key."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardflow.batches.chunk import Chunk, Item
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Node
from shardflow.graph.segment import blame, name_of
from shardflow.graph.states import State
from shardflow.graph.step import Setting
from shardflow.stages.holding import HoldingNode, HoldingStep

# Costs within this ratio of each other share a bucket, which bounds a batch's padding.
_SPREAD = 2**0.25


def checked_cost(value: Any) -> float:
    cost = float(value)
    if not 0 <= cost < math.inf:
        raise ValueError(f"a cost must be a finite number that is not negative, not {cost}")
    return cost


@dataclass(frozen=True)
class Bucket(HoldingStep):
    """Sorts items into buckets by key and cost, and gives out each bucket once it is full."""

    cost: Callable[[Any], float] | None
    key: Callable[[Any], Any] | None
    budget: float | None
    size: int | None
    buffer: int
    drop_last: bool

    @property
    def capacity(self) -> int:
        return self.buffer

    def signature(self) -> str:
        return "bucket"  # its limits may change at a restart, as a batch size may

    def describe_settings(self) -> str:
        return f"bucket({self.budget}, size={self.size}, buffer={self.buffer}, drop_last={self.drop_last})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Bucketing(self, upstream, state, setting)

    def measure(self, item: Item) -> tuple[Any, float]:
        """The item's bucket and cost."""
        try:
            cost = checked_cost(self.cost(item.value)) if self.cost else 1.0
            key: Any = self.key(item.value) if self.key else None
            label = key.tolist() if hasattr(key, "tolist") else key, cost and round(math.log(cost, _SPREAD)) + 0.5
            hash(label)
        except Exception as error:
            blame(error, f"bucket({name_of(self.cost or self.key)})", item.key)
            raise
        return label, cost

    def fits(self, count: int, longest: float) -> bool:
        """A padded batch costs its size times its costliest item. One item always fits."""
        return count == 1 or (count <= (self.size or count) and count * longest <= (self.budget or math.inf))


@dataclass(slots=True)
class _OpenBucket:
    """A bucket that is not yet full. Its items are held under its number and their place in it."""

    number: int
    count: int = 0
    longest: float = 0.0


class _Bucketing(HoldingNode):
    """Each chunk that it gives is one batch, still to be collated.

    Items are saved bucket by bucket, and no bucket is full, so adding them again rebuilds the buckets.
    """

    def __init__(self, step: Bucket, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step
        self._buckets: dict[Any, _OpenBucket] = {}
        self._numbers = itertools.count()

    def _release(self, label: Any) -> Chunk:
        bucket = self._buckets.pop(label)
        return Chunk.of([self.held.release((bucket.number, place)) for place in range(bucket.count)])

    def emit(self, allowance: Allowance) -> Chunk | None:
        step = self._step
        while item := self.incoming.next():
            label, cost = step.measure(item)
            if label not in self._buckets:
                self._buckets[label] = _OpenBucket(next(self._numbers))
            bucket = self._buckets[label]
            longest = max(bucket.longest, cost)
            if not step.fits(bucket.count + 1, longest):
                self.incoming.put_back(item)
                return self._release(label)
            self.held.hold((bucket.number, bucket.count), item)
            bucket.count += 1
            bucket.longest = longest
            if not step.fits(bucket.count + 1, longest):
                return self._release(label)
            if len(self.held) >= step.buffer:
                return self._release(max(self._buckets, key=lambda label: self._buckets[label].count))
        if self._buckets and not step.drop_last:
            return self._release(next(iter(self._buckets)))
        return None
