"""Batches of items that are alike: of similar cost under a budget, or with the same key."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardflow.stages.chunk import Chunk, Item
from shardflow.stages.inlet import Inlet
from shardflow.stages.node import Node, Reshaping, Setting, State, Step
from shardflow.stages.segment import blame, name_of

# Costs within this ratio of each other share a bucket, which bounds a batch's padding.
_SPREAD = 2**0.25


@dataclass(frozen=True)
class Bucket(Step):
    cost: Callable[[Any], float] | None
    key: Callable[[Any], Any] | None
    budget: float | None
    size: int | None
    buffer: int
    drop_last: bool

    def signature(self) -> str:
        return "bucket"  # its limits may change at a restart, as a batch size may

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Bucketing(self, upstream, state["held"] if state else [])

    def measure(self, item: Item) -> tuple[Any, float]:
        """The item's bucket and cost."""
        try:
            cost = float(self.cost(item.value)) if self.cost else 1.0
            if not 0 <= cost < math.inf:
                raise ValueError(f"a cost must be a finite number that is not negative, not {cost}")
            key: Any = self.key(item.value) if self.key else None
            label = key.tolist() if hasattr(key, "tolist") else key, cost and round(math.log(cost, _SPREAD)) + 0.5
            hash(label)
        except Exception as error:
            blame(error, f"bucket({name_of(self.cost or self.key)})", item.origin[1])
            raise
        return label, cost

    def fits(self, count: int, longest: float) -> bool:
        """A padded batch costs its size times its costliest item. One item always fits."""
        return count == 1 or (count <= (self.size or count) and count * longest <= (self.budget or math.inf))


class _Bucketing(Reshaping):
    """Each chunk that it gives is one batch, still to be collated."""

    def __init__(self, step: Bucket, upstream: Node, saved: list[Any]) -> None:
        self._step, self.upstream = step, upstream
        # Held items are saved bucket by bucket, and no bucket is full, so adding them again rebuilds the buckets.
        self._inlet = Inlet(upstream, saved)
        self._buckets: dict[Any, tuple[list[Item], float]] = {}
        self._count = 0

    def _release(self, label: Any) -> Chunk:
        items, _ = self._buckets.pop(label)
        self._count -= len(items)
        return Chunk.of(items)

    def pull(self, most: int) -> Chunk | None:
        step = self._step
        while item := self._inlet.next():
            label, cost = step.measure(item)
            items, longest = self._buckets.get(label, ([], 0.0))
            if items and not step.fits(len(items) + 1, max(longest, cost)):
                self._inlet.put_back(item)
                return self._release(label)
            items.append(item)
            self._buckets[label] = items, max(longest, cost)
            self._count += 1
            if not step.fits(len(items) + 1, max(longest, cost)):
                return self._release(label)
            if self._count >= step.buffer:
                return self._release(max(self._buckets, key=lambda label: len(self._buckets[label][0])))
        return self._release(next(iter(self._buckets))) if self._buckets and not step.drop_last else None

    def state(self) -> list[State]:
        held = [item.address for items, _ in self._buckets.values() for item in items]
        return [*self.upstream.state(), {"held": held + self._inlet.addresses()}]
