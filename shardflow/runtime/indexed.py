"""The source node for indexed shards: reading the plan's blocks ahead, within the memory budget."""

import functools
import logging
from collections import deque
from collections.abc import Callable

import numpy as np

from shardflow.limits import MiB, format_size
from shardflow.plan import hashing, split
from shardflow.plan.order import Order, Shuffling, Window, block_samples
from shardflow.pools.threads import Task
from shardflow.runtime.lane import Lane, locate
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import Shards
from shardflow.runtime.runner import Runner
from shardflow.runtime.shelf import Shelf
from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Chunk
from shardflow.stages.node import Lost, State
from shardflow.storage import urls

log = logging.getLogger("shardflow")

_AHEAD_BYTES, _AHEAD_PIECES = 96 * MiB, 64  # under the smallest default window, so that just one is read ahead
_GAP = MiB // 2  # unwanted bytes that are cheaper to read than to ask around
_NEARBY_ATTEMPTS = 3


class _Piece:
    """Some samples of one window, on their way from storage."""

    def __init__(self, shelf: Shelf, count: int, size: int) -> None:
        self.shelf, self.count, self.size, self.taken = shelf, count, size, 0
        self.reads: list[tuple[Task, int]] = []


class Indexed(Lane):
    def __init__(self, program: Program, runner: Runner, shuffling: Shuffling, epoch: int, state: State | None) -> None:
        super().__init__(program, runner.layout, epoch, state)
        assert isinstance(program.source, Shards)
        self._shards, self._runner, self._shuffling = program.source.shards, runner, shuffling
        self._table = self._shards.table
        self._orders: dict[tuple[int, int], Order] = {}
        self._pieces: deque[_Piece] = deque()
        self._unplanned: split.Ranges | None = None
        self._first_plan: split.Ranges = []
        self._cap: int | None = None

    def _window(self, address: int) -> Window:
        epoch, lanes, position = locate(address)
        if not 0 <= position < self.size_of(address):
            raise Lost.because("its position is outside the data")
        if (epoch, lanes) not in self._orders:
            self._orders = dict(list(self._orders.items())[-1:])
            table, seed = self._table, self._program.options.seed
            self._orders[epoch, lanes] = Order(table.counts, table.sizes, self._shuffling, seed, epoch, lanes)
        return self._orders[epoch, lanes].window_at(position)

    def _sample_bytes(self, window: Window) -> np.ndarray:
        return self._table.sizes[window.shards] // self._table.counts[window.shards]

    def _fetch(self, epoch: int, window: Window, positions: np.ndarray, now: bool = False) -> _Piece:
        """Start the ranged reads for these positions, with each read's samples going straight to their slots."""
        table, reader = self._table, self._runner.reader(self._shards)
        blocks, samples = window.samples(positions)
        numbers, sample_bytes = table.firsts[window.shards][blocks] + samples, self._sample_bytes(window)[blocks]
        slots = np.argsort(numbers)
        blocks, samples = blocks[slots], samples[slots]
        breaks = np.flatnonzero((np.diff(blocks) != 0) | ((np.diff(samples) - 1) * sample_bytes[slots][1:] > _GAP)) + 1
        shelf = Shelf(hashing.keys(hashing.key("sample", self._program.options.seed, epoch), numbers), len(breaks) + 1)
        piece = _Piece(shelf, len(positions), int(sample_bytes.sum()))
        steps = block_samples(table.counts[window.shards], table.sizes[window.shards], self._shuffling.block_bytes)

        def read(number: int, shard: int, step: int, wanted: np.ndarray, places: np.ndarray) -> None:
            first, stop = int(wanted[0]), int(wanted[-1]) + 1
            block = reader.read(shard, first, stop, step)
            every = len(wanted) == stop - first and bool(np.diff(wanted).all())
            shelf.put(number, block, None if every else wanted - first, places)

        for number, (low, high) in enumerate(zip([0, *breaks.tolist()], [*breaks.tolist(), len(slots)])):
            shard = int(window.shards[blocks[low]])
            call = functools.partial(read, number, shard, int(steps[blocks[low]]), samples[low:high], slots[low:high])
            if now and not len(breaks):  # not behind a window's worth of read-ahead
                call()
            else:
                piece.reads.append((self._runner.fetch(call), shard))
        return piece

    def _await(self, piece: _Piece) -> None:
        for task, shard in piece.reads:
            self._runner.wait(task, "storage", self._reading(shard))
        piece.reads = []

    def _reading(self, shard: int) -> Callable[[], str]:
        return lambda: f"reading {urls.redact(self._table.shards[shard].url)}"

    def limit(self, count: int) -> None:
        super().limit(count)
        self._cap = self._allowed if self._allowed < self._left else None

    def _begin(self) -> None:
        self._unplanned = self._first_plan = split.section(self.ranges, 0, self._allowed)

    def _plan(self, held: int, ahead: list[_Piece], needed: bool) -> bool:
        """Start on the next piece if there is room, or if it is `needed` now."""
        if not self._unplanned:
            return False
        if not needed and (len(ahead) >= _AHEAD_PIECES or sum(piece.size for piece in ahead) >= _AHEAD_BYTES):
            return False
        (start, stop), room = self._unplanned[0], self._runner.read_bytes
        window, (epoch, _, position) = self._window(start), locate(start)
        each = max(1, int(self._sample_bytes(window) @ (window.stops - window.firsts)) // (window.stop - window.start))
        count = min(stop - start, window.stop - position)
        if count > 1 and count * each > room:
            count = max(1, room // each)
            if self._shuffling.permute and not self._runner.notes.get("warned"):
                self._runner.notes["warned"] = True
                log.warning(
                    "a window of %s does not fit in the loader's memory, so it is read more than once; "
                    "raise memory=, or lower window_size=",
                    format_size(each * (window.stop - window.start)),
                )
        if not needed and held + count * each > room:
            return False
        self._pieces.append(self._fetch(epoch, window, np.arange(position, position + count)))
        self._unplanned = split.section(self._unplanned, count)
        return True

    def _read_ahead(self) -> None:
        notes, key = self._runner.notes, (self._program, "next epoch")
        if self._unplanned is None:
            self._begin()
            if early := notes.pop(key, None):
                if early._first_plan == self._first_plan:
                    self._pieces, self._unplanned = early._pieces, early._unplanned
                else:
                    early.close()
        while True:
            node = self
            if not self._unplanned and self._runner.next_pass:
                if key not in notes:
                    notes[key] = Indexed(self._program, self._runner, self._shuffling, self.epoch + 1, None)
                    notes[key].limit(self._cap or self._table.total)
                    notes[key]._begin()
                node = notes[key]
            pieces = [*self._pieces, *(node._pieces if node is not self else ())]
            held = sum(piece.size for piece in pieces)
            if not node._plan(held, pieces[1:], needed=not self._pieces and node is self):
                self._runner.meter.hold(self._program, held)
                return

    def pull(self, most: int) -> Chunk | None:
        if self._allowed <= 0:
            return None
        if not self._pieces or not self._pieces[0].taken:  # room is made only by finishing a piece
            self._read_ahead()
        piece = self._pieces[0]
        self._await(piece)
        addresses = self.advance(min(most, piece.count - piece.taken))
        chunk = piece.shelf.take(piece.taken, addresses)
        piece.taken += len(chunk)
        if piece.taken == piece.count:
            self._pieces.popleft()
        self._runner.meter.counts["samples_read"] += len(chunk)
        return chunk

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        order, parts, done = sorted(range(len(addresses)), key=addresses.__getitem__), [], 0
        while done < len(order):
            first = addresses[order[done]]
            window, (epoch, _, position) = self._window(first), locate(first)
            base, start = first - position, done
            while done < len(order) and addresses[order[done]] < base + window.stop:
                done += 1
            some = [addresses[i] for i in order[start:done]]
            parts.append((self._fetch(epoch, window, np.array([a - base for a in some]), now=trial), some))
        for piece, _ in parts:
            self._await(piece)
        chunk = Chunk.join([piece.shelf.take(0, some) for piece, some in parts])
        return chunk.select(np.argsort(order).tolist())

    def stand_in(self, address: Address, attempt: int) -> Address:
        """First from the same window, whose indexes are at hand."""
        window, anywhere = self._window(address), super().stand_in(address, attempt)
        if attempt >= _NEARBY_ATTEMPTS:
            return anywhere
        return address - locate(address)[2] + window.start + locate(anywhere)[2] % (window.stop - window.start)

    def close(self) -> None:
        for piece in self._pieces:
            for task, _ in piece.reads:
                task.cancel()
        self._pieces.clear()
