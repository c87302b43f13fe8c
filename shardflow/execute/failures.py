"""Bad samples: the budget that stops a run, and the record that the user sees."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from shardflow.batches.chunk import Address
from shardflow.errors import Failure, SampleError
from shardflow.graph.addresses import source_and_epoch
from shardflow.graph.program import Program

log = logging.getLogger("shardflow")

_GRACE = 1000  # a share is taken of at least this many samples, or the first bad one would end the run
_COUNTED_EPOCHS = 16  # a buffer may hold samples of several
_KEPT = 10_000
_LOGGED = 5
_LOG_EVERY = 60.0
_VERIFY = "`shardflow verify --decode` lists every bad sample"


def refuse(failure: Failure, program: Program) -> SampleError:
    return SampleError(
        f'{failure}. {program.source.explain(failure)}Pass errors="replace" or "skip" to train on; {_VERIFY}'
    )


def check_total(failures: Sequence[Failure], counts: Counter[str], most: int | float) -> None:
    """`max_errors` for a job that is made of several runs."""
    bad = counts["bad_samples"]
    read = counts["samples_read"]
    if bad > (most * max(read, _GRACE) if isinstance(most, float) else most):
        raise _too_many(f"{bad:,} of {read:,} samples", most, failures[-1])


def _too_many(count: str, most: int | float, last: Failure) -> SampleError:
    return SampleError(f"{count} are bad, which is over max_errors={most}; {_VERIFY}. The last: {last}")


class FailureBudget:
    """Holds each source to its own `max_errors`, as failures happen ahead of the loop.

    A count is for one epoch of the source, or an endless stream would meet the same bad sample until it stopped.
    """

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()  # samples, by the name of their source's program
        self._bad: Counter[str] = Counter()
        self._bad_by_epoch: dict[str, Counter[int]] = defaultdict(Counter)
        self._pending: list[Failure] = []

    def reset(self) -> None:
        self.read = Counter()
        self._bad = Counter()
        self.reset_counts()

    def reset_counts(self) -> None:
        """A pass of an endless stream has ended."""
        self._bad_by_epoch = defaultdict(Counter)

    def spend(self, failure: Failure, program: Program, address: Address) -> None:
        """`address` is the item's, in `program`."""
        self._pending.append(failure)
        names, epoch = source_and_epoch(address)
        source = program.descendant(names)
        by_epoch = self._bad_by_epoch[source.name]
        by_epoch[epoch] += 1
        self._bad[source.name] += 1
        most = source.options.max_errors
        read = self.read[source.name]
        where = f' of the source "{source.name[:-1]}"' if source.name else ""
        if isinstance(most, float):
            over = self._bad[source.name] > most * max(read, _GRACE)
            count = f"{self._bad[source.name]:,} of {read:,} samples{where}"
        else:
            over = by_epoch[epoch] > most
            count = f"{by_epoch[epoch]:,} samples in one epoch{where}"
        if over:
            raise _too_many(count, most, failure)
        if len(by_epoch) > _COUNTED_EPOCHS:
            del by_epoch[min(by_epoch)]

    def collect(self) -> Sequence[Failure]:
        """Those since the last call, for a batch to carry to the loop."""
        if not self._pending:
            return ()
        pending = self._pending
        self._pending = []
        return pending


class FailureRecord:
    """The failures behind the batches that were handed out."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._due = 0.0
        self.failures: list[Failure] = []

    def add(self, failures: Sequence[Failure]) -> None:
        self.failures += failures
        del self.failures[:-_KEPT]
        for failure in failures:
            self._counts["bad_samples"] += 1
            count = self._counts["bad_samples"]
            if count <= _LOGGED or time.monotonic() > self._due:
                self._due = time.monotonic() + _LOG_EVERY
                note = " (now showing one a minute)" if count >= _LOGGED else ""
                log.warning("bad sample %d%s: %s", count, note, failure)
