"""A global shuffle in constant memory: items go to a temporary file and come back in a random order."""

import contextlib
import os
import pickle
import struct
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardflow.plan import hashing
from shardflow.progress import progress
from shardflow.storage.store import as_storage_error

_BATCH = 4096


class Shuffled:
    """Takes in all the items at once. They wait in two temporary files, which `stack` closes."""

    def __init__(self, items: Iterable[Any], key: int, stack: contextlib.ExitStack, show: bool) -> None:
        self._key = key
        self.count = 0
        where = f"{tempfile.gettempdir()} (the shuffle's scratch space; TMPDIR moves it)"
        self._data, self._ends = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        self._ends.write(bytes(8))
        end = 0
        with progress("Reading, to shuffle", None, show) as advance:
            for item in items:
                data = pickle.dumps(item, protocol=5)
                with as_storage_error(where):
                    end += self._data.write(data)
                    self._ends.write(struct.pack("q", end))
                self.count += 1
                advance(1)
        with as_storage_error(where):
            self._data.flush()
            self._ends.flush()

    def read_from(self, position: int) -> Iterator[Any]:
        for first in range(position, self.count, _BATCH):
            positions = np.arange(first, min(first + _BATCH, self.count))
            for number in hashing.permute(self._key, self.count, positions).tolist():
                start, end = struct.unpack("2q", os.pread(self._ends.fileno(), 16, 8 * number))
                yield pickle.loads(os.pread(self._data.fileno(), end - start, start))
