"""The values that `attach` is given, from tables or from other shards. They wait in a local file for their turn."""

import itertools
import logging
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardflow.archive.grouping import RESERVED, find_field
from shardflow.catalog import patterns
from shardflow.catalog.sides import MISSING
from shardflow.derived import tables
from shardflow.derived.database import Database, Stored, arrow
from shardflow.derived.matching import readable_keys
from shardflow.errors import Failure, SampleError, ShardflowError
from shardflow.fields import base
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.recognition.names import format_by_name
from shardflow.writer.side_set import field_name
from shardflow.writer.sources.base import Context, Skip
from shardflow.writer.sources.columns import Row, RowToSample
from shardflow.writer.sources.formats import check_options
from shardflow.writer.sources.tables import Table
from shardflow.writer.sources.tars import Tars

log = logging.getLogger("shardflow")

Fields = Mapping[str, Any] | Iterable[str] | str | None
# From a key and its stored value to the fields that it has, and the name of one that it lacks, if any.
Convert = Callable[[str, Any], tuple[dict[str, bytes], str | None]]


class Values(NamedTuple):
    """One side's input."""

    name: str
    batches: Callable[[], Iterator[tuple[list[Any], Iterable[Any]]]]  # of keys and their values
    convert: Convert
    classes: list[str] | None

    def spool(self, database: Database) -> tuple[Stored, str]:
        """Rows with each `key` and the `offset` and `length` of its value, and the file that holds the values."""
        integer = arrow().int64()
        schema = arrow().schema([("key", arrow().string()), ("offset", integer), ("length", integer)])
        with database.new_file("values") as file, progress(f"Reading {self.name}", None) as advance:

            def places() -> Iterator[list[Any]]:
                for keys, values in self.batches():
                    records = list(map(pickle.dumps, values))
                    lengths = np.fromiter(map(len, records), np.int64, len(records))
                    yield [keys, file.tell() + np.cumsum(lengths) - lengths, lengths]
                    file.writelines(records)
                    advance(len(keys))

            return database.store_batches(schema, places()), file.name


def _is_shards(side: Any, context: Context) -> bool:
    url = patterns.expand(side, context.limits)[0]
    kind = "tar" if urls.scheme(url) == "pipe" else format_by_name(urls.split(url)[1])
    if kind or (urls.scheme(url) == "file" and not os.path.isdir(url)):
        return kind == "tar"
    names = context.storage.files(url)
    return names is None or "tar" in map(format_by_name, names)


def open_values(
    side: Any,
    on: str | int,
    fields: Fields,
    format: str | None,
    context: Context,
    options: dict[str, Any],
    job: Fingerprint,
    known_classes: list[str] | None,
) -> Values:
    """It adds to `job` all that the values depend on. Labels among the `known_classes` keep their numbers."""
    if not isinstance(fields, Mapping | None):
        fields = {name: name for name in ([fields] if isinstance(fields, str) else fields)}
    if fields is not None:
        _check_names(fields)
    job.add((on, fields, sorted(options.items())))
    if format == "tar" or (not format and _is_shards(side, context)):
        if on != "key":
            raise ValueError("on applies only to tables; shards are matched by their samples' keys")
        if unknown := options.keys() & {"labels", "classes"}:
            raise ValueError(f"the option {min(unknown)!r} does not apply to shards that are attached")
        check_options(Tars, "tar", options)
        tars = Tars(side, context._replace(keeps_strays=True), **options)
        tars.describe(job)
        keeps_labels = fields is None or fields.get("cls") == "cls"
        taking = _FromShards(fields)
        return Values(tars.name, lambda: taking.batches(tars), taking, tars.classes if keeps_labels else None)

    reading = {name: value for name, value in options.items() if name in tables.READING_OPTIONS}
    if unknown := options.keys() - {*reading, "labels", "dtype"}:
        raise ValueError(f"the option {min(unknown)!r} does not apply to a table that is attached")
    table = tables.open_table(side, format, context, reading)
    key = tables.key_column(table, on)
    if fields is None and not (fields := {name: name for name in table.all_names() if name != key}):
        raise ShardflowError(f"{table.name}: it has no column but {key!r}, so there is nothing to attach")
    _check_names(fields)
    table = tables.open_table(side, format, context, options | {"fields": fields})
    table.describe(job)
    classes = table.classes
    if classes and known_classes and set(classes) <= set(known_classes):
        classes = known_classes
        job.add(classes)
    convert = _FromTable.of(table, classes)
    return Values(table.name, lambda: convert.batches(table, key), convert, classes)


