"""What `shardflow info` finds out, and how it prints it."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardflow.archive.index import Index
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.reader import Reader
from shardflow.catalog.tokens.format import is_token_set
from shardflow.cli import token_sets
from shardflow.cli.wording import plural
from shardflow.errors import printable
from shardflow.limits import MiB, format_size
from shardflow.writer.recognition.signs import Survey

# How much is looked at, so that the answer is quick for any data set.
_INDEXES = 256
_STREAMED_BYTES = 256 * MiB
_LABEL_SHARDS = 4
_LABELS_EACH = 200

_SHOWN_FIELDS = 50
_SHOWN_CLASSES = 20


@dataclass
class _Tally:
    """What was seen of the samples."""

    samples: int = 0
    tar_bytes: int = 0
    whole: bool = True  # every sample was seen
    present: Counter[str] = field(default_factory=Counter)
    payload: Counter[str] = field(default_factory=Counter)
    labels: list[list[bytes | None]] = field(default_factory=list)  # runs of consecutive ones
    survey: Survey = field(default_factory=Survey)


def _spread(numbers: list[int], most: int) -> list[int]:
    return numbers[:: -(-len(numbers) // most) or 1]


def _survey(survey: Survey, index: Index, present: np.ndarray) -> None:
    """`present` says which fields each sample has. One sample speaks for all that have the same."""
    if not present.size:
        return
    packed = np.packbits(present, axis=1)
    _, firsts, counts = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True)
    for first, count, key in zip(firsts, counts.tolist(), index.keys_of(firsts)):
        if fields := list(itertools.compress(index.fields, present[first])):
            survey.add(key, fields, count)


def _from_indexes(shards: ShardSet) -> _Tally:
    fetcher = Fetcher(shards)
    numbers = np.flatnonzero(shards.row_counts).tolist()
    tally = _Tally(whole=len(numbers) <= _INDEXES)
    for number in _spread(numbers, _INDEXES):
        rows = np.arange(shards.row_counts[number])
        tally.samples += len(rows)
        tally.tar_bytes += int(fetcher.sizes(number, rows).sum())
        gatherings = fetcher.gatherings(number, rows)
        if not any(shards.table.sources):  # a side set's samples may have no value
            _survey(tally.survey, fetcher.index(number), gatherings[0].present())
        for gathering in gatherings:
            for name, sizes in gathering.member_sizes().items():
                tally.present[name] += len(sizes)
                tally.payload[name] += int(sizes.sum())
    if "cls" not in tally.present:
        return tally
    for number in _spread(numbers, _LABEL_SHARDS):
        stop = min(shards.row_counts[number], _LABELS_EACH, max(1, 8 * MiB // shards.mean_sizes[number]))
        block, _ = fetcher.request(number, np.arange(stop), 1).read()
        tally.labels.append(block.column("cls") if "cls" in block.columns else [])
    return tally


def _from_streams(shards: ShardSet) -> _Tally:
    reader = Reader(shards)
    numbers = list(range(len(shards.table.shards)))
    chosen = (
        numbers
        if all(s.size for s in shards.table.shards) and shards.table.sizes.sum() < _STREAMED_BYTES
        else _spread(numbers, 8)
    )
    tally = _Tally(whole=len(chosen) == len(numbers))
    for number in chosen:
        tally.labels.append([])
        end = 0
        with contextlib.closing(reader.stream(number)) as stream:
            for sample in stream:
                tally.samples += 1
                end = sample.end
                tally.present.update(sample.fields.keys())
                tally.survey.add(sample.key, sample.fields or [""])
                tally.payload.update({name: len(data) for name, data in sample.fields.items()})
                if "cls" in sample.fields:
                    tally.labels[-1].append(sample.fields["cls"])
                if end > _STREAMED_BYTES // (1 if tally.whole and len(chosen) > 8 else len(chosen)):
                    tally.whole = False
                    break
        tally.tar_bytes += end
    return tally


def _sorted_by_label(runs: list[list[bytes | None]], classes: int) -> bool:
    """Neighbours agree far more often than chance allows."""
    pairs = [a == b for run in runs for a, b in itertools.pairwise(run)]
    counts = Counter(label for run in runs for label in run)
    if len(pairs) < 10 or max(classes, len(counts)) < 2:
        return False
    chance = sum((count / counts.total()) ** 2 for count in counts.values()) if len(counts) > 1 else 1 / classes
    return sum(pairs) / len(pairs) > (1 + chance) / 2


def _warnings(shards: ShardSet, tally: _Tally) -> list[str]:
    table = shards.table
    advice = "the source may have been misread; `shardflow write SRC DEST --dry-run` says how it is read"
    found = [f"{sign}: {advice}" for sign in tally.survey.signs()]
    if not table.indexed:
        found.append("no index: no len(), checksums or elastic resume. `shardflow index` adds one to plain TARs")
    # The last shard is allowed to be small.
    sizes = np.sort(table.sizes[:-1] if len(table.sizes) > 2 else table.sizes[:1])
    if len(sizes) and max(sizes[-1], table.sizes[-1]) > 4 * sizes[0] > 0:
        effect = "harmless with an index" if table.indexed else "streaming ranks will get unequal shares"
        found.append(f"uneven shards, from {format_size(sizes[0])} to {format_size(table.sizes.max())}: {effect}")
    derived = shards.view or shards.sides or any(table.sources) or is_token_set(table)  # which go by single samples
    if tally.samples and not derived and (overhead := 1 - tally.payload.total() / max(1, tally.tar_bytes)) > 0.5:
        found.append(
            f"TAR overhead is {overhead:.0%} of the bytes: put many records in one jsonl field, and use flat_map"
        )
    if _sorted_by_label(tally.labels, len(shards.classes or ())):
        found.append("sorted labels: a batch will hold few classes. `shardflow write SRC DEST --shuffle` mixes them")
    return found


def _view_and_sides(shards: ShardSet) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if view := shards.view:
        found["view"] = {
            "name": view.name,
            "chosen": int(view.samples.sum()),
            "of": shards.table.total,
            "bytes": int(view.sizes.sum()),
            "made_with": view.made_with,
        }
    if shards.sides:
        found["joined"] = [
            {"name": side.name, "bytes": int(side.table.sizes.sum()), "missing": int(side.table.missing.sum())}
            for side in shards.sides
        ]
    return found


def summarize(shards: ShardSet) -> dict[str, Any]:
    table = shards.table
    tally = _from_indexes(shards) if table.indexed else _from_streams(shards)
    samples = None
    if table.indexed:
        samples = int(shards.item_counts.sum())
    elif tally.whole:
        samples = tally.samples
    return {
        "source": shards.name,
        "indexed": table.indexed,
        "shards": len(table.shards),
        "samples": samples,
        "bytes": int(table.sizes.sum()) if all(shard.size for shard in table.shards) else None,
        "samples_examined": tally.samples,
        "fields": {
            name: {"samples": count, "bytes": tally.payload[name]}
            for name, count in tally.present.most_common()
            if count
        },
        "classes": shards.classes,
        **_view_and_sides(shards),
        **({"tokens": token_sets.summarize(shards)} if is_token_set(table) and not shards.view else {}),
        "warnings": _warnings(shards, tally),
    }


def render(found: dict[str, Any]) -> str:
    if "tokens" in found:
        return "\n".join(map(printable, token_sets.render(found)))
    samples = found["samples"]
    examined = found["samples_examined"]
    classes = found["classes"]
    size = "" if found["bytes"] is None else f", {format_size(found['bytes'])}"
    count = "an unknown number of samples" if samples is None else plural(samples, "sample")
    lines = [f"{found['source']}: {count} in {plural(found['shards'], 'shard')}{size}"]
    if view := found.get("view"):
        options = ", ".join(f"{name}={value!r}" for name, value in view["made_with"].items())
        chosen = f"{view['chosen']:,} of {plural(view['of'], 'sample')}, {format_size(view['bytes'])} an epoch"
        lines.append(f"view {view['name']}: {chosen}" + (f"; {options}" if options else ""))
    for side in found.get("joined", ()):
        lacking = f"; no value for {plural(side['missing'], 'sample')} of the source" if side["missing"] else ""
        lines.append(f"joined {side['name']}: {format_size(side['bytes'])}{lacking}")
    lines.append("fields" + ("" if examined == samples else f", in {examined:,} samples") + ":")
    width = max(map(len, found["fields"]), default=0)
    for name, seen in list(found["fields"].items())[:_SHOWN_FIELDS]:
        share = seen["samples"] / examined
        mean = seen["bytes"] / seen["samples"]
        lines.append(f"  {name:<{width}}  in {share:7.2%}  mean {format_size(mean)}")
    if len(found["fields"]) > _SHOWN_FIELDS:
        lines.append(f"  and {len(found['fields']) - _SHOWN_FIELDS:,} more")
    if classes:
        more = ", ..." if len(classes) > _SHOWN_CLASSES else ""
        lines.append(f"{len(classes):,} classes: {', '.join(classes[:_SHOWN_CLASSES])}{more}")
    return "\n".join(map(printable, lines + [f"warning: {warning}" for warning in found["warnings"]]))
