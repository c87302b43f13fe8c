"""A run of samples held field by field, and cutting one out of a shard's bytes."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow import native
from shardflow.archive.grouping import Sample, group
from shardflow.archive.index import Index
from shardflow.archive.pack import END
from shardflow.archive.tar import walk
from shardflow.errors import Failure, ShardError
from shardflow.limits import DEFAULT_LIMITS

Keep = Callable[[str], bool] | None  # which fields to keep; None keeps all
_MISMATCH = "its checksum is wrong"


class Spans(NamedTuple):
    """One field of a block's samples, still in the shard's bytes: sample `owners[i]` has `data[lows[i]:highs[i]]`."""

    data: bytes
    owners: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


@dataclass
class Block:
    """Samples of one shard. A list holds None where a sample lacks the field."""

    shard: str
    keys: list[str]
    starts: np.ndarray
    columns: dict[str, Spans | list[bytes | None]]
    failures: dict[int, Failure]
    gaps: bool = False  # whether any sample lacks any field

    def __len__(self) -> int:
        return len(self.keys)

    def column(self, field: str) -> list[bytes | None]:
        column = self.columns[field]
        if isinstance(column, Spans):
            data, (owners, lows, highs) = column.data, (array.tolist() for array in column[1:])
            values = {owner: data[low:high] for owner, low, high in zip(owners, lows, highs)}
            column = self.columns[field] = list(map(values.get, range(len(self))))
        return column

    def row(self, i: int) -> dict[str, object]:
        fields = {field: value for field in self.columns if (value := self.column(field)[i]) is not None}
        return {"__key__": self.keys[i], "__url__": self.shard, **fields}

    def failure(self, i: int, field: str | None, cause: str) -> Failure:
        return Failure(self.shard, self.keys[i], field, cause, int(self.starts[i]))


def from_samples(shard: str, samples: list[Sample], keep: Keep) -> Block:
    names = dict.fromkeys(field for sample in samples for field in sample.fields)
    return Block(
        shard,
        [sample.key for sample in samples],
        np.array([sample.start for sample in samples]),
        {name: [sample.fields.get(name) for sample in samples] for name in names if not keep or keep(name)},
        {i: sample.failure for i, sample in enumerate(samples) if sample.failure},
        any(len(sample.fields) < len(names) for sample in samples),
    )


def cut(index: Index, first: int, stop: int, data: bytes, base: int, shard: str, keep: Keep, verify: bool) -> Block:
    """Samples first:stop, from `data`, the shard's bytes from offset `base` on."""
    count, starts = stop - first, index.starts[first:stop]
    members = slice(index.first[first], index.first[stop])
    owners = np.repeat(np.arange(count), index.first[first + 1 : stop + 1] - index.first[first:stop])
    lows = np.add(starts[owners] - base, index.offsets[members], dtype=np.int64, casting="unsafe")
    highs, ids = np.add(lows, index.sizes[members], dtype=np.int64, casting="unsafe"), index.field_ids[members]
    block = Block(shard, index.keys(first, stop), starts, {}, {})
    for field, chosen in _by_field(index, ids):
        if not keep or keep(field):
            block.columns[field] = Spans(data, owners[chosen], lows[chosen], highs[chosen])
            block.gaps |= not index.width and not np.array_equal(owners[chosen], np.arange(count))
    for i, (culprit, cause) in index.faults.items():
        if first <= i < stop:
            block.failures[i - first] = block.failure(i - first, culprit, cause)
    for i in mismatches(index, first, stop, data, base) if verify else ():
        block.failures[i] = block.failure(i, ", ".join(index.fields[j] for j in ids[owners == i]), _MISMATCH)
    return block


def _by_field(index: Index, ids: np.ndarray) -> list[tuple[str, slice | np.ndarray]]:
    if index.width:
        return [(field, slice(i, None, index.width)) for i, field in enumerate(index.fields)]
    return [(index.fields[i], ids == i) for i in np.unique(ids).tolist()]


def refuse_stale(block: Block, index: Index, first: int, data: bytes, base: int) -> None:
    """Bit rot hits single samples. Wholesale mismatch, or sound headers that name another sample, is not that."""
    if wrong := [i for i, failure in block.failures.items() if failure.cause == _MISMATCH]:
        i = wrong[0]
        span = data[index.starts[first + i] - base : index.ends[first + i] - base]
        if len(wrong) > max(3, len(block) // 2) or _holds_another(span, block.keys[i]):
            raise ShardError(
                f"{block.failures[i]}, as for {len(wrong)} of the {len(block)} samples read with it. The shard was "
                "replaced after it was indexed, or is badly damaged; restore it, or run `shardflow index` again"
            )


def mismatches(index: Index, first: int, stop: int, data: bytes, base: int) -> list[int]:
    """Which of samples first:stop fail their checksum, counted from `first`."""
    rows = np.empty((stop - first, 3), np.uint64)
    rows[:, 0], rows[:, 1] = index.starts[first:stop] - base, index.ends[first:stop] - base
    rows[:, 2] = index.checksums[first:stop]
    if native.extension and native.extension.checksums_hold(data, rows.tobytes()):
        return []
    view, samples = memoryview(data), enumerate(zip(*rows.T.tolist()))
    return [i for i, (start, end, checksum) in samples if xxh3_64_intdigest(view[start:end]) != checksum]


def _holds_another(data: bytes, key: str) -> bool:
    try:
        stream = io.BytesIO(data + bytes(-len(data) % 512) + END)
        return any(sample.key != key for sample in group(walk(stream, "", DEFAULT_LIMITS), ""))
    except ShardError:
        return False