def _check_names(fields: Mapping[str, Any]) -> None:
    if not fields or len(set(map(field_name, fields))) < len(fields):
        raise ValueError(f"fields= must name one or more fields, each once in lower case, not {list(fields)}")


class _FromShards:
    """Takes the fields of other shards' samples."""

    def __init__(self, fields: Mapping[str, str] | None) -> None:
        self._fields = fields and {field_name(new): old for new, old in fields.items()}
        self._seen: dict[str, None] = {}

    def batches(self, tars: Tars) -> Iterator[tuple[list[Any], Iterable[Any]]]:
        for sample in tars.items():
            if isinstance(sample, Failure):
                raise SampleError(str(sample))
            if isinstance(sample, Skip) or MISSING in sample:
                continue
            present = {name: value for name, value in sample.items() if name not in RESERVED}
            self._seen.update(dict.fromkeys(present))
            if self._fields:
                found = {new: find_field(old, present) for new, old in self._fields.items()}
                present = {new: present[old] for new, old in found.items() if old}
            yield readable_keys([sample["__key__"]]), [present]
        if absent := [old for old in (self._fields or {}).values() if not find_field(old, self._seen)]:
            raise ShardflowError(
                f'{tars.name}: no sample of these shards has the field "{absent[0]}"; they have '
                f"{', '.join(list(self._seen)[:30])}. For tables beside shards, name their files or their format"
            )

    def __call__(self, key: str, value: dict[str, bytes]) -> tuple[dict[str, bytes], str | None]:
        """Only once all `batches` have been read."""
        return value, next((name for name in self._fields or self._seen if name not in value), None)


@dataclass
class _FromTable:
    """Converts cells as `write` does, except that an empty one is a field that the sample lacks."""

    name: str
    load: RowToSample
    columns: list[str] | None  # of a stored value, which is a whole row if this is None
    single: dict[str, str]  # the fields that are made of one cell, and their columns
    text_field: str | None  # if that is all there is: the common case, and much the fastest

    @staticmethod
    def of(table: Table, classes: list[str] | None) -> "_FromTable":
        load = table.load
        load = replace(load, fields={field_name(field): names for field, names in load.fields.items()})
        if classes:
            load = replace(load, classes=table.label_numbers(classes))
        lists = list(load.fields.values())
        columns = None if None in lists else list(dict.fromkeys(name for names in lists for name in names or ()))
        single = {field: names[0] for field, names in load.fields.items() if names and len(names) == 1}
        texts = [field for field in single if base.extension(field) in base.TEXT]
        return _FromTable(table.name, load, columns, single, texts[0] if texts and len(lists) == 1 else None)

    def batches(self, table: Table, key: str) -> Iterator[tuple[list[Any], Iterable[Any]]]:
        """Empty text is a value, but more often a caption that failed, so it is counted."""
        empty = {column: 0 for field, column in self.single.items() if base.extension(field) in base.TEXT}
        if self.columns is None:
            rows = table.sound_rows()
            while batch := [row.cells for row in itertools.islice(rows, 256)]:
                for column in empty:
                    empty[column] += [cells.get(column) for cells in batch].count("")
                yield tables.key_texts(cells.get(key) for cells in batch), batch
        else:
            for keys, *columns in table.batches([key, *self.columns]):
                for column in empty:
                    empty[column] += columns[self.columns.index(column)].count("")
                yield tables.key_texts(keys), zip(*columns)
        for column, count in empty.items():
            if count:
                log.warning(
                    f"{self.name}: the column {column!r} has empty text in {count:,} of its rows, which counts as "
                    'a value. To keep the old text, leave those rows out, and use missing="keep" (--missing keep)'
                )

    def __call__(self, key: str, value: Any) -> tuple[dict[str, bytes], str | None]:
        if self.text_field and type(value[0]) is str:
            return {self.text_field: value[0].encode()}, None
        cells = value if self.columns is None else dict(zip(self.columns, value))
        empty = [field for field, column in self.single.items() if self._is_empty(field, cells.get(column))]
        row = Row(self.name, f"the row with the key {key!r}", cells)
        fields = {field: self.load.encoded(row, field) for field in self.load.fields if field not in empty}
        return fields, empty[0] if empty else None

    def _is_empty(self, field: str, cell: Any) -> bool:
        """In a CSV file an empty caption is still a caption."""
        if isinstance(cell, float) and math.isnan(cell):
            return base.extension(field) != "npy"
        return cell is None or (self.load.text_cells and cell == "" and base.extension(field) not in base.TEXT)
