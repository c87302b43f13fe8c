"""What flows from node to node: a run of items, and for each where it came from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardflow.batches import columns
from shardflow.batches.columns import Column
from shardflow.deferred import Deferred
from shardflow.errors import Failure
from shardflow.fields.base import Empty

Address = Any  # graph/addresses.py has its forms
Provenance = tuple[str, str, int | None]  # the shard, key and offset of an item's first sample

_ITEM_OVERHEAD = 512  # for objects of its own, its address and its provenance


class Item(NamedTuple):
    """One item of a chunk, for the stages that handle them one by one."""

    value: Any
    address: Address
    seed: int
    provenance: Provenance
    size: int  # about how many bytes it holds

    @property
    def key(self) -> str:
        return self.provenance[1]


@dataclass
class Chunk:
    """Consecutive items. Where one chunk ends and the next begins depends on timing, so it never changes a result."""

    items: Column
    addresses: Sequence[Address]
    seeds: np.ndarray
    provenances: list[Provenance] | Deferred
    size: int  # about how many bytes the items hold
    failures: dict[int, Failure] = field(default_factory=dict)  # set only by a source
    known_keys: Deferred | None = None  # a source's shortcut to those in `provenances`

    def __len__(self) -> int:
        return len(self.addresses)

    def select(self, chosen: slice | list[int]) -> "Chunk":
        """Some of the items."""
        chunk = self.with_items(columns.select(self.items, chosen), 0, chosen)
        chunk.size = self.size * len(chunk) // len(self)
        if self.failures:
            places = range(len(self))[chosen] if isinstance(chosen, slice) else chosen
            chunk.failures = {new: self.failures[old] for new, old in enumerate(places) if old in self.failures}
        return chunk

    def pick(self, places: np.ndarray) -> "Chunk":
        """As `select`, but values and keys that have not been made yet stay so."""
        addresses: Any = self.addresses
        chosen = places.tolist() if self.failures else []
        provenances: Any = columns.pick(self.provenances, places)
        keys: Any = self.known_keys and columns.pick(self.known_keys, places)
        return Chunk(
            columns.pick(self.items, places),
            columns.pick(addresses, places),  # type: ignore[arg-type]
            self.seeds[places],
            provenances,
            self.size * len(places) // len(self),
            {new: self.failures[old] for new, old in enumerate(chosen) if old in self.failures},
            keys,
        )

    def with_items(self, items: Column, size: int, chosen: slice | list[int]) -> "Chunk":
        """What became of the chosen items."""
        addresses: Any = self.addresses
        provenances: Any = columns.select(self.provenances, chosen)
        return Chunk(items, columns.select(addresses, chosen), self.seeds[chosen], provenances, size)  # type: ignore[arg-type]

    def keys(self) -> Deferred:
        provenances = self.provenances
        return self.known_keys or Deferred(lambda: [provenance[1] for provenance in provenances], len(provenances))

    def split(self) -> list[Item]:
        sizes = itertools.repeat(_ITEM_OVERHEAD + self.size // len(self))
        return list(map(Item, columns.rows(self.items), self.addresses, self.seeds.tolist(), self.provenances, sizes))

    @staticmethod
    def of(items: Sequence[tuple[Any, Address, int, Provenance, int]]) -> "Chunk":
        values, addresses, seeds, provenances, sizes = map(list, zip(*items))
        return Chunk(values, addresses, np.array(seeds, np.uint64), provenances, sum(sizes))

    @staticmethod
    def of_addresses(addresses: Sequence[Address]) -> "Chunk":
        """With nothing else in it."""
        count = len(addresses)
        return Chunk([None] * count, addresses, np.zeros(count, np.uint64), [("", "", None)] * count, count)

    @staticmethod
    def join(chunks: Sequence["Chunk"], stored: bool = False, empty: Empty | None = None) -> "Chunk":
        """With `stored`, they come straight from a source, and what it has left unmade stays so."""
        if len(chunks) == 1:
            return chunks[0]
        addresses = _chained([chunk.addresses for chunk in chunks])
        starts = itertools.accumulate(map(len, chunks), initial=0)
        return Chunk(
            columns.concatenate([chunk.items for chunk in chunks], stored, empty),
            addresses if stored else addresses.values(),
            np.concatenate([chunk.seeds for chunk in chunks]),
            _chained([chunk.provenances for chunk in chunks]),
            sum(chunk.size for chunk in chunks),
            {start + i: failure for start, chunk in zip(starts, chunks) for i, failure in chunk.failures.items()},
            _chained([chunk.keys() for chunk in chunks]) if stored else None,
        )


def _chained(parts: list[Sequence[Any]]) -> Deferred:
    return Deferred(lambda: list(itertools.chain.from_iterable(parts)), sum(map(len, parts)))
