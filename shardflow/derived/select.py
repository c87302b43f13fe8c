"""Choosing samples of a data set, once and offline, as a view."""

import contextlib
import functools
import logging
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardflow.catalog import patterns
from shardflow.catalog.dataset import IndexOption, JoinOption, Location, ShardSet
from shardflow.catalog.tokens.format import refuse_token_set
from shardflow.deferred import cached
from shardflow.derived import choosing, metadata, tables
from shardflow.derived.choosing import ByShard, Candidates
from shardflow.derived.database import Database, Stored
from shardflow.derived.matching import Matcher, Matches
from shardflow.derived.query import Query
from shardflow.derived.view_writer import ViewWriter
from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of, parse_size
from shardflow.storage import urls
from shardflow.writer.sources.base import Context

log = logging.getLogger("shardflow")

Keys = Location | Iterable[str | int]


class Selected(NamedTuple):
    """What `select` chose.

    Attributes:
        samples: Those chosen.
        of: Those of the source.
        epoch: The samples in an epoch, with each copy counted.
        matches: The counts of keys for "table", "keys" and "exclude", where those were given.
    """

    samples: int
    of: int
    epoch: int
    matches: dict[str, Matches]


def select(
    source: patterns.Source,
    dest: Location,
    *,
    where: str | None = None,
    table: patterns.Source | None = None,
    on: str | int = "key",
    keys: Keys | None = None,
    exclude: Keys | None = None,
    fraction: float | None = None,
    weight: str | float | None = None,
    balance: str | None = None,
    seed: int = 0,
    digits: int | None = None,
    join: JoinOption = None,
    errors: str = "raise",
    overwrite: bool = False,
    memory: int | str = "1GiB",
    index: IndexOption = "auto",
    skip_missing: bool = False,
    storage_options: dict[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    format: str | None = None,
    **options: Any,
) -> Selected:
    """Write a view of `source` to the folder `dest`: which samples to read, and how often. Conditions combine.

        sf.select("shards/laion", "views/pretty", where="aesthetic > 6", table="shards/laion/*.parquet")

    The options that are not listed here are those of `shards`.

    Args:
        where: A DuckDB expression that is true for the samples to keep.
        table: What the SQL runs over: Parquet, CSV or JSON Lines files, a pattern or a folder, local or remote. Samples
            with no row are left out. By default it runs over each sample's `key`, its `cls` and the members of its
            `json`.
        on: The column that has the keys.
        keys: Keep only these: a list, a text file with a key on each line, or a table with the column `on`.
        exclude: Keep none of these, which are given in the same ways.
        fraction: Keep exactly this share of the samples that remain, spread evenly over the shards.
        weight: SQL for how often a sample comes in an epoch. 0 leaves it out, and 2.5 gives it two or three times.
        balance: A column whose values get equal shares of the epoch, which keeps its length. Within a value, weights
            keep their ratios.
        seed: Decides the `fraction`.
        digits: Pad shorter keys of tables and lists with zeros, so that 17 matches "000000017".
        join: With no table, side sets whose `cls` and `json` the SQL sees.
        errors: "skip" leaves out samples whose own metadata cannot be read.
        overwrite: Replace another view in `dest`.
        memory: For the query, which uses `TMPDIR` beyond that.
        skip_missing: Go on without shards that do not exist.
        format: That of `table`, as for `write`.
        **options: How to read a text table: `header`, `delimiter`, `quoting` and `encoding`.
    """
    given = {"where": where, "weight": weight, "balance": balance}
    for option, text in given.items():
        if not isinstance(text, (str | numbers.Real | None) if option == "weight" else (str | None)):
            raise TypeError(f"{option} takes one column or SQL expression, not {text!r}")
    query = Query({option: str(text) for option, text in given.items() if text is not None})
    reads_metadata = bool(query.texts) and table is None
    has_keys = not (table is None and keys is None and exclude is None)
    digits = None if digits is None else check_int(digits, "digits")
    if fraction is not None and not 0 < fraction <= 1:
        raise ValueError(f"fraction is a share above 0 and up to 1, not {fraction}")
    _refuse_idle("fraction", fraction is not None, seed=check_int(seed, "seed", -(2**63)))
    _refuse_idle("table", table is not None, format=format, **dict.fromkeys(options, True))
    _refuse_idle("table, keys or exclude", has_keys, digits=digits)
    most_memory = parse_size(memory, "memory")
    skip_errors = one_of(errors, "errors", ("raise", "skip")) == "skip"
    _refuse_idle("SQL over the samples' own metadata", reads_metadata, join=join, errors=skip_errors)
    if unknown := options.keys() - set(tables.READING_OPTIONS):
        raise TypeError(f"select() has no option {min(unknown)!r}")

    shards = ShardSet(
        source,
        index=index,
        join=join,
        fields=metadata.FIELDS,
        missing="skip" if skip_missing else "raise",
        storage_options=storage_options,
        limits=limits,
        quiet=True,
    )
    refuse_token_set(shards.table, shards.name)
    shards.require_index("a view")
    made_with: dict[str, Any] = dict(query.texts)
    if fraction is not None:
        made_with |= {"fraction": float(fraction), "seed": int(seed)}
    context = Context(shards.storage, limits, urls.normalize(dest))
    has_table = table is not None or tables.is_table(keys, context) or tables.is_table(exclude, context)
    _refuse_idle("a table", has_table, on=on != "key")
    writer = ViewWriter(shards, context.dest, made_with, overwrite)

    with contextlib.ExitStack() as stack:
        candidates: ByShard = functools.partial(choosing.every_sample, shards.table)
        matches: dict[str, Matches] = {}
        label_count = 1
        if query.texts or has_keys:
            database = stack.enter_context(Database(most_memory))
            conditions = _Conditions(database, shards, context, on, digits)
            if table is not None:
                conditions.of_table(query, tables.open_table(table, format, context, options))
            elif reads_metadata:
                conditions.of_metadata(query, skip_errors)
            for option, listed in (("keys", keys), ("exclude", exclude)):
                if listed is not None:
                    conditions.of_keys(option, listed)
            candidates, label_count = conditions.candidates()
            matches = conditions.matches
        if fraction is not None:
            candidates = functools.partial(choosing.fraction_of, candidates, shards.table, fraction, int(seed))
        if balance is not None:
            candidates = functools.partial(choosing.balanced, candidates, label_count)
        writer.write(choosing.counted(candidates, shards.table))
    return Selected(sum(writer.columns["samples"]), shards.table.total, sum(writer.columns["items"]), matches)


def _refuse_idle(needs: str, has: bool, **options: Any) -> None:
    if not has and (idle := [name for name, value in options.items() if value]):
        raise ValueError(f"{idle[0]} applies only with {needs}")


class _Conditions:
    """Builds the query for the samples that pass, with each one's `position`, `weight` and `label`."""

    def __init__(
        self, database: Database, shards: ShardSet, context: Context, on: str | int, digits: int | None
    ) -> None:
        self._database = database
        self._shards = shards
        self._context = context
        self._on = on
        self._digits = digits
        self._rows = (
            f"(SELECT range AS position, NULL AS key, 1.0 AS weight, '' AS label FROM range({shards.table.total}))"
        )
        self._name = shards.name
        self.matches: dict[str, Matches] = {}

    @cached
    def _matcher(self) -> Matcher:
        return Matcher(self._database, self._shards, range(len(self._shards.table.shards)), self._digits)

    def of_table(self, query: Query, table: tables.Table) -> None:
        """A sample passes if any row with its key does, and has the weight and label of the first such row."""
        database = self._database
        staged = tables.stage_table(database, table, tables.key_column(table, self._on), query.mentions)
        listing = query.evaluate(database, staged, table.name, table.names)
        pairs, counts, first_missing = self._matcher.match(listing, table.name, "passes")
        if counts.missing:
            log.warning(
                "%s: samples that are left out because it has no row for them: %s, such as %r",
                table.name,
                f"{counts.missing:,}",
                first_missing,
            )
        self.matches["table"] = counts
        self._name = table.name
        self._rows = (
            f"(SELECT position, listing.key, weight, label FROM {pairs} pairs "
            f"JOIN {listing} listing ON pairs.row = listing.file_row_number WHERE position IS NOT NULL)"
        )

    def of_metadata(self, query: Query, skip_errors: bool) -> None:
        own = metadata.Metadata(self._shards, query.mentions, skip_errors)
        staged = own.stage(self._database, query.needs_only_keys(self._database))
        if own.skipped:
            log.warning("%s: samples that are left out because they are bad: %s", self._name, f"{own.skipped:,}")
        listing = query.evaluate(self._database, staged, self._name, own.names)
        self._rows = f"(SELECT position, key, weight, label FROM {listing} WHERE passes)"

    def of_keys(self, option: str, keys: Keys) -> None:
        listing = tables.stage_keys(self._database, keys, self._on, self._context)
        name = urls.redact(os.fspath(keys)) if isinstance(keys, (str, os.PathLike)) else f"the list {option}="
        pairs, self.matches[option], _ = self._matcher.match(listing, name)
        listed = f"(SELECT position FROM {pairs} WHERE row IS NOT NULL AND position IS NOT NULL)"
        kind = "SEMI" if option == "keys" else "ANTI"
        self._rows = f"(SELECT * FROM {self._rows} {kind} JOIN {listed} USING (position))"

    def candidates(self) -> tuple[ByShard, int]:
        """And the number of labels."""
        database = self._database
        unsound = "weight IS NULL OR label IS NULL OR NOT isfinite(weight) OR weight < 0"
        passed = database.store(
            f"SELECT position, weight::DOUBLE AS weight, label, CASE WHEN {unsound} THEN key::VARCHAR END AS key "
            f"FROM {self._rows} WHERE weight IS DISTINCT FROM 0"
        )
        for key, weight, label in database.rows(f"SELECT key, weight, label FROM {passed} WHERE {unsound} LIMIT 1"):
            if label is None:
                what = "no value for balance="
            elif weight is None:
                what = "no weight"
            else:
                what = f"the weight {weight}"
            raise ShardflowError(
                f"{self._name}: the sample {key!r} has {what}. Weights must be finite and not negative; leave such "
                "samples out with where=, or give them a value with coalesce()"
            )
        labels = database.store(f"SELECT DISTINCT label FROM {passed} ORDER BY label")
        ((label_count,),) = database.rows(f"SELECT count(*) FROM {labels}")
        result = database.store(
            f"SELECT position::BIGINT AS position, weight, labels.file_row_number AS label "
            f"FROM {passed} passed JOIN {labels} labels USING (label) ORDER BY position"
        )
        database.disconnect()
        return functools.partial(self._by_shard, result), label_count

    def _by_shard(self, result: Stored) -> Iterator[Candidates]:
        for columns in result.by_shard(self._shards.table.firsts):
            yield Candidates(columns["number"], columns["weight"], columns["label"])
