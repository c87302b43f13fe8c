"""Grouping items into batches of one size, and laying out the children of items."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from shardflow.plan import hashing
from shardflow.stages.addresses import CHILD, Address
from shardflow.stages.chunk import Chunk, Item
from shardflow.stages.node import CHUNK, Count, Lost, Node, Reshaping, Setting, State, Step, Watch, restore


@dataclass(frozen=True)
class Batch(Step):
    size: int
    drop_last: bool
    counted = True

    def signature(self) -> str:
        return "batch"  # the size may change at a restart

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Batching(self, upstream, state["held"] if state else [])


class _Batching(Node):
    """Each chunk that it gives is one batch, still to be collated."""

    def __init__(self, step: Batch, upstream: Node, saved: list[Address]) -> None:
        self._step, self.upstream, self._saved = step, upstream, saved
        self._held: Chunk | None = None

    def pull(self, most: int) -> Chunk | None:
        if self._saved:
            self._held, self._saved = self.upstream.derive(self._saved), []
        parts, wanted = [], self._step.size
        while wanted and (chunk := self._held or self.upstream.pull(wanted)):
            self._held = None
            if len(chunk) > wanted:
                chunk, self._held = chunk.select(slice(wanted)), chunk.select(slice(wanted, None))
            parts.append(chunk)
            wanted -= len(chunk)
        return Chunk.join(parts) if parts and not (wanted and self._step.drop_last) else None

    def _addresses(self) -> list[Address]:
        return self._held.addresses if self._held else self._saved

    def state(self) -> list[State]:
        return [*self.upstream.state(), {"held": self._addresses()}]

    def left(self) -> Count:
        items = self.upstream.left()
        if items is None or items == math.inf:
            return items
        return (
            items + len(self._addresses()) + (0 if self._step.drop_last else self._step.size - 1)
        ) // self._step.size

    def skip(self, count: int) -> None:
        self.upstream.skip(count * self._step.size)

    def limit(self, count: int) -> None:
        self.upstream.limit(count * self._step.size)


@dataclass(frozen=True)
class Flatten(Step):
    name: str

    def signature(self) -> str:
        return self.name

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Flattening(self.name, upstream, state["held"] if state else [])


def _children(parent: Item, start: int, stop: int) -> Chunk:
    return Chunk(
        parent.value.values[start:stop],
        [[CHILD, parent.address, i] for i in range(start, stop)],
        hashing.keys(parent.seed, np.arange(start, stop)),
        [parent.origin] * (stop - start),
    )


class _Flattening(Reshaping):
    def __init__(self, name: str, upstream: Node, saved: list[list[Address]]) -> None:
        self.upstream, self._saved, self._watch = upstream, saved, Watch(upstream, name)
        self._parents: deque[tuple[Item, int]] = deque()  # each with its next child

    def pull(self, most: int) -> Chunk | None:
        parts: list[Chunk] = []
        while most and (self._parents or (not parts and self._refill())):
            parent, start = self._parents.popleft()
            stop = min(start + most, len(parent.value.values))
            if start >= stop:
                self._watch.dropped([parent.address])
                continue
            self._watch.passed()
            if stop < len(parent.value.values):
                self._parents.appendleft((parent, stop))
            parts.append(_children(parent, start, stop))
            most -= stop - start
        return Chunk.join(parts) if parts else None

    def _refill(self) -> bool:
        if self._saved:
            parents = restore(self.upstream, [address for address, _ in self._saved])
            self._parents += zip(parents, (start for _, start in self._saved))
            self._saved = []
        elif chunk := self.upstream.pull(CHUNK):
            self._parents += ((parent, 0) for parent in chunk.split())
        return bool(self._parents)

    def state(self) -> list[State]:
        return [
            *self.upstream.state(),
            {"held": self._saved or [[item.address, start] for item, start in self._parents]},
        ]

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        wanted: dict[str, list[int]] = {}
        for place, (_, parent, _) in enumerate(addresses):
            wanted.setdefault(repr(parent), []).append(place)
        groups, found = sorted(wanted.items()), {}
        for first in range(0, len(groups), CHUNK):  # a few parents at a time, since each may be large
            some = [places for _, places in groups[first : first + CHUNK]]
            for places, parent in zip(some, self.upstream.derive([addresses[p[0]][1] for p in some], trial).split()):
                for place in places:
                    if (number := addresses[place][2]) >= len(parent.value.values):
                        raise Lost.because(f'sample "{parent.origin[1]}" now gives fewer items')
                    found[place] = _children(parent, number, number + 1)
        return Chunk.join([found[place] for place in range(len(addresses))])

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [CHILD, self.upstream.stand_in(address[1], attempt), 0]
