"""The SQL types of text tables' columns. DuckDB's own guesses would read dates into text, and round large integers."""

import logging
import math
from typing import Any

from shardflow.derived.database import Database, quote_name

log = logging.getLogger("shardflow")

_NO_NUMBER = "('', 'na', 'n/a', '#n/a', 'null', 'none')"  # as R, spreadsheets and Python write a missing one
_INTEGER = "[+-]?(0|[1-9][0-9]*)"
_NUMBERS = ("BIGINT", "HUGEINT", "DOUBLE")  # each holds those before it

# For each type in turn, SQL that is true of a cell `{}` that fits it. Digits after a leading zero are a name.
_FITS = {
    "BIGINT": f"regexp_full_match({{0}}, '{_INTEGER}') AND try_cast({{0}} AS BIGINT) IS NOT NULL",
    "HUGEINT": f"regexp_full_match({{0}}, '{_INTEGER}') AND try_cast({{0}} AS HUGEINT) IS NOT NULL",
    "DOUBLE": "try_cast({0} AS DOUBLE) IS NOT NULL AND NOT regexp_matches({0}, '^[+-]?(0[0-9]|[0-9]{{39}})|_')",
    "BOOLEAN": "lower({0}) IN ('true', 'false')",
}


def typed_cells(database: Database, rows: str, names: list[str], table: str) -> list[str]:
    """SQL for these columns of `rows`, which are all text, each in the first type that fits its filled cells."""
    texts = [f"trim({quote_name(name)})" for name in names]
    cells = [f"CASE WHEN lower({text}) NOT IN {_NO_NUMBER} THEN {text} END" for text in texts]
    tests = [f"bool_and({fits.format(cell)}) FILTER ({cell} IS NOT NULL)" for cell in cells for fits in _FITS.values()]
    found = iter(database.rows(f"SELECT {', '.join(tests)} FROM {rows}")[0] if names else ())
    columns = []
    for name, cell in zip(names, cells):
        fitting = [kind for kind in _FITS if next(found)]
        if not fitting:
            warn_of_text_among_numbers(database, rows, name, table)
        value = f"({cell})::{fitting[0]}" if fitting else f"coalesce({quote_name(name)}, '')"
        columns.append(f"{value} AS {quote_name(name)}")
    return columns


def warn_of_text_among_numbers(database: Database, rows: str, name: str, table: str) -> None:
    """Compared as text, "640" is more than "1200"."""
    column = quote_name(name)
    number = f"try_cast({column} AS DOUBLE)"
    ((numbers, filled, text),) = database.rows(
        f"SELECT count({number}), count({column}), min({column}) FILTER ({number} IS NULL) FROM {rows}"
    )
    if text is not None and 2 * numbers >= filled:
        log.warning(
            "%s: the column %r is compared as text, since among its numbers it has %r; mend that, or write "
            "try_cast(%s AS DOUBLE)",
            table,
            name,
            text[:40],
            column,
        )


class JsonType:
    """The type of all the values that it has been shown. Values of several kinds are text."""

    def __init__(self) -> None:
        self._kind: str | None = None
        self.mixed = False
        self.members: dict[str, JsonType] = {}  # of objects; a list's items are under ""

    def admit(self, value: Any) -> Any:
        """Gives the value with None for each NaN, which to DuckDB is larger than any number."""
        if value is None or (type(value) is float and math.isnan(value)):
            return None
        if type(value) is dict:
            self._widen("STRUCT")
            return {name: self._member(name).admit(item) for name, item in value.items() if name}
        if type(value) is list:
            self._widen("LIST")
            return list(map(self._member("").admit, value))
        if type(value) is int:
            self._widen("BIGINT" if -(2**63) <= value < 2**63 else "HUGEINT")
            return value if -(2**63) <= value < 2**63 else str(value)  # DuckDB's JSON parser would round it
        self._widen({bool: "BOOLEAN", float: "DOUBLE"}.get(type(value), "VARCHAR"))
        return value

    def _member(self, name: str) -> "JsonType":
        if name not in self.members:
            self.members[name] = JsonType()
        return self.members[name]

    def _widen(self, kind: str) -> None:
        if self._kind in (None, kind):
            self._kind = kind
        elif self._kind in _NUMBERS and kind in _NUMBERS:
            self._kind = max(self._kind, kind, key=_NUMBERS.index)
        else:
            self._kind = "VARCHAR"
            self.mixed = True

    def sql(self) -> str:
        if self._kind == "LIST":
            return self._member("").sql() + "[]"
        if self._kind == "STRUCT" and self.members:
            return f"STRUCT({', '.join(f'{quote_name(name)} {kind.sql()}' for name, kind in self.members.items())})"
        return "VARCHAR" if self._kind in (None, "STRUCT") else str(self._kind)
