"""Estimating how many bytes items hold."""

import dataclasses
import sys
from typing import Any

import numpy as np
import torch

from shardflow.archive.slices import Slices
from shardflow.batches.columns import Column, Records, Stack
from shardflow.deferred import Deferred
from shardflow.limits import KiB, MiB

_DEEPEST = 6
_SAMPLED = 4  # elements that stand for a long list
_LARGE_ITEM = 16 * KiB  # from here on, weighing each item costs little beside handling it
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
        return 64 * len(value) + (sum(weigh(item, depth + 1) for item in value.values()) if depth < _DEEPEST else 0)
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
    return sys.getsizeof(value) + (weigh(_attributes(value), depth + 1) if depth < _DEEPEST else 0)


def _attributes(value: Any) -> dict[str, Any]:
    """Users wrap samples and batches in classes of their own."""
    if isinstance(value, type):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    return attributes if type(attributes) is dict and len(attributes) <= 16 else {}


class Scale:
    """Weighs a stream of columns. While they are light, most are taken to be like the last one that was weighed."""

    def __init__(self) -> None:
        self._each = 0.0
        self._trusted = 0

    def weigh(self, items: Column, input_size: int) -> int:
        """`input_size` is the size of what the items were made from."""
        count = len(items)
        if not count:
            return 0
        large = max(input_size / count, self._each) >= _LARGE_ITEM
        if self._trusted and max(input_size, self._each * count) < _LIGHT_CHUNK:
            self._trusted -= 1
        else:
            self._each = weigh(items, sampled=not large) / count
            self._trusted = _TRUSTED_CHUNKS
        return int(self._each * count)
