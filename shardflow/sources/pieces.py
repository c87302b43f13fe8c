"""Fetching samples of indexed shards by their numbers. Which samples come next is not decided here."""

import contextlib
import functools
import math
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardflow.catalog.fetcher import Fetcher, Picked
from shardflow.execute.resources import LARGEST_PULL, Resources
from shardflow.graph.memory import Account
from shardflow.limits import KiB
from shardflow.plan import hashing
from shardflow.pools.threads import Task
from shardflow.sources.sized import sample_seeds
from shardflow.sources.window_buffer import WindowBuffer
from shardflow.storage import urls

# How far a read may pass what the shard's mean sample size promised.
_LEEWAY_SHARE = 1.25
_LEEWAY_BYTES = 256 * KiB
_INDEX_READS = 8


class Run(NamedTuple):
    """Samples of one shard that lie close enough together for one read, and the slots that they go to."""

    shard: int
    places: np.ndarray  # ascending; without a view, the samples' numbers in the shard
    slots: np.ndarray
    step: int  # the samples in a block of the disk cache

    def cut(self, groups: np.ndarray) -> Iterator["Run"]:
        """Into runs of the places that have the same number in `groups`."""
        cuts = np.flatnonzero(np.diff(groups)) + 1
        for places, slots in zip(np.split(self.places, cuts), np.split(self.slots, cuts)):
            yield Run(self.shard, places, slots, self.step)


@dataclass
class _Read:
    """A run on its way. Sizes count stored bytes."""

    number: int
    run: Run
    size: int  # of the wanted samples
    checked: bool  # against the index; until then `size` follows from the shard's mean


class Piece:
    """Some samples on their way from storage into a buffer.

    Planning knows only each shard's mean sample size. A read that the index shows to be much larger is not made, but
    goes back to wait with its true size, so that the owner can cut the piece smaller.
    """

    def __init__(self, fetcher: Fetcher, resources: Resources, runs: list[Run], seed: int, epoch: int) -> None:
        self._shards = fetcher.shards
        self._resources = resources
        self._fetcher = fetcher
        self._seed = seed
        self.epoch = epoch
        self._account = Account(resources.ledger)
        self._lock = threading.Lock()
        self.runs = runs
        seeds = np.empty(sum(len(run.slots) for run in runs), np.uint64)  # each read fills in its own
        self.buffer = WindowBuffer(seeds, len(runs), self._account)
        means = self._shards.mean_sizes[[run.shard for run in runs]].tolist()
        self.waiting = deque(
            _Read(number, run, means[number] * len(run.places), False) for number, run in enumerate(runs)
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

    def _pick(self, run: Run) -> Picked:
        return self._fetcher.pick(run.shard, run.places, self._seed, self.epoch)

    def _seeds(self, shard: int, picked: Picked) -> np.ndarray:
        """By the stored sample, so a view changes no augmentation. Its further copies get others."""
        seeds = sample_seeds(self._seed, self.epoch, self._shards.firsts[shard] + picked.numbers)
        if picked.copies is None:
            return seeds
        return np.where(picked.copies > 0, hashing.keys(seeds, picked.copies), seeds)

    def _read(self, read: _Read) -> None:
        run = read.run
        picked = self._pick(run)
        request = self._fetcher.request(run.shard, picked.rows, run.step)
        self._resources.count_indexes(self._fetcher)
        size = request.size
        if not read.checked and size > _with_leeway(read.size * request.count // len(run.places)):
            self._put_back(read, size)
            return
        self._account.add(size)
        with self._lock:
            self._begun += read.size
        block, picks = request.read()
        self.buffer.seeds[run.slots] = self._seeds(run.shard, picked)
        with self._resources.copying(size) if size > LARGEST_PULL else contextlib.nullcontext():
            self.buffer.put(read.number, block, picks, run.slots)
            del block
            self._account.add(-size)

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
            read.size = int(self._sizes(read.run).sum())
            read.checked = True
        self.size = sum(read.size for read in self.waiting)

    def _sizes(self, run: Run) -> np.ndarray:
        return self._fetcher.sizes(run.shard, self._pick(run).rows)

    def keys(self) -> list[tuple[list[str], str]]:
        """Each slot's keys and shard. No sample is read."""
        found: list[tuple[list[str], str]] = [([], "")] * len(self.buffer)
        with ThreadPoolExecutor(_INDEX_READS, "shardflow-io") as pool:
            for run, keys in zip(self.runs, pool.map(self._keys, self.runs)):
                for slot, own in zip(run.slots.tolist(), keys):
                    found[slot] = own, self._fetcher.name(0, run.shard)
        return found

    def _keys(self, run: Run) -> list[list[str]]:
        return self._fetcher.keys(run.shard, self._pick(run).rows)

    def slot_sizes(self) -> np.ndarray:
        """The stored bytes of each slot's sample, from the indexes."""
        sizes = np.empty(len(self.buffer), np.int64)
        for run in self.runs:
            sizes[run.slots] = self._sizes(run)
        return sizes

    def runs_of(self, start: int, stop: int, block_bytes: int) -> Iterator[Run]:
        """The runs for a piece of just these slots, none of them longer than a block and one sample."""
        for whole in self.runs:
            chosen = (whole.slots >= start) & (whole.slots < stop)
            if chosen.any():
                run = whole._replace(places=whole.places[chosen], slots=whole.slots[chosen] - start)
                yield from run.cut(self._fetcher.offsets(run.shard, self._pick(run).rows) // block_bytes)

    def close(self) -> None:
        for task, _ in self._running:
            task.cancel()
        self._account.close()


def _with_leeway(size: int) -> float:
    return _LEEWAY_SHARE * size + _LEEWAY_BYTES
