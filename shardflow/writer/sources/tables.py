"""Tables as sources: what the formats share."""

import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from shardflow.catalog import patterns
from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base
from shardflow.limits import one_of
from shardflow.storage import urls
from shardflow.storage.store import as_storage_error
from shardflow.writer.classes import MOST_CLASSES, numbers_of
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.recognition.names import shape, some
from shardflow.writer.sources import media
from shardflow.writer.sources.base import Context, Source
from shardflow.writer.sources.columns import PLACEHOLDER, Columns, Row, RowToSample, label_text, resolve, whole_number

log = logging.getLogger("shardflow")

BATCH_ROWS = 1024
_ROWS_FOR_NAMES = 1000  # rows of JSON Lines need not all have the same columns
_MOST_COMPARED = 50
_FILE_COLUMN = re.compile(r"(?:(.+)_)?file_names?")
_UNLABELLED = -1  # in the Hub's test splits


class NoRows(ShardflowError):
    """A table is empty."""

    header: Sequence[str] = ()  # a CSV file's one line


class Table(Source):
    """The rows of one or more files of one kind."""

    heavy = True
    text_cells = False
    kind = ""  # as messages name it
    header: Sequence[str] = ()  # the latest that was read
    load: RowToSample

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        key: str | int | None = None,
        fields: Mapping[str, Columns] | None = None,
        files: Mapping[str, str | int] | None = None,
        labels: str | None = None,
        classes: list[str] | None = None,
        dtype: str | None = None,
    ) -> None:
        self._context = context
        typed = patterns.expand(source, context.limits)
        self.urls = [url for pattern in typed for url in patterns.named_by(context.storage, pattern)]
        self._partitions = _partitions(self.urls, context.root, self.text_cells)
        self._used: set[str] | None = None
        self.names, examples = _first_rows(itertools.islice(self.items(), _ROWS_FOR_NAMES))
        table = urls.redact(self.urls[0])
        self.name = table + (f" and {len(self.urls) - 1:,} more" if len(self.urls) > 1 else "")
        if not self.names:
            empty = NoRows(f"{table}: the table has no rows")
            empty.header = self.header
            raise next(self.items(), empty)
        self._has_paths = any(map(media.path_in, examples.values())) and self.kind == "Parquet"
        self.names_columns = bool(key is not None or files or set(map(str, (fields or {}).values())) - {"*"})

        embedded = media.fields_for(examples) if not fields and self.kind == "Parquet" else {}
        mapped = {field: self._columns_of(field, spec) for field, spec in (fields or {"json": "*"}).items()}
        stored = self._stored_classes()
        label = next((name for name in stored if name == "label" or len(stored) == 1), None)
        if embedded and label:
            mapped["cls"] = [label]
        if twice := mapped.keys() & (files or {}):
            raise ValueError(f'the field "{twice.pop()}" is given twice')
        self._are_names = bool(one_of(labels, "labels", (None, "names")))
        if (labels or classes) and "cls" not in mapped:
            raise ValueError(f"{'--labels names' if labels else '--classes'} needs --field cls=COLUMN")
        if dtype and (np.dtype(dtype).kind not in "iuf" or not any("npy" in field.split(".") for field in mapped)):
            raise ValueError("dtype must be a type of number, such as float32, and applies only to npy fields")

        self._own_classes: list[str] | None = None  # those that the cells are numbers of
        if columns := mapped.get("cls"):
            self._own_classes = None if labels else stored.get(columns[0])
            self._used = set(columns)
            self.classes = classes or self._own_classes or self._class_names(columns[0])
            if classes and not self._own_classes and not labels:
                self._refuse_counting_from_1(columns[0], classes)
            self._are_names |= not classes and not self._own_classes
        elif label and not fields:
            self._own_classes = stored[label]
            self.classes = stored[label]
        self.load = RowToSample(
            None if key is None else self._find(key, "the key")[0],
            mapped,
            {field: self._path_pieces(spec, field) for field, spec in (files or {}).items()},
            self.label_numbers(self.classes),
            dtype,
            self.text_cells,
            context.limits,
            context.root,
            embedded,
        )
        self._used = self.load.columns()
        count = f"{len(self.urls):,} {self.kind} file{'s' if len(self.urls) > 1 else ''}"
        if len(kinds := self._kinds()) > 1:
            count += f" ({some([urls.split(urls.redact(url))[1] for url in kinds], 4)})"
        if embedded and len(stored) > 1 and not label:
            log.warning("%s: %s are all labels, so none is in cls; choose with --field", table, some(list(stored)))
        self.reading = f"the rows of {count}, with the columns {some(self.names, 12)}"

    def _kinds(self) -> list[str]:
        """One of each run of files whose names differ only in numbers."""
        return list({shape(urls.split(url)[1]): url for url in self.urls}.values())

    def _find(self, spec: Columns, field: str, several: bool = False) -> list[str]:
        table = urls.redact(self.urls[0])
        try:
            found = resolve(spec, self.names, table)
        except ShardflowError:
            found = self._find_in_all_rows(spec, table)
        if len(found) != 1 and not (several and found):
            raise ValueError(f'"{field}" takes one column; only npy, json and msgpack fields take several')
        return found

    def _find_in_all_rows(self, spec: Columns, table: str) -> list[str]:
        names = self.all_names()
        try:
            return resolve(spec, names, table)
        except ShardflowError as error:
            if spec != [self._context.text_column]:
                raise
            raise ShardflowError(f"{error}. --text (text=) names the column of the text") from None

    def _columns_of(self, field: str, spec: Columns) -> list[str] | None:
        objects = base.inner_extension(field) in (*base.JSON, *base.MSGPACK)
        return None if objects and spec == "*" else self._find(spec, field, objects or "npy" in field.split("."))

    def _path_pieces(self, spec: str | int, field: str) -> list[str]:
        pieces = PLACEHOLDER.split(str(spec))
        if len(pieces) == 1 or spec in self.names:
            pieces = ["", str(spec), ""]
        pieces[1::2] = [self._find(name, field)[0] for name in pieces[1::2]]
        return pieces

    def _stored_classes(self) -> dict[str, list[str]]:
        """The names that the file itself has for the numbers in some columns."""
        return {}

    def label_numbers(self, classes: list[str] | None) -> dict[str, int] | None:
        """By a cell's text, its label among `classes`. None where the cell is the label."""
        if not classes or classes == self._own_classes:
            return None
        if self._own_classes:
            numbers = numbers_of(classes)
            known = {str(old): numbers[name] for old, name in enumerate(self._own_classes) if name in numbers}
            return known | {str(_UNLABELLED): _UNLABELLED}
        if self._are_names or all(whole_number(name) is not None for name in classes):
            return numbers_of(classes)
        places = {str(number): number for number in range(len(classes))}
        return places | numbers_of(classes) if len(set(classes)) == len(classes) else places

    def _refuse_counting_from_1(self, column: str, classes: list[str]) -> None:
        """Skipping the last class as unknown would leave each other one with its neighbour's name."""
        if any(whole_number(name) is not None for name in classes):
            return
        highest = 0
        for row in (row for row in self.items() if isinstance(row, Row)):
            number = whole_number(row.cells.get(column))
            if number == 0 or (number is None and not highest):
                return
            highest = max(highest, number or 0)
        if highest == len(classes):
            raise ShardflowError(
                f'{self.name}: the labels in column "{column}" count from 1, and --classes from 0; put a name for the '
                f"unused 0 first, as in --classes none,{classes[0]},..."
            )

    def _class_names(self, column: str) -> list[str] | None:
        """Labels are names if none of them is a number. A mixture is likelier a mistake, and must be asked for."""
        forced = self._are_names
        names = set()
        for row in self.items():
            if isinstance(row, Row) and (text := label_text(cell := row.cells.get(column))) and text not in names:
                if not forced and (whole_number(cell) is not None or isinstance(cell, float) or _is_number(text)):
                    return None
                if isinstance(cell, (list, dict)):
                    raise ShardflowError(f'{row.file}: column "{column}" has several labels a row; put it in json')
                names.add(text)
                if len(names) > MOST_CLASSES:
                    raise ShardflowError(f'{row.file}: column "{column}" has over {MOST_CLASSES:,} different labels')
        spellings: dict[str, str] = {}
        if not forced:
            for name in sorted(names):
                other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0"), name)
                if other != name:
                    raise ShardflowError(
                        f'{urls.redact(self.urls[0])}: column "{column}" has both {other!r} and {name!r}; '
                        "mend the one that is mistyped, or pass --labels names if they are two classes"
                    )
        return sorted(names.union(*self._names_in_other_splits(column, names))) or None

    def _names_in_other_splits(self, column: str, own: set[str]) -> Iterator[set[str]]:
        """So that a split which lacks a class has the numbers of the others. A test split may have no labels."""
        for url in self._context.other_splits:
            rows = (row for row in self._rows(url, urls.redact(url)) if isinstance(row, Row))
            first = list(itertools.islice(rows, 1))
            rows_with_labels = itertools.chain(first, rows) if first and column in first[0].cells else ()
            names = {label_text(row.cells.get(column)) for row in rows_with_labels} - {""}
            if not own.isdisjoint(names):
                yield names

    def join_files(self) -> None:
        """Add to each row the files that its columns `file_name` and `*_file_name` name."""
        matches = {name: _FILE_COLUMN.fullmatch(name.lower()) for name in self.names}
        columns = {
            name: f"{media.field_part(match[1])}." if match[1] else "" for name, match in matches.items() if match
        }
        if not columns:
            raise ShardflowError(
                f"{self.name}: it has no column file_name to join it to the files around it ({some(self.names)}); name "
                "the column, as with --file jpg=COLUMN or --file 'wav=wavs/{COLUMN}.wav', or leave the table out with "
                "--format folder"
            )
        self.load = replace(self.load, described=columns)
        self._used = self.load.columns()
        self.shuffled = True
        self.reading += ", and the files that they name"

    def named_files(self) -> set[str]:
        if not (self.load.files or self.load.described or self._has_paths):
            return set()
        rows = (row for row in self.items() if isinstance(row, Row))
        return {os.path.normpath(path) for row in rows for path in self.load.paths(row)}

    def check_reading(self, from_folder: bool) -> None:
        """Refuse what is likelier a misreading than data. Files that are named alike are taken to be alike."""
        if not from_folder or self._context.settled:
            return
        kinds = self._kinds()
        seen: dict[frozenset[str], str] = {}
        used = self._used
        self._used = None
        for url in kinds[: _MOST_COMPARED if len(kinds) > 1 else 0]:
            names = frozenset(_first_rows(itertools.islice(self._rows(url, urls.redact(url)), 20))[0])
            # A Parquet set may have gained a column on the way.
            alike = [
                each for each in seen if each == names or (self.kind == "Parquet" and (each < names or names < each))
            ]
            if names and (other := next((each for each in seen if each not in alike), None)):
                hint = ". If they have no header, pass --no-header" if self.text_cells else ""
                raise ShardflowError(
                    f"only one of {seen[other]} and {urls.redact(url)} has the column {min(other ^ names)[:80]!r}, so "
                    "they look like different tables; name the files to write, or merge them by naming their --format"
                    + hint
                )
            if names:
                seen[names] = urls.redact(url)
        self._used = used

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        raise NotImplementedError

    def items(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(self.rows_of, self.urls))

    def rows_of(self, url: str) -> Iterator[Row | SampleError]:
        partition = self._partitions.get(url)
        for row in self._rows(url, urls.redact(url)):
            if partition and isinstance(row, Row):
                row.cells.update({name: value for name, value in partition.items() if name not in row.cells})
            yield row

    def all_names(self) -> list[str]:
        """`names` has only the columns of the first rows."""
        firsts = (row for url in self.urls for row in itertools.islice(self._rows(url, urls.redact(url)), 1))
        return list(dict.fromkeys([*self.names, *names_in(firsts)]))

    def sound_rows(self) -> Iterator[Row]:
        for row in self.items():
            if isinstance(row, SampleError):
                raise row
            yield row

    def batches(self, names: list[str]) -> Iterator[list[list[Any]]]:
        """These columns, for some rows at a time. A cell that a row lacks is None."""
        rows = self.sound_rows()
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            yield [[row.cells.get(name) for row in batch] for name in names]

    def describe(self, fingerprint: Fingerprint) -> None:
        for url in self.urls:
            if urls.scheme(url) == "file":
                with as_storage_error(url):
                    fingerprint.add_file(url, os.path.getsize(url))
            else:
                fingerprint.add(self._context.storage.info(url))
        if self.load.described:
            for path in sorted(self.named_files()):
                if os.path.isfile(path) and os.access(path, os.R_OK):  # if not, `load` says so
                    fingerprint.add_file(path, os.path.getsize(path))

    def departures(self) -> list[Any]:
        return [*self._partitions.values(), *self.load.embedded.items()]


