"""What the nodes of a running chain share: threads, readers, the memory budget and the way to stop."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.reader import INDEXED_SAMPLES
from shardflow.catalog.recent import Room
from shardflow.catalog.tokens.fetcher import RowFetcher
from shardflow.catalog.tokens.rows import RowSet
from shardflow.execute.failures import FailureBudget
from shardflow.execute.settings import Settings
from shardflow.execute.stats import Meter
from shardflow.execute.workers import Workers
from shardflow.fields.base import Empty
from shardflow.graph.memory import Account, Ledger
from shardflow.graph.program import Program
from shardflow.graph.step import Step
from shardflow.limits import MiB
from shardflow.plan.dealing import own_lanes
from shardflow.plan.split import Layout
from shardflow.pools.cores import cores_per_rank
from shardflow.pools.threads import Task, Threads
from shardflow.storage.waiting import wait

log = logging.getLogger("shardflow")

LARGEST_PULL = 8 * MiB
_REMOTE_READS = 32
_INDEX_BYTES_A_SAMPLE = 40


class Resources:
    """Owns the I/O threads of one run. Making one starts nothing, so a chain can be opened just for arithmetic."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        settings: Settings,
        workers: Workers | None = None,
        meter: Meter | None = None,
        empty: Empty = np.empty,
    ) -> None:
        """`empty` makes the memory of batches."""
        self.empty = empty
        self.layout = layout
        self.settings = settings
        self.worker = settings.worker
        self.workers = workers or Workers(program, Settings())
        self.meter = meter or Meter()
        self.ledger = Ledger(settings.memory)
        self.failures = FailureBudget()
        self.stop = threading.Event()
        self.behind = False  # the loop takes batches as fast as they are made
        self.activity: Callable[[], str] = lambda: "planning"  # for the error that names a stuck stage

        family = program.family()
        memory = settings.memory
        self.shared = program.shared
        lanes = program.front and program.front.lanes
        self.lanes_held = len(own_lanes(lanes, layout)) if lanes else 1
        self._local = all(member.source.local for member in family)
        self.windows = max(1, sum(member.source.has_window for member in family))
        # The shares of the budget: each source's reads, each segment's tasks, each step's last pull, and the queue.
        self.read_bytes = memory * 5 // 8 // self.windows // self.lanes_held
        self.task_bytes = memory * 3 // 16 // max(1, self.workers.pooled_count)
        steps = sum(isinstance(step, Step) for member in family for step in member.steps)
        steps += sum(len(member.children) for member in family if member.source.repeats_children)  # it pulls from each
        self.pull_bytes = min(LARGEST_PULL, memory // 16 // (steps + 1) // self.lanes_held)
        self.queue_bytes = memory * 3 // 16
        # How far reads may run ahead of one full window. Remote ones need more, to ride out slow requests.
        self.lead_bytes = memory // (8 if self._local else 4) // self.windows // self.lanes_held

        self._io: Threads | None = None
        self._fetchers: dict[int, Fetcher] = {}
        self._index_accounts: dict[Fetcher, Account] = {}
        self._copied = 0
        self._copy_done = threading.Condition()

    def fetcher(self, shards: ShardSet) -> Fetcher:
        if id(shards) not in self._fetchers:
            # Each source keeps a group's indexes, unless many sources would take an eighth of the budget for them.
            samples = max(INDEXED_SAMPLES, self.settings.memory // 8 // _INDEX_BYTES_A_SAMPLE) // self.windows
            self._fetchers[id(shards)] = self.new_fetcher(shards, Room(min(samples, INDEXED_SAMPLES)))
        return self._fetchers[id(shards)]

    def new_fetcher(self, shards: ShardSet, room: Room) -> Fetcher:
        kind: Any = RowFetcher if isinstance(shards, RowSet) else Fetcher
        fetcher = kind(shards, self.stop, self.meter.counts, room)
        self._index_accounts[fetcher] = Account(self.ledger)
        return fetcher

    def count_indexes(self, fetcher: Fetcher) -> None:
        """Tell the ledger what the fetcher has loaded. Safe in an I/O thread."""
        if account := self._index_accounts.get(fetcher):  # unless the run was closed meanwhile
            account.set(fetcher.size_in_memory)

    def fetch(self, read: Callable[[], Any]) -> Task:
        """Run a read in an I/O thread."""
        if not self._io:
            count = min(self.settings.io_threads or self._fitting_reads(), max(1, self.settings.memory // (16 * MiB)))
            self._io = Threads(count, lambda _, call, task: call(), "io")
        return self._io.submit(read)

    def _fitting_reads(self) -> int:
        """A local read is mostly a copy, and more of those than cores only evict each other from the CPU's cache."""
        return max(2, min(_REMOTE_READS, cores_per_rank() if self._local else _REMOTE_READS) // self.worker[1])

    @contextlib.contextmanager
    def copying(self, size: int) -> Iterator[None]:
        """Bytes that are copied out of a large read are there twice, so only so many are copied at once."""
        with self._copy_done:
            self._copy_done.wait_for(lambda: not self._copied or self._copied + size <= self.settings.memory // 16)
            self._copied += size
        try:
            yield
        finally:
            with self._copy_done:
                self._copied -= size
                self._copy_done.notify_all()

    @contextlib.contextmanager
    def waiting(self, kind: str, activity: Callable[[], str]) -> Iterator[None]:
        """`kind` is "storage" or "workers"."""
        self.activity = activity
        started = time.perf_counter()
        try:
            yield
        finally:
            self.meter.seconds[kind] += time.perf_counter() - started

    def wait(self, task: Task, kind: str, activity: Callable[[], str]) -> Any:
        if task.done():
            return wait(task, self.stop)
        with self.waiting(kind, activity):
            return wait(task, self.stop)

    def count_samples(self, program: Program, count: int) -> None:
        """A source has given this many."""
        self.meter.counts["samples_read"] += count
        self.failures.read[program.name] += count

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self.meter.warnings:
            self.meter.warnings.add(message)
            log.warning(message, *values)

    def close(self) -> None:
        self.stop.set()
        if self._io:
            self._io.close()
        self._fetchers.clear()
        self._index_accounts.clear()
