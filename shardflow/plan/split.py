"""Arithmetic on lists of ranges: dealing them to ranks, and what a history of progress leaves."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Ranges = list[tuple[int, int]]


class Layout(NamedTuple):
    """Which of how many ranks."""

    rank: int
    world_size: int


def bounds(total: int, part: int, parts: int) -> tuple[int, int]:
    """Part `part` of `total` cut evenly. The first parts take the remainder."""
    each, extra = divmod(total, parts)
    return part * each + min(part, extra), (part + 1) * each + min(part + 1, extra)


def part_at(position: int, total: int, parts: int) -> int:
    """Which part holds `position`: the inverse of `bounds`."""
    each, extra = divmod(total, parts)
    return position // (each + 1) if position < extra * (each + 1) else (position - extra) // each


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def section(ranges: Ranges, start: int, stop: int | None = None) -> Ranges:
    """The ranges' elements number `start` to `stop`."""
    result = []
    seen = 0
    for low, high in ranges:
        first = max(low, low + start - seen)
        last = high if stop is None else min(high, low + stop - seen)
        if first < last:
            result.append((first, last))
        seen += high - low
    return result


def share(ranges: Ranges, part: int, parts: int) -> Ranges:
    return section(ranges, *bounds(length(ranges), part, parts))


def without(ranges: Ranges, parts: Ranges) -> Ranges:
    """Sorted ranges, less some parts of them."""
    starts = sorted([start for start, _ in ranges] + [stop for _, stop in parts])
    stops = sorted([stop for _, stop in ranges] + [start for start, _ in parts])
    return [(start, stop) for start, stop in zip(starts, stops) if start < stop]


def remaining(ranges: Ranges, history: Iterable[Sequence[Any]]) -> Ranges:
    """What is left after each (world size, samples that every rank consumed of its share) in turn.

    In the place of that number there may be a list, with one for each rank.
    """
    for world_size, consumed in history:
        total = length(ranges)
        left = []
        seen = 0
        i = 0
        for rank in range(world_size):
            start, stop = bounds(total, rank, world_size)
            start += consumed[rank] if isinstance(consumed, list) else consumed
            while start < stop:  # one sweep, where `share` for each rank would be quadratic
                low, high = ranges[i]
                if start < seen + high - low:
                    left.append((low + start - seen, min(high, low + stop - seen)))
                    start += left[-1][1] - left[-1][0]
                else:
                    seen = seen + high - low
                    i = i + 1
        ranges = left
    return ranges
