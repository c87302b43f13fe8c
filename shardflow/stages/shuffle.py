"""A shuffle buffer, for items that the plan cannot reach because a stage has made them."""

from dataclasses import dataclass

import numpy as np

from shardflow.batches.chunk import Chunk
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Node
from shardflow.graph.states import State
from shardflow.graph.step import Setting
from shardflow.plan import hashing
from shardflow.stages.holding import HoldingNode, HoldingStep


@dataclass(frozen=True)
class Buffer(HoldingStep):
    """Holds `size` items, and gives out one of them at random for each that it takes in."""

    size: int
    counters = ("drawn",)

    @property
    def capacity(self) -> int:
        return self.size

    def signature(self) -> str:
        return f"shuffle({self.size})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Buffering(self, upstream, state, setting)


class _Buffering(HoldingNode):
    """Items are held under their place in the buffer, so filling it again in that order restores it."""

    def __init__(self, step: Buffer, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._size = step.size
        self._key = setting.key

    def emit(self, allowance: Allowance) -> Chunk | None:
        held = self.held
        count = len(held)
        first = self.counters["drawn"]
        room = allowance.size
        drawn = []
        for draw in hashing.keys(self._key, np.arange(first, first + allowance.items)).tolist():
            while count < self._size - 1 and (item := self.incoming.next()):
                held.hold(count, item)
                count += 1
            # The last of the buffer takes the place of the one that is drawn, so it need not be held on the way.
            last = self.incoming.next()
            if not last:
                if not count:
                    break
                count -= 1
                last = held.release(count)
            place = draw % (count + 1)
            drawn.append(held.exchange(place, last) if place < count else last)
            room -= drawn[-1].size
            if room < drawn[-1].size:
                break
        self.counters["drawn"] += len(drawn)
        return Chunk.of(drawn) if drawn else None
