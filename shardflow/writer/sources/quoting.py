"""Whether the quotes of a table with tabs or bars enclose cells, as in CSV, or are part of the text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from shardflow.catalog.dataset import say_once
from shardflow.errors import ShardflowError

_LETTERS = re.compile(r"(?<![\d.])[^\W\d_]").search
_NOT_TEXT = ("", "NA", "NAN", "INF", "-INF", "TRUE", "FALSE", "NULL", "\\N")  # left bare by programs that quote all

BACKSLASHES = (
    'has \\" in a quoted cell, as Spark and MySQL write a quote; read the file with '
    'csv.DictReader(file, escapechar="\\\\"), and pass the rows to sf.write(rows, dest, fn)'
)


def has_backslashes(text: str) -> bool:
    return bool(re.search(r'(^|[\t|,;])"[^"]*\\"', text))


def _form(cell: str) -> str:
    """The same for two names of files, or for two numbers."""
    return "0" if cell.isdigit() else re.sub(r"\w+", "a", cell)


class _Evidence:
    """The first line at which each kind of evidence was found, or 0."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self.width = 0
        self.differs = False  # the two readings give other cells
        self.broken = 0  # as CSV it fails, or swallows whole rows
        self.spanning = 0  # a cell has several lines, which could each be a row
        self.escaped = 0  # a cell needed its quotes, and has them
        self.literal = 0  # quotes that no writer of CSV would have left so
        self.enclosed = 0  # a cell with a comma is in quotes, as Excel leaves it, and as a speaker's words are
        self.bare_text = 0  # a cell of text has no quotes
        self._quoted_cells: Counter[int] = Counter()  # by column
        self._bare_columns: set[int] = set()

    @property
    def has_quoted_column(self) -> bool:
        return any(count > 1 and column not in self._bare_columns for column, count in self._quoted_cells.items())

    def add(self, number: int, lines: list[str], cells: list[str]) -> None:
        is_first = not self.width
        self.width = self.width or len(cells)
        if '"' not in lines[0] and self.bare_text and len(self._bare_columns) >= self.width:
            return
        typed = "".join(lines).rstrip("\r\n").split(self._delimiter)
        self.differs |= typed != cells
        if len(lines) > 1:
            self._add_lines(number, [line.split(self._delimiter) for line in lines if line.strip()])
        elif len(typed) == len(cells):
            self._add_cells(number, typed, cells, is_first)
        elif len(typed) == self.width and not self.has_quoted_column:
            self.broken = self.broken or number
        else:
            self._add_needed(number)

    def _add_needed(self, number: int) -> None:
        if self.width == 1:
            self.enclosed = self.enclosed or number
        else:
            self.escaped = self.escaped or number

    def _add_lines(self, number: int, rows: list[list[str]]) -> None:
        if self.width == 1 or not len(rows[0]) == len(rows[-1]) == self.width:
            self._add_needed(number)
            return
        if any(len(row) != self.width for row in rows):
            self.spanning = self.spanning or number
            return
        others = [column for column in zip(*rows) if '"' not in column[0]]
        forms = [{_form(cell.strip()) for cell in column} for column in others]
        if any(len(found) == 1 and " " not in min(found) and min(found) for found in forms):
            self.broken = self.broken or number  # each line has its own number or file
        elif any(row[0] == "" != rows[0][0] for row in rows):
            self.escaped = self.escaped or number  # an indented line of text
        else:
            self.spanning = self.spanning or number

    def _add_cells(self, number: int, typed: list[str], cells: list[str], is_first: bool) -> None:
        for column, (text, cell) in enumerate(zip(typed, cells)):
            if text == cell:
                if '"' in cell:
                    self.literal = self.literal or number
                if cell.upper() not in _NOT_TEXT and not is_first:
                    self._bare_columns.add(column)
                if _LETTERS(cell) and cell.upper() not in _NOT_TEXT:
                    self.bare_text = self.bare_text or number
                continue
            self._quoted_cells[column] += 1
            if is_first and all(each.startswith('"') for each in typed):
                continue  # a header may be quoted on its own
            if '"' in cell or not cell:
                self.escaped = self.escaped or number
            elif "," in cell:
                self.enclosed = self.enclosed or number
            else:
                self.literal = self.literal or number


def is_quoted(file: Iterable[str], delimiter: str, name: str) -> bool:
    """Judged by the whole file, since one quote can swallow rows far below it. True if it makes no difference."""
    lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    found = _Evidence(delimiter)
    reader = csv.reader(recorded(), delimiter=delimiter, strict=True)
    number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                found.add(number, lines, cells)
            if found.broken:
                break
            number = reader.line_num + 1
            lines.clear()
    except csv.Error:
        if has_backslashes(lines[0]):
            raise ShardflowError(f"{name}: line {number} {BACKSLASHES}. --no-quoting keeps quotes as typed") from None
        found.broken = number
        return _verdict(found, name)
    verdict = _verdict(found, name)
    if not verdict:
        say_once(
            f"{name}: the quotes in line {found.broken or found.literal} and elsewhere are taken for part of the text, "
            "and each line for a row; if they enclose cells, pass --quoting"
        )
    return verdict


def _verdict(found: _Evidence, name: str) -> bool:
    if found.broken and found.escaped:
        raise _unclear(name, f"line {found.escaped} is quoted as in CSV, but line {found.broken} is not")
    if found.broken:
        return False
    if not found.differs or found.escaped or found.has_quoted_column:
        return True
    if found.spanning and not found.literal:
        raise _unclear(name, f"cannot tell whether line {found.spanning} starts a cell of several lines")
    if not found.bare_text:
        return True
    if found.enclosed and not found.literal:
        raise _unclear(name, f"cannot tell whether the quotes in line {found.enclosed} are part of the text")
    return not found.literal


def _unclear(name: str, cause: str) -> ShardflowError:
    return ShardflowError(f"{name}: {cause}; --no-quoting keeps quotes as typed, and --quoting reads them as CSV does")
