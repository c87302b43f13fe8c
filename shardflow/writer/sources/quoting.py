"""Whether the quotes of a table with tabs or bars enclose cells, as in CSV, or are part of the text."""

import csv
import re
from collections.abc import Iterable, Iterator

from shardflow.errors import ShardflowError

_LETTERS = re.compile(r"(?<![\d.])[^\W\d_]").search
_NOT_TEXT = ("NA", "NAN", "INF", "-INF", "TRUE", "FALSE", "NULL")  # left bare by programs that quote all text


class _Evidence:
    """The first line at which each kind of evidence was found, or 0."""

    def __init__(self) -> None:
        self.broken = 0  # as CSV it fails, or swallows whole rows
        self.escaped = 0  # a cell needed its quotes, and has them
        self.literal = 0  # quotes that no writer of CSV would have left so
        self.enclosed = 0  # a cell with a comma is in quotes, as Excel leaves it, and as a speaker's words are
        self.bare_text = 0  # a cell of text has no quotes


def _note(found: _Evidence, number: int, lines: list[str], cells: list[str], delimiter: str, width: int) -> None:
    if len(lines) > 1 and width > 1 and all(line.count(delimiter) + 1 == width for line in lines if line.strip()):
        found.broken = found.broken or number
        return
    typed = "".join(lines).rstrip("\r\n").split(delimiter)
    if len(lines) > 1 or len(typed) != len(cells):
        if len(typed) == width != len(cells):
            found.broken = found.broken or number
        elif width == 1:
            found.enclosed = found.enclosed or number
        else:
            found.escaped = found.escaped or number
        return
    for text, cell in zip(typed, cells):
        if text == cell:
            if '"' in cell:
                found.literal = found.literal or number
            if _LETTERS(cell) and cell.upper() not in _NOT_TEXT:
                found.bare_text = found.bare_text or number
        elif '"' in cell or not cell:
            found.escaped = found.escaped or number
        elif "," in cell:
            found.enclosed = found.enclosed or number
        else:
            found.literal = found.literal or number


def is_quoted(file: Iterable[str], delimiter: str, name: str) -> bool:
    """Judged by the whole file, since one quote can swallow rows far below it."""
    lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    found = _Evidence()
    reader = csv.reader(recorded(), delimiter=delimiter, strict=True)
    width = 0
    number = 1
    try:
        for cells in reader:
            if not width and len(cells) > 1 and lines[0].startswith(f'"{cells[0]}"{delimiter}"'):
                return True  # from a program that quotes all text
            width = width or (len(cells) if "".join(cells).strip() else 0)
            if cells and ('"' in lines[0] or not found.bare_text):
                _note(found, number, lines, cells, delimiter, width)
            if found.broken:
                break
            number = reader.line_num + 1
            lines.clear()
    except csv.Error:
        found.broken = number
    if found.broken and found.escaped:
        raise _unclear(name, f"line {found.escaped} is quoted as in CSV, but line {found.broken} is not")
    if found.broken:
        return False
    if found.escaped or not found.bare_text:
        return True
    if found.enclosed and not found.literal:
        raise _unclear(name, f"cannot tell whether the quotes in line {found.enclosed} are part of the text")
    return not found.literal


def _unclear(name: str, cause: str) -> ShardflowError:
    return ShardflowError(f"{name}: {cause}; --no-quoting keeps quotes as typed, and --quoting reads them as CSV does")
