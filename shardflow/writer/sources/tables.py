"""Tables as sources: CSV, TSV, JSON Lines and Parquet, as one file or many."""

import codecs
import contextlib
import csv
import itertools
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec
import numpy as np

from shardflow.catalog import patterns
from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base
from shardflow.fields.decode import load_json
from shardflow.limits import one_of
from shardflow.storage import urls
from shardflow.storage.store import Storage, as_storage_error
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.sources.base import Context, Source
from shardflow.writer.sources.columns import Columns, Row, RowToSample, label_text, resolve, whole_number

_MOST_CLASSES = 1_000_000
_BATCH_ROWS = 1024
_ROWS_FOR_NAMES = 1000  # rows of JSON Lines need not all have the same columns


@contextlib.contextmanager
def open_file(storage: Storage, url: str, mode: str = "rb", **text: str) -> Iterator[Any]:
    name = urls.redact(url)
    storage.info(url)  # for its plain words about a file that is missing or denied
    options = storage.options_for(url)
    fs, path = (fsspec.filesystem("file"), url) if urls.scheme(url) == "file" else fsspec.url_to_fs(url, **options)
    try:
        with as_storage_error(name), fsspec.core.OpenFile(fs, path, mode, compression="infer", **text) as file:
            yield file
    except EOFError:
        raise ShardflowError(f"{name}: the compressed data is cut short") from None
    except UnicodeError:
        raise ShardflowError(
            f"{name}: this is not {text['encoding'].removesuffix('-sig')} text; save it as UTF-8, "
            "or name a table's encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None


class NoRows(ShardflowError):
    """A table is empty."""

    header: Sequence[str] = ()  # a CSV file's one line


class Table(Source):
    """The rows of one or more files of one kind."""

    heavy = True
    text_cells = False
    header: Sequence[str] = ()  # the latest that was read

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        key: str | int | None = None,
        fields: Mapping[str, Columns] | None = None,
        files: Mapping[str, str | int] | None = None,
        labels: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self._context = context
        self.urls = [url for pattern in patterns.expand(source, context.limits) for url in self._files(pattern)]
        names = _names_in(itertools.islice(self.items(), _ROWS_FOR_NAMES))
        table = urls.redact(self.urls[0])
        self.names = names
        self.name = table + (f" and {len(self.urls) - 1:,} more" if len(self.urls) > 1 else "")
        if not names:
            empty = NoRows(f"{table}: the table has no rows")
            empty.header = self.header
            raise next(self.items(), empty)

        def columns(spec: Columns, field: str, several: bool = False) -> list[str]:
            try:
                found = resolve(spec, names, table)
            except ShardflowError:
                found = resolve(spec, self.all_names(), table)
            if len(found) != 1 and not (several and found):
                raise ValueError(f'"{field}" takes one column; only npy, json and msgpack fields take several')
            return found

        mapped: dict[str, list[str] | None] = {}
        for field, spec in (fields or {"json": "*"}).items():
            objects = base.extension(field.removesuffix(".gz")) in (*base.JSON, *base.MSGPACK)
            mapped[field] = (
                None if objects and spec == "*" else columns(spec, field, objects or "npy" in field.split("."))
            )
        if twice := mapped.keys() & (files or {}):
            raise ValueError(f'the field "{twice.pop()}" is given twice')
        if one_of(labels, "labels", (None, "names")) and "cls" not in mapped:
            raise ValueError("--labels names needs --field cls=COLUMN")
        if dtype and (np.dtype(dtype).kind not in "iuf" or not any("npy" in field.split(".") for field in mapped)):
            raise ValueError("dtype must be a type of number, such as float32, and applies only to npy fields")
        if label := mapped.get("cls"):
            self.classes = self._class_names(label[0], forced=bool(labels))
        self.load = RowToSample(
            None if key is None else columns(key, "the key")[0],
            mapped,
            {field: columns(spec, field)[0] for field, spec in (files or {}).items()},
            (self.classes and {name: number for number, name in enumerate(self.classes)}) or None,
            dtype,
            self.text_cells,
            context.limits,
        )

    def _files(self, url: str) -> list[str]:
        if urls.scheme(url) == "file" and os.path.isdir(url):
            return [os.path.join(url, name) for name in sorted(os.listdir(url)) if not name.startswith((".", "_"))]
        return list(patterns.glob(self._context.storage, url, shards_only=False)) if patterns.is_glob(url) else [url]

    def _class_names(self, column: str, forced: bool) -> list[str] | None:
        """Labels are names if none of them is a number. A mixture is likelier a mistake, and must be asked for."""
        names = set()
        for row in self.items():
            if isinstance(row, Row) and (text := label_text(cell := row.cells.get(column))) and text not in names:
                if not forced and (whole_number(cell) is not None or isinstance(cell, float) or _is_number(text)):
                    return None
                names.add(text)
                if len(names) > _MOST_CLASSES:
                    raise ShardflowError(f'{row.file}: column "{column}" has over {_MOST_CLASSES:,} different labels')
        spellings: dict[str, str] = {}
        for name in () if forced else sorted(names):
            other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0"), name)
            if other != name:
                raise ShardflowError(
                    f'{urls.redact(self.urls[0])}: column "{column}" has both {other!r} and {name!r}; '
                    "mend the one that is mistyped, or pass --labels names if they are two classes"
                )
        return sorted(names) or None

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        raise NotImplementedError

    def items(self) -> Iterator[Any]:
        for url in self.urls:
            yield from self._rows(url, urls.redact(url))

    def all_names(self) -> list[str]:
        """`names` has only the columns of the first rows."""
        firsts = (row for url in self.urls for row in itertools.islice(self._rows(url, urls.redact(url)), 1))
        return list(dict.fromkeys([*self.names, *_names_in(firsts)]))

    def sound_rows(self) -> Iterator[Row]:
        for row in self.items():
            if isinstance(row, SampleError):
                raise row
            yield row

    def batches(self, names: list[str]) -> Iterator[list[list[Any]]]:
        """These columns, for some rows at a time. A cell that a row lacks is None."""
        rows = self.sound_rows()
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            yield [[row.cells.get(name) for row in batch] for name in names]

    def describe(self, fingerprint: Fingerprint) -> None:
        for url in self.urls:
            if urls.scheme(url) == "file":
                with as_storage_error(url):
                    fingerprint.add_file(url, os.path.getsize(url))
            else:
                fingerprint.add(self._context.storage.info(url))


def _names_in(rows: Iterator[Row | SampleError]) -> list[str]:
    return list(dict.fromkeys(name for row in rows if isinstance(row, Row) for name in row.cells))


def _is_number(text: str) -> bool:
    return text.lstrip("+-").replace(".", "", 1).replace(",", "", 1).isdigit()


def _codec(encoding: str) -> str:
    try:
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None


class Csv(Table):
    text_cells = True
    delimiters = ",;\t|"

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        header: bool = True,
        delimiter: str | None = None,
        encoding: str = "utf-8",
        **options: Any,
    ) -> None:
        self._header, self._delimiter, self._encoding = (
            header,
            "\t" if delimiter == r"\t" else delimiter,
            _codec(encoding),
        )
        if self._delimiter is not None and len(self._delimiter) != 1:
            raise ValueError(f"the delimiter must be one character, not {delimiter!r}")
        csv.field_size_limit(max(csv.field_size_limit(), min(context.limits.member, 2**31 - 1)))
        super().__init__(source, context, **options)

    def _choose_delimiter(self, lines: list[str]) -> str:
        """The one that cuts the first rows most evenly. A tie goes to the one that the extension implies."""

        def evenness(delimiter: str) -> int:
            widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip()]
            return widths.count(widths[0]) if widths and widths[0] > 1 else 0

        return self._delimiter or max(self.delimiters, key=evenness)

    def _records(self, url: str, name: str) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the line on which it starts."""
        with open_file(self._context.storage, url, "rt", encoding=self._encoding, newline="") as file:
            head, line = list(itertools.islice(file, 50)), 0
            if "\0" in "".join(head[:1]):
                raise UnicodeError
            hint = head.pop(0)[4] if head and head[0].rstrip("\r\n")[:-1].lower() == "sep=" else None  # Excel's
            delimiter = hint or self._choose_delimiter(head)
            # Typed as "a, b, c". Elsewhere a space at the start of a cell is the user's own.
            spaced = bool(head) and 0 < head[0].count(delimiter) == head[0].count(delimiter + " ")
            reader = csv.reader(itertools.chain(head, file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
            try:
                for cells in reader:
                    if "".join(cells).strip(" \t\x1a"):
                        yield line + 1 + bool(hint), cells
                    line = reader.line_num
            except csv.Error as error:
                raise ShardflowError(
                    f"{name}: line {line + 1 + bool(hint)}: a quote is unclosed or misplaced ({error})"
                ) from None

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        records = self._records(url, name)
        top, first = next(records, (0, []))
        names = [cell.strip() for cell in first] if self._header else [str(i) for i in range(len(first))]
        while self._header and names and not names[-1]:  # spreadsheets save empty columns too
            names.pop()
        self.header = names
        if len(set(names)) < len(names):
            raise ShardflowError(
                f"{name}: line {top} does not give each column a name of its own; "
                "remove what stands above the header, or pass --no-header"
            )
        for number, (line, cells) in enumerate(
            records if self._header or not first else itertools.chain([(top, first)], records), 1
        ):
            place = f"row {number} (line {line})"
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                yield SampleError(
                    f"{name}: {place} has {len(cells)} cells where line {top} has {len(names)}; "
                    "check for a title above the header, a stray quote, or the wrong --delimiter"
                )
            elif self._header and cells == first:
                yield SampleError(f"{name}: {place} repeats the header")
            else:
                yield Row(name, place, dict(zip(names, cells)))


class Tsv(Csv):
    delimiters = "\t,;|"


class JsonLines(Table):
    def __init__(self, source: Any, context: Context, *, encoding: str = "utf-8", **options: Any) -> None:
        self._encoding = _codec(encoding)
        super().__init__(source, context, **options)

    def all_names(self) -> list[str]:
        return _names_in(self.items())

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        with open_file(self._context.storage, url, "rt", encoding=self._encoding) as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    cells = load_json(line.encode())
                except (ValueError, RecursionError) as error:
                    yield SampleError(
                        f"{name}: line {number} is not JSON ({getattr(error, 'msg', error)}); "
                        "each line must hold one whole object"
                    )
                else:
                    row = Row(name, f"line {number}", cells)
                    yield row if isinstance(cells, dict) else SampleError(f"{name}: line {number} is not a JSON object")


class Parquet(Table):
    """It can leave unwanted columns unread."""

    @contextlib.contextmanager
    def open_parquet(self, url: str, needed: Sequence[str] = ()) -> Iterator[Any]:
        parquet = base.extra("pyarrow.parquet", "parquet", "reading Parquet")
        name = urls.redact(url)
        with open_file(self._context.storage, url) as file:
            try:
                opened = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                if absent := [column for column in needed if column not in opened.schema_arrow.names]:
                    raise ShardflowError(f"{name}: there is no column {absent[0]!r}, unlike in the files before it")
                yield opened
            except (ValueError, NotImplementedError) as error:
                raise ShardflowError(f"{name}: cannot be read as Parquet ({error})") from None

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        with self.open_parquet(url) as file:
            for number, cells in enumerate((row for batch in file.iter_batches(256) for row in batch.to_pylist()), 1):
                yield Row(name, f"row {number}", cells)

    def batches(self, names: list[str]) -> Iterator[list[list[Any]]]:
        for url in self.urls:
            with self.open_parquet(url, names) as file:
                for batch in file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False):
                    yield [batch[name].to_pylist() for name in names]
