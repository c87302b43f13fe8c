"""Waiting for storage in a way that can be called off."""

import asyncio
import concurrent.futures
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from shardflow.errors import Cancelled

T = TypeVar("T")

TICK = 0.05  # seconds between two checks of a watch


class Watch:
    """Stands for whoever wants an answer. Code that waits for one calls `check` at every tick."""

    def __init__(self, stop: threading.Event, counts: Counter[str]) -> None:
        self.stop = stop
        self.counts = counts

    def check(self) -> None:
        """Raises once the answer is no longer wanted."""
        if self.stop.is_set():
            raise Cancelled

    def result(self, future: "concurrent.futures.Future[T]") -> T:
        try:
            while not _ends_in_a_tick(future):
                self.check()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def on_loop(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
        return self.result(asyncio.run_coroutine_threadsafe(work, loop))

    def in_thread(self, call: Callable[[], T]) -> T:
        """For a call that blocks. If it is called off, its thread is left to end by itself."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="shardflow-call", daemon=True).start()
        return self.result(future)


def _ends_in_a_tick(future: "concurrent.futures.Future[Any]") -> bool:
    try:
        future.exception(TICK)
    except concurrent.futures.TimeoutError:
        return False
    except concurrent.futures.CancelledError:
        raise Cancelled from None
    return True


class Stopwatch:
    """Adds up time spent waiting. A gap of many ticks means that this process stood still, and not the server."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last = time.monotonic()

    def resume(self) -> None:
        self._last = time.monotonic()

    def tick(self) -> float:
        now = time.monotonic()
        self.seconds += min(now - self._last, 3 * TICK)
        self._last = now
        return self.seconds


def wait(future: "concurrent.futures.Future[T]", stop: threading.Event) -> T:
    """The future's result, unless `stop` is set first."""
    if future.done() and not future.cancelled():
        return future.result()
    return Watch(stop, Counter()).result(future)
