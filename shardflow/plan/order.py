"""An epoch's order, as a pure function of the shard table, seed, epoch and number of lanes.

Shards are shuffled and laid end to end on a tape, which is cut into one lane per rank. A lane is cut into groups,
a group's blocks are shuffled and cut into windows, and a window's samples are permuted.
Saved states pin this order, so it must never change for given options.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardflow.deferred import cached
from shardflow.limits import MiB
from shardflow.plan import hashing
from shardflow.plan.split import bounds, part_at

GROUP = 1 << 20  # samples, which bounds the indexes that a rank holds
_SPANS_PER_LANE = 16


@dataclass(frozen=True)
class Shuffling:
    """The options that decide an order, besides the seed."""

    block_bytes: int = 4 * MiB
    window_bytes: int = 256 * MiB
    window_samples: int = 1  # the least that a window holds
    deal: bool = False  # shuffle the shards, and so deal them to the ranks anew
    permute: bool = False  # shuffle within each lane
    head: int | None = None  # keep only the first samples of each lane: a `take` before the shuffle
    riffle: bool = False  # a rank may read many such orders at once; see plan/riffle.py
    group_samples: int = GROUP
    same_shards: bool = False  # each lane has the same part of the data in every epoch
    rotates: bool = False  # the ranks take turns with the odd samples, which only `same_shards` needs to know

    @property
    def riffles(self) -> bool:
        return self.riffle and self.permute


def epoch_size(total: int, lanes: int, head: int | None) -> int:
    return total if head is None else min(total, head * lanes)


def block_samples(counts: np.ndarray, sizes: np.ndarray, block_bytes: int) -> np.ndarray:
    """Samples per block, for each shard. Blocks start at multiples of it, so that every epoch has the same ones."""
    return np.maximum(1, block_bytes // np.maximum(1, sizes // np.maximum(1, counts)))


def cut(firsts: np.ndarray, stops: np.ndarray, step: np.ndarray | int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each range at the multiples of its step. Gives each piece's range number, first and stop."""
    steps = np.broadcast_to(step, firsts.shape)
    pieces = np.where(stops > firsts, (stops - 1) // steps - firsts // steps + 1, 0)
    owner = np.repeat(np.arange(len(firsts)), pieces)
    number = np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner] + (firsts // steps)[owner]
    return (
        owner,
        np.maximum(firsts[owner], number * steps[owner]),
        np.minimum(stops[owner], (number + 1) * steps[owner]),
    )


class Tape(NamedTuple):
    """Spans laid end to end: each one's shard and first sample, and the position at which it starts."""

    shards: np.ndarray
    firsts: np.ndarray
    edges: np.ndarray  # ends with the tape's length


Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # each one's shard, first sample and stop


def dealt_tape(counts: np.ndarray, longest: int | None, key: int | None) -> Tape:
    """The shards, cut into spans if there is a `longest`, and shuffled if there is a `key`."""
    shards = np.arange(len(counts))
    firsts = np.zeros_like(counts)
    stops = counts
    if longest is not None:
        shards, firsts, stops = cut(firsts, stops, longest)
    if key is not None:
        order = hashing.permutation(key, len(shards))
        shards = shards[order]
        firsts = firsts[order]
        stops = stops[order]
    return Tape(shards, firsts, np.concatenate([[0], np.cumsum(stops - firsts)]))


def spans_between(tape: Tape, low: int, high: int) -> Spans:
    shards, firsts, edges = tape
    spans = np.arange(np.searchsorted(edges, low, "right") - 1, np.searchsorted(edges, high, "left"))
    shift = firsts[spans] - edges[spans]
    return shards[spans], np.maximum(edges[spans], low) + shift, np.minimum(edges[spans + 1], high) + shift


class Window(NamedTuple):
    """Positions start:stop. Block i holds samples firsts[i]:stops[i] of shard shards[i]."""

    start: int
    stop: int
    shards: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray
    key: int | None

    def _places(self, positions: np.ndarray) -> np.ndarray:
        """For each position, its place among the blocks' samples laid end to end."""
        slots = positions - self.start
        return slots if self.key is None else hashing.permutation(self.key, self.stop - self.start)[slots]

    def samples(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, its block and its number in that block's shard."""
        places = self._places(positions)
        lengths = self.stops - self.firsts
        blocks = np.repeat(np.arange(len(lengths)), lengths)[places]
        return blocks, places + (self.stops - np.cumsum(lengths))[blocks]

    def runs(self, positions: np.ndarray, gaps: list[int]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The same by block, in the order of the data: a block, its samples, and their places in `positions`.

        A run of block i ends where more than `gaps[i]` samples are left out.
        """
        places = self._places(positions)
        edges = np.cumsum(self.stops - self.firsts)
        whole = len(places) == edges[-1] and (np.diff(positions) == 1).all()
        if whole:  # inverting is much quicker than sorting
            slots = np.empty_like(places)
            slots[places] = np.arange(len(places))
        else:
            slots = np.argsort(places)
        places = places[slots]
        cuts = np.searchsorted(places, np.append(0, edges))
        order = np.lexsort((self.firsts, self.shards))
        for block in order[(cuts[1:] > cuts[:-1])[order]].tolist():
            mine = slice(cuts[block], cuts[block + 1])
            samples = places[mine] + (self.stops[block] - edges[block])
            breaks = [] if whole else (np.flatnonzero(np.diff(samples) - 1 > gaps[block]) + 1).tolist()
            for low, high in itertools.pairwise([0, *breaks, len(samples)]):
                yield block, samples[low:high], slots[mine][low:high]


class _Group(NamedTuple):
    """The blocks of one group, in their order."""

    start: int
    shards: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray
    edges: np.ndarray  # the position at which each block starts, and the group's end
    windows: np.ndarray  # the block at which each window starts, and the number of blocks


class Order:
    """One epoch's order. It plans one group at a time, and keeps the latest of the last `kept_groups` lanes."""

    window_type = Window

    def __init__(
        self,
        counts: np.ndarray,
        sizes: np.ndarray,
        options: Shuffling,
        seed: int,
        epoch: int,
        lanes: int,
        kept_groups: int = 1,
    ) -> None:
        self._counts = counts
        self._sizes = sizes
        self._options = options
        self._seed = seed
        self._epoch = epoch
        self._lanes = lanes
        self._key = hashing.key("order", seed, epoch)
        self._total = int(counts.sum())
        self.size = epoch_size(self._total, lanes, options.head)
        self._kept_groups = kept_groups
        self._groups: dict[int, _Group] = {}  # by lane

    @cached
    def _tape(self) -> Tape:
        if not self._options.deal:
            return dealt_tape(self._counts, None, None)
        # With few shards, or a giant one, whole shards would give a rank the same samples every epoch.
        return dealt_tape(self._counts, -(-self._total // (_SPANS_PER_LANE * self._lanes)), self._key)

    def _spans(self, lane: int, low: int, high: int) -> Spans:
        """Those that hold the lane's samples `low` to `high`."""
        start = bounds(self._total, lane, self._lanes)[0]
        return spans_between(self._tape, start + low, start + high)

    def _block_samples(self, shards: np.ndarray, group_samples: int) -> np.ndarray:
        return block_samples(self._counts[shards], self._sizes[shards], self._options.block_bytes)

    def _group_at(self, position: int) -> _Group:
        lane = part_at(position, self.size, self._lanes)
        group = self._groups.pop(lane, None)
        if not group or not group.start <= position < group.edges[-1]:
            group = self._plan_group(lane, position)
        self._groups[lane] = group
        if len(self._groups) > self._kept_groups:
            del self._groups[next(iter(self._groups))]
        return group

    def window_at(self, position: int) -> Window:
        group = self._group_at(position)
        block = np.searchsorted(group.edges, position, "right") - 1
        number = np.searchsorted(group.windows, block, "right") - 1
        blocks = slice(group.windows[number], group.windows[number + 1])
        start = int(group.edges[blocks.start])
        stop = int(group.edges[blocks.stop])
        key = hashing.key(self._key, "window", start) if self._options.permute else None
        return self.window_type(start, stop, group.shards[blocks], group.firsts[blocks], group.stops[blocks], key)

    def _plan_group(self, lane: int, position: int) -> _Group:
        options = self._options
        lane_start, lane_stop = bounds(self.size, lane, self._lanes)
        samples = lane_stop - lane_start
        groups = max(1, min(-(-samples // options.group_samples), samples // options.window_samples))
        low, high = bounds(samples, part_at(position - lane_start, samples, groups), groups)
        start = lane_start + low
        shards, firsts, stops = self._spans(lane, low, high)
        owner, firsts, stops = cut(firsts, stops, self._block_samples(shards, high - low))
        shards = shards[owner]
        windows = np.arange(len(shards) + 1)
        if options.permute:
            order = hashing.permutation(hashing.key(self._key, "blocks", start), len(shards))
            shards = shards[order]
            firsts = firsts[order]
            stops = stops[order]
            windows = _windows(stops - firsts, self._sizes[shards] // self._counts[shards], options)
        return _Group(start, shards, firsts, stops, start + np.concatenate([[0], np.cumsum(stops - firsts)]), windows)


def _windows(lengths: np.ndarray, sample_bytes: np.ndarray, options: Shuffling) -> np.ndarray:
    """Cut the blocks into windows of about equal bytes, none with fewer samples than asked for."""
    samples = np.concatenate([[0], np.cumsum(lengths)])
    sizes = np.concatenate([[0], np.cumsum(lengths * np.maximum(1, sample_bytes))])
    total = int(sizes[-1])
    count = min(-(-total // options.window_bytes), len(lengths))
    cuts = [0]
    for number in range(1, count):
        cut = int(np.searchsorted(sizes, total * number // count))
        if min(samples[cut] - samples[cuts[-1]], samples[-1] - samples[cut]) >= options.window_samples:
            cuts.append(cut)
    return np.array([*cuts, len(lengths)])
