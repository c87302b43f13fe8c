"""A run of samples held field by field, and cutting one out of a shard's bytes."""

import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow import native
from shardflow.archive.grouping import Sample, group, samples_of
from shardflow.archive.index import Extents, Index
from shardflow.archive.pack import END
from shardflow.archive.runs import Run
from shardflow.archive.tar import walk
from shardflow.errors import Failure, ShardError
from shardflow.limits import DEFAULT_LIMITS, MiB

Keep = Callable[[str], bool] | None  # which fields to keep; None keeps all
MISMATCH = "its checksum is wrong"
_ENOUGH_TO_JUDGE = 7  # samples, of which most must fail for a shard to count as replaced
_ENOUGH_TO_CONFIRM = 31  # among thousands of short reads, a few damaged samples would meet by chance


class Spans(NamedTuple):
    """One field of a block's samples, still in the shard's bytes: `data[lows[i]:highs[i]]`, or absent if that is -1."""

    data: bytes
    lows: np.ndarray
    highs: np.ndarray


class Parts(NamedTuple):
    """As `Spans`, where value i is the spans `edges[i]:edges[i + 1]` laid end to end."""

    spans: Spans
    edges: np.ndarray


@dataclass
class Block:
    """Samples of one shard. A list holds None where a sample lacks the field."""

    shard: str
    keys: Sequence[str]
    starts: np.ndarray
    columns: dict[str, Spans | Parts | list[bytes | None]]
    failures: dict[int, Failure]
    gaps: bool = False  # whether any sample lacks any field

    def __len__(self) -> int:
        return len(self.starts)

    def column(self, field: str) -> list[bytes | None]:
        column = self.columns[field]
        if isinstance(column, Parts):
            data, lows, highs = column.spans
            parts = [data[low:high] for low, high in zip(lows.tolist(), highs.tolist())]
            edges = itertools.pairwise(column.edges.tolist())
            column = [b"".join(parts[first:stop]) for first, stop in edges]
            self.columns[field] = column
        if isinstance(column, Spans):
            data = column.data
            bounds = zip(column.lows.tolist(), column.highs.tolist())
            column = [data[low:high] if low >= 0 else None for low, high in bounds]
            self.columns[field] = column
        return column

    def row(self, i: int) -> dict[str, object]:
        fields = {field: value for field in self.columns if (value := self.column(field)[i]) is not None}
        return {"__key__": self.keys[i], "__url__": self.shard, **fields}

    def failure(self, i: int, field: str | None, cause: str) -> Failure:
        return Failure(self.shard, self.keys[i], field, cause, int(self.starts[i]))


def from_samples(shard: str, samples: list[Sample], keep: Keep) -> Block:
    fields = [sample.fields for sample in samples]
    names = dict.fromkeys(itertools.chain.from_iterable(fields))
    return Block(
        shard,
        [sample.key for sample in samples],
        np.array([sample.start for sample in samples]),
        {name: [each.get(name) for each in fields] for name in names if not keep or keep(name)},
        {i: sample.failure for i, sample in enumerate(samples) if sample.failure},
        min(map(len, fields), default=0) < len(names),
    )


def from_parts(shard: str, parts: list[Sample | Run], keep: Keep) -> Block:
    """As `from_samples`. If all are as the runs among them are, the values stay in one buffer."""
    fields = next((part.fields for part in parts if isinstance(part, Run)), None)
    if not fields or not all(_is_like(part, fields) for part in parts):
        each = (samples_of(part) if isinstance(part, Run) else [part] for part in parts)
        return from_samples(shard, list(itertools.chain.from_iterable(each)), keep)
    runs = [part if isinstance(part, Run) else _as_run(part) for part in parts]
    sizes = np.concatenate([run.sizes for run in runs])
    highs = sizes.cumsum().reshape(sizes.shape)
    lows = highs - sizes
    data = b"".join(run.data for run in runs)
    kept = [number for number, field in enumerate(fields) if not keep or keep(field)]
    columns: dict[str, Any] = {fields[i]: Spans(data, lows[:, i], highs[:, i]) for i in kept}
    keys = list(itertools.chain.from_iterable(run.keys for run in runs))
    block = Block(shard, keys, np.concatenate([run.starts for run in runs]), columns, {})
    if len(kept) < len(fields):
        for field in columns:
            block.column(field)  # cut out, so that the unwanted bytes can go
    return block


