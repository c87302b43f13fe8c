"""Fetching samples of indexed shards by their numbers. Which samples come next is not decided here."""

import contextlib
import functools
import math
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.execute.resources import LARGEST_PULL, Resources
from shardflow.graph.memory import Account
from shardflow.limits import KiB
from shardflow.plan.order import block_samples
from shardflow.pools.threads import Task
from shardflow.sources.window_buffer import WindowBuffer
from shardflow.storage import urls

# How far a read may pass what the shard's mean sample size promised.
_LEEWAY_SHARE = 1.25
_LEEWAY_BYTES = 256 * KiB


class Run(NamedTuple):
    """Samples of one shard that lie close enough together for one ranged read, and the slots that they go to."""

    shard: int
    samples: np.ndarray
    slots: np.ndarray


@dataclass
class _Read:
    """A run on its way. Sizes count stored bytes."""

    number: int
    run: Run
    size: int  # of the wanted samples
    step: int  # the samples in a block of the disk cache
    checked: bool  # against the index; until then `size` follows from the shard's mean


class Piece:
    """Some samples on their way from storage into a buffer.

    Planning knows only each shard's mean sample size. A read that the index shows to be much larger is not made, but
    goes back to wait with its true size, so that the owner can cut the piece smaller.
    """

    def __init__(
        self, shards: ShardSet, resources: Resources, runs: list[Run], seeds: np.ndarray, block_bytes: int
    ) -> None:
        self._shards = shards
        self._resources = resources
        self._reader = resources.reader(shards)
        self._block_bytes = block_bytes
        self._account = Account(resources.ledger)
        self._lock = threading.Lock()
        self.runs = runs
        self.buffer = WindowBuffer(seeds, len(runs), self._account)
        numbers = [run.shard for run in runs]
        counts = shards.table.counts[numbers]
        sizes = shards.table.sizes[numbers]
        steps = block_samples(counts, sizes, block_bytes).tolist()
        means = (sizes // counts).tolist()
        self.waiting = deque(
            _Read(number, run, means[number] * len(run.samples), steps[number], False)
            for number, run in enumerate(runs)
        )
        self.size = sum(read.size for read in self.waiting)
        self.misjudged = False  # some read has come back with its true size
        self._asked = 0
        self._begun = 0
        self._running: list[tuple[Task, int]] = []

    def held(self) -> int:
        """The stored bytes that were asked for and not yet given back."""
        return int(self._asked * self.buffer.share_held)

    def arriving(self) -> int:
        """Those of them that the ledger does not know of yet."""
        return self._asked - self._begun

    def start(self, room: float = math.inf) -> float:
        """Start as many of the waiting reads as fit, and give the room that is left."""
        for _ in range(len(self.waiting)):  # not those that come back meanwhile
            read = self.waiting[0]
            if read.size > room:
                break
            self.waiting.popleft()
            room -= read.size
            with self._lock:
                self._asked += read.size
            self._running.append((self._resources.fetch(functools.partial(self._read, read)), read.run.shard))
        return room

    def wait(self) -> None:
        """For the reads that were started."""
        for task, shard in self._running:
            self._resources.wait(task, "storage", functools.partial(self._describe, shard))
        self._running = []

    def finish(self) -> None:
        """Make all reads, however large they turn out."""
        while self.waiting or self._running:
            self.start()
            self.wait()

    def read_here(self) -> None:
        """In the calling thread, and so not behind a window's worth of reading ahead."""
        while self.waiting:
            self._read(self.waiting.popleft())

    def _describe(self, shard: int) -> str:
        return f"reading {urls.redact(self._shards.table.shards[shard].url)}"

    def _read(self, read: _Read) -> None:
        shard, samples, slots = read.run
        index = self._resources.index(self._shards, shard)
        first = int(samples[0])
        stop = int(samples[-1]) + 1
        start = index.offset(first)
        end = index.offset(stop)
        if not read.checked and end - start > _with_leeway(read.size * (stop - first) // len(samples)):
            self._put_back(read, end - start)
            return
        # The cache holds whole blocks, but not one that a few huge samples have made many times too large.
        block_bytes = index.offset(stop + -stop % read.step) - index.offset(first - first % read.step)
        step = read.step if block_bytes <= 2 * _with_leeway(self._block_bytes) else 1
        self._account.add(end - start)
        with self._lock:
            self._begun += read.size
        block = self._reader.read(shard, first, stop, step)
        every = len(samples) == stop - first and bool((samples[1:] != samples[:-1]).all())
        with self._resources.copying(end - start) if end - start > LARGEST_PULL else contextlib.nullcontext():
            self.buffer.put(read.number, block, None if every else samples - first, slots)
            del block
            self._account.add(start - end)

    def _put_back(self, read: _Read, size: int) -> None:
        with self._lock:
            self._asked -= read.size
            self.size += size - read.size
            self.misjudged = True
        read.size = size
        read.checked = True
        self.waiting.append(read)

    def trust_sizes(self) -> None:
        """Before any read starts, where the runs were cut by their true sizes."""
        for read in self.waiting:
            read.size = int(self._stored_sizes(read.run).sum())
            read.checked = True
        self.size = sum(read.size for read in self.waiting)

    def _stored_sizes(self, run: Run) -> np.ndarray:
        index = self._reader.index(run.shard)
        return index.offsets(run.samples + 1) - index.offsets(run.samples)

    def slot_sizes(self) -> np.ndarray:
        """The stored bytes of each slot's sample, from the indexes."""
        sizes = np.empty(len(self.buffer), np.int64)
        for run in self.runs:
            sizes[run.slots] = self._stored_sizes(run)
        return sizes

    def runs_of(self, start: int, stop: int) -> Iterator[Run]:
        """The runs for a piece of just these slots, none of them longer than a block and one sample."""
        for shard, samples, slots in self.runs:
            chosen = (slots >= start) & (slots < stop)
            if chosen.any():
                samples = samples[chosen]
                blocks = self._reader.index(shard).offsets(samples) // self._block_bytes
                cuts = np.flatnonzero(np.diff(blocks)) + 1
                for some, their_slots in zip(np.split(samples, cuts), np.split(slots[chosen] - start, cuts)):
                    yield Run(shard, some, their_slots)

    def close(self) -> None:
        for task, _ in self._running:
            task.cancel()
        self._account.close()


def _with_leeway(size: int) -> float:
    return _LEEWAY_SHARE * size + _LEEWAY_BYTES
