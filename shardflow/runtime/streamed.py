"""The source node for shards without an index: several are read at once, and their blocks are interleaved."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardflow.archive.block import Block, from_samples
from shardflow.archive.grouping import Sample
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.errors import Cancelled
from shardflow.limits import MiB
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import Shards
from shardflow.runtime.runner import Runner
from shardflow.runtime.shelf import Shelf
from shardflow.stages.addresses import EPOCH_SHIFT, Address
from shardflow.stages.chunk import Chunk
from shardflow.stages.node import Count, Lost, Node, State
from shardflow.storage import urls

# Saved states pin all of these. An address holds a shard, its block's offset in 512-byte units, and a sample of that.
_SLOTS, _UNSHUFFLED_SLOTS, _LARGEST_BLOCK = 8, 4, MiB
_SAMPLE_BITS, _OFFSET_BITS = 11, 32
_NEARBY_ATTEMPTS = 3


class _Run(NamedTuple):
    """A block, and where it lies in its shard."""

    block: Block
    shard: int
    start: int
    stop: int


def _runs(reader: Reader, shards: ShardSet, shard: int, offset: int, size: int) -> Generator[_Run, None, None]:
    """Blocks end at places that follow from the data alone, so a resumed read cuts the same ones."""
    name, samples = urls.redact(shards.table.shards[shard].url), list[Sample]()
    with contextlib.closing(reader.stream(shard, offset)) as stream:
        for sample in stream:
            samples.append(sample)
            if sample.end - offset >= size:
                stop = sample.end + 511 & ~511
                yield _Run(from_samples(name, samples, shards.keep), shard, offset, stop)
                offset, samples = stop, []
    if samples:
        yield _Run(from_samples(name, samples, shards.keep), shard, offset, samples[-1].end + 511 & ~511)


class _Slot:
    """A thread that reads its shards one after the other, up to `room` bytes ahead. None marks a shard's end."""

    def __init__(self, runs: Generator[_Run | None, None, None], room: int, stop: threading.Event) -> None:
        self._queue: deque[_Run | BaseException | None] = deque()
        self._changed, self._stop, self.held = threading.Condition(), stop, 0
        self._thread = threading.Thread(target=self._read, args=(runs, room), name="shardflow-stream", daemon=True)
        self._thread.start()

    def _read(self, runs: Generator[_Run | None, None, None], room: int) -> None:
        try:
            with contextlib.closing(runs):
                for run in runs:
                    with self._changed:
                        self._queue.append(run)
                        self.held += run.stop - run.start if run else 0
                        self._changed.notify()
                        self._changed.wait_for(lambda: self.held < room or self._stop.is_set())
                    if self._stop.is_set():
                        return
        except BaseException as error:
            with self._changed:
                self._queue.append(error)
                self._changed.notify()

    def next(self, stop: threading.Event) -> _Run | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._queue, 0.05):
                if stop.is_set():
                    raise Cancelled
            if isinstance(run := self._queue.popleft(), BaseException):
                raise run
            self.held -= run.stop - run.start if run else 0
            self._changed.notify()
            return run

    def close(self) -> None:
        with self._changed:
            self._changed.notify()
        self._thread.join(2)


