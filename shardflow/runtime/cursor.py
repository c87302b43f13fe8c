"""Handing out a feed's items one at a time, and knowing the exact position after each."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardflow.plan.split import Layout
from shardflow.runtime.device import Handoff, handoff
from shardflow.runtime.failures import Record
from shardflow.runtime.feed import Feed, Output, ThreadedFeed, outputs
from shardflow.runtime.meter import Meter
from shardflow.runtime.program import Program
from shardflow.runtime.runner import Runner
from shardflow.runtime.state import Position
from shardflow.runtime.workers import Workers


@dataclass(frozen=True)
class Settings:
    workers: int
    mode: str
    device: torch.device | None
    memory: int
    prefetch: int | None
    io_threads: int | None
    timeout: float | None


class Cursor:
    """Owns every thread and process of a loader. They start at the first `peek`, and again after `close`."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self._program, self._settings, self._pid = program, settings, os.getpid()
        self._workers = Workers(program, settings.workers, settings.mode)
        self.meter = Meter()
        self.record = Record(self.meter.counts)
        self._position = Position()
        self._feed: Feed | None = None
        self._handoff = Handoff(None)
        self._output: Output | None = None  # the one being handed out
        self._next = 0  # its next item
        self._handed: tuple[Output, int] | None = None  # the last item handed out, where the state comes from it
        self.padding = False

    @property
    def position(self) -> Position:
        if self._handed:
            nodes, self._handed = self._handed[0].nodes_after(self._handed[1]), None
            self._position = (
                replace(self._position, lap=nodes) if self.padding else replace(self._position, nodes=nodes)
            )
        return replace(self._position)

    def move(self, position: Position, keep_feed: bool = False) -> None:
        """`keep_feed` says that the feed's next output is the one at `position`."""
        if not keep_feed:
            self._end_feed()
        self._position, self._handed, self.padding = replace(position), None, position.lap is not None

    def start_padding(self) -> None:
        self.move(self.position)
        self.padding = True

    def _start(self, layout: Layout) -> Feed:
        program, settings, position = self._program, self._settings, self.position
        if os.getpid() != self._pid:  # made before the ranks were forked, as in a notebook
            self._workers, self._pid = Workers(program, settings.workers, settings.mode), os.getpid()
        self._workers.start()
        self._handoff = handoff(settings.device)
        runner = Runner(
            program,
            layout,
            self._workers,
            self.meter,
            memory=settings.memory,
            io_threads=settings.io_threads,
            snapshots=not program.counted[-1],
            next_pass=not self.padding and (settings.workers > 0 or program.endless[-1]),
        )
        nodes = position.lap if self.padding else position.nodes
        source = outputs(program, runner, self._handoff, position.origin, nodes, position.skip, self.padding)
        return (
            ThreadedFeed(source, runner, settings.prefetch, settings.timeout)
            if settings.workers
            else Feed(source, runner)
        )

    def peek(self, layout: Layout) -> bool:
        """Wait for the next item. False, once, where the pass ends without `take` having said so."""
        output = self._output
        if output:
            if self._next < len(output.items):
                return True
            output.receipt = None
        started = time.perf_counter()
        if not self._feed:
            self._feed = self._start(layout)
        output = self._output = self._feed.next()
        self._next = 0
        self.meter.waited += time.perf_counter() - started
        if output.failures and not self.padding:
            self.record.add(output.failures)
        if output.receipt:
            self._handoff.receive(output.receipt)
        return bool(output.items)

    def ready(self) -> int:
        """How many items of this pass are there, the one that was peeked at included."""
        assert self._output and self._feed
        return len(self._output.items) - self._next + self._feed.ready()

    def take(self, finish: Callable[[Any], Any] | None) -> tuple[Any, bool]:
        """The item that was peeked at, and whether the pass ends with it. If `finish` fails, nothing is taken."""
        output, position = self._output, self._position
        assert output
        item = finish(output.items[self._next]) if finish else output.items[self._next]
        output.items[self._next] = None
        self._next += 1
        position.step += 1
        position.follows = False
        if output.nodes:
            self._handed = output, self._next
        else:
            position.skip += 1
        return item, output.last and self._next == len(output.items)

    def _end_feed(self) -> None:
        feed, self._feed, self._output = self._feed, None, None
        if feed:
            feed.close()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must not end its parent's workers
            return
        if self._feed:
            self._feed.stop()
        self._workers.close()
        self._end_feed()
