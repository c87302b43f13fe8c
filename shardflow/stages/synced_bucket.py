"""Buckets that all ranks draw alike, so that none waits for another's longer batch."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from shardflow.batches.chunk import Chunk
from shardflow.catalog.dataset import say_once
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Node
from shardflow.graph.states import State
from shardflow.graph.step import Setting
from shardflow.plan import hashing
from shardflow.stages.bucket import Bucket
from shardflow.stages.holding import HoldingNode

Waiting = deque[tuple[int, float]]  # each item's age and cost

_JUDGED_STEPS = 100
_NEAR = 3  # the drawn bucket and its neighbours


@dataclass(frozen=True)
class SyncedBucket(Bucket):
    """Keeps its buffer full. At each step, all ranks draw the same share of the way through their sorted buckets.

    Their buffers are samples of the same data, so that is the same bucket or a neighbour. Saved states pin this.
    """

    counters = ("steps",)

    def signature(self) -> str:
        return "bucket(sync)"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Drawing(self, upstream, state, setting)


class _Drawing(HoldingNode):
    """Each chunk that it gives is one batch, still to be collated. All follows from the items and their ages."""

    def __init__(self, step: SyncedBucket, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step
        self._key = setting.common_key
        self._buckets: dict[Any, Waiting] = {}
        self._ages = itertools.count()
        self._misses: deque[bool] = deque(maxlen=_JUDGED_STEPS)

    def _fill(self) -> bool:
        """False at the end of the input."""
        while len(self.held) < self._step.buffer:
            item = self.incoming.next()
            if not item:
                return False
            label, cost = self._step.measure(item)
            age = next(self._ages)
            self._buckets.setdefault(label, deque()).append((age, cost))
            self.held.hold(age, item)
        return True

    def _batch_size(self, waiting: Waiting) -> tuple[int, bool]:
        """How many of the oldest make a batch, and whether it is full."""
        longest = 0.0
        for count, (_, cost) in enumerate(waiting):
            longest = max(longest, cost)
            if not self._step.fits(count + 1, longest):
                return count, True
        return len(waiting), not self._step.fits(len(waiting) + 1, longest)

    def _batches_in(self, waiting: Waiting) -> float:
        step = self._step
        share_of_budget = min(1.0, waiting[0][1] / step.budget) if step.budget else 0.0
        return len(waiting) * max(share_of_budget, 1 / (step.size or math.inf))

    def _by_nearness(self) -> list[Any]:
        """All labels, starting with the one that is drawn."""
        labels = sorted(self._buckets, key=_place)
        edges = [0.0, *itertools.accumulate(self._batches_in(self._buckets[label]) for label in labels)]
        drawn = edges[-1] * hashing.key(self._key, self.counters["steps"]) / 2**64
        places = sorted(range(len(labels)), key=lambda place: max(edges[place] - drawn, drawn - edges[place + 1]))
        return [labels[place] for place in places]

    def _judge(self, is_miss: bool) -> None:
        self._misses.append(is_miss)
        if sum(self._misses) > _JUDGED_STEPS // 4:
            say_once(
                f"bucket(sync=True): with buffer={self._step.buffer}, the bucket that is drawn is often not full, so "
                "ranks still wait for each other; raise buffer"
            )

    def emit(self, allowance: Allowance) -> Chunk | None:
        has_more = self._fill()
        labels = self._by_nearness()
        label = next((label for label in labels if self._batch_size(self._buckets[label])[1]), None)
        if label is None:
            if not labels or (self._step.drop_last and not has_more):
                return None
            label = max(labels, key=lambda label: len(self._buckets[label])) if has_more else labels[0]
        if has_more:
            self._judge(label not in labels[:_NEAR])
        waiting = self._buckets[label]
        batch = [self.held.release(waiting.popleft()[0]) for _ in range(self._batch_size(waiting)[0])]
        if not waiting:
            del self._buckets[label]
        self.counters["steps"] += 1
        return Chunk.of(batch)


def _place(label: tuple[Any, float]) -> tuple[float, Any]:
    """The same order on every rank: by cost, and then by key."""
    key, level = label
    return level, _sortable(key)


def _sortable(key: Any) -> tuple[int, Any]:
    if isinstance(key, (int, float)):
        return 0, key
    if isinstance(key, tuple):
        return 1, tuple(map(_sortable, key))
    return 2, repr(sorted(map(repr, key)) if isinstance(key, frozenset) else key)
