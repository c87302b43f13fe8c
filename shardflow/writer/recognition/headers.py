"""Signs that a line of a CSV file is not what its place suggests."""

import re

from shardflow.writer.recognition.names import media_kind, shape

_YEAR = re.compile(r"(19|20)\d\d").fullmatch
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?").fullmatch


def _is_sentence(text: str) -> bool:
    return len(text.split()) > 4 or (" " in text and text.endswith((".", "?", "!"))) or text.endswith("。")


def data_in_header(rows: list[dict[str, str]]) -> str | None:
    """A column's name that is like the cells below it. Rising numbers, such as years, are names."""
    names = list(rows[0]) if rows else []
    numbers = [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 10]
    is_rising = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    are_counted = is_rising and (numbers[0] == 0 or not names[0].isdigit())
    for name in names:
        below = [row[name].strip() for row in rows]
        is_year = _YEAR(name) and not all(map(_YEAR, below))
        if not name or is_year or (name.isdigit() and are_counted):
            continue
        is_file = "://" in name or ("." in name and media_kind(name) and media_kind(below[0]))
        is_alike = "0" in shape(name) and 2 * list(map(shape, below)).count(shape(name)) > len(below)
        is_category = name in below and 4 * len(set(below)) <= len(below) + 8
        is_sentence = _is_sentence(name) and 2 * sum(map(_is_sentence, below)) > len(below)
        if is_file or is_alike or is_category or is_sentence:
            return name
    return None


def is_second_header(rows: list[dict[str, str]]) -> bool:
    """Whether the first row has no number in any of the columns that hold numbers, as one of units has none."""
    numeric = [name for name in rows[0] if all(_NUMBER(row[name]) for row in rows[1:])] if len(rows) > 2 else []
    return bool(numeric) and not any(_NUMBER(rows[0][name]) for name in numeric)


def is_total(cells: list[str]) -> bool:
    return cells[0].strip(" :").lower() in ("total", "totals", "grand total", "sum")
