"""A window's samples in their final order. Blocks are put in from any thread, and chunks are taken off the front."""

import functools
from typing import Any

import numpy as np

from shardflow import native
from shardflow.archive.block import Block, Spans
from shardflow.errors import Failure
from shardflow.stages import columns
from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Chunk, Origin
from shardflow.stages.columns import Column, Deferred


def cut(buffers: list[bytes], spans: np.ndarray) -> list[bytes]:
    if native.extension:
        return native.extension.cut(buffers, spans.tobytes())
    return [buffers[number][low:high] for number, low, high in zip(*spans.T.tolist())]


class _Field:
    """Bytes are cut only when they are taken, so that they are made, decoded and freed while in the CPU's cache."""

    def __init__(self, count: int, blocks: int) -> None:
        self.buffers: list[bytes] = [b""] * blocks
        self.spans = np.full((count, 3), -1)  # block, low and high; or -1 where the value is in `ready`
        self.ready = np.empty(count, object)  # None where the sample lacks the field

    def take(self, slots: slice) -> list[Any]:
        spans = self.spans[slots]
        uncut = spans[:, 0] >= 0
        if uncut.all():
            return cut(self.buffers, spans)
        values, self.ready[slots] = self.ready[slots].tolist(), None
        for i, value in zip(np.flatnonzero(uncut).tolist(), cut(self.buffers, spans[uncut])):
            values[i] = value
        return values


def _origins(blocks: list[Any], places: np.ndarray) -> list[Origin]:
    return [(blocks[b][0], blocks[b][1][i], blocks[b][2].item(i)) for b, i in zip(*places.T.tolist())]


def _keys(blocks: list[Any], places: np.ndarray) -> list[str]:
    return [blocks[b][1][i] for b, i in zip(*places.T.tolist())]


def _shards(blocks: list[Any], places: np.ndarray) -> list[str]:
    return [blocks[b][0] for b in places[:, 0].tolist()]


class Shelf:
    def __init__(self, seeds: np.ndarray, blocks: int) -> None:
        self._seeds = seeds
        self._blocks: list[Any] = [None] * blocks  # each one's shard, keys, starts and field names
        self._places = np.empty((len(seeds), 2), np.int32)  # each slot's block, and its number there
        self._fields: dict[str, _Field] = {}
        self._failures: dict[int, Failure] = {}
        self._gaps = False
        self._names: list[str] | None = None

    def put(self, number: int, block: Block, picks: np.ndarray | None, slots: np.ndarray) -> None:
        """Put the samples `picks` of block `number`, or all of its samples, in `slots`."""
        chosen = np.arange(len(block)) if picks is None else picks
        self._blocks[number] = block.shard, block.keys, block.starts, tuple(block.columns)
        self._places[slots, 0], self._places[slots, 1] = number, chosen
        for name, column in block.columns.items():
            field = self._fields.get(name) or self._fields.setdefault(name, _Field(len(self._seeds), len(self._blocks)))
            if isinstance(column, Spans) and picks is None:
                places, field.buffers[number] = slots[column.owners] if block.gaps else slots, column.data
                field.spans[places, 0], field.spans[places, 1], field.spans[places, 2] = (
                    number,
                    column.lows,
                    column.highs,
                )
            else:  # cut now, so that the samples that are not wanted can go
                field.ready[slots] = np.fromiter(block.column(name), object, len(block))[chosen]
        if block.gaps:
            self._gaps = True
        if block.failures:
            pairs = zip(slots.tolist(), chosen.tolist())
            self._failures |= {slot: block.failures[i] for slot, i in pairs if i in block.failures}

    def take(self, start: int, addresses: list[Address]) -> Chunk:
        """Once all blocks are in. Each sample can be taken once."""
        if self._names is None:  # in the blocks' order, not in that of their arrival
            self._names = list(dict.fromkeys(name for *_, names in self._blocks for name in names))
            self._gaps |= any(len(names) < len(self._names) for *_, names in self._blocks)
        count, slots = len(addresses), slice(start, start + len(addresses))
        keys, shards, origins = (
            Deferred(functools.partial(make, self._blocks, self._places[slots]), count)
            for make in (_keys, _shards, _origins)
        )
        fields: dict[str, Column] = {name: self._fields[name].take(slots) for name in self._names}
        items: Column = columns.dicts({"__key__": keys, "__url__": shards, **fields})
        if self._gaps:
            items = [{name: value for name, value in row.items() if value is not None} for row in columns.rows(items)]
        failures = {slot - start: failure for slot, failure in self._failures.items() if start <= slot < slots.stop}
        return Chunk(items, addresses, self._seeds[slots], origins, failures, keys)
