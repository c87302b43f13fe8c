"""The second half of `flat_map` and `unbatch`: laying out the children that a segment has made of each item."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.graph.addresses import CHILD, first_sample, is_kind, member_alone, unwrapped
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Lost, Node
from shardflow.graph.states import State, is_count
from shardflow.graph.step import Form, Setting
from shardflow.plan import hashing
from shardflow.stages.drought import Drought
from shardflow.stages.holding import HoldingStep, PiecewiseNode


@dataclass(frozen=True)
class Flatten(HoldingStep):
    """`name` is the stage as the user wrote it."""

    name: str
    keeps_members: bool = False  # child n of a batch is its member n, since the user's code has had no hand in it

    def signature(self) -> str:
        return self.name

    def form_after(self, form: Form) -> Form:
        return min(form, Form.UNGROUPED)

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Flattening(self, upstream, state, setting)


def _children(parent: Item, start: int, stop: int) -> Chunk:
    values = parent.value.values
    return Chunk(
        values[start:stop],
        [[CHILD, parent.address, i] for i in range(start, stop)],
        hashing.keys(parent.seed, np.arange(start, stop)),
        [parent.provenance] * (stop - start),
        parent.size * (stop - start) // len(values),
    )


class _Flattening(PiecewiseNode):
    """Holds the one parent whose children have not all gone."""

    def __init__(self, step: Flatten, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._drought = Drought(step.name, setting)
        self._keeps_members = step.keeps_members
        self._pull_bytes = setting.pull_bytes
        self._unfinished: tuple[int, int] | None = None  # that parent's key and next child

    def _next_parent(self) -> tuple[int, Item, int] | None:
        if not self._unfinished:
            return self.take_in()
        key, start = self._unfinished
        self._unfinished = None
        return key, self.held.release(key), start

    def emit(self, allowance: Allowance) -> Chunk | None:
        parts: list[Chunk] = []
        wanted, room = allowance
        while wanted and room > 0 and not (parts and not self.incoming) and (found := self._next_parent()):
            key, parent, start = found
            count = len(parent.value.values)
            if start >= count:
                self._drought.dropped([parent.address])
                continue
            self._drought.end()
            stop = min(count, start + Allowance(wanted, room).fitting(parent.size // count))
            parts.append(_children(parent, start, stop))
            wanted -= stop - start
            room -= parts[-1].size
            if stop < count:
                self.held.hold(key, parent)
                self.note_used(key, parent, stop)
                self._unfinished = key, stop
                break
        return Chunk.join(parts) if parts else None

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        places_by_parent: dict[str, list[int]] = {}
        for place, (_, parent, _) in enumerate(addresses):
            places_by_parent.setdefault(repr(parent), []).append(place)
        groups = sorted(places_by_parent.values(), key=lambda places: first_sample(addresses[places[0]]))
        found = {}
        count = 1  # a few parents at a time, since each may be large
        while groups:
            some = groups[:count]
            del groups[:count]
            parents = self.upstream.derive([addresses[places[0]][1] for places in some], trial)
            count = max(1, self._pull_bytes * len(parents) // max(1, parents.size))
            for places, parent in zip(some, parents.split()):
                for place in places:
                    number = addresses[place][2]
                    if number >= len(parent.value.values):
                        raise Lost.because(f'sample "{parent.key}" now gives fewer items')
                    found[place] = _children(parent, number, number + 1)
        return Chunk.join([found[place] for place in range(len(addresses))])

    def knows(self, address: Address) -> bool:
        return is_kind(address, CHILD, 3) and is_count(address[2]) and self.upstream.knows(address[1])

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        """A child may come from any sample of its parent. Where those are several, only its first child lists them."""
        parents = [
            member_alone(parent, number) if self._keeps_members else unwrapped(parent)
            for _, parent, number in addresses
        ]
        found = self.upstream.locate(parents)
        listed = set()
        for place, name in enumerate(map(repr, parents)):
            if name in listed and len(found[place]) > 1:
                found[place] = []
            listed.add(name)
        return found

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [CHILD, self.upstream.stand_in(address[1], attempt), 0]
