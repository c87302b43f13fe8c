"""Getting a run's outputs to the loop: made in line, or by a thread that keeps a queue filled."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Generator
from queue import SimpleQueue

from shardflow.errors import Cancelled, ShardflowError
from shardflow.execute.outputs import Output
from shardflow.execute.resources import Resources
from shardflow.graph.memory import Account
from shardflow.limits import MiB
from shardflow.pools.threads import Threads

# Light batches go by in a millisecond, so it takes more of them to cover the planning of a window. Tiny ones are left
# at the usual depth, or a small data set would be run many epochs ahead.
_DEPTH = 8
_LIGHT_DEPTH = 64
_LIGHT_BYTES = 64 * MiB
_CLOSED = -1


class Supply:
    """Owns one run of a chain, with its resources. Each output is made when it is asked for."""

    def __init__(self, outputs: Generator[Output, None, None], resources: Resources) -> None:
        self._outputs = outputs
        self.resources = resources
        self._account = Account(resources.ledger)  # finished outputs, the one that the loop has included
        self._pid = os.getpid()

    def next(self) -> Output:
        output = next(self._outputs)
        self._account.set(self._account.size + output.size)  # the loop still has the one before
        self._account.set(output.size)
        return output

    def ready(self) -> int:
        """How many more items before the chain's end are known to be there."""
        return 0

    def stop(self) -> None:
        self.resources.stop.set()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child has the objects, but not their threads
            self.stop()
            self._end_outputs()
            self.resources.close()

    def _end_outputs(self) -> None:
        with contextlib.suppress(ValueError):  # it is running: in another thread, or under a garbage collection
            self._outputs.close()


class Prefetcher(Supply):
    """A light batch comes every millisecond, so the loop takes no lock and leaves the bookkeeping to the thread.

    It still wakes the thread for each batch: one that is made right after it was asked for is done before a short
    step ends, where a burst of them would hold the GIL against the loop.
    """

    def __init__(self, outputs: Generator[Output, None, None], resources: Resources) -> None:
        super().__init__(outputs, resources)
        self._queue: deque[Output | BaseException] = deque()
        self._arrived = threading.Lock()  # released for each output. An Event costs ten times as much
        self._taken: SimpleQueue[int] = SimpleQueue()  # for each output taken, how many the loop found waiting
        self._thread = Threads(1, lambda *_: self._run(), "prefetch")
        self._thread.submit(None)

    def _run(self) -> None:
        try:
            with contextlib.closing(self._outputs):
                self._keep_filled()
        except BaseException as error:
            self._add(error)

    def _keep_filled(self) -> None:
        resources = self.resources
        counts = resources.meter.counts
        prefetch = resources.settings.prefetch
        depth = prefetch or _DEPTH
        queued = deque[Output]()
        queued_bytes = 0
        in_loop_bytes = 0
        for output in self._outputs:
            size = output.size
            queued.append(output)
            self._add(output)
            del output
            if not prefetch and size >= _LIGHT_BYTES // _LIGHT_DEPTH // 8:
                depth = max(_DEPTH, min(_LIGHT_DEPTH, _LIGHT_BYTES // size))
            queued_bytes += size
            self._account.set(queued_bytes + in_loop_bytes)
            while queued and (
                len(queued) >= depth or queued_bytes + size > resources.queue_bytes or not self._taken.empty()
            ):
                if (found := self._taken.get()) == _CLOSED:
                    return
                counts["queued"] += found
                counts["queue_slots"] += depth
                spent = queued.popleft()  # kept for one more turn, so that it is freed here
                queued_bytes -= spent.size
                in_loop_bytes = spent.size
            self._account.set(queued_bytes + in_loop_bytes)
            if resources.stop.is_set():
                return
            resources.behind = len(queued) < depth // 2

    def _add(self, output: Output | BaseException) -> None:
        self._queue.append(output)
        if self._arrived.locked():
            self._arrived.release()

    def _wait(self) -> None:
        timeout = self.resources.settings.timeout
        started = time.monotonic()
        while True:
            self._arrived.acquire(timeout=0.1)
            if self._queue:
                return
            if self.resources.stop.is_set() or os.getpid() != self._pid:
                raise ShardflowError("the loader was closed, or is being used in a forked process")
            if timeout and time.monotonic() - started > timeout:
                raise ShardflowError(
                    f"no batch came for {timeout:g} s: the loader is stuck {self.resources.activity()}"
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

    def _end_outputs(self) -> None:
        self._taken.put(_CLOSED)
        self._thread.close()
        self._queue.clear()
