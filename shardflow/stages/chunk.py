"""What flows from node to node: a run of items, and for each where it came from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardflow.deferred import Deferred
from shardflow.errors import Failure
from shardflow.stages import columns
from shardflow.stages.addresses import Address
from shardflow.stages.columns import Column

Origin = tuple[str, str, int | None]  # the shard, key and offset of an item's first sample


class Item(NamedTuple):
    value: Any
    address: Address
    seed: int
    origin: Origin


@dataclass
class Chunk:
    """Where one chunk ends and the next begins depends on timing, so it must never change a result."""

    items: Column
    addresses: list[Address]
    seeds: np.ndarray
    origins: list[Origin] | Deferred
    failures: dict[int, Failure] = field(default_factory=dict)  # set only by a source
    known_keys: Deferred | None = None  # a source's shortcut to those in `origins`

    def __len__(self) -> int:
        return len(self.addresses)

    def select(self, chosen: slice | list[int], items: Column | None = None) -> "Chunk":
        """Some of the items, or with `items`, what became of them."""
        addresses: Any = columns.select(self.addresses, chosen)
        origins: Any = columns.select(self.origins, chosen)
        items = columns.select(self.items, chosen) if items is None else items
        chunk = Chunk(items, addresses, self.seeds[chosen], origins)
        if self.failures:
            places = range(len(self))[chosen] if isinstance(chosen, slice) else chosen
            chunk.failures = {new: self.failures[old] for new, old in enumerate(places) if old in self.failures}
        return chunk

    def keys(self) -> Deferred:
        origins = self.origins
        return self.known_keys or Deferred(lambda: [origin[1] for origin in origins], len(origins))

    def split(self) -> list[Item]:
        return list(map(Item, columns.rows(self.items), self.addresses, self.seeds.tolist(), self.origins))

    @staticmethod
    def of(items: Sequence[Item]) -> "Chunk":
        values, addresses, seeds, origins = map(list, zip(*items))
        return Chunk(values, addresses, np.array(seeds, np.uint64), origins)

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        origins = [chunk.origins for chunk in chunks]
        starts = itertools.accumulate(map(len, chunks), initial=0)
        return Chunk(
            columns.concatenate([chunk.items for chunk in chunks]),
            list(itertools.chain.from_iterable(chunk.addresses for chunk in chunks)),
            np.concatenate([chunk.seeds for chunk in chunks]),
            Deferred(lambda: list(itertools.chain.from_iterable(origins)), sum(map(len, origins))),
            {start + i: failure for start, chunk in zip(starts, chunks) for i, failure in chunk.failures.items()},
        )
