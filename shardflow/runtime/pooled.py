"""The node that runs a segment: in line or on a pool, always in order, and applying the policy for bad samples."""

import functools
import math
from collections import deque
from typing import NamedTuple

from shardflow.deferred import Deferred
from shardflow.errors import Failure, SampleError
from shardflow.limits import MiB
from shardflow.pools.threads import Task
from shardflow.runtime import failures
from shardflow.runtime.program import Program
from shardflow.runtime.runner import Runner
from shardflow.stages import columns
from shardflow.stages.addresses import BATCH, STAND_IN, Address, unwrapped
from shardflow.stages.chunk import Chunk
from shardflow.stages.node import CHUNK, Count, Lost, Node, State, Watch
from shardflow.stages.segment import Outcome, Segment, Work

_TASK_BYTES, _TASK_SECONDS = 8 * MiB, 0.1
_LARGEST_TASK = 1024
_SMALL_BYTES = 2048  # for larger items, copying batches out of a chunk costs more than large chunks save
TRIVIAL_SECONDS, _MOST_CREDIT = 15e-6, 3
_STAND_IN_ATTEMPTS = 100


class _Flight(NamedTuple):
    chunk: Chunk  # the outputs' addresses, seeds and origins
    early: dict[int, Failure]  # found by the source, and so never run
    result: Task | Outcome
    size: int
    state: list[State] | None = None


class _Pace:
    """How many items make a good task. It starts at one, since an item may decode to anything."""

    def __init__(self) -> None:
        self.items, self.bytes_each = 1, 0
        self.credit = 0  # slow chunks to put up with, since a pause of the whole process looks like one

    @property
    def trivial(self) -> bool:
        """Built-in work so light that it holds the GIL, and a thread would only add its overhead."""
        return self.credit > 0


