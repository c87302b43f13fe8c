"""What the user asked of a mix: its weights, their schedule, and the sources' caps."""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.limits import check_int, one_of
from shardflow.plan.shares import UNIT, Phase, Shares


@dataclass(frozen=True)
class Weights:
    """Lists go by `names`, which are sorted, so that the order in which the sources were given does not matter."""

    names: list[str]
    phases: list[Phase]
    max_epochs: dict[str, float]
    exact: bool

    @staticmethod
    def checked(sources: Collection[str], weights: Any, exact: Any, schedule: Any, max_epochs: Any) -> "Weights":
        if not isinstance(schedule, Mapping | None):
            raise TypeError(f"schedule is a dict from a number of items to the weights from then on, not {schedule!r}")
        changes = {check_items(items, "a schedule's number of items"): each for items, each in (schedule or {}).items()}
        if weights is not None and 0 in changes:
            raise ValueError("give the first weights either as weights, or in the schedule at 0")
        changes.setdefault(0, dict.fromkeys(sources, 1.0) if weights is None else weights)
        phases = [Phase(items, _checked_weights(sources, changes[items], items)) for items in sorted(changes)]
        exact = one_of(exact, "exact", (False, True)) or schedule is not None or max_epochs is not None
        return Weights(sorted(sources), phases, _checked_caps(sources, max_epochs), exact)

    @property
    def endless(self) -> bool:
        return any(weight and name not in self.max_epochs for name, weight in zip(self.names, self.phases[-1].weights))

    def describe(self) -> str:
        phases = [(start, dict(zip(self.names, weights))) for start, weights in self.phases]
        return f"weights {phases}, max_epochs {sorted(self.max_epochs.items())}"

    def epochs_after(self, items: int, sizes: Mapping[str, int | None]) -> dict[str, float | None]:
        """`sizes` has the items in an epoch of each source, where they are known."""
        caps: list[int | None] = []
        for name in self.names:
            size = sizes[name]
            if name in self.max_epochs and size is None:
                raise TypeError(f'the length of the source "{name}" depends on the data, and so does when it retires')
            whole, share = divmod(self.max_epochs.get(name, 0), 1)
            caps.append(int(whole) * (size or 0) + round(share * (size or 0)) if name in self.max_epochs else None)
        counts = dict(zip(self.names, Shares(self.phases, caps).after(items)))
        return {name: None if size is None else counts[name] / UNIT / max(1, size) for name, size in sizes.items()}


def check_items(items: Any, name: str) -> int:
    """Large counts are often written as 1e9."""
    return check_int(int(items) if isinstance(items, float) and items.is_integer() else items, name, 0)


def _checked_weights(sources: Collection[str], weights: Any, start: int) -> list[float]:
    what = f"the weights at {start:,} items" if start else "weights"
    if not isinstance(weights, Mapping) or weights.keys() != set(sources):
        raise ValueError(f"{what} must be a dict with exactly the sources' names: {', '.join(sources)}")
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"{what} must be finite, not negative and not all 0: {dict(weights)}")
    return [float(weights[name]) for name in sorted(sources)]


def _checked_caps(sources: Collection[str], max_epochs: Any) -> dict[str, float]:
    caps = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(sources, max_epochs)
    for name, cap in caps.items():
        if name not in sources:
            raise ValueError(f"max_epochs names {name!r}, which is none of the sources: {', '.join(sources)}")
        if cap is not None and (isinstance(cap, bool) or not isinstance(cap, numbers.Real) or not float(cap) > 0):
            raise ValueError(f"max_epochs is a positive number, or a dict of them by name, not {cap!r}")
    return {name: float(cap) for name, cap in caps.items() if cap not in (None, math.inf)}
