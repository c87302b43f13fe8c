"""Letting workers write their items straight into the batch that those will be part of.

This only saves copies. Rows that end up side by side are joined as they lie, and any others are copied as usual.
"""

import math
import threading
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardflow.batches.columns import LARGE_ROW, Column, Records, Stack
from shardflow.fields.base import Empty


class BatchMemory:
    """The arrays of one batch. Each is made when a worker first asks for it."""

    def __init__(self, size: int, empty: Empty, most_bytes: int) -> None:
        self.size = size
        self._most_bytes = most_bytes
        self._empty = empty
        self._lock = threading.Lock()
        self._arrays: dict[Hashable, np.ndarray] = {}

    def array(self, name: Hashable, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        """None if another worker's items are of another shape or type, and so will not be stacked with these.

        So it is for a very large array, since the batch's size may be far more than there are items.
        """
        if self.size * math.prod(row_shape) * dtype.itemsize > self._most_bytes:
            return None
        with self._lock:
            if name not in self._arrays:
                self._arrays[name] = self._empty((self.size, *row_shape), dtype)
            array = self._arrays[name]
        return array if (array.shape[1:], array.dtype) == (row_shape, dtype) else None


class Place(NamedTuple):
    """The rows of a batch that belong to one task, and to no other."""

    memory: BatchMemory
    start: int
    stop: int

    def for_field(self, name: Hashable) -> Empty:
        """As `np.empty`. It gives the batch's rows once, and only for all of the task's items together."""
        unused = [True]

        def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            fits = shape[0] == self.stop - self.start and unused and unused.pop()
            array = self.memory.array(name, shape[1:], dtype) if fits else None
            return np.empty(shape, dtype) if array is None else array[self.start : self.stop]

        return empty

    def adopt(self, column: Column, path: tuple[int, ...] = ()) -> Column:
        """The same items, with their large arrays copied into the batch."""
        if isinstance(column, Records):
            return Records(column.names, [self.adopt(part, (*path, i)) for i, part in enumerate(column.columns)])
        if (
            not isinstance(column, Stack)
            or len(column) != self.stop - self.start
            or column.array[:1].nbytes < LARGE_ROW
        ):
            return column
        if (array := self.memory.array(path, column.array.shape[1:], column.array.dtype)) is None:
            return column
        rows = array[self.start : self.stop]
        rows[...] = column.array
        return Stack(rows, column.tensors)


class Places:
    """Deals the rows of one batch after another to a stream's tasks."""

    def __init__(self, batch: int, empty: Empty, most_bytes: int) -> None:
        self._batch = batch
        self._most_bytes = most_bytes
        self._empty = empty
        self._memory: BatchMemory | None = None
        self.dealt = 0  # as far as is known, the items that the batches will have had
        self._dropped = 0

    def next(self, count: int) -> Place | None:
        """None for items that reach into the next batch."""
        start = self.dealt % self._batch
        memory = self._memory or BatchMemory(self._batch, self._empty, self._most_bytes)
        self._memory = memory
        self.pass_over(count)
        return Place(memory, start, start + count) if start + count <= self._batch else None

    def pass_over(self, count: int) -> None:
        """Count items, whether or not they were given a place."""
        ends_batch = self.dealt % self._batch + count >= self._batch
        self.dealt += count
        if ends_batch:
            self._memory = None
            self.dealt -= self._dropped  # only between two batches, so that no row is dealt twice
            self._dropped = 0

    def drop(self, count: int) -> None:
        """So many items did not make it. The batches under way are copied together, and later ones line up again."""
        self._dropped += count
