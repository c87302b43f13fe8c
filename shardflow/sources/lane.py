"""A rank's place in the epochs of a source whose size is known, and the two forms in which it is saved.

Where ranks move in step, the state is a history of (world size, samples consumed), the same on every rank.
Otherwise it is the rank's own remaining ranges. Ranges are of addresses: epoch, then lanes, then position.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardflow.batches.chunk import Address
from shardflow.graph.addresses import EPOCH_SHIFT, STAND_IN
from shardflow.graph.program import Program
from shardflow.graph.recipe import MOST_RANKS
from shardflow.graph.resharding import Resharding
from shardflow.graph.states import State, is_count, read_list
from shardflow.plan import split
from shardflow.plan.order import epoch_size
from shardflow.plan.split import Layout, Ranges

_POSITION_BITS = 44
# Each change of world size cuts the ranges once more for each rank. This allows 75 changes in an epoch on 4,096 ranks.
_MOST_REPLAY_STEPS = 12_000_000


class Spot(NamedTuple):
    """The parts of a sample's address."""

    epoch: int
    lanes: int  # the world size for which that epoch's order was planned
    position: int  # in that order


def spot_of(address: int) -> Spot:
    epoch, rest = divmod(address, 1 << EPOCH_SHIFT)
    return Spot(epoch, *divmod(rest, 1 << _POSITION_BITS))


def first_address(epoch: int, lanes: int) -> int:
    return epoch << EPOCH_SHIFT | lanes << _POSITION_BITS


def size_of_epoch(program: Program, epoch: int, lanes: int) -> int:
    era = program.era_of(epoch)
    total = era.size if era else program.source.size
    assert total is not None
    return epoch_size(total, lanes, program.shuffling.head)


def is_address(program: Program, address: Any) -> bool:
    if type(address) is not int or address < 0:
        return False
    spot = spot_of(address)
    return spot.lanes > 0 and spot.position < size_of_epoch(program, spot.epoch, spot.lanes)


def _whole_epoch(program: Program, epoch: int, lanes: int) -> Ranges:
    start = first_address(epoch, lanes)
    return [(start, start + size_of_epoch(program, epoch, lanes))]


def _own_ranges(program: Program, epoch: int, layout: Layout, state: State | None) -> Ranges:
    if state is None:
        whole = _whole_epoch(program, epoch, layout.world_size)
        turns = epoch * split.length(whole) if program.rotates else 0
        part = (layout.rank - turns) % layout.world_size
        ranges = split.share(whole, part, layout.world_size)
        if (cut := program.last_round) and epoch % cut.rounds >= cut.rounds - cut.last:
            start, stop = split.bounds(round(cut.share * split.length(whole)), part, layout.world_size)
            return split.section(ranges, 0, stop - start)
        return ranges
    ranges = [(start, stop) for start, stop in read_list(state, "ranges")]
    for start, stop in ranges:
        sound = is_address(program, start) and is_address(program, stop - 1) and start < stop
        if not sound or spot_of(start)[:2] != spot_of(stop - 1)[:2]:
            raise ValueError("its positions are outside the data")
    return ranges


def _read_history(state: State | None) -> list[list[int]]:
    history = read_list(state, "history")
    if not all(is_count(size) and 0 < size <= MOST_RANKS and is_count(consumed) for size, consumed in history):
        raise ValueError("its history is impossible")
    if sum(itertools.accumulate(size for size, _ in history)) > _MOST_REPLAY_STEPS:
        raise ValueError(f"its history, of {len(history):,} changes of world size in one epoch, is too long to replay")
    return history


def reshard(program: Program, resharding: Resharding) -> State:
    """Join what all ranks had left, and take a share."""
    ranges: Ranges = []
    for remainder in resharding.remainders:
        ranges += _own_ranges(program, remainder.epoch, remainder.layout, remainder.own)
    return {"epoch": resharding.epoch, "ranges": split.share(sorted(ranges), *resharding.layout)}


class Lane:
    """The addresses that one rank has left of one epoch. Arithmetic alone."""

    def __init__(self, program: Program, layout: Layout, epoch: int, state: State | None) -> None:
        self._program = program
        self._layout = layout
        self._epoch = epoch
        self._history: list[list[int]] = []  # before this world size
        self._consumed = 0
        self._padded = False  # the last of `ranges` is a repeat
        if program.shared:
            self.ranges = self._replay(_read_history(state))
        else:
            self.ranges = _own_ranges(program, epoch, layout, state)
        self.left = split.length(self.ranges)

    def _replay(self, history: list[list[int]]) -> Ranges:
        rank, world_size = self._layout
        if history and history[-1][0] == world_size:
            self._consumed = history[-1][1]
            history = history[:-1]
        self._history = history
        lanes = history[0][0] if history else world_size
        rest = split.remaining(_whole_epoch(self._program, self._epoch, lanes), history)
        total = split.length(rest)
        ranges = split.share(rest, rank, world_size)
        uneven = self._program.options.uneven
        if uneven == "drop":
            ranges = split.section(ranges, 0, total // world_size)
        elif uneven != "keep" and split.length(ranges) * world_size < total:
            self._padded = True
            ranges += split.section(ranges, 0, 1) or split.section(rest, rank % total, rank % total + 1)
        return split.section(ranges, self._consumed)

    def state(self) -> State:
        if not self._program.shared:
            return {"epoch": self._epoch, "ranges": self.ranges}
        if not self._consumed:
            return {"history": self._history}
        return {"history": [*self._history, [self._layout.world_size, self._consumed]]}

    def skip(self, count: int) -> None:
        count = min(count, self.left)
        self.ranges = split.section(self.ranges, count)  # a new list, since snapshots keep the old one
        self._consumed += count
        self.left -= count

    def advance(self, most: int) -> Sequence[Address]:
        """Consume the next addresses, all from one range."""
        start, stop = self.ranges[0]
        addresses = range(start, min(stop, start + most))
        self.skip(len(addresses))
        if self._padded and not self.left:
            return [*addresses[:-1], [STAND_IN, addresses[-1]]]
        return addresses
