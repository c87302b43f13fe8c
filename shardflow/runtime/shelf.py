"""A window's samples in their final order. Blocks are put in from any thread, and chunks are taken off the front."""

from collections.abc import Sequence

import numpy as np

from shardflow.archive.block import Block
from shardflow.errors import Failure
from shardflow.stages import columns
from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Chunk
from shardflow.stages.columns import Column


class Shelf:
    def __init__(self, seeds: np.ndarray) -> None:
        self._seeds, count = seeds, len(seeds)
        self._keys, self._shards, self._starts = (
            np.empty(count, object),
            np.empty(count, object),
            np.empty(count, np.int64),
        )
        self._columns: dict[str, np.ndarray] = {}
        self._layouts: dict[int, tuple[str, ...]] = {}
        self._failures: dict[int, Failure] = {}
        self._gaps = False
        self._names: list[str] | None = None

    def put(self, number: int, block: Block, picks: np.ndarray | None, slots: np.ndarray) -> None:
        """Put the samples `picks` of block `number`, or all of its samples, in `slots`."""

        def picked(values: Sequence[object]) -> object:
            array = np.fromiter(values, object, len(values))
            return array if picks is None else array[picks]

        self._keys[slots], self._shards[slots] = picked(block.keys), block.shard
        self._starts[slots] = block.starts if picks is None else np.asarray(block.starts)[picks]
        for name, column in block.columns.items():
            if name not in self._columns:
                self._columns.setdefault(name, np.empty(len(self._seeds), object))
            self._columns[name][slots] = picked(column)
        self._layouts[number] = tuple(block.columns)
        if block.gaps:
            self._gaps = True
        if block.failures:
            chosen = range(len(block)) if picks is None else picks.tolist()
            self._failures |= {
                slot: block.failures[i] for slot, i in zip(slots.tolist(), chosen) if i in block.failures
            }

    def take(self, start: int, addresses: list[Address]) -> Chunk:
        """Once all blocks are in. Each sample can be taken once, since its memory is let go."""
        if self._names is None:  # in the blocks' order, not in that of their arrival
            self._names = list(dict.fromkeys(name for _, names in sorted(self._layouts.items()) for name in names))
            self._gaps |= any(len(names) < len(self._names) for names in self._layouts.values())
        span = slice(start, start + len(addresses))
        keys, shards = self._keys[span].tolist(), self._shards[span].tolist()
        fields: dict[str, Column] = {"__key__": keys, "__url__": shards}
        for name in self._names:
            fields[name] = self._columns[name][span].tolist()
            self._columns[name][span] = None
        items: Column = columns.dicts(fields)
        if self._gaps:
            items = [{name: value for name, value in row.items() if value is not None} for row in columns.rows(items)]
        failures = {slot - start: failure for slot, failure in self._failures.items() if start <= slot < span.stop}
        return Chunk(
            items, addresses, self._seeds[span], list(zip(shards, keys, self._starts[span].tolist())), failures
        )
