"""A window's samples in their final order. Blocks are put in from any thread, and chunks are taken off the front.

Only the wanted fields are kept, and their memory is given back as they are taken, to make room for the next window.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardflow import native
from shardflow.archive.block import Block, Parts, Spans
from shardflow.archive.grouping import RESERVED
from shardflow.archive.slices import SPAN_BYTES, Slices
from shardflow.batches import columns
from shardflow.batches.chunk import Address, Chunk, Provenance
from shardflow.batches.columns import Column
from shardflow.deferred import Deferred, cached
from shardflow.errors import Failure
from shardflow.graph.memory import Account, Allowance

TIERS = 8  # equal runs of slots. Small values share a buffer for each block and tier, which is freed with its tier
_LARGE = 16 << 10  # from this mean size on, each value is an object of its own
_SLOT_BYTES = 64  # about what a seed, a size and a place take
_LABEL_BYTES = 96  # and a key, once it is made
_FIELD_BYTES = SPAN_BYTES + 8


def lengths(values: list[Any], gaps: bool) -> np.ndarray:
    """With `gaps`, some of the values may be None."""
    return np.fromiter(map(len, [value or b"" for value in values] if gaps else values), np.int64, len(values))


def fitting_cuts(sizes: np.ndarray, room: int) -> Iterator[tuple[int, int]]:
    """Cut slots of these sizes into runs that fit the room, or have one slot."""
    ends = np.append(0, sizes.cumsum())
    start = 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + room, "right")) - 1)
        yield start, stop
        start = stop


class _Field:
    """Small values are cut only when they are taken, so that they are made, decoded and freed in the CPU's cache."""

    def __init__(self, count: int, blocks: int, tiers: int) -> None:
        self._tiers = tiers
        self._buffers = [b""] * (blocks * tiers)
        self._spans = bytearray(b"\xff") * (count * SPAN_BYTES)  # -1 where the value is in `_ready`
        self._ready = np.empty(count, object)  # None where the sample lacks the field
        self._spread: list[int] = []  # how many values of each block are in buffers

    def put(self, number: int, block: Block, name: str, picks: np.ndarray | slice, slots: np.ndarray) -> np.ndarray:
        """Gives the number of bytes kept for each slot."""
        column = block.columns[name]
        if isinstance(column, Parts) and native.extension and isinstance(picks, slice):
            data, lows, highs = column.spans
            rows = np.stack([np.repeat(slots, np.diff(column.edges)), lows, highs], axis=1, dtype=np.int64)
            self._spread_out(number, data, rows, len(slots))
            return np.add.reduceat(highs - lows, column.edges[:-1])
        if not isinstance(column, Spans) or not native.extension:
            values = np.fromiter(block.column(name), object, len(block))[picks]
            self._ready[slots] = values
            return lengths(values.tolist(), block.gaps)
        rows = np.empty((len(slots), 3), np.int64)
        rows[:, 0] = slots
        rows[:, 1] = column.lows[picks]
        rows[:, 2] = column.highs[picks]
        sizes = rows[:, 2] - rows[:, 1]
        if block.gaps:
            rows = rows[rows[:, 1] >= 0]
        if len(column.data) >= _LARGE * len(block) and sizes.sum() >= _LARGE * len(rows):
            slots = rows[:, 0].copy()
            rows[:, 0] = 0
            kept = native.extension.cut([column.data], rows.tobytes())
            self._ready[slots] = np.fromiter(kept, object, len(kept))
        else:
            self._spread_out(number, column.data, rows, len(rows))
        return sizes

    def _spread_out(self, number: int, data: bytes, rows: np.ndarray, values: int) -> None:
        first = number * self._tiers
        kept = native.extension.spread(data, rows.tobytes(), self._spans, self._tiers, first)
        self._buffers[first : first + self._tiers] = kept
        self._spread.append(values)

    @cached
    def _all_spread(self) -> bool:
        return sum(self._spread) == len(self._ready)

    def take(self, slots: slice) -> list[Any] | Slices:
        spans = bytes(self._spans[slots.start * SPAN_BYTES : slots.stop * SPAN_BYTES])
        if self._all_spread:
            return Slices(self._buffers, spans)
        values = self._ready[slots].tolist()
        self._ready[slots] = None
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

    def __init__(self, count: int, blocks: int, account: Account) -> None:
        self._count = count
        self._account = account
        self._lock = threading.Lock()
        self.blocks: list[Any] = [None] * blocks  # each one's shard, keys, starts, picks and slots

    @cached
    def _table(self) -> np.ndarray:
        self._account.add(_LABEL_BYTES * self._count)
        table = np.empty((2, self._count), object)
        for shard, keys, _, picks, slots in self.blocks:
            table[0, slots] = shard
            table[1, slots] = np.fromiter(keys, object, len(keys))[picks]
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

    def provenances(self, slots: slice) -> list[Provenance]:
        return list(zip(self.shards(slots), self.keys(slots), self._starts[slots].tolist()))


