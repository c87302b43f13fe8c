"""Iterating a pipeline in line: directly, or inside a worker of torch's DataLoader."""

import json
import sys
import traceback
from typing import Any

import torch.utils.data

from shardflow.errors import ShardflowError, StateError
from shardflow.plan.split import Layout
from shardflow.runtime import chain, state
from shardflow.runtime.clock import Clock
from shardflow.runtime.device import Handoff
from shardflow.runtime.ending import WAYS_OUT, empty_pass
from shardflow.runtime.failures import Record
from shardflow.runtime.feed import Feed, Output, outputs
from shardflow.runtime.meter import Meter
from shardflow.runtime.program import Program
from shardflow.runtime.runner import MEMORY, Runner
from shardflow.runtime.workers import Workers

_PREFETCH_FACTOR = 2  # DataLoader's default, which a worker cannot see
_KEY = "shardflow/iterator"


def _refuse_second_split(layout: Layout) -> None:
    if layout.world_size > 1 and "accelerate" in sys.modules:
        callers = {
            type(frame.f_locals.get("self")).__name__
            for frame, _ in traceback.walk_stack(None)
            if "accelerate" in frame.f_code.co_filename
        }
        if callers & {"DataLoaderDispatcher", "IterableDatasetShard"}:
            raise ShardflowError(
                "Accelerate would split this pipeline over the ranks a second time, and lose data. "
                "Use sf.Loader and do not prepare it, or pass rank=0, world_size=1"
            )


class PipelineIterator:
    """Does no work until it is asked for an item, so that StatefulDataLoader can load a state into it first."""

    _feed: Feed | None = None

    def __init__(self, program: Program, layout: Layout, clock: Clock) -> None:
        _refuse_second_split(layout)
        if layout.world_size > 1 and program.options.uneven != "keep" and chain.length(program, layout) is None:
            raise ShardflowError(
                "this pipeline's length depends on the data, and without sf.Loader the ranks cannot agree on where it "
                f"ends. Use sf.Loader, make it endless with repeat(), or {WAYS_OUT}"
            )
        info = torch.utils.data.get_worker_info()
        self._program, self._layout, self._clock, self._in_worker = program, layout, clock, bool(info)
        self._worker = (info.id, info.num_workers) if info else (0, 1)
        self._ticket = clock.join(f"{info.seed - info.id} {info.num_workers}" if info else "", self._worker[0])
        # A peek at one batch makes the DataLoader ask each worker for its prefetch, and the first for one more.
        self._peek = _PREFETCH_FACTOR + (info.id == 0) if info else 1
        self._epoch = self._ticket.epoch
        self._nodes: chain.States = None
        self._output, self._next, self._asked = Output([], [], []), 0, 0
        self._resumed = self._ended = False
        self._meter = Meter()
        self._record = Record(self._meter.counts)

    def __iter__(self) -> "PipelineIterator":
        return self

    def _start(self) -> Feed:
        workers = self._worker[1]
        runner = Runner(
            self._program,
            self._layout,
            Workers(self._program, 0, "thread", seed_globals=self._in_worker),
            self._meter,
            memory=MEMORY // workers,
            worker=self._worker,
            snapshots=True,
        )
        return Feed(outputs(self._program, runner, Handoff(None), self._epoch, self._nodes), runner)

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked == self._peek + 1:
            self._clock.count(self._ticket, self._epoch)
        if self._next == len(self._output.items):
            self._advance()
        self._next += 1
        return self._output.items[self._next - 1]

    def _advance(self) -> None:
        if not self._ended and not self._output.last:
            self._feed = self._feed or self._start()
            try:
                output = self._feed.next()
            except BaseException:
                self.close()  # asking again then goes on from the last item handed out
                raise
            self._record.add(output.failures)
            if output.items:
                self._output, self._next, self._nodes = output, 0, output.nodes
                return
        if not self._ended:
            self._ended = True
            self.close()
            ended = self._clock.end(self._ticket, self._worker[0], not self._output.items and not self._resumed)
            if len(ended) == self._worker[1]:
                if all(ended):
                    raise empty_pass(self._program, self._layout)
                self._clock.count(self._ticket, self._epoch)
        raise StopIteration

    def _identity(self) -> dict[str, Any]:
        return {
            "version": state.VERSION,
            **self._program.signature(),
            "rank and worker": [*self._layout, *self._worker],
        }

    def state_dict(self) -> dict[str, str]:
        nodes = self._output.nodes_after(self._next) if self._output.nodes else self._nodes
        return {_KEY: json.dumps(self._identity() | {"epoch": self._epoch, "nodes": state.pack(nodes)})}

    def load_state_dict(self, saved: dict[str, str]) -> None:
        with state.reading():
            content = json.loads(saved[_KEY])
            for name, ours in self._identity().items():
                if content[name] != ours:
                    raise StateError(
                        f"the state's {name} is {content[name]}, and this pipeline's is {ours}. "
                        "Under a DataLoader, each rank resumes from its own state, with the same layout"
                    )
            self._epoch, self._nodes = int(content["epoch"]), state.unpack(content["nodes"])
            state.check_nodes(self._nodes, self._program)
        self.close()
        self._output, self._next, self._resumed, self._ended = Output([], [], []), 0, True, False
        self._clock.count(self._ticket, self._epoch)

    def close(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()

    def __del__(self) -> None:
        self.close()
