"""Which samples of indexed shards stand at which addresses, as pieces to fetch."""

import functools
from collections.abc import Callable

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.recent import Room
from shardflow.deferred import cached
from shardflow.graph.source import SourceSetting
from shardflow.limits import MiB, format_size
from shardflow.plan.copies import Portions
from shardflow.plan.order import Order, Shuffling, Window, block_samples
from shardflow.plan.riffle import order_for
from shardflow.sources.lane import spot_of
from shardflow.sources.pieces import Piece, Run
from shardflow.sources.window_buffer import fitting_cuts

_GAP = MiB // 2  # unwanted bytes that are cheaper to read than to ask around
_REMOTE_STRETCH = 8 * MiB  # of a remote shard, from which one read gathers a view's samples
_KEPT_ORDERS = 3  # this epoch's, the next one's, and one for items that are made again
_RIFFLED_CELL = MiB // 2  # the disk cache's unit, where a block is read in parts
_SHARDS_AT_A_GROUPS_EDGES = 4
_LEAST_KEPT = 0.5  # the share is learned from earlier pieces, and later ones may keep more


class Planner:
    """Cuts one source's order into pieces that fit its share of the memory. It lasts from epoch to epoch."""

    def __init__(
        self, shards: ShardSet, portions: Callable[[int | None], Portions], shuffling: Shuffling, setting: SourceSetting
    ) -> None:
        """`portions` gives those of the first so many shards, or of all."""
        self.shuffling = shuffling
        self._shards = shards
        self._portions = functools.cache(portions)
        self._program = setting.program
        self._resources = setting.resources
        self._seed = setting.program.options.seed
        self._orders: dict[tuple[int, int], Order] = {}
        self._lanes_held = setting.resources.lanes_held
        self._kept_share = 1.0

    @property
    def read_bytes(self) -> int:
        """The stored bytes that one queue may hold."""
        return int(self._resources.read_bytes / self._kept_share)

    def learn(self, piece: Piece) -> None:
        """From one that is all read. TAR headers are not kept, and with many streams their room saves many reads."""
        if self.shuffling.riffles:
            share = max(piece.buffer.size / piece.size, self._kept_share * 7 / 8)
            self._kept_share = min(1.0, max(_LEAST_KEPT, share))

    @cached
    def _fetcher(self) -> Fetcher:
        if not self.shuffling.riffle:
            return self._resources.fetcher(self._shards)
        samples = self.shuffling.group_samples * 3 // 2
        room = Room(samples * self._lanes_held, _SHARDS_AT_A_GROUPS_EDGES * self._lanes_held)
        return self._resources.new_fetcher(self._shards, room)

    def _portions_in(self, epoch: int) -> Portions:
        era = self._program.era_of(epoch)
        return self._portions(era.shards if era else None)

    def window(self, address: int) -> Window:
        epoch, lanes, position = spot_of(address)
        if (epoch, lanes) not in self._orders:
            if len(self._orders) == _KEPT_ORDERS:
                del self._orders[next(iter(self._orders))]
            portions = self._portions_in(epoch)
            self._orders[epoch, lanes] = order_for(
                portions.counts, portions.sizes, self.shuffling, self._seed, epoch, lanes, self._lanes_held
            )
        return self._orders[epoch, lanes].window_at(position)

    def _mean_sizes(self, epoch: int, window: Window) -> np.ndarray:
        return self._shards.mean_sizes[self._portions_in(epoch).shards[window.shards]]

    def _room(self, largest: int) -> int:
        """For one piece. While a sample is read it is there twice, and then later stages hold it."""
        room = self.read_bytes - 2 * largest
        return room * 7 // 8 if self.shuffling.riffles else room  # many end together, so the next must be read in time

    def piece_at(self, epoch: int, window: Window, positions: np.ndarray) -> Piece:
        """For these positions of one window, in that order."""
        shards, firsts, counts, sizes = (column[window.shards] for column in self._portions_in(epoch))
        # What a riffled piece leaves out of a block is another piece's.
        gaps = ((0 if self.shuffling.riffles else _GAP) // self._shards.mean_sizes[shards]).tolist()
        block_steps = block_samples(counts, sizes, self.shuffling.block_bytes)
        steps = np.minimum(block_steps, self._most_in_a_read(shards))
        if self.shuffling.riffles and self._shards.cache:
            steps = np.minimum(steps, block_samples(counts, sizes, _RIFFLED_CELL))
        cuts = (steps < block_steps) | (self.shuffling.riffles and bool(self._shards.cache))
        runs: list[Run] = []
        for block, places, slots in window.runs(positions, gaps):
            run = Run(int(shards[block]), places + firsts[block], slots, int(steps[block]))
            runs += run.cut(run.places // run.step) if cuts[block] else [run]
        return Piece(self._fetcher, self._resources, runs, self._seed, epoch)

    def _most_in_a_read(self, shards: np.ndarray) -> np.ndarray | int:
        """A sparse view takes a request for each sample or two, and those of one read are made one after another."""
        if not self._shards.view or self._program.source.local:
            return 2**62
        return block_samples(self._shards.item_counts[shards], self._shards.table.sizes[shards], _REMOTE_STRETCH)

    def next_piece(self, start: int, stop: int) -> Piece:
        """For the first of these addresses, as far as their window and the memory go."""
        epoch, _, position = spot_of(start)
        window = self.window(start)
        window_bytes = int(self._mean_sizes(epoch, window) @ (window.stops - window.firsts))
        each = max(1, window_bytes // (window.stop - window.start))
        count = min(stop - start, window.stop - position)
        if count > 1 and count * each > self._room(each):
            most = max(1, self._room(each) // each)
            count = (
                -(-count // -(-count // most)) if self.shuffling.riffles else most
            )  # equal, since each has all blocks
            self._warn(window_bytes, each)
        return self.piece_at(epoch, window, np.arange(position, position + count))

    def recut(self, piece: Piece) -> list[Piece]:
        """Pieces to take the place of one whose samples turned out larger than planned; none if it fits as it is."""
        sizes = piece.slot_sizes()
        largest = int(sizes.max())
        room = self._room(largest)
        largest_read = max(read.size for read in piece.waiting)
        if len(sizes) == 1 or piece.size + largest_read <= self._resources.read_bytes:
            return []
        if sizes.sum() > room:
            self._warn(int(sizes.sum()), int(sizes.mean()))
        pieces = []
        for start, stop in fitting_cuts(sizes, max(room, self._resources.read_bytes // 4)):
            runs = list(piece.runs_of(start, stop, self.shuffling.block_bytes))
            pieces.append(Piece(self._fetcher, self._resources, runs, self._seed, piece.epoch))
            pieces[-1].trust_sizes()
        return pieces

    def _warn(self, window_bytes: int, sample_bytes: int) -> None:
        # Larger samples are read one by one, and just once. So are all local ones of a view or a join.
        gathers = self._program.source.local and (self._shards.view or self._shards.sides)
        if self.shuffling.permute and not self.shuffling.riffle and sample_bytes < _GAP and not gathers:
            self._resources.warn_once(
                "a window of %s does not fit in the loader's memory, so it is read more than once; "
                "raise memory=, or lower window_size=",
                format_size(window_bytes),
            )
