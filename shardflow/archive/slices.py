"""A column of bytes that still lie in larger buffers. Only the C extension makes and reads these."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardflow import native
from shardflow.deferred import Deferred

SPAN_BYTES = 24  # the buffer's number, low and high, as native int64


class Slices(Deferred):
    """A decoder that knows this class saves making a `bytes` for each sample."""

    def __init__(self, buffers: list[bytes], spans: bytes) -> None:
        super().__init__(functools.partial(native.extension.cut, buffers, spans), len(spans) // SPAN_BYTES)
        self._buffers = buffers
        self._spans = spans

    def first(self) -> bytes:
        return native.extension.cut(self._buffers, self._spans[:SPAN_BYTES])[0]

    def size(self) -> int:
        spans = np.frombuffer(self._spans, np.int64)
        return int((spans[2::3] - spans[1::3]).sum())

    def texts(self) -> list[str]:
        return native.extension.cut(self._buffers, self._spans, True)

    def bodies(self, header: bytes, length: int) -> bytearray | None:
        """All values joined without their `header`, if all start with it and have `length` bytes."""
        return native.extension.bodies(self._buffers, self._spans, header, length)

    def json_array(self, most: int) -> bytes | None:
        """All values as one JSON array, if each is one object and they fit `most` bytes."""
        return native.extension.json_array(self._buffers, self._spans, most)

    def widened(self, width: int, length: int, pad: int) -> np.ndarray:
        """Each value is unsigned integers of `width` bytes, and becomes a padded row of int64."""
        rows = np.empty((len(self), length), np.int64)
        native.extension.widen(self._buffers, self._spans, width, length, pad, rows.ctypes.data)
        return rows

    @staticmethod
    def joined(parts: Sequence["Slices"]) -> "Slices":
        """One after the other, with no value copied."""
        spans = np.frombuffer(b"".join(part._spans for part in parts), np.int64).reshape(-1, 3).copy()
        counts = np.array([len(part._buffers) for part in parts])
        spans[:, 0] += np.repeat(np.cumsum(counts) - counts, list(map(len, parts)))
        return Slices([buffer for part in parts for buffer in part._buffers], spans.tobytes())

    def picked(self, places: np.ndarray) -> "Slices":
        return Slices(self._buffers, np.frombuffer(self._spans, np.int64).reshape(-1, 3)[places].tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Slices, native.extension.condense(self._buffers, self._spans)
