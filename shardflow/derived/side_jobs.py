"""What `attach` and `annotate` have in common: naming their work, and reporting it."""

from collections.abc import Sequence
from typing import NamedTuple

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.manifest import Entry, Manifest
from shardflow.derived.matching import Matches
from shardflow.writer.side_set import Job


class Attached(NamedTuple):
    """What `attach` or `annotate` made: the whole side set once it is finished, and otherwise this call's shards.

    Attributes:
        samples: Those that have a value.
        missing: Those that have none.
        shards: The side set's shards.
        bytes: Their size.
        finished: False while other parts or ranks have shards left to write.
        already_done: This call had nothing to write.
        matches: The counts of keys, from an `attach` that had something to write.
    """

    samples: int
    missing: int
    shards: int
    bytes: int
    finished: bool
    already_done: bool
    matches: Matches | None = None


def summarize(manifest: Manifest | None, written: Sequence[Entry], matches: Matches | None = None) -> Attached:
    entries = manifest.shards if manifest else written
    missing = sum(entry.get("missing", 0) for entry in entries)
    samples = sum(entry["samples"] for entry in entries) - missing
    size = sum(entry["size"] for entry in entries)
    return Attached(samples, missing, len(entries), size, bool(manifest), not written, matches)


def check_replacing(append: bool, overwrite: bool, shared: bool) -> None:
    if append and overwrite:
        raise ValueError("append and overwrite exclude each other")
    if overwrite and shared:
        raise ValueError(
            "parts, and ranks with no process group, cannot overwrite, since they would delete each other's shards; "
            "empty the folder first"
        )


def jobs_for(shards: ShardSet, method: str, values: str) -> list[Job]:
    """One for each shard. None depends on the other shards, so that a side set can grow with its source."""
    columns = [side.table.contents for side in shards.sides]
    if shards.view:
        columns.append(shards.view.hashes)
    inputs = ["".join(column[number][:12] for column in columns) for number in range(len(shards.table.shards))]
    return [Job(method[:16], values[:16], each) for each in inputs]
