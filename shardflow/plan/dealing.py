"""Which rank hands out which item of which lane, and how an epoch's last items are cut into batches.

A lane gives one item in each turn. Item `turn` of lane `lane` has the number `turn * lanes + lane`, and a global batch
is a range of whole turns. A rank has some neighbouring lanes. Where the ranks do not divide the lanes, it shares its
first and last with its neighbours, in a pattern that repeats after `period` turns. Saved states pin all this.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardflow.plan.split import Layout, bounds

MOST_OWED = 1 << 24

Given = int | list[int]  # the items that every rank has handed out, or that each has


def own_lanes(lanes: int, layout: Layout) -> range:
    return range(layout.rank * lanes // layout.world_size, -(-(layout.rank + 1) * lanes // layout.world_size))


class Deal:
    """What is left of the lanes, dealt to some ranks: first the `owed` items, and then all from `turn` on.

    Items are owed only after the world size has changed in the middle of a global batch.
    """

    def __init__(self, lanes: int, world_size: int, turn: int = 0, owed: np.ndarray | None = None) -> None:
        self.lanes = lanes
        self.world_size = world_size
        self.turn = turn
        owed = np.empty(0, np.int64) if owed is None else owed
        self.owed = owed[np.lexsort((owed, owed % lanes))]  # by lane, so that each rank's share has few
        self.period = world_size // math.gcd(lanes, world_size)
        self.in_period = lanes * self.period // world_size  # the items of one rank
        self._pattern = functools.lru_cache(1)(self._make_pattern)

    @staticmethod
    def replayed(lanes: int, world_size: int, turn: int, history: Sequence[tuple[int, Given]]) -> "Deal":
        """From `turn` on, each earlier world size in `history` has handed out that many."""
        owed = None
        for size, given in history:
            turn, owed = Deal(lanes, size, turn, owed).after(given)
        return Deal(lanes, world_size, turn, owed)

    def owed_to(self, rank: int) -> np.ndarray:
        return np.sort(self.owed[slice(*bounds(len(self.owed), rank, self.world_size))])

    def _make_pattern(self, rank: int) -> np.ndarray:
        """A rank's items in the first period. It takes a shared lane at even intervals, and so is never far ahead."""
        lanes, slots = np.divmod(np.arange(rank * self.in_period, (rank + 1) * self.in_period), self.period)
        turns = (slots * pow(self.in_period, -1, self.period) - self.turn % self.period) % self.period
        return np.sort((self.turn + turns) * self.lanes + lanes)

    def items(self, rank: int, start: int, stop: int) -> np.ndarray:
        """The numbers of those that the rank hands out as its `start`th to `stop`th. They ascend."""
        owed = self.owed_to(rank)
        regular = np.arange(max(0, start - len(owed)), max(0, stop - len(owed)))
        periods, places = np.divmod(regular, self.in_period)
        return np.concatenate([owed[start:stop], self._pattern(rank)[places] + periods * self.period * self.lanes])

    def may_own(self, rank: int, lane: int, turn: int) -> bool:
        """False for an item that is surely another rank's."""
        return turn < self.turn or (lane * self.period + turn * self.in_period % self.period) // self.in_period == rank

    def first_turns(self, rank: int, given: int) -> dict[int, int]:
        """For each lane that the rank will draw on after `given` items, the first turn in which it does."""
        ahead = self.items(rank, given, max(given, len(self.owed_to(rank))) + self.in_period)
        lanes, firsts = np.unique(ahead % self.lanes, return_index=True)
        return dict(zip(lanes.tolist(), (ahead[firsts] // self.lanes).tolist()))

    def _owed_counts(self, end: float = math.inf) -> np.ndarray:
        """Each rank's owed items with a number below `end`."""
        each, odd = divmod(len(self.owed), self.world_size)
        ranks = np.arange(self.world_size + 1)
        return np.diff(np.append(0, np.cumsum(self.owed < end))[ranks * each + np.minimum(ranks, odd)])

    def counts(self, end: int) -> np.ndarray:
        """Each rank's items with a number below `end`."""
        turns, odd_lanes = divmod(max(0, end - self.turn * self.lanes), self.lanes)
        periods, rest = divmod(turns, self.period)
        phases = (self.turn - 1) % self.period - np.arange(self.world_size)
        regular = (phases + rest) * self.in_period // self.period - phases * self.in_period // self.period
        slot = (self.turn + turns) * self.in_period % self.period
        odd = np.bincount((np.arange(odd_lanes) * self.period + slot) // self.in_period, minlength=self.world_size)
        return self._owed_counts(end) + periods * self.in_period + regular + odd

    def turns_for(self, count: int) -> int:
        """With this many turns, every rank has `count` items."""
        regular = max(0, count - len(self.owed) // self.world_size)
        return self.turn + -(-regular * self.world_size // self.lanes)

    def ends_turn(self, given: int) -> bool:
        """Whether the ranks have handed out whole turns once each has given that many. A global batch ends so."""
        each, odd = divmod(len(self.owed), self.world_size)
        return not odd and given >= each and (given - each) % self.in_period == 0

    def after(self, given: Given) -> tuple[int, np.ndarray]:
        """The first turn that no rank has begun, and what is left of the turns before it."""
        counts = np.broadcast_to(np.array(given, np.int64), self.world_size)
        owed = self._owed_counts()
        periods = -(-max(0, int((counts - owed).max())) // self.in_period)
        stops = owed + periods * self.in_period
        if (stops - counts).sum() > MOST_OWED:
            raise ValueError(f"its ranks are over {MOST_OWED:,} items apart")
        left = [self.items(rank, counts[rank], stops[rank]) for rank in np.flatnonzero(counts < stops).tolist()]
        return self.turn + periods * self.period, np.concatenate([np.empty(0, np.int64), *left])


class Ending(NamedTuple):
    """A rank's remaining batches: `full` whole ones, and then those of the `last` sizes."""

    size: int
    full: int
    last: tuple[int, ...] = ()
    forced: bool = False  # equal steps took more repeats, or left out more, than at some other world size

    @property
    def steps(self) -> int:
        return self.full + len(self.last)

    def size_of(self, step: int) -> int:
        return self.size if step < self.full else self.last[step - self.full]

    def items_in(self, steps: int) -> int:
        return min(steps, self.full) * self.size + sum(self.last[: max(0, steps - self.full)])

    def cut_to(self, steps: int) -> "Ending":
        if steps >= self.steps:
            return self
        return Ending(self.size, min(steps, self.full), self.last[: max(0, steps - self.full)])


def _plain_ending(items: int, size: int, forced: bool = False) -> Ending:
    full, rest = divmod(items, size)
    return Ending(size, full, (rest,) if rest else (), forced)


def ending(deal: Deal, rank: int, given: int, end: int, size: int, drop_last: bool, uneven: str) -> Ending:
    """For a rank that has handed out `given` items, where the epoch has those with a number below `end`."""
    left = np.maximum(0, deal.counts(end) - given)
    own = int(left[rank])
    least = int(left.min())
    most = int(left.max())
    if drop_last:
        return Ending(size, least // size)
    before_last = (most - 1) // size * size
    lacking = before_last + 1 - least  # for the poorest rank to have a last batch
    if uneven == "keep" or not most or lacking <= 0:
        return _plain_ending(own, size)
    last_two_belong_together = before_last > 0 and not deal.ends_turn(given + before_last)
    if last_two_belong_together and most - before_last + lacking <= size:
        return Ending(size, before_last // size - 1, (size - lacking, own - before_last + lacking))
    if uneven == "drop":
        return _plain_ending(min(own, -(-least // size) * size), size, forced=True)
    return _plain_ending(max(own, before_last + 1), size, forced=True)
