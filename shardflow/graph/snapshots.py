"""Noting a chain's state at no cost. Nearly all snapshots are thrown away, so they become states only when asked."""

import functools
from collections.abc import Callable
from typing import Any

from shardflow.graph.states import State, States

# A function is called later, and from another thread, so it may use only values that never change.
LazyState = State | Callable[[], State]

_REMOVED = object()
_FEWEST_CHANGES = 256


class Snapshot:
    """One node's state at some moment, linked to the snapshot of the node before it."""

    __slots__ = ("_own", "before")

    def __init__(self, before: "Snapshot | None", own: LazyState) -> None:
        self.before = before
        self._own = own

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.before, self.own())

    @staticmethod
    def of(states: States | None) -> "Snapshot | None":
        if states is None:
            return None
        first, *rest = states
        return functools.reduce(Snapshot, rest, Snapshot(None, first))

    def own(self) -> State:
        return self._own() if callable(self._own) else self._own

    def states(self) -> States:
        return [*(self.before.states() if self.before else ()), self.own()]

    def source_state(self) -> State:
        return self.before.source_state() if self.before else self.own()


class Journal:
    """A dict whose content at any moment can be noted in constant time, as a copy and the changes since."""

    def __init__(self) -> None:
        self._now: dict[Any, Any] = {}
        self._copy: dict[Any, Any] = {}
        # Each change is a key and then its value. Pairs would live long enough to cost garbage collections.
        self._changes: list[Any] = []

    def set(self, key: Any, value: Any) -> None:
        self._now[key] = value
        self._changes += key, value

    def remove(self, key: Any) -> None:
        del self._now[key]
        self._changes += key, _REMOVED

    def compact(self) -> None:
        """Call this now and then. It copies only after as many changes as the copy costs."""
        if len(self._changes) // 2 > len(self._now) + _FEWEST_CHANGES:
            self._copy = self._now.copy()
            self._changes = []

    def mark(self) -> Callable[[], dict[Any, Any]]:
        """A function that gives the content as it is now."""
        return functools.partial(_replay, self._copy, self._changes, len(self._changes))


def _replay(copy: dict[Any, Any], changes: list[Any], count: int) -> dict[Any, Any]:
    content = copy | dict(zip(changes[0:count:2], changes[1:count:2]))
    return {key: value for key, value in content.items() if value is not _REMOVED}
