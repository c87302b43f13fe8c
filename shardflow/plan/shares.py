"""The ideal of an exact mix: how many items each source should have given, over all ranks, at each point.

All is in integers, so that no platform's rounding can change an order. Saved states pin it.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

UNIT = 1 << 32  # one item
_NEVER = UNIT << 80
_WEIGHT_UNIT = 1 << 64
_SIMPLEST_RATIO = 10_000
_FLOAT_ERROR = Fraction(1, 1 << 48)


class Phase(NamedTuple):
    """The sources' weights from `start` items on."""

    start: int
    weights: Sequence[float]


class Stretch(NamedTuple):
    """From `start` to `stop`, the sources' `counts` grow in proportion to `weights`. The first three are in units."""

    start: int
    stop: int
    counts: list[int]
    weights: list[int]

    @property
    def endless(self) -> bool:
        return self.stop >= _NEVER


def whole_weights(weights: Sequence[float]) -> list[int]:
    """0.3 and 0.1 stand for 3 to 1, which floats miss by a hair."""
    largest = Fraction(max(weights))
    ratios = [Fraction(weight) / largest for weight in weights]
    simple = [ratio.limit_denominator(_SIMPLEST_RATIO) for ratio in ratios]
    if all(abs(near - ratio) <= ratio * _FLOAT_ERROR for near, ratio in zip(simple, ratios)):
        scale = math.lcm(*(near.denominator for near in simple))
        return [int(near * scale) for near in simple]
    return [math.ceil(ratio * _WEIGHT_UNIT) for ratio in ratios]


class Shares:
    """The ideal counts from `position` items on, where they were `counts`, in units.

    `caps` are the most items that each source may give in all, or None. When all that have a weight have retired,
    the next phase begins early.
    """

    def __init__(
        self, phases: Sequence[Phase], caps: Sequence[int | None], position: int = 0, counts: Sequence[int] = ()
    ) -> None:
        self._caps = [2 * _NEVER if cap is None else cap * UNIT for cap in caps]
        self.final = list(map(min, counts or [0] * len(caps), self._caps))
        self.stretches: list[Stretch] = []
        self.length = 0  # in units; see `endless`
        stops = [*((phase.start - position) * UNIT for phase in phases[1:]), _NEVER]
        for phase, stop in zip(phases, stops):
            if self.length < stop:
                self._follow(whole_weights(phase.weights), stop)
        self.endless = self.length >= _NEVER
        self._starts = [stretch.start for stretch in self.stretches]

    def _follow(self, phase_weights: list[int], stop: int) -> None:
        while self.length < stop:
            counts = self.final
            weights = [weight if count < cap else 0 for weight, count, cap in zip(phase_weights, counts, self._caps)]
            total = sum(weights)
            if not total:
                return
            sources = zip(weights, counts, self._caps)
            retirement = min(-((count - cap) * total // weight) for weight, count, cap in sources if weight)
            self.stretches.append(Stretch(self.length, min(stop, self.length + retirement), counts, weights))
            self.length = self.stretches[-1].stop
            self.final = self._counts_in(self.stretches[-1], self.length)

    def _counts_in(self, stretch: Stretch, position: int) -> list[int]:
        total = sum(stretch.weights)
        passed = position - stretch.start
        sources = zip(stretch.counts, stretch.weights, self._caps)
        return [min(cap, count + passed * weight // total) for count, weight, cap in sources]

    def after(self, items: int) -> list[int]:
        """The ideal counts, in units, that many items on."""
        if items * UNIT >= self.length:
            return self.final
        return self._counts_in(self.stretches[bisect.bisect_right(self._starts, items * UNIT) - 1], items * UNIT)
