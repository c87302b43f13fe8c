"""What the nodes of a running chain share: threads, readers, the memory budget and the way to stop."""

import threading
import time
from collections.abc import Callable
from typing import Any

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.deferred import cached
from shardflow.limits import GiB, MiB
from shardflow.plan.split import Layout
from shardflow.pools.cores import cores_per_rank
from shardflow.pools.threads import Task, Threads
from shardflow.runtime.failures import Budget
from shardflow.runtime.meter import Meter
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import Shards
from shardflow.runtime.workers import Workers
from shardflow.storage import urls
from shardflow.storage.backend import wait

MEMORY = GiB
_REMOTE_READS = 32


class Runner:
    """Making one starts nothing, so a chain can be opened just to do arithmetic on it."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        workers: Workers | None = None,
        meter: Meter | None = None,
        *,
        memory: int = MEMORY,
        io_threads: int | None = None,
        worker: tuple[int, int] = (0, 1),
        snapshots: bool = False,
        next_pass: bool = False,
    ) -> None:
        self.layout, self.worker = layout, worker
        self.workers, self.meter = workers or Workers(program, 0, "thread"), meter or Meter()
        self.snapshots = snapshots  # each chunk's state is recorded, since arithmetic cannot give it
        self.next_pass = next_pass  # another pass is likely to follow, so its start is read ahead
        self.behind = False  # the loop takes batches as fast as they are made
        self.stop = threading.Event()
        self.budget = Budget(self.meter.counts)
        self.doing: Callable[[], str] = lambda: "planning"
        self.notes: dict[Any, Any] = {}  # what nodes pass on to their successors in the next epoch

        self.sources = max(1, sum(isinstance(member.source, Shards) for member in program.family()))
        self.read_bytes = memory * 5 // 8 // self.sources
        self.task_bytes = memory * 3 // 16 // max(1, len(self.workers.pooled))
        self.queue_bytes = memory * 3 // 16
        self._program, self._io_threads, self._memory = program, io_threads, memory
        self._io: Threads | None = None
        self._readers: dict[int, Reader] = {}

    def reader(self, shards: ShardSet) -> Reader:
        if id(shards) not in self._readers:
            self._readers[id(shards)] = Reader(shards, self.stop, self.meter.counts)
        return self._readers[id(shards)]

    def fetch(self, read: Callable[[], Any]) -> Task:
        if not self._io:
            count = min(self._io_threads or self._fitting_reads(), max(1, self._memory // (16 * MiB)))
            self._io = Threads(count, lambda _, call, task: call(), "io")
        return self._io.submit(read)

    @cached
    def _local(self) -> bool:
        tables = (member.source.shards.table for member in self._program.family() if isinstance(member.source, Shards))
        ends = (shard for table in tables for shard in table.shards[:: len(table.shards) - 1 or 1])
        return all(urls.scheme(shard.url) == "file" for shard in ends)

    @property
    def lead_bytes(self) -> int:
        """How far reads may run ahead of one full window. Remote ones need more, to ride out slow requests."""
        return self._memory // (8 if self._local else 4) // self.sources

    def _fitting_reads(self) -> int:
        """A local read is mostly a copy, and more of those than cores only evict each other from the CPU's cache."""
        return max(2, min(_REMOTE_READS, cores_per_rank() if self._local else _REMOTE_READS) // self.worker[1])

    def wait(self, task: Task, kind: str, doing: Callable[[], str]) -> Any:
        if not task.done():
            self.doing, started = doing, time.perf_counter()
            try:
                wait(task, self.stop)
            finally:
                self.meter.seconds[kind] += time.perf_counter() - started
        return wait(task, self.stop)

    def close(self) -> None:
        self.stop.set()
        if self._io:
            self._io.close()
        self.notes.clear()
        self._readers.clear()
        self.meter.memory.clear()
