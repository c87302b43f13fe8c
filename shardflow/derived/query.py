"""Evaluating the SQL of a selection, over a table or over the samples' own metadata."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator

from shardflow.derived.database import Database, QueryError, Stored, quote_name
from shardflow.derived.metadata import POSITION
from shardflow.derived.tables import KEY
from shardflow.errors import ShardflowError

log = logging.getLogger("shardflow")

_PASSES = quote_name("shardflow passes")
_DEFAULTS = {"where": "true", "weight": "1", "balance": "''"}
_TYPES = {"where": "BOOLEAN", "weight": "DOUBLE", "balance": "VARCHAR"}


class Query:
    """The expressions that the user gave, by the name of their option."""

    def __init__(self, texts: dict[str, str]) -> None:
        self.texts = texts
        self.mentions = functools.lru_cache(maxsize=4096)(self._mentions)

    def _mentions(self, column: str) -> bool:
        """Errs towards yes. Only these columns are read."""
        spellings = (column.casefold(), quote_name(column).casefold())
        return bool(column) and any(each in text.casefold() for text in self.texts.values() for each in spellings)

    def needs_only_keys(self, database: Database) -> bool:
        try:
            for option in self.texts:
                database.rows(f"DESCRIBE SELECT {self._expression(database, option, ())} FROM (SELECT '' AS key)")
        except QueryError:
            return False
        return True

    def _expression(self, database: Database, option: str, columns: Iterable[str]) -> str:
        text = self.texts.get(option, _DEFAULTS[option])
        if option != "where" and text in columns:
            text = quote_name(text)
        database.check_expression(text)
        return f"({text}\n)::{_TYPES[option]}"

    def evaluate(self, database: Database, rows: str, name: str, names: Iterable[str]) -> Stored:
        """Each row's `key`, any `position`, and `passes`, `weight` and `label`. The names are for messages."""
        columns = database.columns(rows)
        # To DuckDB NaN is larger than any number, so a score that failed would pass every lower bound.
        plain = [
            f"nullif({quote_name(column)}, 'NaN') AS {quote_name(column)}"
            if kind in ("FLOAT", "DOUBLE")
            else quote_name(column)
            for column, kind in columns.items()
        ]
        rows = f"(SELECT {', '.join(plain)} FROM {rows})"
        position = f"{quote_name(POSITION)} AS position, " if POSITION in columns else ""
        expressions = {}
        for option in _DEFAULTS:
            with self._blaming([option], name, names):
                expressions[option] = self._expression(database, option, columns)
                database.rows(f"DESCRIBE SELECT {expressions[option]} FROM {rows}")
        with self._blaming(self.texts, name, names):
            result = database.store(
                f"SELECT {quote_name(KEY)} AS key, {position}{_PASSES} AS passes, "
                f"CASE WHEN {_PASSES} THEN {expressions['weight']} END AS weight, "
                f"CASE WHEN {_PASSES} THEN {expressions['balance']} END AS label "
                f"FROM (SELECT *, {expressions['where']} AS {_PASSES} FROM {rows})"
            )
        ((unknown, key),) = database.rows(f"SELECT count(*), min(key) FROM {result} WHERE passes IS NULL")
        if unknown:
            log.warning(
                "%s: rows that are left out because where= meets an empty value or NaN: %s, such as %r",
                name,
                f"{unknown:,}",
                key,
            )
        return result

    @contextlib.contextmanager
    def _blaming(self, options: Iterable[str], name: str, names: Iterable[str]) -> Iterator[None]:
        try:
            yield
        except QueryError as error:
            given = ", ".join(f"{option}={self.texts.get(option)!r}" for option in options)
            shown = ", ".join(map(repr, list(names)[:40]))
            raise ShardflowError(f"{name}: {given} does not work ({error}). The columns are {shown}") from None
