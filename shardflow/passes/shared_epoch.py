"""The epoch of a pipeline that is iterated directly, or by torch's DataLoader.

DataLoader workers hold copies of the pipeline and tell the trainer nothing, so the count is kept in a small
temporary file that all of them reach under fork, spawn and forkserver alike.
"""

import contextlib
import fcntl
import json
import multiprocessing
import multiprocessing.context
import multiprocessing.util
import os
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch.utils.data

_REMEMBERED = 8


class Ticket(NamedTuple):
    """A worker's membership of one pass."""

    epoch: int
    token: str
    serial: int
    guessed: bool  # the pass before may have been a peek or not; only the first such ticket says so


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class SharedEpoch:
    """Owns one pipeline's file, which has the `next` epoch and the latest `passes` with their workers."""

    def __init__(self, first: int = 0, name: str | None = None) -> None:
        self._first = first
        self._name = name or os.urandom(8).hex()
        self._owners: set[int] = set()
        self._joins: Counter[str] = Counter()
        self.chosen: int | None = None  # by `set`, here or on a pipeline that this one was then built from
        self._derived: dict[Hashable, SharedEpoch] = {}
        self._inherited = 0
        if not name:  # otherwise this may be a worker that is starting up, and the file is not its to remove
            self._path()

    def __reduce__(self) -> tuple[Any, ...]:
        """A process being spawned shares the count. Any other copy goes on from it alone."""
        return SharedEpoch, (self._next(), self._name if multiprocessing.context.get_spawning_popen() else None)

    def derived(self, stage: Hashable) -> "SharedEpoch":
        """The count for this pipeline with one more stage. `stage` says which, and where in the program it is added.

        It goes on from that of the last one for the same `stage`, as when a loop builds a pipeline for each epoch.
        """
        earlier = self._derived.get(stage)
        count = SharedEpoch(earlier._next() if earlier else self.chosen or 0)
        count.chosen = self.chosen
        if earlier:
            count._derived = earlier._derived.copy()
            count._inherited = count._first - (self.chosen or 0)
        self._derived[stage] = count
        return count

    def without_inherited(self) -> "SharedEpoch":
        """A count that stands where this one would, had no earlier pipeline handed its epochs on to it."""
        return SharedEpoch(self._next() - self._inherited) if self._inherited else self

    def _path(self) -> str:
        """One file for each trainer process, since ranks may have got the pipeline from a common parent."""
        parent = multiprocessing.parent_process() if torch.utils.data.get_worker_info() else None
        trainer = parent.pid if parent and parent.pid else os.getpid()
        path = os.path.join(tempfile.gettempdir(), f"shardflow-epoch-{self._name}-{trainer}")
        if trainer == os.getpid() and trainer not in self._owners:
            self._owners.add(trainer)
            multiprocessing.util.Finalize(self, _remove, (path,), exitpriority=0)
        return path

    @contextlib.contextmanager
    def _open(self) -> Iterator[dict[str, Any]]:
        with open(os.open(self._path(), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                fresh = {"next": self._first, "serial": 0, "passes": {}, "sure": True, "warned": False}
                record = json.loads(file.read() or "{}") or fresh
                yield record
                file.seek(0)
                json.dump(record, file)
                file.truncate()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a fork in another thread would otherwise keep the lock

    def _next(self) -> int:
        if not os.path.exists(self._path()):  # a pipeline that is only built on needs no file
            return self._first
        with self._open() as record:
            return record["next"]

    def set(self, epoch: int) -> None:
        self.chosen = epoch
        self._derived = {}
        self._inherited = 0
        with self._open() as record:
            record.update(next=epoch, passes={}, sure=True)

    def join(self, token: str, worker: int, exact: bool = False) -> Ticket:
        """Workers of one pass share a token. A worker that has joined already is starting the next pass.

        `exact` says that this pass is asked for just the items that the loop takes.
        """
        if token:  # a persistent worker that starts late may join one pass when the others are in the next
            self._joins[token] += 1
            token = f"{token} {self._joins[token]}"
        with self._open() as record:
            current = record["passes"].pop(token, None)
            guessed = False
            if not current or worker in current["joined"]:
                guessed = not record["sure"] and not record["warned"]
                record["warned"] |= guessed
                record["sure"] = exact
                record["serial"] += 1
                current = {"epoch": record["next"], "serial": record["serial"], "joined": [], "ended": {}}
            current["joined"].append(worker)
            record["passes"] = dict(list(record["passes"].items())[-_REMEMBERED:]) | {token: current}
            return Ticket(current["epoch"], token, current["serial"], guessed)

    def count(self, ticket: Ticket, epoch: int, sure: bool = False) -> None:
        """The pass is more than a peek, so the next one gets a new epoch. Without `sure`, that is only likely."""
        with self._open() as record:
            if record["passes"].get(ticket.token, {}).get("serial") == ticket.serial:
                record["next"] = epoch + 1
                record["sure"] |= sure

    def end(self, ticket: Ticket, worker: int, items: int) -> list[int]:
        """For each worker that has ended, how many items it gave."""
        with self._open() as record:
            current = record["passes"].get(ticket.token, {})
            if current.get("serial") != ticket.serial:
                return []
            current["ended"][str(worker)] = items
            return list(current["ended"].values())
