"""Runs of items held column by column, so that built-in stages and batching do no work per item.

A column is a list of items, or one of the classes here. `rows` gives the items themselves from any of them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardflow.archive.slices import Slices
from shardflow.deferred import Deferred
from shardflow.fields.base import Empty

LARGE_ROW = 16 << 10  # bytes, from which a copy costs more than the care to avoid it


class Objects(list[Any]):
    """Decoded JSON or msgpack on its way to a batch, where it stays a list."""


class JsonDict(dict[Any, Any]):
    """One of those objects while user code holds it. Its class carries the mark."""

    __slots__ = ()


class JsonList(list[Any]):
    """As `JsonDict`."""

    __slots__ = ()


class JsonInt(int):
    """As `JsonDict`."""

    __slots__ = ()


class JsonFloat(float):
    """As `JsonDict`."""

    __slots__ = ()


_MARK: dict[type, Any] = {dict: JsonDict, list: JsonList, int: JsonInt, float: JsonFloat}
UNMARK: dict[type, Any] = {marked: plain for plain, marked in _MARK.items()}


def recast(values: Sequence[Any], kinds: dict[type, Any]) -> list[Any]:
    if len(found := set(map(type, values))) == 1 and (kind := kinds.get(found.pop())):
        return list(map(kind, values))
    return [kind(value) if (kind := kinds.get(type(value))) else value for value in values]


@dataclass
class Stack:
    """Arrays of one shape as the rows of one array."""

    array: np.ndarray
    tensors: bool

    def __len__(self) -> int:
        return len(self.array)


@dataclass
class Records:
    """Dicts with the same keys, or where `names` is None, tuples of the same length."""

    names: tuple[Any, ...] | None
    columns: list["Column"]

    def __len__(self) -> int:
        return len(self.columns[0])

    def by_name(self) -> dict[Any, "Column"]:
        return dict(zip(self.names or (), self.columns))


Column = list[Any] | Deferred | Stack | Records


def dicts(columns: dict[Any, Column]) -> Records:
    return Records(tuple(columns), list(columns.values()))


def rows(column: Column) -> list[Any]:
    if isinstance(column, Records):
        values = zip(*map(rows, column.columns))
        return list(values if column.names is None else map(dict, map(zip, itertools.repeat(column.names), values)))
    if isinstance(column, Stack):
        copies = [row.copy() for row in column.array]  # a view would keep all the others alive
        return list(map(torch.from_numpy, copies)) if column.tensors else copies
    if isinstance(column, Deferred):
        return column.values()
    return recast(column, _MARK) if type(column) is Objects else column


def select(column: Column, chosen: slice | list[int]) -> Column:
    if isinstance(column, Records):
        return Records(column.names, [select(part, chosen) for part in column.columns])
    if isinstance(column, Stack):
        return Stack(column.array[chosen], column.tensors)
    if isinstance(column, Deferred) and isinstance(chosen, slice) and not isinstance(column, Slices):
        return column.section(chosen)
    values = column[chosen] if isinstance(chosen, slice) else [column[i] for i in chosen]
    return Objects(values) if type(column) is Objects else values


def pick(column: Column, places: np.ndarray) -> Column:
    """As `select`, but values that have not been made yet stay so."""
    if isinstance(column, Records):
        return Records(column.names, [pick(part, places) for part in column.columns])
    if isinstance(column, Slices):
        return column.picked(places)
    if isinstance(column, Deferred):
        return Deferred(lambda: list(map(column.values().__getitem__, places.tolist())), len(places))
    return select(column, places.tolist())


def _form(column: Column) -> object:
    if isinstance(column, Records):
        return column.names, len(column.columns)
    return (column.array.shape[1:], column.array.dtype, column.tensors) if isinstance(column, Stack) else type(column)


def _joined(arrays: list[np.ndarray], empty: Empty | None) -> np.ndarray:
    first = arrays[0]
    if first[:1].nbytes < LARGE_ROW:
        return np.concatenate(arrays)
    shape = (sum(map(len, arrays)), *first.shape[1:])
    if _fill_their_base(arrays):
        return np.ndarray(shape, first.dtype, first.base)
    return np.concatenate(arrays, out=empty(shape, first.dtype) if empty else None)


def _fill_their_base(arrays: list[np.ndarray]) -> bool:
    """Whether they are the consecutive parts of one array, with nothing left over."""
    base = arrays[0].base
    if not isinstance(base, np.ndarray) or not (base.flags.c_contiguous and base.flags.writeable):
        return False
    at = base.ctypes.data
    for array in arrays:
        if array.base is not base or not array.flags.c_contiguous or array.ctypes.data != at:
            return False
        at += array.nbytes
    return at == base.ctypes.data + base.nbytes


def concatenate(parts: Sequence[Any], keep_slices: bool = False, empty: Empty | None = None) -> Column:
    """Slices that are kept as they are keep their whole buffers alive. `empty` makes the memory of large stacks."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if (isinstance(first, Slices) and not keep_slices) or any(_form(part) != _form(first) for part in parts):
        return [item for part in parts for item in rows(part)]
    if isinstance(first, Records):
        fields = zip(*(part.columns for part in parts))
        return Records(first.names, [concatenate(same, keep_slices, empty) for same in fields])
    if isinstance(first, Slices):
        return Slices.joined(parts)
    if isinstance(first, Deferred):
        return Deferred(lambda: list(itertools.chain.from_iterable(parts)), sum(map(len, parts)))
    if isinstance(first, Stack):
        return Stack(_joined([part.array for part in parts], empty), first.tensors)
    return type(first)(itertools.chain.from_iterable(parts))


def as_records(items: Column) -> Column:
    """The items by field, one level deep, if they are all alike. Nothing is lost either way."""
    if type(items) is not list or not items or len(kinds := set(map(type, items))) > 1 or not kinds <= {dict, tuple}:
        return items
    if kinds == {tuple}:
        return Records(None, list(map(list, zip(*items)))) if items[0] and len(set(map(len, items))) == 1 else items
    if not items[0] or len(set(map(tuple, items))) > 1:
        return items
    return Records(tuple(items[0]), list(map(list, zip(*map(dict.values, items)))))


def compact(items: Column) -> Column:
    """The same items in the form that is cheapest to send to another process and to batch."""
    items = as_records(items.values() if isinstance(items, Deferred) else items)
    if isinstance(items, Records):
        return Records(items.names, list(map(compact, items.columns)))
    if type(items) is not list or not items or len(kinds := set(map(type, items))) > 1:
        return items
    if kinds <= UNMARK.keys():
        return Objects(recast(items, UNMARK))
    if kinds <= {np.ndarray, torch.Tensor} and len({(item.shape, item.dtype) for item in items}) == 1 and items[0].ndim:
        try:
            arrays = items if kinds == {np.ndarray} else [item.numpy() for item in items]
        except (TypeError, RuntimeError):  # bfloat16, a GPU tensor, or one with a gradient
            return items
        if arrays[0].dtype.kind in "biufc" and arrays[0].dtype.isnative:
            return Stack(np.array(arrays), kinds == {torch.Tensor})
    return items
