"""Reading single samples, by position or by key."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardflow.archive.block import Block
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.deferred import cached
from shardflow.errors import SampleError, ShardflowError
from shardflow.limits import MiB
from shardflow.plan.order import block_samples

_INDEXED_SAMPLES = 16 << 20  # random access touches every shard, so more indexes are kept than for a lane


class Lookup:
    def __init__(self, shards: ShardSet) -> None:
        self._table, self._reader = shards.table, Reader(shards, indexed_samples=_INDEXED_SAMPLES)
        self._steps = block_samples(self._table.counts, self._table.sizes, MiB // 16)  # the cache's unit

    def _key_hashes(self, shard: int) -> np.ndarray:
        index = self._reader.index(shard)
        return np.fromiter(map(hash, index.keys(0, len(index))), np.int64, len(index))

    @cached
    def _by_key(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes of all keys, and their positions. Reads every index once, and keeps 16 bytes a sample."""
        with ThreadPoolExecutor(8, "shardflow-io") as pool:
            hashes = np.concatenate(
                [np.empty(0, np.int64), *pool.map(self._key_hashes, range(len(self._table.shards)))]
            )
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order

    def _locate(self, position: int) -> tuple[int, int]:
        shard = int(np.searchsorted(self._table.firsts, position, "right")) - 1
        return shard, position - int(self._table.firsts[shard])

    def positions(self, key: str) -> list[int]:
        hashes, order = self._by_key
        found = []
        for position in order[
            np.searchsorted(hashes, hash(key)) : np.searchsorted(hashes, hash(key), "right")
        ].tolist():
            shard, number = self._locate(position)
            if self._reader.index(shard).keys(number, number + 1)[0] == key:
                found.append(position)
        return found

    def position(self, which: int | str) -> int:
        if isinstance(which, int):
            if not -self._table.total <= which < self._table.total:
                raise IndexError(f"position {which} is outside the {self._table.total:,} samples")
            return which % self._table.total
        found = self.positions(which)
        if not found:
            raise KeyError(which)
        if len(found) > 1:
            raise ShardflowError(f'{len(found)} samples have the key "{which}"; ask by position: {found[:10]}')
        return found[0]

    def read(self, position: int) -> Block:
        shard, number = self._locate(position)
        block = self._reader.read(shard, number, number + 1, int(self._steps[shard]))
        if block.failures:
            raise SampleError(str(block.failures[0]))
        return block
