"""Which source gives each rank's each item in an exact mix. Saved states pin it.

A row is one item of every rank. The rows are cut into sections wherever the weights change or a source retires. The
ideal is rounded to whole items at the end of each section, and a `Lattice` spreads those over its rows and ranks.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardflow.plan import hashing
from shardflow.plan.lattice import Lattice
from shardflow.plan.shares import UNIT, Phase, Shares, Stretch

_LONGEST_PATTERN = 2**31 - 1  # rows
_SETTLING = 1024  # items, in which a source that is ahead or behind is brought back to its share
_ALL_ROWS = 1 << 62


class Progress(NamedTuple):
    """What the sources have given so far, over all ranks, and in units, what they should have."""

    given: Sequence[int]
    ideal: Sequence[int]


class _Section(NamedTuple):
    """Rows `start` to `stop`, in which one table repeats."""

    start: int
    stop: int
    table: Lattice


class Blend:
    """The rest of a mix, for `world_size` ranks. `caps` and the phases' starts count from the mix's beginning."""

    def __init__(
        self,
        phases: Sequence[Phase],
        caps: Sequence[int | None],
        world_size: int,
        key: int,
        position: int = 0,
        before: Progress | None = None,
    ) -> None:
        self._caps = [math.inf if cap is None else cap for cap in caps]
        self._world_size = world_size
        self._key = key
        self._given = list(before.given) if before else [0] * len(caps)
        self.shares = Shares(phases, caps, position, before.ideal if before else ())
        self._sections: list[_Section] = []
        self._rows = 0
        self._ideal = self.shares.after(0)
        given_before = sum(self._given)
        for stretch in self.shares.stretches:
            self._lay_out(stretch)
        if not self.shares.endless:
            self._finish()
        self.total = None if self.shares.endless else sum(self._given) - given_before
        self._starts = [section.start for section in self._sections]

    def _lay_out(self, stretch: Stretch) -> None:
        row = self._world_size * UNIT
        self._fill(min(-(-stretch.start // row), self.shares.length // row))  # the row in which it begins
        stop = stretch.stop // row
        if any(abs(ideal - given * UNIT) >= UNIT for ideal, given in zip(self._ideal, self._given)):
            self._fill(min(stop, self._rows + -(-_SETTLING // self._world_size)))
        divisor = math.gcd(*stretch.weights)
        pattern = [weight // divisor * self._world_size for weight in stretch.weights]
        rows = sum(stretch.weights) // divisor
        if stretch.endless:
            self._add(pattern if rows <= _LONGEST_PATTERN else self._approximated(stretch.weights), _ALL_ROWS)
        else:
            # Simple weights give a short pattern, whose errors are smaller than those of one long table.
            rooms = zip(self._caps, self._given, pattern)
            fitting = [int(cap - given) // count for cap, given, count in rooms if count and cap < math.inf]
            repeats = min([(stop - self._rows) // rows, *fitting])
            if repeats > 0:
                self._add(pattern, repeats)
                self._ideal = self.shares.after(self._rows * self._world_size)
            self._fill(stop)

    def _approximated(self, weights: list[int]) -> list[int]:
        items = _LONGEST_PATTERN * self._world_size
        total = sum(weights)
        edges = np.cumsum(np.array([0, *weights], object)) * items // total
        return np.diff(edges).tolist()

    def _add(self, counts: list[int], repeats: int = 1) -> None:
        table = Lattice(counts, self._world_size, hashing.key(self._key, len(self._sections)))
        self._sections.append(_Section(self._rows, self._rows + table.rows * repeats, table))
        self._rows = self._sections[-1].stop
        self._given = [given + count * repeats for given, count in zip(self._given, counts)]

    def _fill(self, stop: int) -> None:
        """Up to that row, with the whole numbers that come closest to the ideal."""
        if stop <= self._rows:
            return
        ideal = self.shares.after(stop * self._world_size)
        active = [now > before for now, before in zip(ideal, self._ideal)]
        self._ideal = ideal
        dues = [due - given * UNIT for due, given in zip(ideal, self._given)]
        retired = [due >= cap * UNIT for due, cap in zip(ideal, self._caps)]
        counts = [max(0, due // UNIT) if on or off else 0 for due, on, off in zip(dues, active, retired)]
        lacking = (stop - self._rows) * self._world_size - sum(counts)
        change = 1 if lacking > 0 else -1
        # More go to an active source, and fewer to one that can make up for it later; the furthest from its due first.
        last_resort = [not on for on in active] if lacking > 0 else retired
        queue = [(last_resort[i], change * (counts[i] * UNIT - dues[i]), i) for i in range(len(counts))]
        heapq.heapify(queue)
        while lacking and queue:
            resort, distance, i = heapq.heappop(queue)
            if 0 <= counts[i] + change <= self._caps[i] - self._given[i]:
                counts[i] += change
                lacking -= change
                heapq.heappush(queue, (resort, distance + UNIT, i))
        self._add(counts)

    def _finish(self) -> None:
        """What is left after the last whole row, so that each source that retires has given all that it may."""
        final = self.shares.final
        counts = [
            max(0, (due + UNIT // 2) // UNIT - given) if due > before or due >= cap * UNIT else 0
            for due, before, given, cap in zip(final, self._ideal, self._given, self._caps)
        ]
        edges = np.cumsum([0, *counts])
        whole = np.diff(np.minimum(edges, edges[-1] - edges[-1] % self._world_size))
        for part in (whole, counts - whole):
            if part.any():
                self._add(part.tolist())

    def total_of(self, rank: int) -> int | float:
        return math.inf if self.total is None else -((rank - self.total) // self._world_size)

    def counts(self, ranks: np.ndarray, items: int) -> np.ndarray:
        """For each of these ranks, how many of its first `items` each source gives."""
        counts = np.zeros((len(ranks), len(self._caps)), np.int64)
        for start, stop, table in self._sections[: bisect.bisect_left(self._starts, items)]:
            counts += table.counts(ranks, min(items, stop) - start)
        return counts

    def final_counts(self) -> np.ndarray:
        """The same for all ranks, once every source has retired that ever does."""
        rows = self._sections[-1].start if self.total is None else self._rows
        return self.counts(np.arange(self._world_size), rows)

    def sources(self, rank: int, start: int, count: int) -> list[int]:
        """Those of the rank's next items: up to `count`, and none only at the end."""
        if start >= self.total_of(rank):
            return []
        first, stop, table = self._sections[bisect.bisect_right(self._starts, start) - 1]
        return table.sources(rank, start - first, min(start + count, stop) - first).tolist()
