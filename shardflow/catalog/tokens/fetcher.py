"""Reading rows out of a token set's samples. A block of rows then goes the way of a block of samples."""

import itertools
import threading
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardflow.archive.block import Block, Parts, Spans
from shardflow.catalog.fetcher import Fetcher, Request
from shardflow.catalog.recent import Recent, Room
from shardflow.catalog.tokens import format
from shardflow.catalog.tokens.documents import Documents, member
from shardflow.catalog.tokens.fit_cache import Packing
from shardflow.catalog.tokens.format import STARTS
from shardflow.catalog.tokens.rows import RowSet
from shardflow.deferred import Deferred
from shardflow.errors import Failure

ENDS = "__ends__"  # a row's field with the place at which each of its documents ends, as uint32

_SAMPLES_IN_A_CELL = 4  # of the disk cache
_SAMPLES_AT_A_TIME = 8


class _Spans(NamedTuple):
    """Row i is made of the spans `edges[i]:edges[i + 1]`. Places are counted from the shard's first token."""

    edges: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from each `firsts[i]` on, end to end."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _edges(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


class RowFetcher(Fetcher):
    """Its rows are rows of tokens."""

    shards: RowSet

    def __init__(self, shards: RowSet, stop: threading.Event, counts: Counter[str], room: Room) -> None:
        samples = room.samples * shards.layout.stride // shards.notes[0].sample_tokens
        super().__init__(shards, stop, counts, room._replace(samples=samples))
        self._documents = Documents(shards, shards.notes)
        self._packings: Recent[Packing] = Recent(room)

    @property
    def size_in_memory(self) -> int:
        return super().size_in_memory + self._packings.size_in_memory

    def spans(self, shard: int, rows: np.ndarray) -> _Spans:
        layout = self.shards.layout
        if not layout.fit:
            starts = rows * layout.stride
            stops = np.minimum(starts + layout.length, self.shards.notes[shard].count)
            return _Spans(np.arange(len(rows) + 1), starts, stops)
        fitted = self._packings.get(shard, lambda: self.shards.packing(self._documents, shard)).rows
        firsts = fitted.edges[rows].astype(np.int64)
        counts = fitted.edges[rows + 1].astype(np.int64) - firsts
        chosen = _ranges(firsts, counts)
        starts = fitted.starts[chosen].astype(np.int64)
        return _Spans(_edges(counts), starts, starts + fitted.lengths[chosen].astype(np.int64))

    def samples_of(self, shard: int, spans: _Spans) -> np.ndarray:
        size = self.shards.notes[shard].sample_tokens
        firsts = spans.starts // size
        return np.unique(_ranges(firsts, (spans.stops - 1) // size - firsts + 1))

    def sizes(self, shard: int, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self.shards.mean_sizes[shard])

    def offsets(self, shard: int, rows: np.ndarray) -> np.ndarray:
        return rows * self.shards.mean_sizes[shard]

    def request(self, shard: int, rows: np.ndarray, step: int, diagnose: bool = True) -> Request:
        spans = self.spans(shard, rows)
        whole = _Rows(self, shard, rows, spans)
        return _ScatteredRows(self, shard, rows, spans) if self.shards.layout.fit and whole.is_scattered else whole

    def keys(self, shard: int, rows: np.ndarray) -> list[list[str]]:
        """Those of each row's documents."""
        spans = self.spans(shard, rows)
        firsts, are_starts, keys = self._documents.keys(shard, self.samples_of(shard, spans))
        lows = (np.searchsorted(firsts, spans.starts, "right") - 1).tolist()
        highs = np.searchsorted(firsts, spans.stops).tolist()
        by_span = [[keys[i] for i in range(low, high) if i == low or are_starts[i]] for low, high in zip(lows, highs)]
        edges = spans.edges.tolist()
        return [[key for span in by_span[low:high] for key in span] for low, high in itertools.pairwise(edges)]


class _Rows:
    """A read of the samples that hold some rows."""

    def __init__(self, fetcher: RowFetcher, shard: int, rows: np.ndarray, spans: _Spans) -> None:
        self._fetcher = fetcher
        self._shard = shard
        self._rows = rows
        self._notes = fetcher.shards.notes[shard]
        self._spans = spans
        self._samples = fetcher.samples_of(shard, self._spans)
        self.count = len(rows)
        self.size = len(rows) * int(fetcher.shards.mean_sizes[shard])

    @property
    def is_scattered(self) -> bool:
        """Whether the samples are far larger than the rows, as where long documents are left out."""
        tokens = self.count * self._fetcher.shards.layout.length
        return len(self._samples) > _SAMPLES_AT_A_TIME + 2 * tokens // self._notes.sample_tokens

    def read(self) -> tuple[Block, None]:
        shards = self._fetcher.shards
        spans = self._spans
        stored, _ = self._fetcher.gather(self._shard, self._samples, _SAMPLES_IN_A_CELL).read()
        firsts = self._places(spans.starts[spans.edges[:-1]])
        block = Block(stored.shard, _keys(self._rows), stored.starts[firsts], {}, {})
        for field, dtype in shards.stored.items():
            block.columns[field] = self._column(stored, field, np.dtype(dtype))
        if shards.marks_documents:
            block.columns[ENDS] = _fitted_ends(spans) if shards.layout.fit else self._ends(stored)
        block.failures = self._failures(stored.failures)
        return block, None

    def _places(self, tokens: np.ndarray) -> np.ndarray:
        """Among the samples that are read, of the one that holds each token."""
        return np.searchsorted(self._samples, tokens // self._notes.sample_tokens)

    def _values(self, stored: Block, field: str, dtype: np.dtype) -> tuple[bytes, np.ndarray]:
        """A buffer, and where each sample's values start in it. They are copied only if some have another type."""
        name = format.member_of(field)
        column = stored.columns.get(name)
        counts = list(map(self._notes.tokens_in, self._samples.tolist()))
        if isinstance(column, Spans) and format.are_arrays(column, dtype, counts):
            return column.data, column.highs - np.array(counts) * dtype.itemsize
        arrays = []
        for place, count in enumerate(counts):
            try:
                found = format.read_array(member(stored, name, place), count)
                arrays.append(found.astype(dtype, casting="same_kind" if dtype.kind == "f" else "safe", copy=False))
            except (ValueError, TypeError) as error:
                stored.failures.setdefault(place, stored.failure(place, name, str(error)))
                arrays.append(np.zeros(count, dtype))
        sizes = np.array([array.nbytes for array in arrays])
        return b"".join(array.data for array in arrays), _edges(sizes)[:-1]

    def _column(self, stored: Block, field: str, dtype: np.dtype) -> Parts:
        """Each span is cut where it goes on in the next sample."""
        data, offsets = self._values(stored, field, dtype)
        edges, starts, stops = self._spans
        size = self._notes.sample_tokens
        counts = (stops - 1) // size - starts // size + 1
        bases = _ranges(starts // size, counts) * size
        lows = np.maximum(np.repeat(starts, counts) - bases, 0) * dtype.itemsize
        highs = np.minimum(np.repeat(stops, counts) - bases, size) * dtype.itemsize
        offsets = offsets[self._places(bases)]
        return Parts(Spans(data, offsets + lows, offsets + highs), _edges(counts)[edges])

    def _ends(self, stored: Block) -> Spans:
        _, lows, highs = self._spans
        parts = []
        for place, number in enumerate(self._samples.tolist()):
            try:
                parts.append(format.read_starts(member(stored, STARTS, place), self._notes, number))
            except ValueError as error:
                stored.failures.setdefault(place, stored.failure(place, STARTS, str(error)))
        starts = np.concatenate([*parts, [self._notes.count]])
        firsts = np.searchsorted(starts, lows, "right")
        counts = np.searchsorted(starts, highs) - firsts + 1
        ends = np.minimum(starts[_ranges(firsts, counts)], np.repeat(highs, counts)) - np.repeat(lows, counts)
        return _ends_column(ends, _edges(counts))

    def _failures(self, by_sample: dict[int, Failure]) -> dict[int, Failure]:
        """A bad sample spoils each row that has a token of it."""
        spans = self._spans
        found: dict[int, Failure] = {}
        for place, failure in by_sample.items():
            touching = (self._places(spans.starts) <= place) & (place <= self._places(spans.stops - 1))
            found |= dict.fromkeys(
                (np.searchsorted(spans.edges, np.flatnonzero(touching), "right") - 1).tolist(), failure
            )
        return found


class _ScatteredRows:
    """Fitted rows, read a few samples at a time. Each span is read as if it were a row, and only it is kept."""

    def __init__(self, fetcher: RowFetcher, shard: int, rows: np.ndarray, spans: _Spans) -> None:
        self._fetcher = fetcher
        self._shard = shard
        self._rows = rows
        self._spans = spans
        self.count = len(rows)
        self.size = len(rows) * int(fetcher.shards.mean_sizes[shard])

    def _groups(self) -> list[np.ndarray]:
        starts = self._spans.starts
        order = np.argsort(starts)
        _, places = np.unique(
            starts[order] // self._fetcher.shards.notes[self._shard].sample_tokens, return_inverse=True
        )
        return np.split(order, np.flatnonzero(np.diff(places // _SAMPLES_AT_A_TIME)) + 1)

    def read(self) -> tuple[Block, None]:
        shards = self._fetcher.shards
        edges, starts, stops = self._spans
        owners = np.repeat(np.arange(self.count), np.diff(edges))
        values = {field: np.empty(len(starts), object) for field in shards.stored}
        offsets = np.empty(len(starts), np.int64)
        failures: dict[int, Failure] = {}
        for group in self._groups():
            spans = _Spans(np.arange(len(group) + 1), starts[group], stops[group])
            part, _ = _Rows(self._fetcher, self._shard, group, spans).read()
            for field, found in values.items():
                found[group] = np.fromiter(part.column(field), object, len(group))
            offsets[group] = part.starts
            failures |= {int(owners[group[place]]): failure for place, failure in part.failures.items()}
        block = Block(part.shard, _keys(self._rows), offsets[edges[:-1]], {}, failures)
        for field, found in values.items():
            block.columns[field] = [b"".join(found[low:high]) for low, high in itertools.pairwise(edges.tolist())]
        if shards.marks_documents:
            block.columns[ENDS] = _fitted_ends(self._spans)
        return block, None


def _keys(rows: np.ndarray) -> Deferred:
    return Deferred(lambda: [f"row {row}" for row in rows.tolist()], len(rows))


def _fitted_ends(spans: _Spans) -> Spans:
    totals = _edges(spans.stops - spans.starts)
    return _ends_column(totals[1:] - np.repeat(totals[spans.edges[:-1]], np.diff(spans.edges)), spans.edges)


def _ends_column(ends: np.ndarray, edges: np.ndarray) -> Spans:
    stored = ends.astype(np.uint32)
    return Spans(stored.tobytes(), edges[:-1] * stored.itemsize, edges[1:] * stored.itemsize)
