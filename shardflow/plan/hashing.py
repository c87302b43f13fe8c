"""All of shardflow's randomness: SplitMix64 over counters.

Saved states pin the orders that follow from these functions, so their results must never change.
"""

import numpy as np

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_A = 0xBF58476D1CE4E5B9
_B = 0x94D049BB133111EB


def _scramble(value: int) -> int:
    value = (value ^ value >> 30) * _A & _MASK
    value = (value ^ value >> 27) * _B & _MASK
    return value ^ value >> 31


def key(*parts: int | str) -> int:
    """A 64-bit hash of labels and integers of any size."""
    result = 0
    for part in parts:
        number = int.from_bytes(part.encode(), "little") if isinstance(part, str) else part
        while True:
            result = _scramble((result + _STEP) & _MASK ^ number & _MASK)
            number >>= 64
            if number in (0, -1):
                break
    return result


def keys(base: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """One hash for each counter. Under one base, different counters never collide."""
    values = counters.astype(np.uint64) * np.uint64(_STEP) + np.asarray(base, np.uint64)
    values = (values ^ values >> np.uint64(30)) * np.uint64(_A)
    values = (values ^ values >> np.uint64(27)) * np.uint64(_B)
    return values ^ values >> np.uint64(31)


def permutation(base: int, count: int) -> np.ndarray:
    return np.argsort(keys(base, np.arange(count)))


def permute(base: int, count: int, positions: np.ndarray) -> np.ndarray:
    """Where a random permutation of range(count) sends `positions`, in memory that does not grow with `count`."""
    if count <= 1024:  # a Feistel network this narrow is far from uniform
        return permutation(base, count)[positions]
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # the network permutes up to 4x too many values; going round again skips those
        left = values[outside] >> half
        right = values[outside] & mask
        for turn in range(6):
            left, right = right, left ^ keys(key(base, turn), right) & mask
        values[outside] = left << half | right
        outside = outside[values[outside] >= np.uint64(count)]
    return values.astype(np.int64)
