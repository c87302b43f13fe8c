"""Where the tensors of a nested item are, by field."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from shardflow.batches.nested import SCALARS

_SHORT_LIST = 8
_DEEPEST = 16  # decoded JSON can be far deeper, and holds no tensors


class Place(NamedTuple):
    """A tensor, and the way to it. The entries of a list are taken for one field, and so have the same path."""

    tensor: torch.Tensor
    path: str  # such as "['views'][*]"
    names: tuple[Any, ...]  # the keys and attributes on the way, and the position in the outermost tuple
    in_list: bool


def tensor_places(item: Any, thorough: bool) -> list[Place]:
    """Unless `thorough`, only the first few entries of a list are looked at: a batch of JSON has thousands."""
    places = []

    def visit(value: Any, path: str, names: tuple[Any, ...], in_list: bool, in_tuple: bool, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            places.append(Place(value, path, names, in_list))
        elif isinstance(value, list) and depth < _DEEPEST:
            for entry in value if thorough else value[:_SHORT_LIST]:
                if type(entry) not in SCALARS:
                    visit(entry, path + "[*]", names, True, in_tuple, depth + 1)
        elif depth < _DEEPEST:
            is_tuple = isinstance(value, tuple)
            for position, (name, part) in enumerate(_fields(value)):
                if type(part) not in SCALARS:
                    own: tuple[Any, ...] = () if name is None else (name,)
                    if is_tuple and not in_tuple:
                        own += (position,)
                    step = f"[{position if name is None else name!r}]"
                    visit(part, path + step, names + own, in_list, in_tuple or is_tuple, depth + 1)

    visit(item, "", (), False, False, 0)
    return places


def _fields(value: Any) -> Iterable[tuple[Any, Any]]:
    """Names and parts. Those of a plain tuple have the name None."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple):
        return zip(getattr(value, "_fields", [None] * len(value)), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()
