"""A pool of daemon threads. The standard pool's threads are joined at exit, so one stuck call hangs the program."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Report = Callable[[int], object]
# Does one task, and reports a number for each step of it so that a stuck step can be named.
Handler = Callable[[Any, Report], Any]

_JOIN_TIMEOUT = 2.0


class Task(Future[Any]):
    """A future that also tells how far its work has got."""

    def __init__(self) -> None:
        super().__init__()
        self.step: Callable[[], int] = lambda: -1  # the last step reported, or -1 before the first

    def report(self, step: int) -> None:
        self.step = lambda: step


class Threads:
    """Thread `i` runs `work(i, message, task)` for the messages it takes."""

    def __init__(self, count: int, work: Callable[[int, Any, Task], Any], name: str) -> None:
        self._queue: queue.SimpleQueue[tuple[Task, Any] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._busy = [False] * count
        self._threads = [
            threading.Thread(target=self._serve, args=(i, work), name=f"shardflow-{name}-{i}", daemon=True)
            for i in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, number: int, work: Callable[[int, Any, Task], Any]) -> None:
        while job := self._queue.get():
            self._busy[number] = True
            task, message = job
            if self._closed.is_set():
                task.cancel()
            elif task.set_running_or_notify_cancel():
                try:
                    task.set_result(work(number, message, task))
                except BaseException as error:
                    task.set_exception(error)
            del job, task, message  # an idle thread must not keep the last result alive
            self._busy[number] = False

    def submit(self, message: Any) -> Task:
        task = Task()
        self._queue.put((task, message))
        return task

    def comes_to_rest(self, seconds: float) -> bool:
        """Waits for that."""
        deadline = time.monotonic() + seconds
        while any(self._busy) or not self._queue.empty():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def close(self) -> None:
        """Waits briefly for running work. A thread that is stuck in user code is left to end by itself."""
        self._closed.set()
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + _JOIN_TIMEOUT
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


def thread_pool(count: int, handler: Handler) -> Threads:
    return Threads(count, lambda _, message, task: handler(message, task.report), "worker")
