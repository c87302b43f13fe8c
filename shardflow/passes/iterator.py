"""Iterating a pipeline in line: directly, or inside a worker of torch's DataLoader."""

import json
import logging
import weakref
from typing import Any

import torch.utils.data

from shardflow.errors import ShardflowError, StateError
from shardflow.execute.chain import open_idle
from shardflow.execute.outputs import Point
from shardflow.execute.settings import MEMORY, Settings
from shardflow.graph.program import Program
from shardflow.graph.snapshots import Snapshot
from shardflow.graph.states import decode, encode, read_count, reading
from shardflow.graph.step import Form, Step
from shardflow.passes import growth, saving
from shardflow.passes.caller import Asked
from shardflow.passes.cursor import Cursor
from shardflow.passes.end_policy import WAYS_OUT, empty_pass, needs_agreement
from shardflow.passes.position import Position
from shardflow.passes.shared_epoch import SharedEpoch
from shardflow.passes.trainers import callers, check_dataloaders_trainer
from shardflow.plan.split import Layout

log = logging.getLogger("shardflow")

_PREFETCH_FACTOR = 2  # DataLoader's default, which a worker cannot see
_LARGEST_PREFETCH = 64  # a worker that is asked for more batches than this has not merely been peeked at
_KEY = "shardflow/iterator"


def _batched_by_dataloader() -> bool:
    """Whether torch's DataLoader has a `batch_size`, and so asks for many items for one batch."""
    return any(getattr(caller, "auto_collation", False) for caller in callers("fetch.py"))


class PipelineIterator:
    """One pass. It does no work until it is asked for an item, so that StatefulDataLoader can load a state first."""

    def __init__(self, program: Program, layout: Layout, epochs: SharedEpoch) -> None:
        check_dataloaders_trainer(layout, program.form is Form.BATCHES)
        if needs_agreement(program, layout):
            raise ShardflowError(
                "this pipeline's length depends on the data, and without sf.Loader the ranks cannot agree on where it "
                f"ends. Use sf.Loader, make it endless with repeat(), or {WAYS_OUT}"
            )
        info = torch.utils.data.get_worker_info()
        self._program = program
        self._layout = layout
        self._epochs = epochs
        self._worker = (info.id, info.num_workers) if info else (0, 1)
        self._batched = _batched_by_dataloader()
        token = f"{info.seed - info.id} {info.num_workers}" if info else ""
        self._ticket = epochs.join(token, self._worker[0], exact=not info and not self._batched)
        if self._ticket.guessed and layout.world_size > 1:
            log.warning(
                "under torch's DataLoader the pipeline cannot tell whether the last pass was only a peek, and takes "
                "this one for epoch %d. Ranks that guess differently lose and repeat samples; call "
                "pipe.set_epoch(epoch) before each pass, or use sf.Loader",
                self._ticket.epoch,
            )
        # A peek at one batch makes the DataLoader ask each worker for its prefetch, and the first for one more.
        if not info:
            self._peek = 1
        elif info.id == 0:
            self._peek = _PREFETCH_FACTOR + 1
        else:
            self._peek = _PREFETCH_FACTOR
        self._asked = 0
        self._resumed = False
        self._ended = False
        settings = Settings(
            memory=MEMORY // self._worker[1], worker=self._worker, seed_globals=bool(info), snapshots=True
        )
        self._cursor = Cursor(program, settings, self._begun(Point(self._ticket.epoch)))
        weakref.finalize(self, self._cursor.close)

    def _begun(self, point: Point) -> Position:
        return Position(self._program.endless[-1], point.origin, point=point).begun(Asked.OTHER)

    def __iter__(self) -> "PipelineIterator":
        return self

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked == self._peek + 1:
            self._count_pass(sure=False)
        elif self._asked == _LARGEST_PREFETCH and not self._batched:
            self._count_pass(sure=True)
        try:
            if not self._ended and self._cursor.look(self._layout):
                return self._cursor.take()[0]
        except BaseException:
            self.close()  # asking again then goes on from the last item handed out
            raise
        if not self._ended:
            self._end()
        raise StopIteration

    def _count_pass(self, sure: bool) -> None:
        self._epochs.count(self._ticket, self._cursor.position.epoch, sure)

    def _end(self) -> None:
        self._ended = True
        self.close()
        number, workers = self._worker
        items = self._epochs.end(self._ticket, number, max(self._cursor.position.step, self._resumed))
        if len(items) == workers:
            if not any(items):
                raise empty_pass(self._program, self._layout)
            # With so few items, a peek's prefetch would have reached the end too.
            self._count_pass(sure=self._resumed or max(items) > _PREFETCH_FACTOR)

    def _identity(self) -> dict[str, Any]:
        return {**self._program.signature(), "rank and worker": [*self._layout, *self._worker]}

    def state_dict(self) -> dict[str, str]:
        point = self._cursor.position.point
        nodes = encode(point.nodes.states() if point.nodes else None)
        return {
            _KEY: json.dumps(saving.header(self._program) | self._identity() | {"epoch": point.origin, "nodes": nodes})
        }

    def _take_in_growth(self, stand: growth.Stand, eras: growth.Eras) -> growth.Eras:
        refusal = None
        if self._layout.world_size * self._worker[1] > 1:
            stand = stand._replace(epoch=stand.epoch + 1, nodes=None)  # the others may have begun this one's epoch
            repeats = any(isinstance(step, Step) and step.rounds > 1 for step in self._program.steps)
            if repeats or (self._program.options.uneven == "keep" and self._layout.world_size > 1):
                refusal = "Under a DataLoader no worker knows how far the others are; sf.Loader's states can grow"
        return growth.take_in(self._program, [stand], eras, refusal)

    def load_state_dict(self, saved: dict[str, str]) -> None:
        with reading():
            content = json.loads(saved[_KEY])
            eras = saving.read_eras(content)
            epoch = read_count(content, "epoch")
            states = decode(content["nodes"])
            if all(content[name] == ours for name, ours in self._identity().items() if name != "data"):
                eras = self._take_in_growth(growth.Stand(content, epoch, states), eras)
            for name, ours in self._identity().items():
                if content[name] != ours:
                    raise StateError(
                        f"the state's {name} is {content[name]}, and this pipeline's is {ours}. "
                        "Under a DataLoader, each rank resumes from its own state, with the same layout"
                    )
            program = growth.with_eras(self._program, eras)
            open_idle(program, self._layout, epoch, states, self._worker)  # each node checks its own
        self._program = program
        self._cursor.use(program)
        self._cursor.move(self._begun(Point(epoch, Snapshot.of(states))))
        self._resumed = True
        self._ended = False
        self._count_pass(sure=True)

    def close(self) -> None:
        self._cursor.close()
