"""Matching listed keys to a data set's samples, and saying what did not match."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.recent import Room
from shardflow.derived.database import Database, Stored, arrow
from shardflow.errors import ShardflowError
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.writer.parallel import in_order

log = logging.getLogger("shardflow")

READERS = 8  # threads, since indexes may be remote


class Matches(NamedTuple):
    """How one table or list of keys met the samples."""

    matched: int  # samples whose key is listed
    missing: int  # samples whose key is not
    unused: int  # listed keys that no sample has
    twice: int  # keys that are listed more than once

    def __str__(self) -> str:
        return (
            f"samples matched: {self.matched:,}; missing from it: {self.missing:,}; "
            f"keys that match no sample: {self.unused:,}; keys that came twice: {self.twice:,}"
        )


class Matched(NamedTuple):
    """`pairs` has each sample's `position`, and as `row` the first usable row with its key, or NULL."""

    pairs: Stored
    counts: Matches
    first_missing: str | None


def _plain(key: str) -> str:
    """SQL for a key without the spaces of a typed table, or the "./" that tar puts first."""
    return f"CASE WHEN starts_with(trim({key}), './') THEN trim({key})[3:] ELSE trim({key}) END"


def readable_keys(keys: Sequence[str]) -> list[str]:
    """File names need not be UTF-8, but DuckDB's text must."""
    text = "\0".join(keys).encode(errors="surrogateescape").decode(errors="backslashreplace")
    return text.split("\0") if keys else []


class Matcher:
    """Holds the keys of some shards, or of their view's samples."""

    def __init__(self, database: Database, shards: ShardSet, numbers: Sequence[int], digits: int | None) -> None:
        self._database = database
        self._shards = shards
        self._digits = digits
        schema = arrow().schema([("position", arrow().int64()), ("key", arrow().string())])
        self._keys = database.store_batches(schema, self._read_keys(numbers))

    def _read_keys(self, numbers: Sequence[int]) -> Iterator[list[Any]]:
        fetcher = Fetcher(self._shards, room=Room(0))

        def read(shard: int, report: Report) -> list[Any]:
            index = fetcher.index(shard)
            samples = fetcher.chosen(shard).numbers if self._shards.view else np.arange(len(index))
            keys = arrow().array(readable_keys(index.keys(0, len(index)).values()), arrow().string())
            return [self._shards.table.firsts[shard] + samples.astype(np.int64), keys]

        with progress("Reading keys", len(numbers)) as advance:
            for columns in in_order(read, numbers, READERS, False, None):
                advance(1)
                yield columns

    def _listed_key(self) -> str:
        key = _plain("key")
        if not self._digits:
            return key
        return f"CASE WHEN length({key}) < {self._digits} THEN lpad({key}, {self._digits}, '0') ELSE {key} END"

    def match(self, listing: Stored, name: str, usable: str = "true") -> Matched:
        """`listing` has a `key`, as text. `usable` is SQL that tells which of its rows count."""
        database = self._database
        pairs = database.store(
            f"""
            WITH listed AS (
                SELECT {self._listed_key()} AS key, count(*) AS times, min(file_row_number) AS first_row,
                    min(file_row_number) FILTER ({usable}) AS row
                FROM {listing} GROUP BY 1
            ), samples AS (SELECT position, {_plain("key")} AS key FROM {self._keys})
            SELECT position, row, first_row, times,
                CASE WHEN position IS NULL OR times IS DISTINCT FROM 1 THEN coalesce(samples.key, listed.key) END AS key
            FROM samples FULL JOIN listed ON samples.key = listed.key
            """
        )
        ((matched, missing, unused, keys, twice, first_missing, an_unused, a_twice),) = database.rows(
            f"""
            SELECT count(*) FILTER (position IS NOT NULL AND times IS NOT NULL), count(*) FILTER (times IS NULL),
                count(*) FILTER (position IS NULL), count(DISTINCT first_row),
                count(DISTINCT first_row) FILTER (times > 1), arg_min(key, position) FILTER (times IS NULL),
                arg_min(key, first_row) FILTER (position IS NULL), min(key) FILTER (times > 1)
            FROM {pairs}
            """
        )
        if missing and unused:
            self._refuse_lost_zeros(pairs, name)
            if not matched:
                raise ShardflowError(
                    f"{name}: none of its keys is a sample's. It has keys such as {an_unused!r}, and "
                    f"{self._shards.name} such as {first_missing!r}"
                )
        if unused and not self._shards.view:
            log.warning("%s: keys that match no sample: %s, such as %r", name, f"{unused:,}", an_unused)
        if twice:
            row = "row" if usable == "true" else "row that passes"
            log.warning(
                "%s: keys that came twice: %s, such as %r; the first %s counts", name, f"{twice:,}", a_twice, row
            )
        if shared := matched - (keys - unused):
            log.warning(
                "%s: keys do not tell its samples apart: %s have the key of an earlier one, and are treated like it",
                self._shards.name,
                f"{shared:,}",
            )
        return Matched(pairs, Matches(matched, missing, unused, twice), first_missing)

    def _refuse_lost_zeros(self, pairs: Stored, name: str) -> None:
        """Numbers with all their digits still match, so this mistake can hide among matches."""
        alike = self._database.rows(
            f"""
            SELECT listed.key, samples.key
            FROM (SELECT key FROM {pairs} WHERE position IS NULL AND regexp_full_match(key, '0|[1-9][0-9]*')) listed
            JOIN (SELECT key FROM {pairs} WHERE times IS NULL AND regexp_full_match(key, '0[0-9]+')) samples
            ON ltrim(samples.key, '0') = ltrim(listed.key, '0') ORDER BY 2 DESC LIMIT 1
            """
        )
        for listed, stored in alike:
            raise ShardflowError(
                f"{name}: its key {listed} does not match the sample {stored!r} of {self._shards.name}, since it "
                f"lacks the leading zeros; digits={len(stored)} (--digits) adds them"
            )
