"""A chain's outputs, pass after pass, made in line or by a thread that keeps a queue filled."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch

from shardflow.errors import Cancelled, Failure, ShardflowError
from shardflow.limits import MiB
from shardflow.runtime.chain import States, open_chain
from shardflow.runtime.device import Handoff
from shardflow.runtime.failures import Budget
from shardflow.runtime.program import Program
from shardflow.runtime.runner import Runner
from shardflow.stages import columns
from shardflow.stages.addresses import Address, cleared, validity
from shardflow.stages.node import CHUNK, State

# Light batches go by in a millisecond, so it takes more of them to cover the planning of a window. Tiny ones are left
# at the usual depth, or a small data set would be run many epochs ahead.
_DEPTH, _LIGHT_DEPTH, _LIGHT_BYTES = 8, 64, 64 * MiB


@dataclass(slots=True)
class Output:
    """Items for the loop. One with no items says that the pass has ended."""

    items: list[Any]
    addresses: list[Address]
    failures: Sequence[Failure]
    nodes: States = None
    last: bool = False  # the pass is known to end with these items, so no empty Output follows
    size: int = 0
    receipt: Any = None

    def nodes_after(self, count: int) -> list[State]:
        """The chain's state once `count` of the items have been handed out."""
        assert self.nodes
        return [*self.nodes[:-1], {"held": self.addresses[count:]}]


def outputs(
    program: Program, runner: Runner, handoff: Handoff, epoch: int, states: States, skip: int = 0, padding: bool = False
) -> Generator[Output, None, None]:
    """Goes on into the following epochs. With `padding`, goes round the same one, with every item marked as padding."""
    weigh = columns.Scale()
    while True:
        runner.budget = Budget(runner.meter.counts)
        with contextlib.closing(open_chain(program, runner, epoch, states)) as chain:
            if skip:
                chain.skip(skip)
            last = False
            while not last and (chunk := chain.pull(CHUNK)):
                items, size, last = columns.rows(chunk.items), weigh(chunk.items), chain.left() == 0
                if program.options.uneven == "mask":
                    masks = map(validity, chunk.addresses)
                    items = [(item, _mask(cleared(valid) if padding else valid)) for item, valid in zip(items, masks)]
                items, receipt = handoff.send(items)
                failures, runner.budget.pending = runner.budget.pending or (), []
                yield Output(
                    items, chunk.addresses, failures, chain.state() if runner.snapshots else None, last, size, receipt
                )
                del items, chunk, receipt  # the loop may let go of them long before the next are made
            if not last:
                yield Output([], [], runner.budget.pending)
        epoch, states, skip = epoch + (not padding), None, 0


def _mask(valid: Any) -> torch.Tensor:
    if type(valid) is list and type(valid[0]) is list and len(set(map(len, valid))) > 1:  # ragged batches of batches
        return torch.cat([_mask(member).flatten() for member in valid])
    return torch.tensor(valid)


class Feed:
    """In line: each output is made when it is asked for."""

    def __init__(self, source: Generator[Output, None, None], runner: Runner) -> None:
        self._source, self._runner, self._pid = source, runner, os.getpid()

    def next(self) -> Output:
        return next(self._source)

    def ready(self) -> int:
        """How many more items of this pass are known to be there."""
        return 0

    def stop(self) -> None:
        self._runner.stop.set()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child has the objects, but not their threads
            self._close()

    def _close(self) -> None:
        self.stop()
        with contextlib.suppress(ValueError):  # it is running: in another thread, or under a garbage collection
            self._source.close()
        self._runner.close()


class ThreadedFeed(Feed):
    """A light batch comes every millisecond, so the loop takes no lock and leaves the bookkeeping to the thread.

    It still wakes the thread for each batch: one that is made right after it was asked for is done before a short
    step ends, where a burst of them would hold the GIL against the loop.
    """

    def __init__(
        self, source: Generator[Output, None, None], runner: Runner, depth: int | None, timeout: float | None
    ) -> None:
        super().__init__(source, runner)
        self._depth, self._adapts, self._timeout = depth or _DEPTH, depth is None, timeout
        self._queue: deque[Output | BaseException] = deque()
        self._arrived = threading.Event()
        self._taken: SimpleQueue[int] = SimpleQueue()  # for each output taken, how many the loop found waiting
        self._thread = threading.Thread(target=self._produce, name="shardflow-feed", daemon=True)
        self._thread.start()

    def _produce(self) -> None:
        runner, depth, counts = self._runner, self._depth, self._runner.meter.counts
        queued, held = deque[Output](), 0
        try:
            with contextlib.closing(self._source):
                for output in self._source:
                    size = output.size
                    queued.append(output)
                    self._add(output)
                    del output
                    if self._adapts and size >= _LIGHT_BYTES // _LIGHT_DEPTH // 8:
                        depth = max(_DEPTH, min(_LIGHT_DEPTH, _LIGHT_BYTES // size))
                    runner.meter.hold("queue", held := held + size)
                    while queued and (len(queued) >= depth or held >= runner.queue_bytes or not self._taken.empty()):
                        if (found := self._taken.get()) < 0:
                            return
                        counts["queued"] += found
                        counts["queue_slots"] += depth
                        spent = queued.popleft()  # kept for one more turn, so that it is freed here
                        held -= spent.size
                    if runner.stop.is_set():
                        return
                    runner.behind = len(queued) < depth // 2
        except BaseException as error:
            self._add(error)

    def _add(self, output: Output | BaseException) -> None:
        self._queue.append(output)
        if not self._arrived.is_set():
            self._arrived.set()

    def _wait(self) -> None:
        started = time.monotonic()
        while True:
            self._arrived.clear()
            if self._queue or (self._arrived.wait(0.1) and self._queue):
                return
            if self._runner.stop.is_set() or os.getpid() != self._pid:
                raise ShardflowError("the loader was closed, or is being used in a forked process")
            if self._timeout and time.monotonic() - started > self._timeout:
                raise ShardflowError(
                    f"no batch came for {self._timeout:g} s: the loader is stuck {self._runner.doing()}"
                )

    def next(self) -> Output:
        if not (found := len(self._queue)):
            self._wait()
        output = self._queue.popleft()
        if isinstance(output, BaseException):
            raise ShardflowError("the loader was closed") if isinstance(output, Cancelled) else output
        self._taken.put(found)
        return output

    def ready(self) -> int:
        count = 0
        for output in self._queue.copy():
            if isinstance(output, BaseException) or not output.items:
                break
            count += len(output.items)
        return count

    def _close(self) -> None:
        self.stop()
        self._taken.put(-1)
        if self._thread is not threading.current_thread():
            self._thread.join(3)
        self._runner.close()
        self._queue.clear()