class Pooled(Node):
    def __init__(self, segment: Segment, upstream: Node, program: Program, runner: Runner, batch: int) -> None:
        """`batch` is the size of the batches made next, with which tasks are lined up to save a copy."""
        self._segment, self.upstream, self._program, self._runner, self._batch = (
            segment,
            upstream,
            program,
            runner,
            batch,
        )
        self._pooled = runner.workers.is_pooled(segment)
        self._depth = 2 * runner.workers.count + 1 if self._pooled else 1
        self._pace: _Pace = runner.notes.setdefault(id(segment), _Pace())
        self._may_inline = runner.workers.in_threads(segment) and not any(stage.user for stage in segment.stages)
        self._weigh_input, self._weigh_output = columns.Scale(), columns.Scale()
        self._drops = program.drops(segment)
        self._names = [f"{program.name}{stage!r}" for stage in segment.stages]
        self._watch = Watch(upstream, " or ".join(repr(s) for s in segment.stages if s.filters) or 'errors="skip"')
        self._flights: deque[_Flight] = deque()
        self._state: list[State] | None = None
        self._pulled, self._ended = 0, False
        self._error: Exception | None = None

    def _request(self) -> int:
        most = _LARGEST_TASK if self._pooled and not self._pace.trivial else max(self._batch, CHUNK)
        if self._pace.trivial and self._runner.behind and self._pace.bytes_each <= _SMALL_BYTES:
            most = _LARGEST_TASK  # cheaper, but they would hold the GIL against a busy loop
        # What is pulled but not yet batched is saved by address, so smaller chunks make smaller states.
        items = min(self._pace.items, most if self._program.shared else CHUNK // 2)
        if self._batch <= items:
            return items - items % self._batch - self._pulled % self._batch
        return min(math.ceil(self._batch / math.ceil(self._batch / items)), self._batch - self._pulled % self._batch)

    def _launch(self, chunk: Chunk, filters: bool = True) -> _Flight:
        early, work = chunk.failures, chunk
        if early:
            work = chunk.select([i for i in range(len(chunk)) if i not in early])
        message = Work(work.items, work.seeds, work.keys(), filters)
        size = self._weigh_input(work.items)
        if self._segment.collates:
            origins = chunk.origins
            chunk = Chunk([], [[BATCH, chunk.addresses]], chunk.seeds[:1], Deferred(lambda: origins[:1], 1))
        else:
            chunk = Chunk([], chunk.addresses, chunk.seeds, chunk.origins)
        if self._pooled and not self._pace.trivial:
            return _Flight(chunk, early, self._runner.workers.submit(self._segment, message), size)
        return _Flight(chunk, early, self._runner.workers.run(self._segment, message, self._report), size)

    def _report(self, number: int) -> None:
        self._runner.doing = lambda: f"in {self._names[number]}"

    def _fill(self) -> None:
        if self._state is None and self._runner.snapshots:
            self._state = self.upstream.state()
        held = sum(flight.size + len(flight.chunk) * self._pace.bytes_each for flight in self._flights)
        added = 0
        while (
            not self._ended
            and len(self._flights) < self._depth
            and (not self._flights or held < self._runner.task_bytes)
        ):
            first = self._flights[0].result if self._flights else None
            if isinstance(first, Outcome):
                break
            if added >= 2 and isinstance(first, Task) and first.done():  # someone may be waiting for it
                break
            try:
                if not (chunk := self.upstream.pull(self._request())):
                    self._ended = True
                    break
                flight = self._launch(chunk)
            except Exception as error:  # it waits its turn, behind the good chunks before it
                self._ended, self._error = True, error
                break
            self._flights.append(flight._replace(state=self.upstream.state()) if self._runner.snapshots else flight)
            self._pulled, added = self._pulled + len(chunk), added + 1
            held += flight.size + len(flight.chunk) * self._pace.bytes_each
        if self._pooled:
            self._runner.meter.hold(id(self._segment), held)

    def _land(self, flight: _Flight) -> tuple[Chunk, list[int] | None, list[tuple[int, Failure, str]]]:
        """The outputs, their places among the inputs (None if all are there), and each failure with its policy."""
        outcome, chunk = flight.result, flight.chunk
        if isinstance(outcome, Task):
            outcome = self._runner.wait(outcome, "workers", functools.partial(self._doing, outcome, chunk))
        assert isinstance(outcome, Outcome)
        self._measure(outcome, flight)
        if outcome.kept is None and not flight.early:
            chunk.items = outcome.items
            return chunk, None, []
        ran = [i for i in range(len(chunk)) if i not in flight.early]
        bad = [(i, failure, self._program.options.errors) for i, failure in flight.early.items()]
        for place, (number, (field, cause)) in outcome.bad.items():
            shard, key, offset = chunk.origins[ran[place]]
            bad.append(
                (
                    ran[place],
                    Failure(shard, key, field, cause, offset),
                    self._program.policy(self._segment.stages[number]),
                )
            )
        kept = ran if outcome.kept is None else [ran[i] for i in outcome.kept]
        return chunk.select(kept, outcome.items), kept, sorted(bad)

    def _doing(self, task: Task, chunk: Chunk) -> str:
        if not 0 <= task.step() < len(self._names):
            return "waiting for a worker to start or to come free"
        return f'in {self._names[task.step()]}, at or after sample "{chunk.origins[0][1]}"'

    def _measure(self, outcome: Outcome, flight: _Flight) -> None:
        total = 1e-9
        for name, (items, seconds) in zip(self._names, outcome.timings):
            self._runner.meter.add_stage(name, items, seconds)
            total += seconds
        pace, count = self._pace, len(flight.chunk)
        if self._may_inline and count >= 8:
            light = total / count < TRIVIAL_SECONDS * (4 if pace.trivial else 1)
            pace.credit = min(_MOST_CREDIT, pace.credit + 1) if light else max(0, pace.credit - 1)
        size = self._weigh_output(outcome.items)
        pace.bytes_each = size // count
        room = min(_TASK_BYTES, self._runner.task_bytes // self._depth)
        most = min(room * count / (flight.size + size + 1), _TASK_SECONDS * count / total, _LARGEST_TASK)
        pace.items = max(1, int(min(most, max(pace.items, 8 * count))))

    def pull(self, most: int) -> Chunk | None:
        while True:
            self._fill()
            if not self._flights:
                if self._error:
                    raise self._error
                return None
            flight = self._flights.popleft()
            chunk, kept, bad = self._land(flight)
            if bad:
                chunk = self._settle(flight.chunk, chunk, kept or [], bad)
            self._state = flight.state
            if len(chunk):
                self._watch.passed()
                return chunk
            self._watch.dropped(flight.chunk.addresses)

    def _settle(self, inputs: Chunk, chunk: Chunk, kept: list[int], bad: list[tuple[int, Failure, str]]) -> Chunk:
        parts, places = [chunk] if kept else [], list(kept)
        for place, failure, policy in bad:
            if policy == "raise":
                raise failures.refuse(failure)
            self._runner.budget.spend(failure, self._program.options.max_errors)
            if policy == "replace":
                parts.append(self._replacement(inputs.addresses[place], failure))
                places.append(place)
        if len(places) == len(kept):
            return chunk
        return Chunk.join(parts).select(sorted(range(len(places)), key=places.__getitem__))

    def _replacement(self, address: Address, failure: Failure) -> Chunk:
        for attempt in range(_STAND_IN_ATTEMPTS):
            try:
                return self.derive([[STAND_IN, self.stand_in(address, attempt)]], trial=True)
            except Lost:
                continue
        raise SampleError(f"{failure}. None of the {_STAND_IN_ATTEMPTS} samples tried in its place is any better")

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        plain = list(map(unwrapped, addresses))
        if self._segment.collates:
            members = self.upstream.derive([member for _, batch in plain for member in batch], trial)
            sizes = [len(batch) for _, batch in plain]
        else:
            members, sizes = self.upstream.derive(plain, trial), [32] * math.ceil(len(plain) / 32)
        flights, parts, at = [], [], 0
        for size in sizes:
            flights.append(self._launch(members.select(slice(at, at + size)), filters=trial))
            at += size
        for flight in flights:
            chunk, kept, bad = self._land(flight)
            if kept is not None:
                raise Lost.because(str(bad[0][1]) if bad else "it was filtered out")
            parts.append(chunk)
        chunk = Chunk.join(parts)
        chunk.addresses = list(addresses)
        return chunk

    def stand_in(self, address: Address, attempt: int) -> Address:
        address = unwrapped(address)
        if self._segment.collates:
            return [BATCH, [self.upstream.stand_in(member, attempt) for member in address[1]]]
        return self.upstream.stand_in(address, attempt)

    def state(self) -> list[State]:
        return self._state or self.upstream.state()

    def left(self) -> Count:
        items = self.upstream.left()
        if items is None or items == math.inf:
            return items
        return None if self._drops or self._error else items + sum(len(flight.chunk) for flight in self._flights)

    def close(self) -> None:
        for flight in self._flights:
            if isinstance(flight.result, Task):
                flight.result.cancel()
        self.upstream.close()
