"""Asking again for a read that is far slower than its peers, and taking whichever answer comes first."""

import functools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from shardflow.errors import Cancelled
from shardflow.storage.backend import Throttled
from shardflow.storage.pace import Pace
from shardflow.storage.waiting import Stopwatch, Watch

T = TypeVar("T")

_MOST_HEDGES = 3  # for one read, since a hedge may straggle too
_LONGEST_PAUSE = 30.0  # seconds that a hedge's answer can order. An ordinary read then learns of the rest
_VERY_LATE = 3  # times the patience


class _Overtaken(BaseException):
    """Unwinds the first try, once a hedge has its answer."""


class Race(Watch, Generic[T]):
    """The first try runs in the caller's thread under this watch, whose checks start the hedges in threads.

    A hedge that fails is forgotten: the first try alone decides what is an error.
    """

    def __init__(
        self,
        owner: Watch,
        pace: Pace,
        patience: Callable[[], float],
        hedge: Callable[[Watch], T],
        discard: Callable[[T], None],
    ) -> None:
        """`discard` gets the result of each hedge that came too late."""
        super().__init__(owner.stop, owner.counts)
        self._owner = owner
        self._pace = pace
        self._patience = patience
        self._hedge = hedge
        self._discard = discard
        self.waited = Stopwatch()
        self._last_hedge_at = 0.0
        self._hedges: list[threading.Event] = []  # each one's stop
        self._lock = threading.Lock()
        self._results: list[T] = []  # of the hedge that won
        self._over = False

    def run(self, first: Callable[[Watch], T]) -> T:
        try:
            return first(self)
        except _Overtaken:
            self.counts["hedges_won"] += 1
            return self._results.pop()
        finally:
            self.waited.tick()
            if self._hedges:
                self._end_hedges()

    def check(self) -> None:
        self._owner.check()
        if self._results:
            raise _Overtaken
        late = self.waited.tick() - self._last_hedge_at
        patience = self._patience() * 2 ** len(self._hedges)
        overdue = late > patience and len(self._hedges) < _MOST_HEDGES
        if overdue and self._pace.take_hedge(very_late=late > _VERY_LATE * patience):
            self._start_hedge()

    def _start_hedge(self) -> None:
        self._last_hedge_at = self.waited.seconds
        self._hedges.append(threading.Event())
        self.counts["hedges"] += 1
        run = functools.partial(self._run_hedge, Watch(self._hedges[-1], self.counts))
        threading.Thread(target=run, name="shardflow-hedge", daemon=True).start()

    def _run_hedge(self, watch: Watch) -> None:
        try:
            result = self._hedge(watch)
        except Throttled as error:
            self.counts["throttled"] += 1
            self._pace.note_throttling(min(error.seconds, _LONGEST_PAUSE))
            return
        except (Exception, Cancelled):
            return
        with self._lock:
            if not self._over:
                self._over = True
                self._results.append(result)
                return
        self._discard(result)

    def _end_hedges(self) -> None:
        with self._lock:
            self._over = True
        for stop in self._hedges:
            stop.set()
        while self._results:
            self._discard(self._results.pop())
