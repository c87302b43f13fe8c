"""How often a view gives each sample of a shard in one epoch, and where the copies stand.

Weights are integers in units of 2**-32, so that no platform's rounding can change an order. Saved states pin all this.
"""

from typing import NamedTuple

import numpy as np

from shardflow.plan import hashing

UNIT_BITS = 32
UNIT = 1 << UNIT_BITS
MOST_PORTIONS = 16
MOST_REPEATS = 1 << 22  # a shard's copies beyond each sample's first, since they are laid out in memory


class Portions(NamedTuple):
    """What the plan takes for shards. Portion i is `counts[i]` places of shard `shards[i]`, from `firsts[i]` on.

    A shard whose samples repeat is cut into several, so that the copies go to different parts of the epoch.
    """

    shards: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def whole(counts: np.ndarray, sizes: np.ndarray) -> "Portions":
        return Portions(np.arange(len(counts)), np.zeros_like(counts), counts, sizes)

    @staticmethod
    def cut(counts: np.ndarray, sizes: np.ndarray, parts: np.ndarray) -> "Portions":
        """Each shard into that many. Without a shuffle, every shard's first comes before any shard's second."""
        if (parts <= 1).all():
            return Portions.whole(counts, sizes)
        shards = np.repeat(np.arange(len(counts)), parts)
        numbers = np.arange(len(shards)) - (np.cumsum(parts) - parts)[shards]
        order = np.argsort(numbers, kind="stable")
        shards = shards[order]
        numbers = numbers[order]
        firsts = counts[shards] * numbers // parts[shards]
        lengths = counts[shards] * (numbers + 1) // parts[shards] - firsts
        return Portions(shards, firsts, lengths, (sizes // np.maximum(1, counts))[shards] * lengths)


def portions_for(weights: np.ndarray) -> int:
    return min(MOST_PORTIONS, -(-int(weights.max(initial=1)) // UNIT))


def can_give(weights: np.ndarray, count: int) -> bool:
    """Whether `count` is the weights' sum, rounded up or down."""
    total = int(weights.sum())
    return total // UNIT <= count <= -(-total // UNIT)


def draw(weights: np.ndarray, count: int, key: int) -> np.ndarray:
    """Each sample's copies, `count` in all: the whole part of its weight, and one more by the chance of the rest.

    The rests are laid end to end, and hit at steps of one. Equal ones lie together, so a class gets its share.
    """
    copies = weights >> UNIT_BITS
    rests = weights & (UNIT - 1)
    extra = count - int(copies.sum())
    if extra:
        own_draws = hashing.keys(hashing.key(key, "sample"), np.arange(len(rests)))
        order = np.lexsort((own_draws, hashing.keys(key, rests)))
        ends = np.cumsum(rests[order])
        first_hit = hashing.key(key, "start") % min(UNIT, int(ends[-1]) - (extra - 1) * UNIT)
        hits = first_hit + np.arange(extra) * UNIT
        copies[order[np.searchsorted(ends, hits, "right")]] += 1
    return copies


def lay_out(copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each place, its sample and which of that sample's copies it is.

    A sample's copies stand at equal distances, and neighbours with equally many stay in order, so reads go forward.
    """
    samples = np.repeat(np.arange(len(copies)), copies)
    numbers = np.arange(len(samples)) - (np.cumsum(copies) - copies)[samples]
    order = np.argsort((numbers * len(copies) + samples) // copies[samples], kind="stable")
    return samples[order].astype(np.uint32), numbers[order].astype(np.uint32)