def _is_like(part: Sample | Run, fields: list[str]) -> bool:
    if isinstance(part, Run):
        return part.fields == fields
    return list(part.fields) == fields and not part.failure and part.end - part.start < MiB


def _as_run(sample: Sample) -> Run:
    values = sample.fields.values()
    sizes = np.array([list(map(len, values))])
    return Run(
        [sample.key], list(sample.fields), np.array([sample.start]), np.array([sample.end]), sizes, b"".join(values)
    )


def cut(index: Index, first: int, run: Extents, data: bytes, base: int, shard: str, keep: Keep, verify: bool) -> Block:
    """The `run` of samples from number `first` on, out of `data`, the shard's bytes from offset `base` on."""
    count = len(run.starts)
    lows = run.lows - base
    highs = run.highs - base
    block = Block(shard, index.keys(first, first + count), run.starts, {}, {})
    for number in range(index.width) if index.width else np.unique(run.field_ids).tolist():
        if keep and not keep(index.fields[number]):
            continue
        if index.width:
            spans = Spans(data, lows[number :: index.width], highs[number :: index.width])
        else:
            spans = Spans(data, np.full(count, -1), np.full(count, -1))
            chosen = run.field_ids == number
            owners = _owners(run)[chosen]
            spans.lows[owners] = lows[chosen]
            spans.highs[owners] = highs[chosen]
            block.gaps |= bool((spans.lows < 0).any())
        block.columns[index.fields[number]] = spans
    for i, (culprit, cause) in index.faults.items():
        if first <= i < first + count:
            block.failures[i - first] = block.failure(i - first, culprit, cause)
    if verify:
        for i in mismatches(run, data, base):
            fields = ", ".join(index.fields[j] for j in run.field_ids[_owners(run) == i])
            block.failures[i] = block.failure(i, fields, MISMATCH)
    return block


def _owners(run: Extents) -> np.ndarray:
    return np.repeat(np.arange(len(run.counts)), run.counts)


def refuse_stale(
    block: Block, run: Extents, data: bytes, base: int, probe: Callable[[int], list[bool]] | None = None
) -> None:
    """Bit rot hits single samples. Wholesale mismatch, or sound headers that name another sample, is not that.

    A short run is too little to judge by, so `probe(n)` says of up to n more of the shard's samples whether they fail.
    """
    wrong = [i for i, failure in block.failures.items() if failure.cause == MISMATCH]
    if not wrong:
        return
    first = wrong[0]
    failed = len(wrong)
    checked = len(block)
    for enough in (_ENOUGH_TO_JUDGE, _ENOUGH_TO_CONFIRM):
        if probe and checked < enough and 2 * failed > checked:
            others = probe(enough - len(block))
            failed = len(wrong) + sum(others)
            checked = len(block) + len(others)
    wholesale = failed > max(_ENOUGH_TO_JUDGE, checked) // 2 or failed == checked > 1
    if wholesale or _holds_another(data[run.starts[first] - base : run.ends[first] - base], block.keys[first]):
        raise ShardError(
            f"{block.failures[first]}, as for {failed} of the {checked} samples checked with it. The shard was "
            "replaced after it was indexed, or is badly damaged; restore it, or run `shardflow index` again"
        )


def mismatches(run: Extents, data: bytes, base: int) -> list[int]:
    """Which samples of the run fail their checksum."""
    rows = np.empty((len(run.starts), 3), np.uint64)
    rows[:, 0] = run.starts - base
    rows[:, 1] = run.ends - base
    rows[:, 2] = run.checksums
    if native.extension and native.extension.checksums_hold(data, rows.tobytes()):
        return []
    view = memoryview(data)
    samples = enumerate(zip(*rows.T.tolist()))
    return [i for i, (start, end, checksum) in samples if xxh3_64_intdigest(view[start:end]) != checksum]


def _holds_another(data: bytes, key: str) -> bool:
    try:
        stream = io.BytesIO(data + bytes(-len(data) % 512) + END)
        return any(sample.key != key for sample in group(walk(stream, "", DEFAULT_LIMITS), ""))
    except ShardError:
        return False
