"""Which segments run where. These pools outlive passes, so a worker process gets its stages once."""

import functools
import sys
import time
from dataclasses import dataclass
from typing import TypeVar

from shardflow.batches import columns
from shardflow.batches.placing import Place
from shardflow.errors import Cancelled
from shardflow.execute.settings import Settings
from shardflow.graph.program import Program
from shardflow.graph.segment import Outcome, Segment, Work
from shardflow.pools.cores import cores_per_rank
from shardflow.pools.crew import Crew
from shardflow.pools.processes import Processes
from shardflow.pools.threads import Report, Task, Threads, thread_pool

T = TypeVar("T")

_PATIENCE = 2.0  # seconds for the tasks that a `break` has left behind
# Imported once for all worker processes, if the trainer has them. The user's own modules may not be safe to fork.
_SHARED_MODULES = ("shardflow.pipeline", "shardflow.constructors", "torchvision", "torchvision.transforms.v2")


@dataclass
class _Handler:
    """What a worker process runs: any of its pool's segments, by its id in the training process."""

    segments: dict[int, Segment]

    def __call__(self, message: tuple[int, Work], report: Report) -> Outcome:
        segment, work = message
        outcome = self.segments[segment].run(work, report, seed_globals=True)
        outcome.items = columns.compact(outcome.items)
        return outcome


def _run_in_thread(segment: Segment, work: Work, report: Report) -> Outcome:
    crew = work.crew
    assert crew
    started = time.thread_time()
    outcome = segment.run(work, report, seed_globals=False)
    outcome.cpu = time.thread_time() - started + crew.helpers_cpu
    outcome.shared_cpu = crew.own_cpu + crew.helpers_cpu
    return outcome


class Workers:
    """Owns a pool of threads and one of processes, each only if some segment needs it."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.count = settings.workers
        self._settings = settings
        segments = program.segments() if self.count else []
        self._pooled = [segment for segment in segments if any(stage.heavy for stage in segment.stages)]
        self._in_process = {id(segment): _needs_process(segment, settings.mode) for segment in self._pooled}
        self._threads: Threads | None = None
        self._processes: Processes | None = None

    @property
    def pooled_count(self) -> int:
        return len(self._pooled)

    def is_pooled(self, segment: Segment) -> bool:
        return id(segment) in self._in_process

    def in_threads(self, segment: Segment) -> bool:
        return self._in_process.get(id(segment)) is False

    def start(self) -> None:
        """Processes that are still at work for an earlier run, or of which one has died, are replaced."""
        if self._processes and not self._processes.is_fit(_PATIENCE):
            self.close()
        if self._settings.shares_cores and not (self._threads or self._processes):
            self.count = cores_per_rank()  # only now is it sure that the ranks have been started
        if not self._threads and False in self._in_process.values():
            self._threads = thread_pool(self.count, lambda call, report: call(report))
        if not self._processes and True in self._in_process.values():
            modules = [__name__, *(name for name in _SHARED_MODULES if name in sys.modules)]
            segments = {id(each): each for each in self._pooled if self._in_process[id(each)]}
            self._processes = Processes(self.count, _Handler(segments), modules)

    def submit(self, segment: Segment, work: Work, helpers: int = 0) -> Task:
        """In threads, so many others may help with its decoding."""
        if self.in_threads(segment):
            threads = _open(self._threads)
            crew = Crew(lambda call: threads.submit(lambda _: call()), helpers)
            return threads.submit(functools.partial(_run_in_thread, segment, work._replace(crew=crew)))
        finish = functools.partial(_placed, work.place) if work.place else None
        return _open(self._processes).submit((id(segment), work._replace(place=None)), finish)

    def run(self, segment: Segment, work: Work, report: Report) -> Outcome:
        """In the calling thread."""
        return segment.run(work, report, self._settings.seed_globals)

    def close_threads(self) -> None:
        """They are cheap to start again, as processes are not."""
        if self._threads:
            self._threads.close()
            self._threads = None

    def close(self) -> None:
        if self._processes:
            self._processes.close()
            self._processes = None
        self.close_threads()


def _open(pool: T | None) -> T:
    if pool is None:  # it was closed under a run that has yet to notice
        raise Cancelled
    return pool


def _placed(place: Place, outcome: Outcome) -> Outcome:
    outcome.items = place.adopt(outcome.items)
    return outcome


def _needs_process(segment: Segment, mode: str) -> bool:
    return mode == "process" or (mode == "auto" and any(stage.user for stage in segment.stages))
