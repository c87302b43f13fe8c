"""The one retry layer."""

import logging
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from shardflow.errors import ShardError, StorageError
from shardflow.storage import urls
from shardflow.storage.backend import Changed, Throttled, Transient
from shardflow.storage.pace import Pace
from shardflow.storage.waiting import Watch

T = TypeVar("T")
log = logging.getLogger("shardflow")

# Until storage has answered once, a mistyped endpoint is likelier than an outage.
_FIRST_CONTACT_DEADLINE = 30.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 2.0  # of faults, before a warning
_WARNING_SECONDS = 20.0  # between two warnings
_jitter = random.SystemRandom()


def _clean(error: Exception, url: str) -> str:
    return re.sub(r"\s+", " ", str(error).replace(urls.split_query(url)[1], ""))


class Retrier:
    """Knows how long one source's reads and writes are tried, and which kinds of storage have answered it."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self._answered: set[str] = set()
        self._last_warning = -_WARNING_SECONDS

    def run(self, url: str, attempt: Callable[[], T], watch: Watch, find_pace: Callable[[], Pace | None]) -> T:
        """Repeat `attempt` through passing faults, with backoff, until the deadline has passed since the first."""
        failing_since = None
        pause = _FIRST_PAUSE
        pace = None
        while True:
            try:
                if pace := find_pace():
                    self._obey(url, pace, watch)
                watch.check()
                result = attempt()
                self._answered.add(urls.scheme(url))
                return result
            except StorageError as error:
                raise type(error)(f"{urls.redact(url)}: {_clean(error, url)}") from None
            except Changed:
                raise ShardError(
                    f"{urls.redact(url)}: the shard changed while it was in use; restore it, or open the shards anew"
                ) from None
            except Transient as error:
                cause = _clean(error, url)
                if isinstance(error, Throttled) and pace:
                    self._answered.add(urls.scheme(url))
                    watch.counts["throttled"] += 1
                    if error.seconds > self.deadline:
                        raise StorageError(
                            f"{urls.redact(url)}: {cause}: the server asks for a pause of {error.seconds:.0f} s; "
                            "retry_deadline= waits longer"
                        ) from None
                    pace.note_throttling(error.seconds)
            failing_since = failing_since or time.monotonic()
            self._judge(url, cause, time.monotonic() - failing_since)
            watch.counts["retries"] += 1
            watch.stop.wait(_jitter.uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE, self.deadline / 10)

    def _judge(self, url: str, cause: str, seconds: float) -> None:
        answered = urls.scheme(url) in self._answered
        deadline = self.deadline if answered else min(self.deadline, _FIRST_CONTACT_DEADLINE)
        if seconds > deadline:
            fix = "retry_deadline= waits longer" if answered else "check the endpoint and the network"
            raise StorageError(f"{urls.redact(url)}: gave up after {seconds:.0f} s: {cause}; {fix}")
        if seconds > _QUIET_SECONDS:
            self._warn(f"{urls.redact(url)}: {cause}; retrying for up to {deadline:.0f} s")

    def _obey(self, url: str, pace: Pace, watch: Watch) -> None:
        """One Retry-After holds back all requests to its server."""
        while seconds := pace.pause_left():
            if seconds > _QUIET_SECONDS:
                self._warn(f"{urls.redact(url)}: the server asks for a pause of {seconds:.0f} s; waiting")
            watch.stop.wait(seconds + _jitter.uniform(0, min(1.0, seconds / 10)))
            watch.check()

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._last_warning > _WARNING_SECONDS:
            self._last_warning = now
            log.warning("%s", message)
