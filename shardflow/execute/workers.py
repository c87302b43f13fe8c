"""Which segments run where. These pools outlive passes, so a worker process gets its stages once."""

from dataclasses import dataclass

from shardflow.batches import columns
from shardflow.execute.settings import Settings
from shardflow.graph.program import Program
from shardflow.graph.segment import Outcome, Segment, Work
from shardflow.pools.processes import Processes
from shardflow.pools.threads import Report, Task, Threads, thread_pool


@dataclass
class _Handler:
    """What a worker runs: any of a pool's segments, by its id in the training process."""

    segments: dict[int, Segment]
    in_process: bool

    def __call__(self, message: tuple[int, Work], report: Report) -> Outcome:
        segment, work = message
        outcome = self.segments[segment].run(work, report, seed_globals=self.in_process)
        if self.in_process:
            outcome.items = columns.compact(outcome.items)
        return outcome


class Workers:
    """Owns a pool of threads and one of processes, each only if some segment needs it."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.count = settings.workers
        self._seed_globals = settings.seed_globals
        segments = program.segments() if self.count else []
        self._pooled = [segment for segment in segments if any(stage.heavy for stage in segment.stages)]
        self._in_process = {id(segment): _needs_process(segment, settings.mode) for segment in self._pooled}
        self._pools: dict[bool, Threads | Processes] = {}

    @property
    def pooled_count(self) -> int:
        return len(self._pooled)

    def is_pooled(self, segment: Segment) -> bool:
        return id(segment) in self._in_process

    def in_threads(self, segment: Segment) -> bool:
        return self._in_process.get(id(segment)) is False

    def start(self) -> None:
        for in_process in set(self._in_process.values()) - self._pools.keys():
            segments = {id(each): each for each in self._pooled if self._in_process[id(each)] == in_process}
            make_pool = Processes if in_process else thread_pool
            self._pools[in_process] = make_pool(self.count, _Handler(segments, in_process))

    def submit(self, segment: Segment, work: Work) -> Task:
        return self._pools[self._in_process[id(segment)]].submit((id(segment), work))

    def run(self, segment: Segment, work: Work, report: Report) -> Outcome:
        """In the calling thread."""
        return segment.run(work, report, self._seed_globals)

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


def _needs_process(segment: Segment, mode: str) -> bool:
    return mode == "process" or (mode == "auto" and any(stage.user for stage in segment.stages))
