"""Estimating how many bytes items hold."""

import itertools
import sys
import types
from collections import Counter
from typing import Any

import numpy as np
import torch

from shardflow.archive.slices import Slices
from shardflow.batches.columns import Column, Records, Stack
from shardflow.deferred import Deferred
from shardflow.limits import KiB, MiB

_DEEPEST = 6
_SAMPLED = 4  # elements that stand for a long list
_MOST_ATTRIBUTES = 32
_MOST_ENTRIES = 256  # of a dict. A sample's fields differ in size, so all should be looked at
_LARGE_ITEM = 16 * KiB
_SLOW_ITEM = 100e-6
_SLOW_CHUNK = 10e-3
_LIGHT_CHUNK = 2 * MiB
_TRUSTED_CHUNKS = 15


def weigh(value: Any, depth: int = 0, sampled: bool = True) -> int:
    """About how many bytes a column or an item holds. Without `sampled`, each of a column's items is looked at."""
    if isinstance(value, (bytes, str)):
        return len(value) + 50
    if isinstance(value, (list, tuple)):
        some = value
        if sampled and len(value) > _SAMPLED:
            some = value[:: len(value) // (2 if depth else _SAMPLED)]
        if not some or depth >= _DEEPEST:
            return 60
        return 60 + sum(weigh(item, depth + 1) for item in some) * len(value) // len(some)
    if isinstance(value, Records):
        return sum(weigh(part, depth, sampled) for part in value.columns)
    if isinstance(value, dict):
        looked_at = min(len(value), _MOST_ENTRIES) if depth < _DEEPEST else 0
        content = sum(weigh(item, depth + 1) for item in itertools.islice(value.values(), looked_at))
        return 64 * len(value) + content * len(value) // max(1, looked_at)
    if isinstance(value, Deferred):
        return 64 * len(value) + (value.size() if isinstance(value, Slices) else 0)
    if isinstance(value, Stack):
        return value.array.nbytes
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if hasattr(value, "getbands"):  # a Pillow image
        return 4 * value.width * value.height
    return sys.getsizeof(value) + (weigh(_own_attributes(value), depth + 1, sampled=False) if depth < _DEEPEST else 0)


def _attributes(value: Any) -> list[tuple[Any, int]]:
    """Each once, with the number of references to it besides those of `value`, plus a constant."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *slots][:_MOST_ATTRIBUTES]
    found = [getattr(value, name, None) for name in names if isinstance(name, str) and not name.startswith("__")]
    aliases = Counter(map(id, found))
    found = list({id(attribute): attribute for attribute in found}.values())
    return [(attribute, sys.getrefcount(attribute) - aliases[id(attribute)]) for attribute in found]


_SOLE_REFERENCE = _attributes(types.SimpleNamespace(only=object()))[0][1]


def _own_attributes(value: Any) -> list[Any]:
    """Users wrap samples in classes of their own. What others refer to as well, such as a vocabulary, costs nothing."""
    if isinstance(value, (int, float, type)):
        return []
    return [attribute for attribute, references in _attributes(value) if references <= _SOLE_REFERENCE]


class Scale:
    """Weighs a stream of columns. While they are light, most are taken to be like the last one that was weighed."""

    def __init__(self) -> None:
        self._each = 0.0
        self._trusted = 0

    def weigh(self, items: Column, input_size: int, seconds: float) -> int:
        """`input_size` is the size of what the items were made from, and `seconds` how long that took."""
        count = len(items)
        if not count:
            return 0
        # Beside large items, or slow work, weighing each item costs little.
        thorough = max(input_size / count, self._each) >= _LARGE_ITEM or seconds / count >= _SLOW_ITEM
        if self._trusted and seconds < _SLOW_CHUNK and max(input_size, self._each * count) < _LIGHT_CHUNK:
            self._trusted -= 1
        else:
            self._each = weigh(items, sampled=not thorough) / count
            self._trusted = _TRUSTED_CHUNKS
        return int(self._each * count)
