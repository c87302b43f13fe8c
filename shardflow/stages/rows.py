"""A token set's first stage: from rows as they wait in a window, in few bytes, to padded tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardflow.archive.slices import Slices
from shardflow.batches import columns
from shardflow.batches.columns import Column, Stack
from shardflow.catalog.tokens.fetcher import ENDS
from shardflow.graph.segment import Context, Removed, Stage, by_layout


@dataclass(frozen=True)
class RowField:
    """Where a row's field comes from."""

    origin: str
    dtype: str  # as it waits
    pad: int | float


@dataclass(repr=False, eq=False)
class Rows(Stage):
    """`fields` has None for position_ids and segment_ids."""

    length: int
    fields: Mapping[str, RowField | None]
    heavy = True

    def __repr__(self) -> str:
        return f"rows({self.length})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return by_layout(self, items, context, self._apply)

    def _apply(self, stored: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        marks = _Marks(columns.rows(stored[ENDS]), self.length) if ENDS in stored else None
        arrays = {}
        for name, field in self.fields.items():
            if field:
                arrays[name] = self._values(stored[field.origin], field)
            elif marks:
                arrays[name] = marks.positions() if name == "position_ids" else marks.segments()
        return columns.dicts({name: Stack(array, True) for name, array in arrays.items()}), {}

    def _values(self, column: Column, field: RowField) -> np.ndarray:
        dtype = np.dtype(field.dtype)
        wide = np.float32 if dtype.kind == "f" else np.int64
        if isinstance(column, Slices) and dtype.kind == "u":
            return column.widened(dtype.itemsize, self.length, int(field.pad))
        rows = np.empty((len(column), self.length), wide)
        for row, data in zip(rows, columns.rows(column)):
            values = np.frombuffer(data, dtype)
            row[: len(values)] = values
            row[len(values) :] = field.pad
        return rows


class _Marks:
    """The documents of some rows. Each row ends with a run of padding, which is mostly empty."""

    def __init__(self, ends: list[bytes], length: int) -> None:
        self._shape = len(ends), length
        row_end = np.uint32(length).tobytes()
        flat = np.frombuffer(row_end.join([*ends, b""]), np.uint32).astype(np.int64)
        counts = np.fromiter(map(len, ends), np.int64, len(ends)) // len(row_end) + 1
        self._paddings = np.cumsum(counts) - 1
        self._numbers = np.arange(len(flat)) - np.repeat(self._paddings - counts, counts)  # from 1 in each row
        self._lengths = np.diff(flat + np.repeat(np.arange(len(ends)) * length, counts), prepend=0)
        self._starts = flat - self._lengths

    def segments(self) -> np.ndarray:
        numbers = self._numbers.copy()
        numbers[self._paddings] = 0
        return np.repeat(numbers, self._lengths).reshape(self._shape)

    def positions(self) -> np.ndarray:
        positions = np.repeat(-self._starts, self._lengths).reshape(self._shape)
        positions += np.arange(self._shape[1])
        for row in np.flatnonzero(self._lengths[self._paddings]).tolist():
            positions[row, self._starts[self._paddings[row]] :] = 0
        return positions
