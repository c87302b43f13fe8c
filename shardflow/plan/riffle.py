"""An order for a rank that reads many streams at once: lanes, or the sources of an exact mix.

A window's blocks are each read from front to back, and are interleaved at random, as cards are in a riffle. So any part
of a window is a short range of each block: memory decides the size of a read, and never the order or the bytes read.
Saved states pin all this.
"""

from dataclasses import replace

import numpy as np

from shardflow.deferred import cached
from shardflow.plan import hashing
from shardflow.plan.order import GROUP, Order, Shuffling, Spans, Tape, Window, cut, dealt_tape, spans_between
from shardflow.plan.split import bounds

ALL_GROUPS = 2 * GROUP  # the samples in the present groups of all streams, which bounds the indexes that a rank holds
_WINDOWS_OF_ALL_LANES = 4
_FEWEST_BLOCKS = 4  # in a lane's window
_SMALLEST_GROUP = 1024
_JITTER_BITS = 20


def divided(whole: Shuffling, lanes: int, sources: int) -> Shuffling:
    """The options for each stream, where one rank may hold that many lanes of that many sources."""
    window = max(whole.window_bytes * _WINDOWS_OF_ALL_LANES // lanes, _FEWEST_BLOCKS * whole.block_bytes)
    return replace(
        whole,
        window_bytes=min(whole.window_bytes, window),
        window_samples=-(-whole.window_samples // lanes),
        group_samples=min(GROUP, max(_SMALLEST_GROUP, ALL_GROUPS // (lanes * sources))),
    )


class RiffledWindow(Window):
    """Each block starts at a random sample and wraps around. Its samples are spread evenly over the window."""

    def _places(self, positions: np.ndarray) -> np.ndarray:
        slots = positions - self.start
        if self.key is None:
            return slots
        lengths = self.stops - self.firsts
        size = self.stop - self.start
        # A sample's slot is within one for each block of its share of the way, so the others need not be sorted.
        lows = np.maximum(0, (int(slots.min()) - len(lengths)) * lengths // size - 1)
        highs = np.minimum(lengths, (int(slots.max()) + len(lengths) + 1) * lengths // size + 2)
        counts = highs - lows
        blocks = np.repeat(np.arange(len(lengths)), counts)
        numbers = np.arange(len(blocks)) + (highs - np.cumsum(counts))[blocks]
        starts = (np.cumsum(lengths) - lengths)[blocks]
        jitter = (hashing.keys(self.key, starts + numbers) >> np.uint64(64 - _JITTER_BITS)) / 2**_JITTER_BITS
        order = np.argsort((numbers + jitter) / lengths[blocks], kind="stable")[slots - lows.sum()]
        entries = hashing.keys(hashing.key(self.key, "entries"), np.arange(len(lengths))) % lengths.astype(np.uint64)
        blocks = blocks[order]
        return starts[order] + (numbers[order] + entries.astype(np.int64)[blocks]) % lengths[blocks]


class RiffledOrder(Order):
    """Its groups are small, so a lane shuffles its own part of the tape once more before it is cut into them."""

    window_type = RiffledWindow

    @property
    def _blocks_in_window(self) -> int:
        return max(1, self._options.window_bytes // self._options.block_bytes)

    @cached
    def _tape(self) -> Tape:
        options = self._options
        if not options.deal:
            return dealt_tape(self._counts, None, None)
        if options.same_shards:
            return dealt_tape(self._counts, None, hashing.key("same shards", self._seed))
        # A span costs its shard's whole index, so shards are cut only where all indexes can be held.
        fits = self._total <= options.group_samples * self._lanes
        longest = -(-self._total // (self._blocks_in_window * self._lanes)) if fits else None
        return dealt_tape(self._counts, longest, self._key)

    def _start_on_tape(self, lane: int) -> int:
        """Where the ranks take turns with the odd samples, a lane's number moves on each epoch. Its shards must not."""
        options = self._options
        if not (options.same_shards and options.rotates):
            return bounds(self._total, lane, self._lanes)[0]
        each, odd = divmod(self._total, self._lanes)
        turn = self._epoch * self._total % self._lanes
        place = (lane + turn) % self._lanes
        return place * each + int(((np.arange(place) - turn) % self._lanes < odd).sum())

    def _spans(self, lane: int, low: int, high: int) -> Spans:
        start = self._start_on_tape(lane)
        if not self._options.deal or self._options.head is not None:
            return spans_between(self._tape, start + low, start + high)
        first, stop = bounds(self._total, lane, self._lanes)
        shards, firsts, stops = spans_between(self._tape, start, start + stop - first)
        owners, firsts, stops = cut(firsts, stops, max(1, self._options.group_samples // 2))
        order = hashing.permutation(hashing.key(self._key, "lane", lane), len(owners))
        edges = np.concatenate([[0], np.cumsum((stops - firsts)[order])])
        return spans_between(Tape(shards[owners][order], firsts[order], edges), low, high)

    def _block_samples(self, shards: np.ndarray, group_samples: int) -> np.ndarray:
        """Little data gets small blocks, down to single samples, so that it is as well mixed."""
        samples = super()._block_samples(shards, group_samples)
        return np.minimum(samples, -(-group_samples // self._blocks_in_window)) if self._options.permute else samples


def order_for(
    counts: np.ndarray, sizes: np.ndarray, options: Shuffling, seed: int, epoch: int, lanes: int, kept_groups: int = 1
) -> Order:
    kind = RiffledOrder if options.riffle else Order
    return kind(counts, sizes, options, seed, epoch, lanes, kept_groups)