def names_in(rows: Iterator[Row | SampleError]) -> list[str]:
    return list(dict.fromkeys(name for row in rows if isinstance(row, Row) for name in row.cells))


def _first_rows(rows: Iterator[Row | SampleError]) -> tuple[list[str], dict[str, Any]]:
    """The columns, and a file from each of those that hold files."""
    names: dict[str, None] = {}
    examples: dict[str, Any] = {}
    for row in rows:
        if isinstance(row, Row):
            for name, cell in row.cells.items():
                names[name] = None
                if name not in examples and (files := media.files_in(cell)):
                    examples[name] = next(filter(None, files))
    return list(names), {name: examples[name] for name in names if name in examples}


def _partitions(files: list[str], root: str, as_text: bool) -> dict[str, dict[str, Any]]:
    """By file, the columns that folders such as lang=de give it. A column of whole numbers has ints."""
    found: dict[str, dict[str, Any]] = {}
    if not root:
        return found
    for url in files:
        folders = [folder.partition("=") for folder in urls.redact(url).removeprefix(root).split("/")[:-1]]
        if columns := {unquote(name): unquote(value) for name, equals, value in folders if name and equals}:
            found[url] = {
                name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in columns.items()
            }
    cells = [(name, value) for columns in found.values() for name, value in columns.items() if value is not None]
    texts = {name for name, value in cells if as_text or not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)}
    for cells_of_file in found.values():
        for name in cells_of_file.keys() - texts:
            cells_of_file[name] = cells_of_file[name] and int(cells_of_file[name])
    return found


def _is_number(text: str) -> bool:
    return text.lstrip("+-").replace(".", "", 1).replace(",", "", 1).isdigit()
