"""Sharing one task's work with other threads of its pool."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Crew:
    """The task's own thread takes parts too, and waits only for those that were begun. So a full pool cannot hang."""

    def __init__(self, submit: Callable[[Callable[[], None]], Any], helpers: int) -> None:
        """`submit` has another thread make a call, sooner or later. With no helpers, a crew only measures."""
        self._submit = submit
        self.helpers = helpers
        self.own_cpu = 0.0  # seconds that the task's own thread has spent on work that can be shared
        self.helpers_cpu = 0.0

    def map(self, function: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
        started = time.thread_time()
        if self.helpers and len(parts) > 1:
            job = _Job(function, parts)
            for _ in range(min(self.helpers, len(parts) - 1)):
                self._submit(job.help)
            results = job.finish()
            self.helpers_cpu += sum(job.helpers_cpu)
        else:
            results = list(map(function, parts))
        self.own_cpu += time.thread_time() - started
        return results


class _Job:
    """One call of `Crew.map`."""

    def __init__(self, function: Callable[[Any], Any], parts: Sequence[Any]) -> None:
        self._function: Callable[[Any], Any] | None = function
        self._untaken = list(enumerate(parts))[::-1]
        self._results: list[Any] = [None] * len(parts)
        self._errors: dict[int, BaseException] = {}
        self._done = threading.Semaphore(0)
        self.helpers_cpu: list[float] = []

    def _work(self) -> int:
        """Gives the number of parts that this thread has done."""
        count = 0
        while function := self._function:
            try:
                number, part = self._untaken.pop()
            except IndexError:
                break
            count += 1
            try:
                self._results[number] = function(part)
            except BaseException as error:
                self._errors[number] = error
        return count

    def help(self) -> None:
        started = time.thread_time()
        if count := self._work():
            self.helpers_cpu.append(time.thread_time() - started)
            self._done.release(count)

    def finish(self) -> list[Any]:
        for _ in range(len(self._results) - self._work()):
            self._done.acquire()
        results = self._results
        self._function = None  # a helper that comes late must keep nothing alive
        self._results = []
        if self._errors:
            raise self._errors[min(self._errors)]
        return results
