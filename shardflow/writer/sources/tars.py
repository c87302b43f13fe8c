"""Existing TARs as a source. Without an index, members that belong together are brought together."""

import contextlib
import functools
import itertools
import logging
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardflow.archive.grouping import RESERVED, refuse_large, refuse_special, split_name
from shardflow.archive.impostors import LFS_CAUSE, LFS_POINTER
from shardflow.archive.tar import Member, walk
from shardflow.catalog.dataset import JoinOption, Location, ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.tokens.format import refuse_token_set
from shardflow.errors import Failure, SampleError, ShardflowError
from shardflow.limits import Limits, one_of
from shardflow.plan.split import bounds
from shardflow.storage import urls
from shardflow.writer.classes import numbers_of, unknown_class
from shardflow.writer.encoding import safe_key
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.recognition import splits
from shardflow.writer.recognition.names import media_kind, shape
from shardflow.writer.recognition.signs import Survey
from shardflow.writer.sources.base import Context, Item, Skip, Source
from shardflow.writer.sources.tar_classes import ClassFolders, Place
from shardflow.writer.sources.tree import refuse_or_warn

log = logging.getLogger("shardflow")

_MOST_LOOKED_AT = 4


def _load(payload: dict[str, Any] | Failure) -> dict[str, Any]:
    if isinstance(payload, Failure):
        raise SampleError(str(payload))
    key = payload["__key__"]
    return payload if safe_key(key) == key.removeprefix("./") else payload | {"__key__": safe_key(key)}


def _relabel(classes: list[str], old: list[str] | None, numbers: dict[str, int], payload: Any) -> dict[str, Any]:
    """A label of the `old` classes gets its number among the new ones. One with no name must be such a number."""
    sample = _load(payload)
    place = f'{sample["__url__"]}: sample "{sample["__key__"]}"'
    try:
        label = int(sample["cls"])
    except (KeyError, ValueError):
        raise SampleError(
            f"{place} has no number in cls; for class folders inside a TAR, pass --labels folders"
        ) from None
    if label < 0:  # unlabelled
        return sample
    if label >= len(old or classes) or (old and old[label] not in numbers):
        raise SampleError(f"{place}: {unknown_class(old[label] if old and label < len(old) else label, classes)}")
    return sample | {"cls": numbers[old[label]]} if old else sample


def _by_first_dot(member: str) -> Place | str:
    parts = split_name(member)
    return (*parts, None) if parts else "a member that readers ignore"


