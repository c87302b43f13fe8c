"""Bad samples: the budget that stops a run, and the record that the user sees."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from shardflow.errors import Failure, SampleError

log = logging.getLogger("shardflow")

_GRACE = 1000  # a share is taken of at least this many samples, or the first bad one would end the run
_KEPT, _LOGGED, _LOG_EVERY = 10_000, 5, 60.0
_VERIFY = "`shardflow verify --decode` lists every bad sample"


def refuse(failure: Failure) -> SampleError:
    return SampleError(f'{failure}. Pass errors="replace" or "skip" to train on; {_VERIFY}')


class Budget:
    """Counts one pass's failures as they happen, ahead of the loop."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts, self._start, self._spent = counts, counts["samples_read"], 0
        self.pending: list[Failure] = []  # until a batch carries them to the loop

    def spend(self, failure: Failure, most: int | float) -> None:
        self._spent += 1
        self.pending.append(failure)
        read = self._counts["samples_read"] - self._start
        if self._spent > (most * max(read, _GRACE) if isinstance(most, float) else most):
            raise SampleError(
                f"{self._spent:,} of {read:,} samples are bad, which is over max_errors={most}; "
                f"{_VERIFY}. The last: {failure}"
            )


class Record:
    """The failures behind the batches that were handed out."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts, self._due = counts, 0.0
        self.failures: list[Failure] = []

    def add(self, failures: Sequence[Failure]) -> None:
        self.failures += failures
        del self.failures[:-_KEPT]
        for failure in failures:
            self._counts["bad_samples"] += 1
            count = self._counts["bad_samples"]
            if count <= _LOGGED or time.monotonic() > self._due:
                self._due = time.monotonic() + _LOG_EVERY
                log.warning("bad sample %d%s: %s", count, " (now showing one a minute)" * (count >= _LOGGED), failure)
