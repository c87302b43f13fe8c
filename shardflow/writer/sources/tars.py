"""Existing TARs as a source. Without an index, members that belong together are brought together."""

import contextlib
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardflow.archive.grouping import RESERVED, refuse_large, refuse_special, split_name
from shardflow.archive.tar import walk
from shardflow.catalog.dataset import JoinOption, Location, ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.errors import Failure, SampleError, ShardflowError
from shardflow.limits import Limits
from shardflow.plan.split import bounds
from shardflow.storage import urls
from shardflow.writer.encoding import safe_key
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.sources.base import Context, Item, Skip, Source


def _load(payload: dict[str, Any] | Failure) -> dict[str, Any]:
    if isinstance(payload, Failure):
        raise SampleError(str(payload))
    key = payload["__key__"]
    return payload if safe_key(key) == key.removeprefix("./") else payload | {"__key__": safe_key(key)}


class Tars(Source):
    """Shards, also through a view and side sets. A view's weights give the copies of epoch 0."""

    load = staticmethod(_load)

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        missing: str = "raise",
        view: Location | None = None,
        join: JoinOption = None,
    ) -> None:
        limits = context.limits
        if view is None and not join:
            limits = replace(limits, scan=1)  # a scan would refuse what we are here to regroup
        options = context.storage.options
        self._set = ShardSet(
            source, view=view, join=join, missing=missing, storage_options=options, limits=limits, quiet=True
        )
        self.name = self._set.name
        self._fetcher = Fetcher(self._set)
        table = self._set.table
        if self._set.lies_in(context.dest):
            raise ShardflowError(f"{urls.redact(context.dest)}: the new shards need another folder than the old ones")
        self._portions = self._set.portions() if table.indexed else None
        self._numbers = range(len(self._portions.shards if self._portions else table.shards))
        self.classes = self._set.classes
        self.count = int(self._set.item_counts.sum()) if table.indexed else None

    def items(self) -> Iterator[Any]:
        return self._of(self._numbers)

    def part(self, part: int, parts: int, spread: bool) -> Iterator[Item]:
        """Whole shards where there are enough, so that no part reads the others' bytes."""
        numbers = self._numbers
        if len(numbers) < parts:
            return super().part(part, parts, spread)
        return enumerate(
            self._of(numbers[part::parts] if spread else numbers[slice(*bounds(len(numbers), part, parts))])
        )

    def _of(self, numbers: range) -> Iterator[Any]:
        for number in numbers:
            if self._portions:
                shard, first, count, _ = (int(column[number]) for column in self._portions)
                yield from self._fetcher.samples(shard, first, first + count)
            else:
                yield from self._regrouped(number)

    def _regrouped(self, number: int) -> Iterator[Any]:
        """Payloads wait in a temporary file and their names in a temporary database, so memory stays flat."""
        shard = urls.redact(self._set.table.shards[number].url)
        with tempfile.TemporaryFile() as file, contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE members (key BLOB, run, field BLOB, at, size)")
            previous, run, at = None, 0, 0
            with self._fetcher.readers[0].open(number) as stream:
                for member in walk(stream, shard, self._set.limits):
                    if not (parts := split_name(member[0])):
                        yield Skip(f"{shard}: {member[0]}", "a member that readers ignore")
                        continue
                    if member[4]:
                        raise refuse_special(shard, member)
                    previous, run = parts[0], run + (parts[0] != previous)
                    row = os.fsencode(parts[0]), run, os.fsencode(parts[1]), at, len(member[3])
                    database.execute("INSERT INTO members VALUES (?, ?, ?, ?, ?)", row)
                    at += file.write(member[3])
            file.flush()
            rows = database.execute(
                "SELECT *, min(rowid) OVER (PARTITION BY key) AS first FROM members ORDER BY first, rowid"
            )
            for key, members in itertools.groupby(rows, lambda row: os.fsdecode(row[0])):
                yield from _samples(shard, key, members, file.fileno(), self._set.limits)

    def describe(self, fingerprint: Fingerprint) -> None:
        table = self._set.table
        fingerprint.add(self._set.identity())
        for side in self._set.sides:
            fingerprint.add(side.identity())
        for shard in () if table.indexed else table.shards:
            if urls.scheme(shard.url) == "file":
                fingerprint.add_file(shard.url, shard.size or 0)
            else:
                fingerprint.add(
                    shard.url if urls.scheme(shard.url) == "pipe" else self._set.storage.info(shard.url).version
                )


def _samples(shard: str, key: str, members: Iterator[Any], file: int, limits: Limits) -> Iterator[Any]:
    """Runs of one key join up, unless a field comes twice: then the key is shared by two samples."""
    sample: dict[str, bytes] = {}
    for _, group in itertools.groupby(members, lambda row: row[1]):
        rows = list(group)
        size = sum(row[4] for row in rows)
        if sample and not any(os.fsdecode(row[2]) in sample for row in rows):
            size += sum(map(len, sample.values()))
        if size > limits.member + limits.header:
            raise refuse_large(shard, key, size, limits)
        run = [(os.fsdecode(row[2]), os.pread(file, row[4], row[3])) for row in rows]
        fields = dict(run)
        if len(fields) < len(run) or fields.keys() & RESERVED:
            yield Failure(shard, key, None, "a member appears twice in a row")
            continue
        if fields.keys() & sample:
            yield {"__key__": key, "__url__": shard, **sample}
            sample = {}
        sample |= fields
    if sample:
        yield {"__key__": key, "__url__": shard, **sample}
