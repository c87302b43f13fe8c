"""Grouping items into batches of one size, and the end of a chain. Both only cut and join chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardflow.batches.chunk import Address, Chunk
from shardflow.graph.addresses import unwrapped
from shardflow.graph.memory import Account, Allowance
from shardflow.graph.node import Count, Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.states import State, read_list
from shardflow.graph.step import Setting, Step
from shardflow.stages.readers import ChunkReader


class _CuttingStep(Step):
    """Holds only the rest of a chunk, which it saves under "held"."""

    counted = True

    def _inputs(self, outputs: Sequence[Address]) -> Sequence[Address]:
        return outputs

    def reshard(self, resharding: Resharding) -> tuple[State, Resharding]:
        held = resharding.dealt("held")
        remainders = [
            remainder.upstream(waiting=[*self._inputs(remainder.waiting), *read_list(remainder.own, "held")])
            for remainder in resharding.remainders
        ]
        waiting = [*self._inputs(resharding.waiting), *held]
        return {"held": held}, replace(resharding, remainders=remainders, waiting=waiting)


class _Cutting(Node):
    """Gives no more items than it is asked for."""

    def __init__(self, upstream: Node, state: State | None, setting: Setting, capacity: int = 1) -> None:
        self.upstream = upstream
        self._reader = ChunkReader(upstream, read_list(state, "held"), setting.ledger, capacity)

    def pull(self, allowance: Allowance) -> Chunk | None:
        return self._reader.read(allowance)

    def save(self) -> LazyState:
        pending = self._reader.pending()
        return lambda: {"held": pending.addresses()}

    def left(self) -> Count:
        items = self.upstream.left()
        return None if items is None else items + len(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.upstream.close()


class Tail(_CuttingStep):
    """The end of every chain. Whoever hands out only part of a chunk of it adds the rest to its state."""

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Cutting(upstream, state, setting)


@dataclass(frozen=True)
class Batch(_CuttingStep):
    """Groups `size` items. A segment that collates them comes next."""

    size: int
    drop_last: bool

    def signature(self) -> str:
        return "batch"  # the size may change at a restart

    def describe_settings(self) -> str:
        return f"batch({self.size}, drop_last={self.drop_last})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return Batching(self, upstream, state, setting)

    def _inputs(self, outputs: Sequence[Address]) -> Sequence[Address]:
        return [member for batch in outputs for member in unwrapped(batch)[1]]


class Batching(_Cutting):
    """Each chunk that it gives is one batch, whatever the allowance."""

    def __init__(self, step: Batch, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(upstream, state, setting, capacity=step.size)
        self.size = step.size
        self._drop_last = step.drop_last
        self._empty = setting.empty
        self._account = Account(setting.ledger)

    def pull(self, allowance: Allowance) -> Chunk | None:
        parts = []
        wanted = self.size
        while wanted and (chunk := self._reader.read(Allowance(wanted, allowance.size))):
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted:
                self._account.add(chunk.size)
        self._account.set(0)
        if not parts or (wanted and self._drop_last):
            return None
        return Chunk.join(parts, empty=self._empty)

    def left(self) -> Count:
        items = super().left()
        if items is None or items == math.inf:
            return items
        return (items + (0 if self._drop_last else self.size - 1)) // self.size

    def skip(self, count: int) -> None:
        self.upstream.skip(count * self.size)

    def limit(self, count: int) -> None:
        self.upstream.limit(count * self.size)
