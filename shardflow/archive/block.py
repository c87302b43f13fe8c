"""A run of samples held field by field, and cutting one out of a shard's bytes."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow.archive.grouping import Sample, group
from shardflow.archive.index import Index
from shardflow.archive.pack import END
from shardflow.archive.tar import walk
from shardflow.errors import Failure, ShardError
from shardflow.limits import DEFAULT_LIMITS

Keep = Callable[[str], bool] | None  # which fields to keep; None keeps all
_MISMATCH = "its checksum is wrong"


@dataclass
class Block:
    """Samples of one shard. A column holds None where a sample lacks the field."""

    shard: str
    keys: list[str]
    starts: Sequence[int]
    columns: dict[str, list[bytes | None]]
    failures: dict[int, Failure]
    gaps: bool = False  # whether any column does

    def __len__(self) -> int:
        return len(self.keys)

    def row(self, i: int) -> dict[str, object]:
        fields = {field: column[i] for field, column in self.columns.items() if column[i] is not None}
        return {"__key__": self.keys[i], "__url__": self.shard, **fields}


def from_samples(shard: str, samples: list[Sample], keep: Keep) -> Block:
    names = dict.fromkeys(field for sample in samples for field in sample.fields)
    return Block(
        shard,
        [sample.key for sample in samples],
        [sample.start for sample in samples],
        {name: [sample.fields.get(name) for sample in samples] for name in names if not keep or keep(name)},
        {i: sample.failure for i, sample in enumerate(samples) if sample.failure},
        any(len(sample.fields) < len(names) for sample in samples),
    )


def cut(index: Index, first: int, stop: int, data: bytes, base: int, shard: str, keep: Keep, verify: bool) -> Block:
    """Samples first:stop, from `data`, the shard's bytes from offset `base` on."""
    count, starts = stop - first, index.starts[first:stop]
    members = slice(index.first[first], index.first[stop])
    owners = np.repeat(np.arange(count), np.diff(index.first[first : stop + 1]))
    lows = starts[owners] + index.offsets[members].astype(np.int64) - base
    highs, ids = lows + index.sizes[members].astype(np.int64), index.field_ids[members].astype(np.int64)
    block = Block(shard, index.keys(first, stop), starts.tolist(), {}, {})
    for field_id in np.flatnonzero(np.bincount(ids)).tolist():
        if keep and not keep(index.fields[field_id]):
            continue
        chosen = ids == field_id
        column: list[bytes | None] = [data[a:b] for a, b in zip(lows[chosen].tolist(), highs[chosen].tolist())]
        if not np.array_equal(owners[chosen], np.arange(count)):
            column = list(map(dict(zip(owners[chosen].tolist(), column)).get, range(count)))
            block.gaps = True
        block.columns[index.fields[field_id]] = column
    for i, (field, cause) in index.faults.items():
        if first <= i < stop:
            block.failures[i - first] = Failure(shard, block.keys[i - first], field, cause, int(index.starts[i]))
    for i in mismatches(index, first, stop, data, base) if verify else ():
        fields = ", ".join(index.fields[j] for j in ids[owners == i])
        block.failures[i] = Failure(shard, block.keys[i], fields, _MISMATCH, block.starts[i])
    return block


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
    view = memoryview(data)
    spans = zip((index.starts[first:stop] - base).tolist(), (index.ends[first:stop] - base).tolist())
    found = np.array([xxh3_64_intdigest(view[a:b]) for a, b in spans], np.uint64)
    return np.flatnonzero(found != index.checksums[first:stop]).tolist()


def _holds_another(data: bytes, key: str) -> bool:
    try:
        stream = io.BytesIO(data + bytes(-len(data) % 512) + END)
        return any(sample.key != key for sample in group(walk(stream, "", DEFAULT_LIMITS), ""))
    except ShardError:
        return False
