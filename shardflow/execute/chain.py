"""Opening a program as a chain of nodes, fresh or from a state."""

import functools
import math

from shardflow.execute.resources import Resources
from shardflow.execute.segments import DrySegmentNode, SegmentNode
from shardflow.execute.settings import Settings
from shardflow.execute.tasks import SegmentRunner
from shardflow.graph.node import Count, Node
from shardflow.graph.program import Program
from shardflow.graph.resharding import Resharding
from shardflow.graph.segment import Segment
from shardflow.graph.source import Seat, SourceSetting
from shardflow.graph.states import States
from shardflow.graph.step import Setting, Step
from shardflow.plan import hashing
from shardflow.plan.split import Layout
from shardflow.stages.batch import Batch, Tail
from shardflow.stages.repeat import Repeat
from shardflow.stages.take import worker_slice


class Chain:
    """Opens one program's nodes for each epoch of a run, and keeps what lasts longer than they do."""

    def __init__(self, program: Program, resources: Resources) -> None:
        self._program = program
        self._resources = resources
        self._opener = program.source.start_dry() if resources.settings.dry else program.source.start()
        self._sources = sum(not (member.children or member.front) for member in program.family())
        every_step = (step for member in program.family() for step in member.steps if isinstance(step, Step))
        self._held_back = sum(step.capacity - 1 for step in every_step)
        steps = program.steps
        self._runners = {
            step: SegmentRunner(step, program, resources, steps[number + 1 :])
            for number, step in enumerate(steps)
            if isinstance(step, Segment)
        }
        # DataLoader workers split the stream as late as its length is known, and so on batch boundaries.
        known = [
            depth
            for depth in range(len(steps) + 1)
            if program.counted[depth]
            and not program.endless[depth]
            and not (depth and isinstance(steps[depth - 1], Batch))
        ]
        self._split_at = max(known, default=-1)

    def open(self, epoch: int, states: States | None, seat: Seat) -> Node:
        """Its last node."""
        return self._open(seat, len(self._program.steps), epoch, states)

    def open_with_tail(self, epoch: int, states: States | None) -> Node:
        """The same for a whole pipeline, whose states end with that of the `Tail`."""
        seat = Seat(self._resources.layout)
        setting = self._setting(seat, len(self._program.steps), epoch)
        return Tail().build(functools.partial(self.open, seat=seat), states, setting)

    def _open(self, seat: Seat, depth: int, epoch: int, states: States | None) -> Node:
        """The stream after the first `depth` steps, or this DataLoader worker's part of it."""
        worker, workers = self._resources.worker
        if workers == 1 or depth != self._split_at:
            return self._open_whole(seat, depth, epoch, states)
        if any(isinstance(step, Repeat) for step in self._program.steps[depth:]):
            worker = (worker + epoch) % workers  # or with little data, some worker would never get any
        length = int(self._open_whole(seat, depth, epoch, None).left() or 0)
        if states is None:
            return worker_slice(self._open_whole(seat, depth, epoch, None), None, length, worker, workers)
        return worker_slice(self._open_whole(seat, depth, epoch, states[:-1]), states[-1], length, worker, workers)

    def _open_whole(self, seat: Seat, depth: int, epoch: int, states: States | None) -> Node:
        if not depth:
            (state,) = [None] if states is None else states
            return self._opener.open(SourceSetting(self._program, self._resources, epoch, seat), state)
        step = self._program.steps[depth - 1]
        setting = self._setting(seat, depth - 1, epoch)
        if isinstance(step, Segment):
            kind = DrySegmentNode if self._resources.settings.dry else SegmentNode
            return kind(self._runners[step], self._open(seat, depth - 1, epoch, states), setting)
        return step.build(functools.partial(self._open, seat, depth - 1), states, setting)

    def _setting(self, seat: Seat, depth: int, epoch: int) -> Setting:
        """For the step that comes after the first `depth`."""
        program = self._program
        resources = self._resources
        rank, world_size = seat.layout
        worker, workers = resources.worker
        # Only steps with a state are numbered, so that adding a `map` leaves a saved order as it is.
        number = sum(not isinstance(step, Segment) for step in program.steps[: depth + 1])
        return Setting(
            epoch=epoch,
            key=hashing.key("step", program.options.seed, program.name, number, epoch, rank, worker),
            common_key=hashing.key("step", program.options.seed, program.name, number, epoch, worker),
            counted=program.counted[depth],
            endless=program.endless[depth],
            worker=resources.worker if depth >= self._split_at else (0, 1),
            readers=world_size * workers,
            period=world_size if program.rotates else 1,
            periodic_from=program.first_whole_epoch(depth),
            sources=self._sources,
            held_back=self._held_back,
            ledger=resources.ledger,
            pull_bytes=resources.pull_bytes,
            counts=resources.meter.counts,
            padding=seat.padding,
            empty=resources.empty,
        )


def open_idle(
    program: Program, layout: Layout, epoch: int = 0, states: States | None = None, worker: tuple[int, int] = (0, 1)
) -> Node:
    """A chain for arithmetic and for checking states. Nothing is pulled from it, so it needs no closing."""
    return Chain(program, Resources(program, layout, Settings(worker=worker))).open_with_tail(epoch, states)


def length(program: Program, layout: Layout, epoch: int = 0) -> Count:
    """The items in one of this rank's passes. The epoch matters only where the data has grown."""
    return (
        math.inf if program.endless[-1] else open_idle(program, layout, epoch if program.length_changes() else 0).left()
    )


def reshard(program: Program, resharding: Resharding) -> States:
    """For a whole pipeline, as `Chain.open_with_tail` takes them."""
    tail, resharding = Tail().reshard(resharding)
    return [*program.reshard(resharding), tail]
