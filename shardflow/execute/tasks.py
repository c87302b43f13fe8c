"""Running one segment on chunks, in line or on a pool, and learning how large a chunk should be."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardflow.batches.chunk import Chunk
from shardflow.batches.columns import LARGE_ROW
from shardflow.batches.placing import Place, Places
from shardflow.batches.sizes import Scale
from shardflow.deferred import Deferred
from shardflow.errors import Failure
from shardflow.execute.resources import LARGEST_PULL, Resources
from shardflow.graph.addresses import BATCH
from shardflow.graph.memory import CHUNK, Allowance
from shardflow.graph.program import Program
from shardflow.graph.segment import Outcome, Segment, Work
from shardflow.graph.step import Step
from shardflow.pools.threads import Task
from shardflow.stages.batch import Batch
from shardflow.stages.collate import Collate

TRIVIAL_SECONDS = 15e-6
_TASK_SECONDS = 0.1
_LARGEST_TASK = 1024
_SMALL_BYTES = 2048  # for larger items, copying batches out of a chunk costs more than large chunks save
_MOST_CREDIT = 3
_WORTHWHILE_TASK = 64  # items. Each task costs the loader's own thread as much as ten items do


class Flight(NamedTuple):
    """A chunk that is being worked on."""

    labels: Chunk  # the outputs' addresses, seeds and provenances, with no items
    early: dict[int, Failure]  # found by the source, and so never run
    result: Task | Outcome
    input_size: int


class BadItem(NamedTuple):
    """An input that failed, and what to do about it."""

    place: int
    failure: Failure
    policy: str


class Landed(NamedTuple):
    """What came of a flight."""

    chunk: Chunk
    kept: list[int] | None  # the outputs' places among the inputs; None if all are there
    bad: list[BadItem]


def _largest_task(segment: Segment, program: Program, steps_per_epoch: int | None, batch: int) -> int:
    """A task's failures count against the pass that takes its first item, so it must be a small part of a pass."""
    tolerates = {program.options.errors, *map(program.policy, segment.stages)} != {"raise"}
    if steps_per_epoch and tolerates and any(isinstance(each.options.max_errors, int) for each in program.family()):
        return min(_LARGEST_TASK, batch * max(1, steps_per_epoch // 16))
    return _LARGEST_TASK


def _is_stacked(collating: Segment | Step) -> bool:
    first = collating.stages[0] if isinstance(collating, Segment) else None
    return isinstance(first, Collate) and first.function is None


class SegmentRunner:
    """Starts and ends one segment's tasks. It lasts from epoch to epoch, and so does what it has measured."""

    def __init__(
        self, segment: Segment, program: Program, resources: Resources, later: Sequence[Segment | Step]
    ) -> None:
        """`later` are the steps after it. If those make batches, its tasks are lined up with them to save a copy."""
        batch = later[0].size if later and isinstance(later[0], Batch) else 1
        self.segment = segment
        self.program = program
        self.resources = resources
        self._batch = batch
        self._pooled = resources.workers.is_pooled(segment)
        nodes = resources.lanes_held if program.lanes else 1  # that run this segment at once
        self._shares = max(2, -(-(2 * resources.workers.count + 1) // nodes)) if self._pooled else 1  # of the work
        self._width = 1  # the shares in one task, and so the threads that decode it
        self.task_bytes = resources.task_bytes // nodes
        self._may_inline = resources.workers.in_threads(segment) and not any(stage.user for stage in segment.stages)
        in_processes = self._pooled and not resources.workers.in_threads(segment)
        keeps_arrays = in_processes or not any(stage.user for stage in segment.stages)
        filters = any(stage.filters for stage in segment.stages)
        self._fills_batches = batch > 1 and keeps_arrays and not filters and _is_stacked(later[1])
        self._makes_batches = keeps_arrays and not in_processes and bool(later) and _is_stacked(later[0])  # of a bucket
        self._names = [f"{program.name}{stage!r}" for stage in segment.stages]
        self._largest_task = _largest_task(segment, program, resources.settings.steps_per_epoch, batch)
        self._scale = Scale()
        self._task_items = 1  # at first, since an item may decode to anything
        self._input_bytes = 0  # of one item
        self._output_bytes = 0
        self._credit = 0  # slow chunks to put up with, since a pause of the whole process looks like one

    @property
    def depth(self) -> int:
        """The most tasks in flight."""
        return -(-self._shares // self._width)

    @property
    def _trivial(self) -> bool:
        """Built-in work so light that it holds the GIL, and a thread would only add its overhead."""
        return self._credit > 0

    def places(self) -> Places | None:
        """For one stream of its tasks, where their outputs can be written straight into their batches."""
        return self._places_for(self._batch) if self._fills_batches else None

    def _places_for(self, batch: int) -> Places:
        return Places(batch, self.resources.empty, self.resources.settings.memory)

    def _place(self, places: Places | None, count: int) -> Place | None:
        if 0 < self._output_bytes < LARGE_ROW:
            if places:
                places.pass_over(count)
            return None
        if self._makes_batches:
            places = self._places_for(count)
        return places.next(count) if places else None

    def task_allowance(self, size: int, pulled: int) -> Allowance:
        """What to pull for the next task, when outputs of `size` bytes are wanted and `pulled` items came before."""
        room = min(LARGEST_PULL, self.task_bytes // self.depth, size)
        if self.segment.collates:
            return Allowance(1, room)  # the node before gives one batch, whatever it is asked for
        most = _LARGEST_TASK if self._pooled and not self._trivial else max(self._batch, CHUNK)
        if self._trivial and self.resources.behind and self._output_bytes <= _SMALL_BYTES:
            most = _LARGEST_TASK  # cheaper, but they would hold the GIL against a busy loop
        if not self.program.shared and not self.resources.shared:
            # What is pulled but not yet batched is saved by address. Tasks of one batch leave little.
            most = self._batch if self._fills_batches and CHUNK // 2 < self._batch <= CHUNK else CHUNK // 2
        if self._fills_batches and self._output_bytes >= LARGE_ROW:
            most = min(most, self._batch)
        items = max(1, min(self._task_items, most, room // (self._input_bytes + self._output_bytes + 1)))
        batch = self._batch
        if batch <= items:
            return Allowance(items - items % batch - pulled % batch, room)
        return Allowance(min(math.ceil(batch / math.ceil(batch / items)), batch - pulled % batch), room)

    def size_of(self, flight: Flight) -> int:
        """The bytes that a flight may hold before it lands."""
        return flight.input_size + len(flight.labels) * self._output_bytes

    def launch(self, chunk: Chunk, filters: bool = True, places: Places | None = None) -> Flight:
        early = chunk.failures
        sound = chunk.select([i for i in range(len(chunk)) if i not in early]) if early else chunk
        work = Work(sound.items, sound.seeds, sound.keys(), filters, self._place(places, len(chunk)))
        if self.segment.collates:
            provenances = chunk.provenances
            labels = Chunk([], [[BATCH, chunk.addresses]], chunk.seeds[:1], Deferred(lambda: provenances[:1], 1), 0)
        else:
            labels = Chunk([], chunk.addresses, chunk.seeds, chunk.provenances, 0)
        workers = self.resources.workers
        if self._pooled and not self._trivial:
            return Flight(labels, early, workers.submit(self.segment, work, self._width - 1), chunk.size)
        return Flight(labels, early, workers.run(self.segment, work, self._report), chunk.size)

    def _report(self, number: int) -> None:
        self.resources.activity = lambda: f"in {self._names[number]}"

    def _describe(self, task: Task, labels: Chunk) -> str:
        if not 0 <= task.step() < len(self._names):
            return "waiting for a worker to start or to come free"
        return f'in {self._names[task.step()]}, at or after sample "{labels.provenances[0][1]}"'

    def land(self, flight: Flight) -> Landed:
        labels = flight.labels
        outcome = flight.result
        if isinstance(outcome, Task):
            outcome = self.resources.wait(outcome, "workers", functools.partial(self._describe, outcome, labels))
        assert isinstance(outcome, Outcome)
        size = self._measure(outcome, flight)
        provenances = labels.provenances
        if outcome.keys:
            provenances = [(shard, key, offset) for (shard, _, offset), key in zip(provenances, outcome.keys)]
        chunk = Chunk(outcome.items, labels.addresses, labels.seeds, provenances, size)
        if outcome.kept is None and not flight.early:
            return Landed(chunk, None, [])
        ran = [i for i in range(len(labels)) if i not in flight.early]
        bad = [BadItem(place, failure, self.program.options.errors) for place, failure in flight.early.items()]
        for place, (number, (field, cause)) in outcome.bad.items():
            shard, key, offset = provenances[ran[place]]
            policy = self.program.policy(self.segment.stages[number])
            bad.append(BadItem(ran[place], Failure(shard, key, field, cause, offset), policy))
        kept = ran if outcome.kept is None else [ran[i] for i in outcome.kept]
        return Landed(chunk.with_items(outcome.items, size, kept), kept, sorted(bad))

    def _measure(self, outcome: Outcome, flight: Flight) -> int:
        """Learn from a task, and give the size of its outputs."""
        total = 1e-9
        for name, (items, seconds) in zip(self._names, outcome.timings):
            self.resources.meter.add_stage(name, items, seconds)
            total += seconds
        size = self._scale.weigh(outcome.items, flight.input_size, total) if self.segment.stages else flight.input_size
        count = len(flight.labels)
        if self._may_inline and count >= 8:
            light = total / count < TRIVIAL_SECONDS * (4 if self._trivial else 1)
            self._credit = min(_MOST_CREDIT, self._credit + 1) if light else max(0, self._credit - 1)
        self._input_bytes = flight.input_size // count
        if len(outcome.items):  # what a filter let none of through says nothing of their size
            # It falls slowly, so that a few small items among large ones do not make the next task large.
            self._output_bytes = max(size // len(outcome.items), self._output_bytes * 7 // 8)
        if self._may_inline and outcome.cpu:
            self._widen(outcome)
            total = outcome.cpu  # built-in work waits only for a core, and smaller tasks would not shorten that
        most = min(_TASK_SECONDS * self._width * count / total, self._largest_task)
        growth = 8 * count if self._output_bytes else 2 * count
        self._task_items = max(1, int(min(most, max(self._task_items, growth))))
        return size

    def _widen(self, outcome: Outcome) -> None:
        """With many workers, the memory allows each only a few items. Several then share one task of a good size."""
        item_bytes = self._input_bytes + self._output_bytes + 1
        good_bytes = min(LARGEST_PULL, _WORTHWHILE_TASK * item_bytes)
        wanted = good_bytes * self._shares // max(1, self.task_bytes)
        useful = outcome.cpu / max(1e-9, outcome.cpu - outcome.shared_cpu) / 2  # the rest is done by one thread
        self._width = max(1, int(min(wanted, useful, self._shares // 4)))
