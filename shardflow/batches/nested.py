"""Reaching the tensors in a nested batch."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

SCALARS = frozenset((str, bytes, int, float, bool, type(None)))
_DEEPEST = 100  # only decoded JSON is nested deeper, and that holds no tensor


@functools.lru_cache(256)
def _moves_itself(kind: type) -> bool:
    """Whether it has a `to` that takes a device, as a graph or a PackedSequence does, and a quantity's does not."""
    if issubclass(kind, Mapping) or not inspect.isfunction(method := getattr(kind, "to", None)):
        return False
    first = list(inspect.signature(method).parameters.values())[1:2]
    return any(each.name.startswith("dev") or each.kind is each.VAR_POSITIONAL for each in first)


def map_tensors(
    function: Callable[[torch.Tensor], Any], value: Any, move: Callable[[Any], Any] | None = None, depth: int = 0
) -> Any:
    """Apply `function` to each tensor in a nested batch. Containers that hold none are returned as they are.

    With `move`, that is applied to each object that has a `to(device)` of its own.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    kind: Any = type(value)
    if kind in SCALARS or depth > _DEEPEST:
        return value
    if move and _moves_itself(kind):
        return move(value)
    if isinstance(value, Mapping):
        names = list(value)
        old = list(value.values())
    elif isinstance(value, (list, tuple)):
        names = []
        old = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        old = [getattr(value, name) for name in names]
    else:
        return value
    if SCALARS.issuperset(map(type, old)):  # a batch of strings or of JSON has thousands
        return value
    new = [map_tensors(function, item, move, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, (list, tuple)):
        return value._make(new) if hasattr(value, "_make") else type(value)(new)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return dict(zip(names, new))
    result: Any = copy.copy(value)
    for name, item in zip(names, new):
        if isinstance(value, Mapping):
            result[name] = item
        else:
            object.__setattr__(result, name, item)
    return result
