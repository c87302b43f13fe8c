"""A window's samples in their final order. Blocks are put in from any thread, and chunks are taken off the front.

Only the wanted fields are kept, and their memory is given back as they are taken, to make room for the next window.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardflow import native
from shardflow.archive.block import Block, Spans
from shardflow.archive.slices import SPAN_BYTES, Slices
from shardflow.deferred import Deferred, cached
from shardflow.errors import Failure
from shardflow.stages import columns
from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Chunk, Origin
from shardflow.stages.columns import Column

TIERS = 8  # equal runs of slots. Small values share a buffer for each block and tier, which is freed with its tier
_LARGE = 16 << 10  # from this mean size on, each value is an object of its own
_SLOT_BYTES = 64  # about what a seed, a key and a place take


class _Field:
    """Small values are cut only when they are taken, so that they are made, decoded and freed in the CPU's cache."""

    def __init__(self, count: int, blocks: int, tiers: int) -> None:
        self._tiers, self._buffers = tiers, [b""] * (blocks * tiers)
        self._spans = bytearray(b"\xff") * (count * SPAN_BYTES)  # -1 where the value is in `_ready`
        self._ready = np.empty(count, object)  # None where the sample lacks the field
        self._spread: list[int] = []  # how many values of each block are in buffers

    def put(self, number: int, block: Block, name: str, picks: np.ndarray | slice, slots: np.ndarray) -> int:
        """Gives the number of bytes kept."""
        column = block.columns[name]
        if not isinstance(column, Spans) or not native.extension:
            values = self._ready[slots] = np.fromiter(block.column(name), object, len(block))[picks]
            return sum(map(len, filter(None, values.tolist())))
        rows = np.empty((len(slots), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = slots, column.lows[picks], column.highs[picks]
        if block.gaps:
            rows = rows[rows[:, 1] >= 0]
        if len(column.data) >= _LARGE * len(block) and (rows[:, 2] - rows[:, 1]).sum() >= _LARGE * len(rows):
            slots, rows[:, 0] = rows[:, 0].copy(), 0
            kept = native.extension.cut([column.data], rows.tobytes())
            self._ready[slots] = np.fromiter(kept, object, len(kept))
        else:
            first = number * self._tiers
            kept = native.extension.spread(column.data, rows.tobytes(), self._spans, self._tiers, first)
            self._buffers[first : first + self._tiers] = kept
            self._spread.append(len(rows))
        return sum(map(len, kept))

    @cached
    def _all_spread(self) -> bool:
        return sum(self._spread) == len(self._ready)

    def take(self, slots: slice) -> list[Any] | Slices:
        spans = bytes(self._spans[slots.start * SPAN_BYTES : slots.stop * SPAN_BYTES])
        if self._all_spread:
            return Slices(self._buffers, spans)
        values, self._ready[slots] = self._ready[slots].tolist(), None
        if self._spread:
            rows = np.frombuffer(spans, np.int64).reshape(-1, 3)
            uncut = np.flatnonzero(rows[:, 0] >= 0)
            for i, value in zip(uncut.tolist(), Slices(self._buffers, rows[uncut].tobytes())):
                values[i] = value
        return values

    def free(self, tier: int) -> None:
        self._buffers = self._buffers.copy()  # chunks on their way keep the old list
        self._buffers[tier :: self._tiers] = [b""] * (len(self._buffers) // self._tiers)


class _Labels:
    """Where each slot's sample came from, worked out for the whole window once something asks."""

    def __init__(self, count: int, blocks: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self.blocks: list[Any] = [None] * blocks  # each one's shard, keys, starts, picks and slots

    @cached
    def _table(self) -> np.ndarray:
        table = np.empty((2, self._count), object)
        for shard, keys, _, picks, slots in self.blocks:
            table[0, slots], table[1, slots] = shard, np.fromiter(keys, object, len(keys))[picks]
        return table

    @cached
    def _starts(self) -> np.ndarray:
        table = np.empty(self._count, np.int64)
        for *_, starts, picks, slots in self.blocks:
            table[slots] = starts[picks]
        return table

    def shards(self, slots: slice) -> list[str]:
        with self._lock:  # or each thread that asks early would make the table
            return self._table[0, slots].tolist()

    def keys(self, slots: slice) -> list[str]:
        with self._lock:
            return self._table[1, slots].tolist()

    def origins(self, slots: slice) -> list[Origin]:
        return list(zip(self.shards(slots), self.keys(slots), self._starts[slots].tolist()))


class Shelf:
    def __init__(self, seeds: np.ndarray, blocks: int) -> None:
        self._seeds, self._labels = seeds, _Labels(len(seeds), blocks)
        self._tiers = TIERS if blocks > 1 else 1
        self._freed = 0
        self._layouts: list[Sequence[str]] = [()] * blocks
        self._sizes = [0] * blocks
        self._fields: dict[str, _Field] = {}
        self._failures: dict[int, Failure] = {}
        self._gaps = False
        self._names: list[str] | None = None

    def put(self, number: int, block: Block, picks: np.ndarray | None, slots: np.ndarray) -> None:
        """Put the samples `picks` of block `number`, or all of its samples, in `slots`."""
        chosen = slice(None) if picks is None else picks
        self._labels.blocks[number] = block.shard, block.keys, block.starts, chosen, slots
        self._layouts[number] = tuple(block.columns)
        for name in self._layouts[number]:
            field = self._fields.get(name) or self._fields.setdefault(
                name, _Field(len(self._seeds), len(self._sizes), self._tiers)
            )
            self._sizes[number] += field.put(number, block, name, chosen, slots)
        if block.gaps:
            self._gaps = True
        if block.failures:
            pairs = zip(slots.tolist(), np.arange(len(block))[chosen].tolist())
            self._failures |= {slot: block.failures[i] for slot, i in pairs if i in block.failures}

    @property
    def share_held(self) -> float:
        return 1 - self._freed / self._tiers

    def size(self) -> int:
        tables = len(self._seeds) * (_SLOT_BYTES + (SPAN_BYTES + 8) * len(self._fields))
        return tables + int(sum(self._sizes) * self.share_held)

    def take(self, start: int, addresses: list[Address]) -> Chunk:
        """Once all blocks are in, and from front to back."""
        if self._names is None:  # in the blocks' order, not in that of their arrival
            self._names = list(dict.fromkeys(name for names in self._layouts for name in names))
            self._gaps |= any(len(names) < len(self._names) for names in self._layouts)
        count, slots, labels = len(addresses), slice(start, start + len(addresses)), self._labels
        keys, shards, origins = (
            Deferred(functools.partial(make, slots), count) for make in (labels.keys, labels.shards, labels.origins)
        )
        fields: dict[str, Column] = {name: self._fields[name].take(slots) for name in self._names}
        while self._freed < slots.stop * self._tiers // len(self._seeds):
            for field in self._fields.values():
                field.free(self._freed)
            self._freed += 1
        items: Column = columns.dicts({"__key__": keys, "__url__": shards, **fields})
        if self._gaps:
            items = [{name: value for name, value in row.items() if value is not None} for row in columns.rows(items)]
        failures = {slot - start: failure for slot, failure in self._failures.items() if start <= slot < slots.stop}
        return Chunk(items, addresses, self._seeds[slots], origins, failures, keys)
