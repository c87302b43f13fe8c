"""Making a side set from tables or other shards, matched by key."""

import contextlib
import logging
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardflow.catalog import patterns
from shardflow.catalog.dataset import IndexOption, Location, ShardSet
from shardflow.catalog.manifest import Entry
from shardflow.catalog.reader import Reader
from shardflow.catalog.tokens.format import refuse_token_set
from shardflow.derived.database import Database, Stored
from shardflow.derived.matching import Matcher, Matches
from shardflow.derived.side_jobs import Attached, check_replacing, jobs_for, summarize
from shardflow.derived.side_values import Convert, Fields, Values, open_values
from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of, parse_size
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.writer.destination import Part, check_part
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.parallel import in_order
from shardflow.writer.side_set import Job, SideSet, SideShard
from shardflow.writer.sources.base import Context

log = logging.getLogger("shardflow")

_KEEP = 'With missing="keep" (--missing keep) such a sample goes without'
_WORTH_PROCESSES = 200_000  # samples


def attach(
    source: patterns.Source,
    dest: Location,
    side: patterns.Source,
    *,
    on: str | int = "key",
    fields: Fields = None,
    missing: str = "raise",
    view: Location | None = None,
    digits: int | None = None,
    part: Part | None = None,
    workers: int = 0,
    append: bool = False,
    overwrite: bool = False,
    memory: int | str = "1GiB",
    index: IndexOption = "auto",
    skip_missing: bool = False,
    storage_options: dict[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    format: str | None = None,
    **options: Any,
) -> Attached:
    """Write a side set to the folder `dest`: new fields for the samples of `source`, for `sf.shards(join=dest)`.

        sf.attach("shards/laion", "sides/captions", "recaptions.parquet", fields={"txt": "caption"})

    After a kill, the same call goes on from the finished shards. The options that are not listed here are those of
    `select` and `write`.

    Args:
        side: Tables or shards, in any order.
        fields: From each new field to its column, or to its field in the shards. By default all, under their own names.
        missing: With "raise", every sample must get every field. With "keep", those with no row or an empty cell go
            without. In a CSV file, empty text is still text.
        view: Only this view's samples get values.
        part: `(i, n)` writes every n-th shard. The last part to end writes the manifest.
        append: Keep what other input made for the source's old shards, and write only for its new ones.
        memory: For matching the keys, however many there are. The values wait in `TMPDIR`, which needs room for all.
        **options: How to read a table: `header`, `delimiter`, `quoting`, `encoding`, `dtype` and `labels`.
    """
    keeps = one_of(missing, "missing", ("raise", "keep")) == "keep"
    check_replacing(append, overwrite, shared=bool(check_part(part)))
    shards = ShardSet(
        source,
        index=index,
        view=view,
        missing="skip" if skip_missing else "raise",
        storage_options=storage_options,
        limits=limits,
        quiet=True,
    )
    refuse_token_set(shards.table, shards.name)
    shards.require_index("a side set")
    context = Context(shards.storage, limits, urls.normalize(dest))
    method = Fingerprint()
    method.add(None if digits is None else check_int(digits, "digits"))
    values = open_values(side, on, fields, format, context, options, method, shards.classes)
    if keeps and values.classes not in (None, shards.classes) and _has_labels(shards):
        raise ShardflowError(
            f'{values.name}: its class names are not those of {shards.name}, so the labels that missing="keep" '
            "leaves would be numbered differently; give every sample a label, or use another field than cls"
        )
    jobs = jobs_for(shards, method.hexdigest(), "")
    side_set = SideSet(shards, shards.storage, context.dest, values.classes)

    everything = range(len(jobs))
    own = everything[part[0] :: part[1]] if part else everything
    waiting = list(own)
    # The shards that `append` keeps were matched to other input, so their keys are not looked for in this.
    kept: list[int] = []
    if not overwrite:
        waiting, kept = side_set.survey(own, jobs, append)
    if not waiting:
        done = summarize(side_set.finish(), [])
        if done.missing and not (keeps or kept or view):
            raise ShardflowError(f"{values.name}: it has nothing for {done.missing:,} samples. {_KEEP}")
        return done
    with Database(parse_size(memory, "memory")) as database:
        listing, path = values.spool(database)
        matcher = Matcher(database, shards, sorted(set(everything) - set(kept)), digits)
        places, matches = _place(database, matcher, listing, values, keeps)
        database.disconnect()
        if overwrite:
            side_set.clear()
        side_set.begin()
        writer = _WriteShard(shards, context.dest, path, values.convert, values.name, keeps)
        written = _write(writer, places, waiting, jobs, workers)
    return summarize(side_set.finish(), written, matches)


def _has_labels(shards: ShardSet) -> bool:
    return any("cls" in Reader(shards).index(number).fields for number in np.flatnonzero(shards.table.counts)[:1])


def _place(
    database: Database, matcher: Matcher, listing: Stored, values: Values, keeps: bool
) -> tuple[Stored, Matches]:
    """For each matched sample in order, its `position` and where its value is."""
    pairs, matches, first_missing = matcher.match(listing, values.name)
    if matches.missing:
        what = f"{matches.missing:,} of {matches.matched + matches.missing:,} samples, such as {first_missing!r}"
        if not keeps or not matches.matched:
            raise ShardflowError(f"{values.name}: it has nothing for {what}" + (f". {_KEEP}" if not keeps else ""))
        log.warning("%s: it has nothing for %s", values.name, what)
    places = database.store(
        f'SELECT position, "offset", length FROM {pairs} pairs JOIN {listing} listing '
        "ON pairs.row = listing.file_row_number WHERE position IS NOT NULL ORDER BY position"
    )
    return places, matches


class _Task(NamedTuple):
    """One shard to write, and where in the file of values those of its samples are."""

    shard: int
    job: Job
    numbers: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


@dataclass
class _WriteShard:
    """Writes one side shard at each call, in any process."""

    shards: ShardSet
    folder: str
    path: str
    convert: Convert
    name: str
    keeps: bool

    def __call__(self, task: _Task, report: Report) -> Entry:
        with open(self.path, "rb", buffering=0) as file:
            shard = SideShard(self.shards.storage, self.folder, task.shard, self._samples(task, file.fileno()))
        return shard.publish(self.shards.table.shards[task.shard].content, task.job)

    def _samples(self, task: _Task, file: int) -> Iterator[tuple[str, dict[str, bytes]]]:
        index = Reader(self.shards).index(task.shard)
        places = np.zeros((2, len(index)), np.int64)
        places[:, task.numbers] = task.offsets, task.lengths
        for key, offset, length in zip(index.keys(0, len(index)), *places.tolist()):
            if not length:
                yield key, {}
                continue
            fields, lacking = self.convert(key, pickle.loads(os.pread(file, length, offset)))
            if lacking and not self.keeps:
                raise ShardflowError(f'{self.name}: it has no value of "{lacking}" for the sample {key!r}. {_KEEP}')
            yield key, fields


def _write(writer: _WriteShard, places: Stored, waiting: list[int], jobs: list[Job], workers: int) -> list[Entry]:
    table = writer.shards.table
    chosen = set(waiting)
    tasks = (
        _Task(shard, jobs[shard], columns["number"], columns["offset"], columns["length"])
        for shard, columns in enumerate(places.by_shard(table.firsts))
        if shard in chosen
    )
    heavy = table.counts[waiting].sum() > _WORTH_PROCESSES
    written = []
    results = in_order(writer, tasks, min(workers, len(waiting)), heavy, None)
    with contextlib.closing(results), progress("Writing", len(waiting)) as advance:
        for entry in results:
            written.append(entry)
            advance(1)
    return written