class WindowBuffer:
    """Has a slot for each of `seeds`, filled from a known number of blocks. It reports to `account` what it holds."""

    def __init__(self, seeds: np.ndarray, blocks: int, account: Account) -> None:
        self.seeds = seeds
        self._account = account
        self._labels = _Labels(len(seeds), blocks, account)
        self._tiers = TIERS if blocks > 1 else 1
        self.freed = 0
        self._field_names: list[Sequence[str]] = [()] * blocks
        self._sizes = np.zeros(len(seeds) + 1, np.int64)  # a 0, and then each slot's
        self._fields: dict[str, _Field] = {}
        self._failures: dict[int, Failure] = {}
        self._gaps = False
        self.taken = 0

    def __len__(self) -> int:
        return len(self.seeds)

    def put(self, number: int, block: Block, picks: np.ndarray | None, slots: np.ndarray) -> None:
        """Put the samples `picks` of block `number`, or all of its samples, in `slots`."""
        chosen = slice(None) if picks is None else picks
        self._labels.blocks[number] = block.shard, block.keys, block.starts, chosen, slots
        self._field_names[number] = (*RESERVED, *block.columns)
        sizes: Any = _SLOT_BYTES + _FIELD_BYTES * len(block.columns)
        for name in list(block.columns):
            field = self._fields.get(name) or self._fields.setdefault(
                name, _Field(len(self), len(self._field_names), self._tiers)
            )
            sizes = sizes + field.put(number, block, name, chosen, slots)
        self._sizes[1:][slots] = sizes
        self._account.add(int(sizes.sum()) if block.columns else sizes * len(slots))
        if block.gaps:
            self._gaps = True
        if block.failures:
            pairs = zip(slots.tolist(), np.arange(len(block))[chosen].tolist())
            self._failures |= {slot: block.failures[i] for slot, i in pairs if i in block.failures}

    @property
    def share_held(self) -> float:
        return 1 - self.freed / self._tiers

    @cached
    def _ends(self) -> np.ndarray:
        """The running total of the sizes, once all blocks are in."""
        return self._sizes.cumsum(out=self._sizes)

    def _size_of(self, start: int, stop: int) -> int:
        return self._ends.item(stop) - self._ends.item(start)

    @property
    def size(self) -> int:
        """The bytes that it held when all blocks were in."""
        return self._size_of(0, len(self))

    def fitting(self, allowance: Allowance) -> int:
        """How many of the next samples the allowance admits."""
        stop = min(self.taken + allowance.items, len(self))
        if self._size_of(self.taken, stop) > allowance.size:
            stop = int(np.searchsorted(self._ends, self._ends[self.taken] + allowance.size, "right")) - 1
        return max(1, stop - self.taken)

    def _free_tier(self) -> None:
        for field in self._fields.values():
            field.free(self.freed)
        start, stop = (-(-tier * len(self) // self._tiers) for tier in (self.freed, self.freed + 1))
        self._account.add(-self._size_of(start, stop))
        self.freed += 1

    @cached
    def _block_numbers(self) -> np.ndarray | None:
        """Each slot's block; None if all samples have the same fields, in one order."""
        if not self._gaps and len(set(self._field_names)) == 1:
            return None
        numbers = np.empty(len(self), np.int64)
        for number, (*_, slots) in enumerate(self._labels.blocks):
            numbers[slots] = number
        return numbers

    def _samples(self, fields: dict[str, Column], slots: slice) -> Column:
        """Each has its fields in its own block's order, which does not depend on how the window was cut."""
        if self._block_numbers is None:
            return columns.dicts({name: fields[name] for name in self._field_names[0]})
        rows = columns.rows(columns.dicts(fields))
        return [
            {name: row[name] for name in self._field_names[number] if row[name] is not None}
            for row, number in zip(rows, self._block_numbers[slots].tolist())
        ]

    def take(self, addresses: Sequence[Address]) -> Chunk:
        """The next samples, one for each address. Only once all blocks are in."""
        count = len(addresses)
        slots = slice(self.taken, self.taken + count)
        self.taken = slots.stop
        keys = Deferred(functools.partial(self._labels.keys, slots), count)
        shards = Deferred(functools.partial(self._labels.shards, slots), count)
        provenances = Deferred(functools.partial(self._labels.provenances, slots), count)
        fields: dict[str, Column] = {name: field.take(slots) for name, field in self._fields.items()}
        while self.freed < slots.stop * self._tiers // len(self):
            self._free_tier()
        items = self._samples({"__key__": keys, "__url__": shards, **fields}, slots)
        failures = {slot - slots.start: bad for slot, bad in self._failures.items() if slots.start <= slot < slots.stop}
        size = self._size_of(slots.start, slots.stop)
        return Chunk(items, addresses, self.seeds[slots], provenances, size, failures, keys)
