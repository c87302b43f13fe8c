"""Samples to a batch, and a batch back to samples."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from shardflow.batches import columns
from shardflow.batches.columns import UNMARK, Column, Objects, Records, Stack
from shardflow.deferred import Deferred
from shardflow.errors import ShardflowError
from shardflow.graph.segment import Context, Removed, Stage, name_of
from shardflow.stages.functions import Children
from shardflow.stages.packed_collate import packed_batch, packed_collate


class _Transposed(list[Any]):
    """The batch of a field that is a list, marked so that `unbatch` does not take it for a list of samples."""


class Unalike(ShardflowError):
    """Two samples cannot share a batch."""


class _Mismatch(Exception):
    """At `path`, sample `other` of the batch differs from the first; `what` says how."""

    def __init__(self, path: str, other: int, what: str) -> None:
        self.path = path
        self.other = other
        self.what = what


class _NoTensorForm(Exception):
    """A number in sample `index` of the batch fits no tensor."""

    def __init__(self, path: str, index: int) -> None:
        self.path = path
        self.index = index


def _require_alike(forms: list[Any], path: str, what: str) -> None:
    if forms.count(forms[0]) < len(forms):
        other = next(i for i, form in enumerate(forms) if form != forms[0])
        raise _Mismatch(path, other, f"{what} {forms[0]} and {forms[other]}")


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
    return torch.as_tensor(value)


def _numbers(values: list[Any], kinds: set[type], path: str) -> torch.Tensor:
    try:
        return torch.from_numpy(np.array(values, np.int64 if kinds == {int} else None))
    except (OverflowError, TypeError):
        fitting = [
            -(2**63) <= value < 2**63 if isinstance(value, int) else np.asarray(value).dtype.kind in "biufc"
            for value in values
        ]
        if all(fitting):
            raise
        raise _NoTensorForm(path, fitting.index(False)) from None


def _stack(values: list[Any], path: str) -> torch.Tensor:
    _require_alike([tuple(value.shape) for value in values], path, "shapes")
    tensors = list(map(_tensor, values))
    try:
        return torch.stack(tensors)
    except RuntimeError:  # torch promotes some types, but not the uint16 of a 16-bit image
        _require_alike([tensor.dtype for tensor in tensors], path, "types")
        raise


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


@dataclass
class _Collator:
    """Turns the columns of one batch into tensors, lists and dicts."""

    reversible: bool = False  # keep the marks that a later unbatch and batch need
    _handed_out: set[int] = field(default_factory=set)  # the arrays' addresses, since no two fields may share one

    def collate(self, column: Column, path: str = "") -> Any:
        column = column.values() if isinstance(column, Deferred) else columns.as_records(column)
        if isinstance(column, Records):
            return self.records(column, path)
        if type(column) is list and type(column[0]) in (str, bytes):
            return column
        column = columns.compact(column)
        if isinstance(column, Stack):  # a slice of a larger chunk is copied, or it would keep all of it alive
            whole = column.array.base is None or getattr(column.array.base, "nbytes", 0) == column.array.nbytes
            tensor = torch.from_numpy(column.array if whole else column.array.copy())
            if tensor.data_ptr() in self._handed_out:
                tensor = torch.from_numpy(column.array.copy())
            self._handed_out.add(tensor.data_ptr())
            return tensor
        if type(column) is Objects:
            return columns.rows(column) if self.reversible else list(column)
        assert isinstance(column, list)
        kinds = set(map(type, column))
        if kinds & UNMARK.keys() or type(None) in kinds:
            return column if self.reversible else columns.recast(column, UNMARK)
        return self.values(column, kinds, path)

    def records(self, records: Records, path: str) -> Any:
        parts = [
            self.collate(part, f"{path}[{name!r}]")
            for name, part in zip(records.names or range(2**31), records.columns)
        ]
        return tuple(parts) if records.names is None else dict(zip(records.names, parts))

    def values(self, values: list[Any], kinds: set[type], path: str) -> Any:
        first = values[0]
        if isinstance(first, (str, bytes)):
            return values
        if all(issubclass(kind, (numbers.Number, np.bool_)) for kind in kinds):
            return _numbers(values, kinds, path)
        if all(map(_is_array, values)):
            return _stack(values, path)
        if all(issubclass(kind, Mapping) for kind in kinds):
            _require_alike([sorted(value, key=str) for value in values], path, "fields")
            return (
                self.records(Records(tuple(first), [[value[name] for value in values] for name in first]), path)
                if first
                else {}
            )
        if all(issubclass(kind, (list, tuple)) for kind in kinds):
            _require_alike(list(map(len, values)), path, "lengths")
            parts = [self.collate(list(part), f"{path}[{i}]") for i, part in enumerate(zip(*values))]
            if isinstance(first, tuple):
                return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
            return _Transposed(parts) if self.reversible else parts
        if _is_array(first) or isinstance(first, (numbers.Number, Mapping, list, tuple)):
            _require_alike([type(value).__name__ for value in values], path, "types")
        return values  # objects that have no tensor form, such as Pillow images


class _Padder(_Collator):
    """Pads sequences, which are arrays, or lists of numbers."""

    value: float = 0
    dim: int = -1

    def collate(self, column: Column, path: str = "") -> Any:
        column = columns.as_records(column)
        if isinstance(column, Records):
            return self.records(column, path)
        values = [] if type(column) is Objects else columns.rows(column)
        if values and all(type(v) is list and all(isinstance(n, numbers.Number) for n in v[:1]) for v in values):
            values = [np.array(value, None if value else np.int64) for value in values]
        if not values or not all(_is_array(value) and value.ndim for value in values):
            return super().collate(column, path)
        if all(value.dtype == torch.bfloat16 for value in values):  # NumPy lacks it, and float32 holds it exactly
            batch, counts = self.collate([value.float() for value in values], path)
            return batch.bfloat16(), counts
        arrays = [value.numpy(force=True) if isinstance(value, torch.Tensor) else value for value in values]
        axis = self.dim % arrays[0].ndim
        _require_alike([(*a.shape[:axis], "any", *a.shape[axis + 1 :]) for a in arrays], path, "shapes")
        lengths = [array.shape[axis] for array in arrays]
        shape = (len(arrays), *arrays[0].shape[:axis], max(lengths), *arrays[0].shape[axis + 1 :])
        dtype = np.result_type(*{array.dtype for array in arrays})
        if dtype.kind in "ub" and self.value < 0:
            dtype = np.dtype(np.int64)
        padded = np.full(shape, self.value, dtype)
        for row, array, length in zip(padded, arrays, lengths):
            row[(slice(None),) * axis + (slice(length),)] = array
        return torch.from_numpy(padded), torch.tensor(lengths)


@dataclass(frozen=True)
class pad_collate:
    """A collate for sequences of different lengths: `batch(32, collate=sf.pad_collate())`.

    Each array, tensor or list of numbers becomes a pair: the batch, padded with `value` along `dim`, and the lengths.
    Everything else is collated as usual.
    """

    value: float = 0
    dim: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.value, numbers.Number):
            raise TypeError("pad_collate makes a collate, so call it: collate=sf.pad_collate()")

    def __call__(self, samples: Sequence[Any]) -> Any:
        return _collate(self, list(samples), [f"number {i}" for i in range(len(samples))], False)


def _collate(padding: pad_collate | None, items: Column, keys: Sequence[str], reversible: bool) -> Any:
    collator = _Collator(reversible)
    if padding:
        collator = _Padder()
        collator.value = padding.value
        collator.dim = padding.dim
    try:
        return collator.collate(items)
    except _Mismatch as mismatch:
        advice = "Make them alike first (sf.image's crops, to_tuple, rename)"
        if mismatch.what.startswith("fields"):
            advice = "Keep only the fields that all samples have, with to_tuple or rename(keep=False)"
        raise Unalike(
            f'samples "{keys[0]}" and "{keys[mismatch.other]}" cannot share a batch: they have {mismatch.what}'
            f"{' at sample' + mismatch.path if mismatch.path else ''}. {advice}, "
            "or pass batch a collate such as sf.pad_collate() or list"
        ) from None
    except _NoTensorForm as number:
        raise ShardflowError(
            f'sample "{keys[number.index]}" cannot join a batch: the number at sample{number.path} fits no tensor, '
            "whose integers have 64 bits. Make it a float or text first, or pass batch a collate such as list"
        ) from None
    except RecursionError:
        raise ShardflowError(
            f'the batch that starts with sample "{keys[0]}" is nested too deeply to collate; '
            "pass batch a collate such as list"
        ) from None


@dataclass(repr=False, eq=False)
class Collate(Stage):
    """Turns the whole chunk into one item."""

    function: Callable[[list[Any]], Any] | None
    reversible: bool = False

    def __post_init__(self) -> None:
        self.heavy = not (self.function in (None, list) or isinstance(self.function, pad_collate))
        self.user = self.heavy and not isinstance(self.function, packed_collate)

    def __repr__(self) -> str:
        return f"collate({name_of(self.function)})" if self.function else "collate"

    @property
    def built_in(self) -> bool:
        return not self.heavy and self.function is not list

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        if isinstance(self.function, packed_collate):
            return [packed_batch(items, context.keys, self.function.flatten)], {}
        if self.function and not self.built_in:
            return self.call_each(self.function, replace(context, seeds=context.seeds[:1]), [columns.rows(items)])
        assert self.function is None or isinstance(self.function, pad_collate)
        return [_collate(self.function, items, context.keys, self.reversible)], {}


def _samples(batch: Any) -> list[Any] | None:
    """None for a value that the whole batch shares."""
    if isinstance(batch, (Mapping, tuple, _Transposed)) and type(batch) not in UNMARK:
        values = list(batch.values() if isinstance(batch, Mapping) else batch)
        parts = list(map(_samples, values))
        lengths = {len(part) for part in parts if part is not None}
        if len(lengths) > 1:
            raise ValueError(f"the parts of the batch have different lengths: {sorted(lengths)}")
        if not lengths:
            return None
        filled = zip(*([value] * max(lengths) if part is None else part for value, part in zip(values, parts)))
        if isinstance(batch, Mapping):
            return [dict(zip(batch, sample)) for sample in filled]
        return list(map(list if isinstance(batch, list) else getattr(batch, "_make", tuple), filled))
    if isinstance(batch, (torch.Tensor, np.ndarray)) and batch.ndim:
        return [row.clone() if isinstance(row, torch.Tensor) else row.copy() for row in batch]
    return list(batch) if isinstance(batch, list) else None


class Unbatch(Stage):
    """Takes each batch apart into its samples, as children for the `Flatten` that follows."""

    def __repr__(self) -> str:
        return "unbatch()"

    def _children(self, batch: Any) -> Children:
        if (samples := _samples(batch)) is None:
            raise TypeError(f"unbatch needs batches, but this {type(batch).__name__} holds no list, array or tensor")
        return Children(samples)

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return self.call_each(self._children, replace(context, seed_globals=False), columns.rows(items))


@dataclass(repr=False, eq=False)
class Tensorize(Stage):
    """What `batch` followed at once by `unbatch` does to each sample. In this form the count stays fixed."""

    def __repr__(self) -> str:
        return "batch().unbatch()"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        batches = (_collate(None, [item], [key], True) for item, key in zip(columns.rows(items), context.keys))
        return [(_samples(batch) or [batch])[0] for batch in batches], {}
