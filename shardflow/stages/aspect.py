"""Giving each sample the number of its aspect bucket."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.fields.aspects import BUCKET, AspectBuckets
from shardflow.graph.addresses import CHILD, is_kind, unwrapped
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Node
from shardflow.graph.segment import blame
from shardflow.graph.states import State, is_count
from shardflow.graph.step import Setting
from shardflow.limits import Limits
from shardflow.stages.holding import HoldingNode, HoldingStep


def bucket_number(sample: Mapping[str, Any]) -> int:
    return sample[BUCKET]


@dataclass(frozen=True)
class ChooseSize(HoldingStep):
    """The number is part of the address, so that a bad sample's stand-in is decoded to the size of its batch."""

    buckets: AspectBuckets
    limits: Limits

    def signature(self) -> str:
        return f"aspects({self.buckets.sizes})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Choosing(self, upstream, state, setting)


def _numbered(item: Item, number: int) -> Item:
    return item._replace(value={**item.value, BUCKET: number}, address=[CHILD, item.address, number])


class _Choosing(HoldingNode):
    """Holds nothing itself."""

    def __init__(self, step: ChooseSize, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step

    def _number(self, item: Item) -> int:
        try:
            if not isinstance(item.value, Mapping):
                raise TypeError(f"it needs dicts, and not a {type(item.value).__name__}")
            return self._step.buckets.number_for(item.value, self._step.limits)
        except Exception as error:
            blame(error, "bucket(AspectBuckets)", item.key)
            raise

    def emit(self, allowance: Allowance) -> Chunk | None:
        item = self.incoming.next()
        return item and Chunk.of([_numbered(item, self._number(item))])

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        items = self.upstream.derive([parent for _, parent, _ in addresses], trial).split()
        return Chunk.of([_numbered(item, number) for item, (_, _, number) in zip(items, addresses)])

    def knows(self, address: Address) -> bool:
        is_size = is_kind(address, CHILD, 3) and is_count(address[2]) and address[2] < len(self._step.buckets.sizes)
        return is_size and self.upstream.knows(address[1])

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        return self.upstream.locate([unwrapped(parent) for _, parent, _ in addresses])

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [CHILD, self.upstream.stand_in(address[1], attempt), address[2]]
