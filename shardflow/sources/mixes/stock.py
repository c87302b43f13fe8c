"""One source of a mix of fixed count: which of its items each rank gives, epoch after epoch. Arithmetic alone.

Items are named as samples are, by epoch, world size and position, where the positions are those of the ranks' shares
laid end to end. Saved states pin all this.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardflow.deferred import cached
from shardflow.execute import chain
from shardflow.graph.program import Program
from shardflow.plan import split
from shardflow.plan.split import Layout, Ranges
from shardflow.sources.lane import first_address, size_of_epoch, spot_of


class Epochs:
    """The lengths of a source's epochs, over all ranks."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._changes = sorted(program.length_changes())
        self._lengths = functools.cache(self._length)

    def _length(self, epoch: int, world_size: int) -> int:
        if not self._program.shared:
            return size_of_epoch(self._program, epoch, world_size)
        return world_size * int(chain.length(self._program, Layout(0, world_size), epoch) or 0)

    def length(self, epoch: int, world_size: int) -> int:
        return self._lengths(max((change for change in self._changes if change <= epoch), default=0), world_size)

    def runs(self, first: int, world_size: int) -> Iterator[tuple[int, int | float, int]]:
        """From `first` on, each run of equal epochs: its first, their number, and their length."""
        starts = [first, *(change for change in self._changes if change > first)]
        for start, stop in zip(starts, [*starts[1:], math.inf]):
            yield start, stop - start, self.length(start, world_size)


class Unread(NamedTuple):
    """What no rank has given: the rest of the epochs that some had `begun`, and all from `epoch` on."""

    begun: Ranges
    epoch: int

    def count_until(self, epochs: Epochs, world_size: int, stop: int, share: float) -> int:
        """Those of them before the epoch `stop`, and in that share of it."""
        count = split.length([part for part in self.begun if spot_of(part[0]).epoch < stop])
        for first, number, length in epochs.runs(self.epoch, world_size):
            count += int(max(0, min(number, stop - first))) * length
        length = epochs.length(stop, world_size)
        left = split.length([part for part in self.begun if spot_of(part[0]).epoch == stop])
        return count + max(0, round(share * length) - (length - left if stop < self.epoch else 0))


class Stock:
    """The unread items are numbered, and rank r's own are as many as have the number r modulo the world size.

    It takes them as one range of each epoch, so that it reads long runs. `totals` is what each rank is to give of a
    source that retires, which may be a few more than its own; it then borrows those that others leave.
    """

    def __init__(self, epochs: Epochs, unread: Unread, world_size: int, totals: np.ndarray | None) -> None:
        self.epochs = epochs
        self._unread = unread
        self._world_size = world_size
        self._begun = split.length(unread.begun)
        self._totals = totals
        # Epoch by epoch, so that a cap within a later one leaves nothing of an earlier one.
        self._parts = [list(parts) for _, parts in itertools.groupby(unread.begun, lambda part: spot_of(part[0]).epoch)]
        self._firsts = [0, *itertools.accumulate(map(split.length, self._parts))]

    def _epoch_of(self, number: int) -> tuple[int, int]:
        """For an item beyond the begun ones: its epoch, and the number of that epoch's first."""
        start = self._begun
        for first, count, length in self.epochs.runs(self._unread.epoch, self._world_size):
            if length and number - start < count * length:
                passed = (number - start) // length
                return first + passed, start + passed * length
            start += int(count * length) if length else 0
        raise AssertionError("a source with no items has no weight")

    def _own(self, rank: int, start: int, stop: int | float) -> Iterator[tuple[int, int]]:
        while start < stop:
            number = start * self._world_size + rank
            if number < self._begun:
                place = bisect.bisect_right(self._firsts, number) - 1
                ranges = self._parts[place]
                number -= self._firsts[place]
            else:
                epoch, first = self._epoch_of(number)
                address = first_address(epoch, self._world_size)
                ranges = [(address, address + self.epochs.length(epoch, self._world_size))]
                number -= first
            passed, part = divmod(number, self._world_size)
            rest = split.section(split.share(ranges, part, self._world_size), passed)
            if stop < math.inf:
                rest = split.section(rest, 0, int(stop) - start)
            yield from rest
            start += split.length(rest)

    def _own_counts(self, items: int) -> np.ndarray:
        """Each rank's among the first so many."""
        return -((np.arange(self._world_size) - items) // self._world_size)

    @cached
    def _borrowed(self) -> list[Ranges]:
        assert self._totals is not None
        own = self._own_counts(int(self._totals.sum())).tolist()
        totals = self._totals.tolist()
        spare = (
            address
            for rank in range(self._world_size)
            for start, stop in self._own(rank, totals[rank], own[rank])
            for address in range(start, stop)
        )
        return [
            [(address, address + 1) for address in itertools.islice(spare, max(0, total - count))]
            for total, count in zip(totals, own)
        ]

    def ranges(self, rank: int, start: int) -> Iterator[tuple[int, int]]:
        """A rank's items, after its first `start`."""
        if self._totals is None:
            yield from self._own(rank, start, math.inf)
            return
        own = -((rank - int(self._totals.sum())) // self._world_size)
        yield from self._own(rank, start, min(own, int(self._totals[rank])))
        if self._totals[rank] > own:
            yield from split.section(self._borrowed[rank], max(0, start - own))

    def _end(self, given: np.ndarray) -> tuple[int, int]:
        """The first epoch that no rank has begun, and the number of its first item."""
        numbers = ((given - 1) * self._world_size + np.arange(self._world_size))[given > 0]
        last = int(numbers.max(initial=-1))
        if self._totals is not None:
            last = min(last, int(self._totals.sum()) - 1)
        if last < self._begun:
            return self._unread.epoch, self._begun
        epoch, first = self._epoch_of(last)
        return epoch + 1, first + self.epochs.length(epoch, self._world_size)

    def next_epoch(self, given: np.ndarray) -> int:
        return self._end(given)[0]

    def after(self, given: np.ndarray) -> Unread:
        """Once each rank has given that many."""
        epoch, end = self._end(given)
        own = given if self._totals is None else np.minimum(given, self._own_counts(int(self._totals.sum())))
        left: Ranges = []
        for first, ranges in zip(self._firsts, self._parts):
            taken = np.maximum(0, own - self._own_counts(first))
            left += split.remaining(ranges, [(self._world_size, np.roll(taken, -first).tolist())])
        starts = np.maximum(own, self._own_counts(self._begun)).tolist()
        for rank, stop in enumerate(self._own_counts(end).tolist()):
            left += self._own(rank, starts[rank], stop)
        borrowers = np.flatnonzero(given > own).tolist()
        lent = [part for rank in borrowers for part in self._borrowed[rank][: given[rank] - own[rank]]]
        return Unread(split.without(left, lent), epoch)
