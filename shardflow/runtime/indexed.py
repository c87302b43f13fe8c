"""The source node for indexed shards: reading the plan's blocks ahead, within the memory budget."""

import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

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

_AHEAD_PIECES = 64
_GAP = MiB // 2  # unwanted bytes that are cheaper to read than to ask around
_NEARBY_ATTEMPTS = 3
_NEXT_EPOCH = "next epoch"


class _Read(NamedTuple):
    call: Callable[[], None]
    shard: int
    size: int


class _Piece:
    """Some samples of one window, on their way from storage. Sizes count stored bytes."""

    def __init__(self, shelf: Shelf, count: int, reads: list[_Read]) -> None:
        self.shelf, self.count, self.size, self.taken = shelf, count, sum(read.size for read in reads), 0
        self.waiting = deque(reads)
        self.running: list[tuple[Task, int]] = []
        self._asked = 0

    def held(self) -> int:
        return int(self._asked * self.shelf.share_held)

    def start(self, runner: Runner, room: float = math.inf) -> None:
        while self.waiting and self.waiting[0].size <= room:
            call, shard, size = self.waiting.popleft()
            self.running.append((runner.fetch(call), shard))
            self._asked, room = self._asked + size, room - size


class Indexed(Lane):
    def __init__(self, program: Program, runner: Runner, shuffling: Shuffling, epoch: int, state: State | None) -> None:
        super().__init__(program, runner, epoch, state)
        assert isinstance(program.source, Shards)
        self._shards, self._shuffling = program.source.shards, shuffling
        self._table = self._shards.table
        self._orders: dict[tuple[int, int], Order] = {}
        self._pieces: deque[_Piece] = deque()
        self._unplanned: split.Ranges | None = None
        self._first_plan: split.Ranges = []
        self._cap: int | None = None
        self._room_made = True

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

    def _piece(self, epoch: int, window: Window, positions: np.ndarray) -> _Piece:
        """Plan the ranged reads for these positions, with each read's samples going straight to their slots."""
        table, reader = self._table, self._runner.reader(self._shards)
        each = self._sample_bytes(window).tolist()
        steps = block_samples(table.counts[window.shards], table.sizes[window.shards], self._shuffling.block_bytes)
        numbers, reads = np.empty(len(positions), np.int64), list[_Read]()

        def read(number: int, shard: int, step: int, wanted: np.ndarray, slots: np.ndarray) -> None:
            first, stop = int(wanted[0]), int(wanted[-1]) + 1
            block = reader.read(shard, first, stop, step)
            every = len(wanted) == stop - first and bool((wanted[1:] != wanted[:-1]).all())
            shelf.put(number, block, None if every else wanted - first, slots)

        for block, samples, slots in window.runs(positions, [_GAP // max(1, size) for size in each]):
            shard = int(window.shards[block])
            numbers[slots] = table.firsts[shard] + samples
            call = functools.partial(read, len(reads), shard, int(steps[block]), samples, slots)
            reads.append(_Read(call, shard, each[block] * len(samples)))
        shelf = Shelf(hashing.keys(hashing.key("sample", self._program.options.seed, epoch), numbers), len(reads))
        return _Piece(shelf, len(positions), reads)

    def _await(self, piece: _Piece) -> None:
        for task, shard in piece.running:
            self._runner.wait(task, "storage", self._reading(shard))
        piece.running = []

    def _reading(self, shard: int) -> Callable[[], str]:
        return lambda: f"reading {urls.redact(self._table.shards[shard].url)}"

    def limit(self, count: int) -> None:
        super().limit(count)
        self._cap = self._allowed if self._allowed < self._left else None

    def _begin(self) -> None:
        self._unplanned = self._first_plan = split.section(self.ranges, 0, self._allowed)

    def _plan(self) -> None:
        assert self._unplanned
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
        self._pieces.append(self._piece(epoch, window, np.arange(position, position + count)))
        self._unplanned = split.section(self._unplanned, count)

    def _successor(self) -> "Indexed":
        notes, key = self._runner.notes, (self._program, _NEXT_EPOCH)
        if key not in notes:
            notes[key] = Indexed(self._program, self._runner, self._shuffling, self.epoch + 1, None)
            notes[key].limit(self._cap or self._table.total)
            notes[key]._begin()
        return notes[key]

    def _read_ahead(self) -> None:
        """The first piece is read whatever it takes, and later ones as the taking of it makes room."""
        runner = self._runner
        if self._unplanned is None:
            self._begin()
            if early := runner.notes.pop((self._program, _NEXT_EPOCH), None):
                if early._first_plan == self._first_plan:
                    self._pieces, self._unplanned = early._pieces, early._unplanned
                else:
                    early.close()
        if not self._pieces:
            self._plan()
        self._pieces[0].start(runner)
        window = max(self._pieces[0].size, self._shuffling.window_bytes if self._shuffling.permute else 0)
        allowed = min(runner.read_bytes, window + runner.lead_bytes)
        while True:
            node = self._successor() if not self._unplanned and runner.next_pass else self
            pieces = [*self._pieces, *(node._pieces if node is not self else ())]
            pieces[-1].start(runner, allowed - sum(piece.held() for piece in pieces))
            if len(pieces) > _AHEAD_PIECES or pieces[-1].waiting or not node._unplanned:
                break
            node._plan()
        self._await(pieces[0])
        runner.meter.hold(self._program, sum(piece.shelf.size() for piece in pieces))

    def pull(self, most: int) -> Chunk | None:
        if self._allowed <= 0:
            return None
        if self._room_made:
            self._read_ahead()
        piece = self._pieces[0]
        share, addresses = piece.shelf.share_held, self.advance(min(most, piece.count - piece.taken))
        chunk = piece.shelf.take(piece.taken, addresses)
        piece.taken += len(chunk)
        self._room_made = piece.shelf.share_held < share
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
            piece = self._piece(epoch, window, np.array([a - base for a in some]))
            if trial and len(piece.waiting) == 1:  # not behind a window's worth of read-ahead
                piece.waiting.pop().call()
            piece.start(self._runner)
            parts.append((piece, some))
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
            for task, _ in piece.running:
                task.cancel()
        self._pieces.clear()
