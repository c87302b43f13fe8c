"""Consecutive small samples with the same fields, which the C extension takes out of a stream in one go."""

from typing import NamedTuple

import numpy as np

from shardflow import native


class Run(NamedTuple):
    """Whole samples. `data` is the values of all their fields, laid end to end in the shard's order."""

    keys: list[str]
    fields: list[str]
    starts: np.ndarray  # as a `Sample`'s
    ends: np.ndarray
    sizes: np.ndarray  # a row for each sample, and a column for each field
    data: bytes | memoryview

    @staticmethod
    def find(buffer: bytes, at: int, base: int) -> "Run | None":
        """After the members that share the key of that at `buffer[at]`. `base` is the buffer's offset in the shard."""
        if not (found := native.extension.run(buffer, at, base)):
            return None
        keys, fields, numbers, data = found
        table = np.frombuffer(numbers, np.int64).reshape(len(keys), -1)
        return Run(keys, fields, table[:, 0], table[:, 1], table[:, 2:], data)

    def split(self, count: int) -> tuple["Run", "Run"]:
        """The first so many samples, and the rest."""
        data = memoryview(self.data)
        size = int(self.sizes[:count].sum())
        first, rest = (
            Run(self.keys[part], self.fields, self.starts[part], self.ends[part], self.sizes[part], values)
            for part, values in ((slice(count), data[:size]), (slice(count, None), data[size:]))
        )
        return first, rest
