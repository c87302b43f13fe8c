"""Lists of whole samples whose costs fill a budget."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardflow.batches.chunk import Chunk, Item
from shardflow.errors import SampleError
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Node
from shardflow.graph.segment import blame, name_of
from shardflow.graph.states import State
from shardflow.graph.step import Setting
from shardflow.stages.bucket import checked_cost
from shardflow.stages.holding import HoldingNode, HoldingStep

_PARTS = 1 << 16  # of a budget, since the counts behind `pack_fill` are integers


@dataclass(frozen=True)
class PackSamples(HoldingStep):
    """Fills each list out of the next `buffer` samples."""

    cost: Callable[[Any], float]
    budget: float
    buffer: int

    @property
    def capacity(self) -> int:
        return self.buffer

    def signature(self) -> str:
        return "pack_samples"  # its limits may change at a restart, as a batch size may

    def describe_settings(self) -> str:
        return f"pack_samples({self.budget}, buffer={self.buffer})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Filling(self, upstream, state, setting)

    def measure(self, item: Item) -> float:
        try:
            cost = checked_cost(self.cost(item.value))
        except Exception as error:
            blame(error, f"pack_samples({name_of(self.cost)})", item.key)
            raise
        if cost > self.budget:
            raise SampleError(
                f'{item.provenance[0]}: sample "{item.key}" costs {cost:g}, over the budget of {self.budget:g}; '
                "leave such samples out with filter or a view, or shorten them with map"
            )
        return cost


class _Filling(HoldingNode):
    """Each chunk that it gives is one list, still to be collated. It holds its samples by their age."""

    def __init__(self, step: PackSamples, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step
        self._counts = setting.counts
        self._costs: dict[int, float] = {}
        self._ages = itertools.count()

    def emit(self, allowance: Allowance) -> Chunk | None:
        """The oldest sample, so that none waits for ever, and then the costliest that still fit."""
        step = self._step
        costs = self._costs
        while len(costs) < step.buffer and (item := self.incoming.next()):
            age = next(self._ages)
            costs[age] = step.measure(item)
            self.held.hold(age, item)
        if not costs:
            return None
        oldest, *others = costs
        chosen = []
        total = 0.0
        for age in [oldest, *sorted(others, key=costs.__getitem__, reverse=True)]:
            if total + costs[age] <= step.budget:
                total += costs.pop(age)
                chosen.append(self.held.release(age))
        self._counts["pack_tokens"] += round(_PARTS * total / step.budget)
        self._counts["pack_slots"] += _PARTS
        return Chunk.of(chosen)
