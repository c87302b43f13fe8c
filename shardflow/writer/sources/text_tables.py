"""CSV, TSV and JSON Lines as sources."""

import codecs
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardflow.catalog.dataset import say_once
from shardflow.errors import SampleError, ShardflowError
from shardflow.fields.decode import load_json
from shardflow.limits import refusal
from shardflow.storage import urls
from shardflow.writer.recognition import headers
from shardflow.writer.recognition.names import extension_of
from shardflow.writer.recognition.signs import IN_PYTHON
from shardflow.writer.sources.base import Context
from shardflow.writer.sources.columns import Row
from shardflow.writer.sources.opening import not_text, open_file
from shardflow.writer.sources.quoting import BACKSLASHES, has_backslashes, is_quoted
from shardflow.writer.sources.tables import Table, names_in

_UNDECODED = re.compile("[\udc80-\udcff]").search  # what "surrogateescape" makes of a byte that is not text
_OFTEN_UNQUOTED = "\t|"


class _TextTable(Table):
    """A byte that is not text spoils only its own row."""

    def __init__(self, source: Any, context: Context, *, encoding: str = "utf-8", **options: Any) -> None:
        try:
            self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        super().__init__(source, context, **options)

    @contextlib.contextmanager
    def _open(self, url: str, newline: str | None) -> Iterator[Iterator[str]]:
        text = {"encoding": self._encoding, "errors": "surrogateescape", "newline": newline}
        with open_file(self._context.storage, url, "rt", **text) as file:
            head = list(itertools.islice(file, 1))
            if "\0" in "".join(head):
                raise UnicodeError
            yield itertools.chain(head, file)


