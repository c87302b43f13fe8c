"""Which bytes of a shard hold the wanted members of some samples, and checking and cutting them once they are read."""

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow import native
from shardflow.archive.block import Spans
from shardflow.archive.index import Index
from shardflow.archive.members import SKIPPABLE

Ranges = list[tuple[int, int]]


def _padded(offsets: np.ndarray) -> np.ndarray:
    return offsets + 511 & ~511


class Gathering:
    """Some members of some samples of one shard. Its methods take the bytes of `ranges`, laid end to end.

    What is read and checked as one is a unit: a whole sample, or a single member where that leaves enough unread.
    Units follow from the index alone, so the same samples are bad wherever the shard is kept.
    """

    def __init__(self, index: Index, samples: np.ndarray, wanted: np.ndarray) -> None:
        """`samples` are ascending. `wanted[i, f]` says whether field number f of sample i is, if it has one."""
        self._index = index
        self._count = len(samples)
        run, members = index.extents_of(samples)
        self.starts = run.starts
        owners = np.repeat(np.arange(len(samples)), run.counts)
        kept = wanted[owners, run.field_ids]
        self._owners = owners[kept]
        self._field_ids = run.field_ids[kept]
        self._lows = run.lows[kept]
        self._highs = run.highs[kept]

        whole = np.zeros(len(samples), bool)
        whole[self._owners] = True
        units = [np.flatnonzero(whole), run.starts[whole], run.ends[whole], run.checksums[whole]]
        if index.member_checksums is not None and not kept.all():
            headers = np.maximum(run.starts[owners], _padded(np.append(0, run.highs[:-1])))
            unwanted = np.bincount(owners, (run.highs - headers) * ~kept, len(samples))
            singly = kept & (unwanted >= SKIPPABLE)[owners]
            singles = [owners, headers, run.highs, index.member_checksums[members]]
            stays_whole = unwanted[whole] < SKIPPABLE
            units = [np.append(unit[stays_whole], single[singly]) for unit, single in zip(units, singles)]
            order = np.argsort(units[1])
            units = [unit[order] for unit in units]
        self._unit_owners, self._unit_lows, self._unit_highs, self._checksums = units

        ends = np.minimum(_padded(self._unit_highs), index.size)
        self.sizes = np.bincount(self._unit_owners, ends - self._unit_lows, len(samples)).astype(np.int64)
        begins = self._unit_lows > np.append(-1, ends[:-1])
        self._range_lows = self._unit_lows[begins]
        self._range_highs = ends[np.roll(begins, -1)]
        lengths = self._range_highs - self._range_lows
        self._shifts = self._range_lows - (np.cumsum(lengths) - lengths)

    @property
    def ranges(self) -> Ranges:
        return list(zip(self._range_lows.tolist(), self._range_highs.tolist()))

    @property
    def largest_member(self) -> int:
        return int((self._highs - self._lows).max(initial=0))

    def _shift_at(self, offsets: np.ndarray) -> np.ndarray:
        """From offsets in the shard to those in the bytes that were read."""
        return self._shifts[np.searchsorted(self._range_lows, offsets, "right") - 1]

    def present(self) -> np.ndarray:
        """`wanted`, without the fields that a sample lacks."""
        found = np.zeros((self._count, len(self._index.fields)), bool)
        found[self._owners, self._field_ids] = True
        return found

    def fields(self) -> list[str]:
        """The wanted ones that any of the samples has."""
        return [self._index.fields[number] for number in set(self._field_ids.tolist())]

    def member_sizes(self) -> dict[str, np.ndarray]:
        """By field."""
        sizes = self._highs - self._lows
        numbers = np.unique(self._field_ids).tolist()
        return {self._index.fields[number]: sizes[self._field_ids == number] for number in numbers}

    def part_for(self, other: "Gathering", data: bytes) -> bytes:
        """The bytes of another, whose ranges lie within these."""
        shifts = self._shift_at(other._range_lows).tolist()
        return b"".join([data[low - shift : high - shift] for (low, high), shift in zip(other.ranges, shifts)])

    def mismatches(self, data: bytes) -> dict[int, str]:
        """The samples that fail a checksum, each with the fields in question."""
        shifts = self._shift_at(self._unit_lows)
        rows = np.empty((len(shifts), 3), np.uint64)
        rows[:, 0] = self._unit_lows - shifts
        rows[:, 1] = self._unit_highs - shifts
        rows[:, 2] = self._checksums
        if native.extension and native.extension.checksums_hold(data, rows.tobytes()):
            return {}
        view = memoryview(data)
        failed = {}
        for unit, (low, high, checksum) in enumerate(rows.tolist()):
            if xxh3_64_intdigest(view[low:high]) != checksum:
                inside = (self._lows >= self._unit_lows[unit]) & (self._highs <= self._unit_highs[unit])
                fields = [self._index.fields[number] for number in self._field_ids[inside]]
                failed[int(self._unit_owners[unit])] = ", ".join(fields)
        return failed

    def columns(self, data: bytes) -> dict[str, Spans]:
        """The wanted fields that any of the samples has."""
        shifts = self._shift_at(self._lows)
        lows = self._lows - shifts
        highs = self._highs - shifts
        columns = {}
        for number in np.unique(self._field_ids).tolist():
            chosen = self._field_ids == number
            spans = Spans(data, np.full(self._count, -1), np.full(self._count, -1))
            spans.lows[self._owners[chosen]] = lows[chosen]
            spans.highs[self._owners[chosen]] = highs[chosen]
            columns[self._index.fields[number]] = spans
        return columns
