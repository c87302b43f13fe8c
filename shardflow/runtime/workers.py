"""Which segments run where. These pools outlive passes, so a worker process gets its stages once."""

from dataclasses import dataclass

from shardflow.pools.processes import Processes
from shardflow.pools.threads import Report, Task, Threads, thread_pool
from shardflow.runtime.program import Program
from shardflow.stages import columns
from shardflow.stages.segment import Outcome, Segment, Work


@dataclass
class _Segments:
    segments: dict[int, Segment]
    in_process: bool

    def __call__(self, message: tuple[int, Work], report: Report) -> Outcome:
        outcome = self.segments[message[0]].run(message[1], report, seed_globals=self.in_process)
        if self.in_process:
            outcome.items = columns.compact(outcome.items)
        return outcome


class Workers:
    def __init__(self, program: Program, count: int, mode: str, seed_globals: bool = False) -> None:
        """`seed_globals` says that this process is itself a worker, whose global generators are ours to set."""
        self.count, self._seed_globals = count, seed_globals
        segments = [step for member in program.family() for step in member.steps if isinstance(step, Segment)]
        pooled = [segment for segment in segments if count and any(stage.heavy for stage in segment.stages)]
        self.pooled = {id(segment): segment for segment in pooled}
        self._in_process = {
            id(segment): mode == "process" or (mode == "auto" and any(stage.user for stage in segment.stages))
            for segment in pooled
        }
        self._pools: dict[bool, Threads | Processes] = {}

    def is_pooled(self, segment: Segment) -> bool:
        return id(segment) in self.pooled

    def in_threads(self, segment: Segment) -> bool:
        return self._in_process.get(id(segment)) is False

    def start(self) -> None:
        for in_process in set(self._in_process.values()) - self._pools.keys():
            segments = {key: segment for key, segment in self.pooled.items() if self._in_process[key] == in_process}
            self._pools[in_process] = (Processes if in_process else thread_pool)(
                self.count, _Segments(segments, in_process)
            )

    def submit(self, segment: Segment, work: Work) -> Task:
        return self._pools[self._in_process[id(segment)]].submit((id(segment), work))

    def run(self, segment: Segment, work: Work, report: Report) -> Outcome:
        return segment.run(work, report, self._seed_globals)

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