class Csv(_TextTable):
    """Cells are text. `header` and `quoting` are found out where they are None."""

    text_cells = True
    kind = "CSV"
    delimiters = ",;\t|"

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        header: bool | None = None,
        delimiter: str | None = None,
        quoting: bool | None = None,
        **options: Any,
    ) -> None:
        self._header = header is None or header
        self._header_is_assumed = header is None
        self._delimiter = "\t" if delimiter == r"\t" else delimiter
        if self._delimiter is not None and len(self._delimiter) != 1:
            raise ValueError(f"the delimiter must be one character, not {delimiter!r}; or else {IN_PYTHON}")
        if quoting not in (None, True, False) or type(quoting) is int:  # csv.QUOTE_ALL is 1, and QUOTE_MINIMAL 0
            raise ValueError(f"quoting is True or False, not {quoting!r}")
        self._quoting = quoting
        self._quoted: dict[str, bool] = {}  # what was found out, by file
        csv.field_size_limit(max(csv.field_size_limit(), min(context.limits.member, 2**31 - 1)))
        super().__init__(source, context, **options)
        if quoting is False or False in self._quoted.values():
            self.reading += "; quotes are part of the text"

    def _choose_delimiter(self, lines: list[str]) -> str:
        """The one that cuts the first rows most evenly. A tie goes to the one that the extension implies."""

        def evenness(delimiter: str) -> int:
            readings: list[Iterable[list[str]]] = [csv.reader(lines, delimiter=delimiter)]
            if self._quoting is False or (
                delimiter in _OFTEN_UNQUOTED and not any(line[0] == '"' for line in lines[:1])
            ):
                readings.append(line.split(delimiter) for line in lines)
            widths = [[len(cells) for cells in rows if "".join(cells).strip()] for rows in readings]
            return max(each.count(each[0]) if each and each[0] > 1 else 0 for each in widths)

        return self._delimiter or max(self.delimiters, key=evenness)

    def _is_quoted(self, url: str, delimiter: str, skipped: int) -> bool:
        if self._quoting is not None or delimiter not in _OFTEN_UNQUOTED:
            return self._quoting is not False
        if url not in self._quoted:
            with self._open(url, "") as lines:
                self._quoted[url] = is_quoted(itertools.islice(lines, skipped, None), delimiter, urls.redact(url))
        return self._quoted[url]

    def _records(self, url: str, name: str) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the line on which it starts."""
        with self._open(url, "") as file:
            head = list(itertools.islice(file, 50))
            hint = head.pop(0)[4] if head and head[0].rstrip("\r\n")[:-1].lower() == "sep=" else None  # Excel's
            delimiter = hint or self._choose_delimiter(head)
            # Typed as "a, b, c". Elsewhere a space at the start of a cell is the user's own.
            spaced = bool(head) and 0 < head[0].count(delimiter) == head[0].count(delimiter + " ")
            quoted = (spaced and self._quoting is None) or self._is_quoted(url, delimiter, bool(hint))
            reader = csv.reader(
                itertools.chain(head, file),
                delimiter=delimiter,
                skipinitialspace=spaced,
                strict=True,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            )
            line = 0
            try:
                for cells in reader:
                    if "".join(cells).strip(" \t\x1a"):
                        yield line + 1 + bool(hint), cells
                    line = reader.line_num
            except csv.Error as error:
                with self._open(url, "") as again:
                    if has_backslashes(next(itertools.islice(again, line + bool(hint), None), "")):
                        raise ShardflowError(f"{name}: line {line + 1 + bool(hint)} {BACKSLASHES}") from None
                raise ShardflowError(
                    f"{name}: line {line + 1 + bool(hint)}: a quote is unclosed or misplaced ({error}); "
                    "if quotes are part of the text, pass --no-quoting"
                ) from None

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        records = self._records(url, name)
        top, first = next(records, (0, []))
        names = [cell.strip() for cell in first] if self._header else [str(i) for i in range(len(first))]
        while self._header and names and not names[-1]:  # spreadsheets save empty columns too
            names.pop()
        self.header = names
        if _UNDECODED("".join(names)):
            raise ShardflowError(f"{name}: line {top} is {not_text(self._encoding)}")
        if len(set(names)) < len(names):
            raise ShardflowError(
                f"{name}: line {top} does not give each column a name of its own; "
                "remove what stands above the header, or pass --no-header"
            )
        cells: list[str] = []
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
            elif not (text := "".join(cells)).isascii() and _UNDECODED(text):
                yield SampleError(f"{name}: {place} is {not_text(self._encoding)}")
            else:
                yield Row(name, place, dict(zip(names, cells)))
        if cells and headers.is_total(cells):
            say_once(f"{name}: the last row starts with {cells[0]!r} and is read as data; if it is a sum, remove it")

    def check_reading(self, from_folder: bool) -> None:
        name = urls.redact(self.urls[0])
        rows = [row.cells for row in itertools.islice(self._rows(self.urls[0], name), 100) if isinstance(row, Row)]
        if self._header_is_assumed and not self.names_columns and (cell := headers.data_in_header(rows)):
            raise ShardflowError(
                f"{name}: the first line has {cell[:80]!r}, which looks like data; pass --no-header if the line is a "
                "row, or --header if it names the columns"
            )
        if headers.is_second_header(rows):
            say_once(f"{name}: row 1 has no numbers where the rows below do; if it is a header or units, remove it")
        super().check_reading(from_folder)

    def look_further(self, skips_errors: bool) -> None:
        for url in self.urls:
            next(self._records(url, urls.redact(url)), None)

    def departures(self) -> list[Any]:
        if self._quoted:  # tabs or bars, so each file is looked at in any case
            self.look_further(True)
        return [
            *super().departures(),
            *(number for number, url in enumerate(self.urls) if not self._quoted.get(url, True)),
        ]


class Tsv(Csv):
    """As CSV, with a preference for tabs."""

    kind = "TSV"
    delimiters = "\t,;|"


class JsonLines(_TextTable):
    """An object on each line. A file that is named .json may instead be one array of objects."""

    kind = "JSON Lines"

    def all_names(self) -> list[str]:
        return names_in(self.items())

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        with self._open(url, None) as file:
            may_be_array = extension_of(name) == "json"
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                if may_be_array and line.lstrip().startswith("["):
                    yield from self._array_rows(itertools.chain([line], file), name)
                    return
                may_be_array = False
                try:
                    cells = load_json(line.encode())
                except UnicodeError:
                    yield SampleError(f"{name}: line {number} is {not_text(self._encoding)}")
                except (ValueError, RecursionError) as error:
                    yield SampleError(
                        f"{name}: line {number} is not JSON ({getattr(error, 'msg', error)}); "
                        "each line must hold one whole object"
                    )
                else:
                    yield _object_row(name, f"line {number}", cells)

    def _array_rows(self, lines: Iterator[str], name: str) -> Iterator[Row | SampleError]:
        limits = self._context.limits
        data = bytearray()
        for line in lines:
            data += line.encode()
            if len(data) > limits.unpacked:
                raise ShardflowError(f"{name}: " + refusal(limits, "unpacked", "a JSON array is read whole"))
        try:
            objects = load_json(bytes(data))
        except (ValueError, RecursionError) as error:
            raise ShardflowError(f"{name}: it starts as a JSON array, but is not one ({error})") from None
        for number, cells in enumerate(objects, 1):
            yield _object_row(name, f"item {number}", cells)


def _object_row(name: str, place: str, cells: Any) -> Row | SampleError:
    return Row(name, place, cells) if isinstance(cells, dict) else SampleError(f"{name}: {place} is not a JSON object")