class Tars(Source):
    """Shards, also through a view and side sets. A view's weights give the copies of epoch 0."""

    load = staticmethod(_load)

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        labels: str | None = None,
        classes: list[str] | None = None,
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
        refuse_token_set(self._set.table, self.name)
        self._fetcher = Fetcher(self._set)
        table = self._set.table
        if self._set.lies_in(context.dest):
            raise ShardflowError(f"{urls.redact(context.dest)}: the new shards need another folder than the old ones")
        self._portions = self._set.portions() if table.indexed else None
        self._numbers = range(len(self._portions.shards if self._portions else table.shards))
        self.classes = self._set.classes
        self.count = int(self._set.item_counts.sum()) if table.indexed else None
        self._context = context
        self._survey = Survey(settled=context.settled)  # of the shards that have been regrouped
        self._has_warned = False
        self._folders: ClassFolders | None = None
        self.reading = f"the samples in {len(table.shards):,} TAR{'' if len(table.shards) == 1 else 's'}"
        if one_of(labels, "labels", (None, "folders")):
            self._label_by_folders(classes)
        elif classes:
            if self._set.classes_differ:
                raise ShardflowError(f"{self.name}: its data sets differ in classes; write each, with --append")
            old = None if self.classes == classes else self.classes
            self.load = functools.partial(_relabel, classes, old, numbers_of(classes) if old else {})
            self.classes = classes

    def _label_by_folders(self, classes: list[str] | None) -> None:
        shards = [urls.redact(shard.url) for shard in self._set.table.shards]
        if self._set.view or self._set.sides or any(urls.scheme(shard) == "pipe" for shard in shards):
            raise ValueError("--labels folders reads the TARs twice and whole, so it takes no view, join or pipe")
        self._portions = None
        self.count = None
        self._folders = ClassFolders(
            self.name, shards, lambda number: (member[0] for member in self._members(number)), classes, self._context
        )
        self.classes = self._folders.classes
        if self._context.other_splits and not classes:
            log.warning(
                "%s: the classes are those found in this split alone; for the same labels in another, write that with "
                "--classes %s",
                self.name,
                urls.redact(self._context.dest),
            )
        self.shuffled = True
        self.reading += ", labelled by their folders"

    def _members(self, number: int) -> Iterator[Member]:
        with self._fetcher.readers[0].open(number) as stream:
            yield from walk(stream, urls.redact(self._set.table.shards[number].url), self._set.limits)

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
            database.execute("CREATE TABLE members (key BLOB, run, field BLOB, at, size, label)")
            place_of = self._folders.places(number) if self._folders else _by_first_dot
            previous = None
            run = 0
            at = 0
            for member in self._members(number):
                place = place_of(member[0])
                if isinstance(place, str):
                    if "." not in member[0].rpartition("/")[2]:
                        self._survey.add_unnamed(member[0])
                    yield Skip(f"{shard}: {member[0]}", place)
                    continue
                if member[4]:
                    raise refuse_special(shard, member)
                if member[3].startswith(LFS_POINTER) and media_kind(place[1]):
                    raise ShardflowError(f"{shard}: {member[0]}: {LFS_CAUSE}")
                run += place[0] != previous
                previous = place[0]
                row = os.fsencode(place[0]), run, os.fsencode(place[1]), at, len(member[3]), place[2]
                database.execute("INSERT INTO members VALUES (?, ?, ?, ?, ?, ?)", row)
                at += file.write(member[3])
            file.flush()
            survey = (
                None if self._folders or self._context.keeps_strays else self._judge(shard, _fields_by_key(database))
            )
            for key, rows in _by_key(database):
                if survey and (reason := survey.why_stray(key, _fields(rows))):
                    yield Skip(f"{shard}: " + ", ".join(f"{key}.{field}" for field in _fields(rows)), reason)
                    continue
                for sample in _samples(shard, key, iter(rows), file.fileno(), self._set.limits):
                    yield _labelled(sample, rows[0][5])

    def _judge(self, shard: str, samples: Iterable[tuple[str, list[str]]]) -> Survey:
        """Any archive can be read as samples, so look for signs that this one was not made of them."""
        own = Survey(settled=self._context.settled)
        folders = set()
        for key, fields in samples:
            own.add_files(key, fields, f"{key}.{fields[0]}")
            self._survey.add_files(key, fields, f"{key}.{fields[0]}")
            folders.add(key.rpartition("/")[0])
        if not self._has_warned:
            doubt = self._survey.doubt()
            note = None if doubt else own.note()
            self._refuse_or_warn(shard, doubt)
            if note:
                log.warning("%s: %s", shard, note)
            self._has_warned = bool(doubt or note)
        splits.warn_of_merging(shard, splits.named_in(folders), "unpack it to choose one with --split")
        return own

    def _refuse_or_warn(self, shard: str, doubt: str | None) -> None:
        advice = "Unpacked, a TAR can be written as a folder"
        refuse_or_warn(shard, doubt and f"{doubt}. {advice}", "--format tar", self._context)

    def look_further(self, skips_errors: bool) -> None:
        """TARs such as images.tar and labels.tar show only together that they do not hold samples."""
        names = [urls.redact(shard.url) for shard in self._set.table.shards]
        kinds = {shape(name): number for number, name in enumerate(names) if urls.scheme(name) != "pipe"}
        if self._portions or self._folders or self._context.settled or len(kinds) < 2:
            return
        survey = Survey()
        for number in list(kinds.values())[:_MOST_LOOKED_AT]:
            samples: dict[str, list[str]] = {}
            for key, field in filter(None, (split_name(member[0]) for member in self._members(number))):
                samples.setdefault(key, []).append(field)
            for key, fields in samples.items():
                survey.add_files(key, dict.fromkeys(fields), f"{key}.{fields[0]}")
            self._refuse_or_warn(names[number], survey.doubt())

    def describe(self, fingerprint: Fingerprint) -> None:
        table = self._set.table
        fingerprint.add(self._set.identity())
        for side in self._set.sides:
            fingerprint.add(side.identity())
        if table.indexed:
            return
        for shard in table.shards:
            if urls.scheme(shard.url) == "file":
                fingerprint.add_file(shard.url, shard.size or 0)
            else:
                fingerprint.add(
                    shard.url if urls.scheme(shard.url) == "pipe" else self._set.storage.info(shard.url).version
                )


def _by_key(database: sqlite3.Connection) -> Iterator[tuple[str, list[Any]]]:
    rows = database.execute("SELECT *, min(rowid) OVER (PARTITION BY key) AS first FROM members ORDER BY first, rowid")
    return ((key, list(members)) for key, members in itertools.groupby(rows, lambda row: os.fsdecode(row[0])))


def _fields_by_key(database: sqlite3.Connection) -> Iterator[tuple[str, list[str]]]:
    return ((key, _fields(rows)) for key, rows in _by_key(database))


def _fields(rows: list[Any]) -> list[str]:
    return list(dict.fromkeys(os.fsdecode(row[2]) for row in rows))


def _labelled(sample: dict[str, Any] | Failure, label: int | None) -> dict[str, Any] | Failure:
    if label is None or isinstance(sample, Failure):
        return sample
    if "cls" in sample:
        return Failure(sample["__url__"], sample["__key__"], "cls", "its folder gives the sample a second label")
    return sample | {"cls": label}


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
