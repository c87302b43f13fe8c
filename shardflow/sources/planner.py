"""Which samples of indexed shards stand at which addresses, as pieces to fetch."""

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.graph.source import SourceSetting
from shardflow.limits import MiB, format_size
from shardflow.plan.order import Order, Shuffling, Window
from shardflow.sources.lane import spot_of
from shardflow.sources.pieces import Piece, Run
from shardflow.sources.sized import sample_seeds
from shardflow.sources.window_buffer import fitting_cuts

_GAP = MiB // 2  # unwanted bytes that are cheaper to read than to ask around
_KEPT_ORDERS = 3  # this epoch's, the next one's, and one for items that are made again


class Planner:
    """Cuts one source's order into pieces that fit its share of the memory. It lasts from epoch to epoch."""

    def __init__(self, shards: ShardSet, shuffling: Shuffling, setting: SourceSetting) -> None:
        self.shuffling = shuffling
        self._shards = shards
        self._table = shards.table
        self._program = setting.program
        self._resources = setting.resources
        self._orders: dict[tuple[int, int], Order] = {}

    def window(self, address: int) -> Window:
        epoch, lanes, position = spot_of(address)
        if (epoch, lanes) not in self._orders:
            if len(self._orders) == _KEPT_ORDERS:
                del self._orders[next(iter(self._orders))]
            seed = self._program.options.seed
            self._orders[epoch, lanes] = Order(
                self._table.counts, self._table.sizes, self.shuffling, seed, epoch, lanes
            )
        return self._orders[epoch, lanes].window_at(position)

    def _mean_sizes(self, window: Window) -> np.ndarray:
        return self._table.sizes[window.shards] // self._table.counts[window.shards]

    def _room(self, largest: int) -> int:
        """For one piece. While a sample is read it is there twice, and then later stages hold it."""
        return self._resources.read_bytes - 2 * largest

    def piece_at(self, epoch: int, window: Window, positions: np.ndarray) -> Piece:
        """For these positions of one window, in that order."""
        gaps = [_GAP // max(1, size) for size in self._mean_sizes(window).tolist()]
        numbers = np.empty(len(positions), np.int64)
        runs = []
        for block, samples, slots in window.runs(positions, gaps):
            shard = int(window.shards[block])
            numbers[slots] = self._table.firsts[shard] + samples
            runs.append(Run(shard, samples, slots))
        seeds = sample_seeds(self._program, epoch, numbers)
        return Piece(self._shards, self._resources, runs, seeds, self.shuffling.block_bytes)

    def next_piece(self, start: int, stop: int) -> Piece:
        """For the first of these addresses, as far as their window and the memory go."""
        epoch, _, position = spot_of(start)
        window = self.window(start)
        window_bytes = int(self._mean_sizes(window) @ (window.stops - window.firsts))
        each = max(1, window_bytes // (window.stop - window.start))
        count = min(stop - start, window.stop - position)
        if count > 1 and count * each > self._room(each):
            count = max(1, self._room(each) // each)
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
            runs = list(piece.runs_of(start, stop))
            seeds = piece.buffer.seeds[start:stop]
            pieces.append(Piece(self._shards, self._resources, runs, seeds, self.shuffling.block_bytes))
            pieces[-1].trust_sizes()
        return pieces

    def _warn(self, window_bytes: int, sample_bytes: int) -> None:
        if self.shuffling.permute and sample_bytes < _GAP:  # larger samples are read one by one, and just once
            self._resources.warn_once(
                "a window of %s does not fit in the loader's memory, so it is read more than once; "
                "raise memory=, or lower window_size=",
                format_size(window_bytes),
            )