class Streamed(Node):
    """Its state is where each slot stood when the window began, the samples `before` it, and those `used` of it."""

    def __init__(self, program: Program, runner: Runner, shuffling: Shuffling, epoch: int, state: State | None) -> None:
        assert isinstance(program.source, Shards)
        self._program, self._shards, self._runner, self._shuffling, self._epoch = (
            program,
            program.source.shards,
            runner,
            shuffling,
            epoch,
        )
        self._block_bytes = min(shuffling.block_bytes, _LARGEST_BLOCK)
        self._key = hashing.key("order", program.options.seed, epoch)
        count = len(self._shards.table.shards)
        mine = (hashing.permutation(self._key, count) if shuffling.deal else np.arange(count)).tolist()
        self._every, self._phase = 1, 0
        for part, parts in (runner.layout, runner.worker):
            if len(mine) >= parts:
                mine = mine[part::parts]
            else:  # too few to deal, so all read them and keep different samples
                self._every, self._phase = self._every * parts, self._phase + self._every * part
        slots = min(len(mine), _SLOTS if shuffling.permute else _UNSHUFFLED_SLOTS)
        self._lists: list[list[int]] = [mine[slot::slots] for slot in range(slots)]
        # For each slot: which of its shards, the offset in it, and the number of the sample there.
        state = state or {"before": 0, "turn": 0, "places": [[0, 0, 0]] * slots, "used": 0}
        self._mark, self._used = {name: state[name] for name in ("before", "turn", "places")}, state["used"]
        self._places: list[list[int]] = list(state["places"])
        self._turn = state["turn"]
        self._slots: list[_Slot] = []
        self._stop = threading.Event()
        self._window: tuple[Shelf, np.ndarray] | None = None
        self._size = 0

    def _slot_runs(self, reader: Reader, shards: list[int], offset: int) -> Generator[_Run | None, None, None]:
        for shard in shards:
            yield from _runs(reader, self._shards, shard, offset, self._block_bytes)
            offset = 0
            yield None

    def _start(self) -> None:
        window = self._shuffling.window_bytes if self._shuffling.permute else 0
        room = max(1, min(window or 64 * MiB, self._runner.read_bytes - window) // len(self._lists))
        reader = Reader(self._shards, self._stop, self._runner.meter.counts)
        for shards, (number, offset, _) in zip(self._lists, self._places):
            self._slots.append(_Slot(self._slot_runs(reader, shards[number:], offset), room, self._stop))

    def _next_run(self) -> tuple[_Run, int] | None:
        """The next block, and the number in its shard of its first sample."""
        while any(place[0] < len(shards) for place, shards in zip(self._places, self._lists)):
            slot = self._turn
            number, _, ordinal = self._places[slot]
            run = None
            if number < len(self._lists[slot]):
                url, started = self._shards.table.shards[self._lists[slot][number]].url, time.perf_counter()
                self._runner.doing = lambda url=url: f"reading {urls.redact(url)}"  # type: ignore[misc]
                run = self._slots[slot].next(self._runner.stop)
                self._runner.meter.seconds["storage"] += time.perf_counter() - started
                self._places[slot] = [number, run.stop, ordinal + len(run.block)] if run else [number + 1, 0, 0]
            if self._shuffling.permute or not run:
                self._turn = (slot + 1) % len(self._slots)
            if run:
                return run, ordinal
        return None

    def _gather(self) -> Iterator[tuple[_Run, np.ndarray]]:
        """One window's blocks, each with the samples of it that are ours."""
        size = samples = 0
        options = self._shuffling
        while not samples or (options.permute and (size < options.window_bytes or samples < options.window_samples)):
            if not (found := self._next_run()):
                break
            run, ordinal = found
            picks = np.arange(
                (self._phase - ordinal - run.shard - self._epoch) % self._every, len(run.block), self._every
            )
            if len(picks):
                size, samples = size + (run.stop - run.start), samples + len(picks)
                yield run, picks
        self._size = size

    def _shelve(
        self, runs: list[tuple[_Run, np.ndarray]], order: np.ndarray | None, epoch: int
    ) -> tuple[Shelf, np.ndarray]:
        """Also gives each slot's address, without the epoch."""
        bases = [((run.shard << _OFFSET_BITS) + (run.start >> 9)) << _SAMPLE_BITS for run, _ in runs]
        places = np.concatenate([np.uint64(base) + picks.astype(np.uint64) for base, (_, picks) in zip(bases, runs)])
        slots = np.arange(len(places))
        if order is not None:
            places, slots[order] = places[order], slots.copy()
        shelf, at = Shelf(hashing.keys(hashing.key("sample", self._program.options.seed, epoch), places), len(runs)), 0
        for number, (run, picks) in enumerate(runs):
            shelf.put(number, run.block, picks, slots[at : at + len(picks)])
            at += len(picks)
        return shelf, places

    def pull(self, most: int) -> Chunk | None:
        while not self._window or self._used >= len(self._window[1]):
            if self._window:
                self._mark = {
                    "before": self._mark["before"] + self._used,
                    "turn": self._turn,
                    "places": list(self._places),
                }
                self._window, self._used = None, 0
            if self._lists and not self._slots:
                self._start()
            if not (runs := list(self._gather())):
                return None
            key = hashing.key(
                self._key, "window", self._runner.layout.rank, self._runner.worker[0], self._mark["before"]
            )
            order = hashing.permutation(key, sum(len(picks) for _, picks in runs)) if self._shuffling.permute else None
            self._window = self._shelve(runs, order, self._epoch)
            self._report(self._mark["before"] + len(self._window[1]))
        (shelf, places), base = self._window, self._epoch << EPOCH_SHIFT
        chunk = shelf.take(self._used, [base + place for place in places[self._used : self._used + most].tolist()])
        self._used += len(chunk)
        self._runner.meter.counts["samples_read"] += len(chunk)
        return chunk

    def _report(self, samples: int) -> None:
        """The memory held, and a guess at the samples in this rank's share from the part of its bytes seen so far."""
        meter, shards = self._runner.meter, self._shards.table.shards
        meter.hold(self._program, self._size + sum(slot.held for slot in self._slots))
        done = total = 0.0
        for (number, offset, _), mine in zip(self._places, self._lists):
            size = number < len(mine) and shards[mine[number]].size
            done, total = done + number + (min(1.0, offset / size) if size else 0), total + len(mine)
        meter.counts["streamed_share"] = round(samples * total / done) if done else samples

    def state(self) -> list[State]:
        return [self._mark | {"used": self._used}]

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        wanted: dict[int, dict[int, Any]] = {}  # by shard and block offset
        for address in addresses:
            shard, offset, _ = _locate(address)
            if shard >= len(self._shards.table.shards):
                raise Lost.because("its shard does not exist")
            wanted.setdefault(shard, {})[offset] = None
        reader = self._runner.reader(self._shards)
        for shard, blocks in wanted.items():
            last = max(blocks)
            with contextlib.closing(_runs(reader, self._shards, shard, min(blocks), self._block_bytes)) as runs:
                for run in runs:
                    if run.start in blocks:
                        blocks[run.start] = run
                    if run.start >= last:
                        break
        chunks = []
        for address in addresses:
            shard, offset, number = _locate(address)
            if not (run := wanted[shard][offset]):
                raise Lost.because(f"{urls.redact(self._shards.table.shards[shard].url)} has changed")
            picks = np.array([number % len(run.block)])  # a stand-in is chosen before its block's length is known
            chunks.append(self._shelve([(run, picks)], None, address >> EPOCH_SHIFT)[0].take(0, [address]))
        return Chunk.join(chunks)

    def stand_in(self, address: Address, attempt: int) -> Address:
        """From the same block, or failing that from the start of any shard, which even a pipe reaches quickly."""
        draw = hashing.key("stand-in", self._program.options.seed, address, attempt)
        if attempt >= _NEARBY_ATTEMPTS:
            shard = (draw >> 32) % len(self._shards.table.shards)
            address = (address >> EPOCH_SHIFT << EPOCH_SHIFT) + (shard << _OFFSET_BITS + _SAMPLE_BITS)
        return (address >> _SAMPLE_BITS << _SAMPLE_BITS) + draw % (1 << _SAMPLE_BITS)

    def left(self) -> Count:
        return None

    def close(self) -> None:
        self._stop.set()
        for slot in self._slots:
            slot.close()


def _locate(address: int) -> tuple[int, int, int]:
    rest, number = divmod(address % (1 << EPOCH_SHIFT), 1 << _SAMPLE_BITS)
    shard, offset = divmod(rest, 1 << _OFFSET_BITS)
    return shard, offset << 9, number
