"""Reading single samples, by position or by key."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from shardflow.archive.block import Block
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.recent import Room
from shardflow.deferred import cached
from shardflow.errors import SampleError, ShardflowError
from shardflow.limits import MiB
from shardflow.plan.order import block_samples

_INDEXED_SAMPLES = 16 << 20  # random access touches every shard, so more indexes are kept than for a lane


class Found(NamedTuple):
    """One sample. Under a view its position is that of its first copy."""

    position: int
    shard: int
    row: int


class Lookup:
    """Positions are those of an unshuffled epoch 0."""

    def __init__(self, shards: ShardSet) -> None:
        self._fetcher = Fetcher(shards, room=Room(_INDEXED_SAMPLES))
        self._portions = shards.portions()
        self._starts = np.concatenate([[0], np.cumsum(self._portions.counts)])
        self._steps = block_samples(shards.table.counts, shards.table.sizes, MiB // 16)  # the cache's unit
        self.total = int(self._starts[-1])

    def _keys_of(self, portion: int) -> list[str]:
        shard, first, count, _ = (int(column[portion]) for column in self._portions)
        if not count:
            return []
        index = self._fetcher.index(shard)
        keys = index.keys(0, len(index)).values()
        return [keys[row] for row in self._fetcher.pick(shard, np.arange(first, first + count)).rows.tolist()]

    def keys(self) -> Iterator[str]:
        """One for each position."""
        for portion in range(len(self._portions.counts)):
            yield from self._keys_of(portion)

    def _key_hashes(self, portion: int) -> np.ndarray:
        return np.fromiter(map(hash, self._keys_of(portion)), np.int64)

    @cached
    def _by_key(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes of all keys, and their positions. Reads every index once, and keeps 16 bytes a sample."""
        with ThreadPoolExecutor(8, "shardflow-io") as pool:
            parts = pool.map(self._key_hashes, range(len(self._portions.counts)))
            hashes = np.concatenate([np.empty(0, np.int64), *parts])
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order

    def at(self, position: int) -> Found:
        if not -self.total <= position < self.total:
            raise IndexError(f"position {position} is outside the {self.total:,} samples")
        position %= self.total
        portion = int(np.searchsorted(self._starts, position, "right")) - 1
        shard = int(self._portions.shards[portion])
        place = self._portions.firsts[portion] + position - self._starts[portion]
        return Found(position, shard, int(self._fetcher.pick(shard, np.array([place])).rows[0]))

    def with_key(self, key: str) -> list[Found]:
        hashes, order = self._by_key
        alike = order[np.searchsorted(hashes, hash(key)) : np.searchsorted(hashes, hash(key), "right")]
        samples: dict[tuple[int, int], Found] = {}
        for found in map(self.at, alike.tolist()):
            if self._fetcher.index(found.shard).keys(found.row, found.row + 1)[0] == key:
                samples.setdefault((found.shard, found.row), found)
        return list(samples.values())

    def find(self, which: int | str) -> Found:
        if isinstance(which, int):
            return self.at(which)
        found = self.with_key(which)
        if not found:
            raise KeyError(which)
        if len(found) > 1:
            positions = [each.position for each in found[:10]]
            raise ShardflowError(f'{len(found)} samples have the key "{which}"; ask by position: {positions}')
        return found[0]

    def read(self, found: Found) -> Block:
        block, _ = self._fetcher.request(found.shard, np.array([found.row]), int(self._steps[found.shard])).read()
        if block.failures:
            raise SampleError(str(block.failures[0]))
        return block
