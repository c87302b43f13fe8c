"""Spreading items evenly over rows and columns, with counts that follow by arithmetic. Saved states pin it.

The items are sorted by source, and item `p * stride % count` goes to place p of a table with a column for each rank.
With a stride near the golden section, any number of rows has each source's share to within a few items, and a column
has every `columns`th of the sorted items.
"""

import functools
import itertools
import math

import numpy as np

from shardflow.deferred import cached

_GOLDEN = 0x9E3779B97F4A7C15  # its fraction, of 2**64
_NEIGHBOURS = 4
_ROWS_MATTER = 4  # times as much as columns
_LONGEST_IN_INT64 = 2**31


def _unevenness(stride: int, count: int) -> int:
    """The terms of the continued fraction bound the error. The first ones show soonest, and so weigh most."""
    cost = 0
    number = 0
    stride = min(stride % count, -stride % count)
    while stride:
        cost += (count // stride) ** 2 * max(1, 16 - number)
        count, stride = stride, count % stride
        number += 1
    return cost


@functools.lru_cache(64)
def best_stride(rows: int, columns: int) -> int:
    """Of the fractions that begin with a few ones and twos and go on as the golden one, the best for both."""
    count = rows * columns
    strides = {1}
    for terms in itertools.product((1, 2), repeat=6):
        top = _GOLDEN
        bottom = 1 << 64
        for term in terms:
            top, bottom = bottom, term * bottom + top
        nearest = count * top // bottom
        strides.update(range(max(1, nearest - _NEIGHBOURS), nearest + _NEIGHBOURS))
    usable = (stride for stride in sorted(strides) if math.gcd(stride, count) == 1)
    return min(usable, key=lambda stride: _ROWS_MATTER * _unevenness(stride, count) + _unevenness(stride, rows))


def _floor_sums(count: int, divisor: int, step: int, starts: np.ndarray) -> np.ndarray:
    """For each start, the sum of `(start + i * step) // divisor` over `i < count`, by Euclid's algorithm."""
    sums = np.zeros_like(starts)
    counts = sums + count
    while divisor and counts.any():
        sums += counts * (counts - 1) // 2 * (step // divisor) + counts * (starts // divisor)
        step %= divisor
        ends = step * counts + starts % divisor
        counts = ends // divisor
        starts = ends % divisor
        divisor, step = step, divisor
    return sums


class Lattice:
    """A table with `counts[i]` items of source i. One that has a single row may leave its last columns empty."""

    def __init__(self, counts: list[int], columns: int, key: int) -> None:
        total = sum(counts)
        self.rows = -(-total // columns)
        self._columns = columns
        self._edges = np.array([0, *itertools.accumulate(counts)], np.int64 if self._fits_int64 else object)
        self._key = key
        # So that the same columns do not get the odd items of every table.
        self._turn = 0 if total % columns else key % columns

    @property
    def _fits_int64(self) -> bool:
        return self.rows < _LONGEST_IN_INT64

    @cached
    def _stride(self) -> int:
        return best_stride(self.rows, self._columns)

    def _column_edges(self, ranks: np.ndarray) -> np.ndarray:
        """Where each source starts among the sorted items of each rank's column."""
        columns = (ranks + self._turn) % self._columns
        return -((columns[:, None] - self._edges) // self._columns)

    def _firsts(self, ranks: np.ndarray) -> np.ndarray:
        """Which of its column's sorted items each rank has in the first row."""
        inverse = pow(self._stride, -1, self._columns)
        places = ((ranks + self._turn) * inverse % self._columns).tolist()
        firsts = [(place * self._stride // self._columns + (self._key >> 20)) % self.rows for place in places]
        return np.array(firsts, self._edges.dtype)

    def counts(self, ranks: np.ndarray, rows: int) -> np.ndarray:
        """For each rank and source, the items in that many rows. The table repeats."""
        tables, rows = divmod(rows, self.rows)
        edges = self._column_edges(ranks)
        below = tables * edges
        if rows:
            starts = self._firsts(ranks)[:, None] + self.rows
            step = self._stride % self.rows
            below += _floor_sums(rows, self.rows, step, starts) - _floor_sums(rows, self.rows, step, starts - edges)
        return np.diff(below).astype(np.int64)

    def sources(self, rank: int, start: int, stop: int) -> np.ndarray:
        """Those in these rows of a rank's column."""
        ranks = np.array([rank])
        step = self._stride % self.rows
        first = (int(self._firsts(ranks)[0]) + start * step) % self.rows
        items = (first + np.arange(stop - start).astype(self._edges.dtype) * step) % self.rows
        return np.searchsorted(self._column_edges(ranks)[0], items, "right") - 1
