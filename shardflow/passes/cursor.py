"""Handing out a run's items one at a time, and keeping the position that follows from them."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardflow.batches.chunk import Address
from shardflow.execute.cuda import handoff
from shardflow.execute.device import Handoff, choose
from shardflow.execute.failures import FailureRecord
from shardflow.execute.outputs import Output, Point, outputs
from shardflow.execute.prefetcher import Prefetcher, Supply
from shardflow.execute.resources import Resources
from shardflow.execute.settings import Settings
from shardflow.execute.stats import Meter
from shardflow.execute.workers import Workers
from shardflow.graph.node import LaneEnds
from shardflow.graph.program import Program
from shardflow.graph.snapshots import Snapshot
from shardflow.passes.position import Position
from shardflow.plan.split import Layout


class Cursor:
    """Owns the position, and every thread and process of a loader. They start at `look`, and again after `close`.

    What was made ahead is kept for as long as the position stays at the point of the stream that comes next.
    """

    def __init__(self, program: Program, settings: Settings, position: Position) -> None:
        self._program = program
        self._settings = settings
        self._pid = os.getpid()
        self._workers = Workers(program, settings)
        self.meter = Meter()
        self.counts: Counter[str] = self.meter.counts
        self.record = FailureRecord(self.counts)
        self._position = position
        self.running = position.running
        self._supply: Supply | None = None
        self._handoff = Handoff(None)
        self._output: Output | None = None  # the one being handed out
        self._next = 0  # its next item
        self._at_end = False  # of the supply's chain, whose next output is of the epoch after
        # A transition for each item would cost too much, so they are added to the position when it is looked at.
        self._taken = 0
        self._taken_from: Output | None = None
        self._taken_up_to = 0
        self._last_taken: tuple[Address, Point, Snapshot | None] | None = None

    @property
    def position(self) -> Position:
        if self._taken:
            self._position = self._position.advanced(self._taken, self._point_after_taken())
            self._taken = 0
        return self._position

    def _point_after_taken(self) -> Point:
        point = self._position.point
        if not self._taken_from:
            return replace(point, skip=point.skip + self._taken)
        snapshot = self._taken_from.snapshot_after(self._taken_up_to)
        self._taken_from = None
        return replace(point, lap=snapshot) if point.padding else replace(point, nodes=snapshot)

    def move(self, position: Position) -> None:
        """To the result of one of the present position's transitions, or to a loaded one."""
        point = self.position.point
        if position.point != point:
            follows = self._at_end and not point.padding and position.point == Point(point.origin + 1)
            if follows and self._settings.reads_next_epoch:
                self._at_end = False
            else:
                self._end_supply()
        self._position = position
        self.running = position.running

    def use(self, program: Program) -> None:
        """Go on with another program that has the same steps. The workers stay."""
        self._end_supply()
        self._program = program
        self._last_taken = None

    def _start(self, layout: Layout) -> Supply:
        point = self.position.point
        settings = self._settings
        if os.getpid() != self._pid:  # made before the ranks were forked, as in a notebook
            self._workers = Workers(self._program, settings)
            self._pid = os.getpid()
        self._workers.start()
        self._handoff = handoff(choose(settings.device))
        if point.padding:
            settings = replace(settings, reads_next_epoch=False)
        resources = Resources(self._program, layout, settings, self._workers, self.meter, self._handoff.empty)
        self.meter.watch(resources.ledger)
        make_supply = Prefetcher if settings.workers else Supply
        return make_supply(outputs(self._program, resources, self._handoff, point, self.position.step), resources)

    def look(self, layout: Layout) -> bool:
        """Wait for the next item. False where the chain has ended; when padding, only once for each lap."""
        output = self._output
        if output:
            if self._next < len(output.items):
                return True
            output.receipt = None
        padding = self._position.point.padding
        if self._at_end and not padding:
            return False
        started = time.perf_counter()
        if not self._supply:
            self._supply = self._start(layout)
        output = self._supply.next()
        self._output = output
        self._next = 0
        self._at_end = not output.items
        self.meter.waited += time.perf_counter() - started
        if output.failures and not padding:
            self.record.add(output.failures)
        if output.receipt:
            self._handoff.receive(output.receipt)
        return not self._at_end

    def ready(self) -> int:
        """How many items of this epoch are there, the one that `look` waited for included."""
        assert self._output and self._supply
        return len(self._output.items) - self._next + self._supply.ready()

    def take(self, finish: Callable[[Any], Any] | None = None) -> tuple[Any, bool]:
        """The item that `look` waited for, and whether the chain ends with it. If `finish` fails, nothing is taken."""
        output = self._output
        assert output
        item = finish(output.items[self._next]) if finish else output.items[self._next]
        output.items[self._next] = None
        self._last_taken = output.addresses[self._next], self._position.point, output.snapshot
        self._next += 1
        self._taken += 1
        if output.snapshot:
            self._taken_from = output
            self._taken_up_to = self._next
        self._at_end = output.last and self._next == len(output.items)
        return item, self._at_end

    def lane_ends(self) -> LaneEnds | None:
        """As of the item that `look` waited for."""
        assert self._output
        return self._output.lane_ends

    def last_taken(self) -> tuple[Address, Point] | None:
        """The last item's address, and a point of the chain that it came from."""
        if not self._last_taken:
            return None
        address, point, snapshot = self._last_taken
        return address, Point(point.origin, snapshot or point.nodes)

    def _end_supply(self) -> None:
        supply = self._supply
        self._supply = None
        self._output = None
        self._at_end = False
        if supply:
            supply.close()
            self._handoff.close()
            self.meter.watch(None)

    def rest(self) -> None:
        """End the run, and keep the worker processes for the next."""
        self._stop(self._workers.close_threads)

    def close(self) -> None:
        """The position stays."""
        self._stop(self._workers.close)

    def _stop(self, close_workers: Callable[[], None]) -> None:
        if os.getpid() != self._pid:  # a forked child must not end its parent's workers
            return
        if self._supply:
            self._supply.stop()
        close_workers()
        self._end_supply()
