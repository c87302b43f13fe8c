"""The samples' own metadata as a table: `key`, `cls`, and the members of `json`."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from shardflow.archive.block import Block
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.recent import Room
from shardflow.derived.database import Database, quote_name
from shardflow.derived.matching import READERS, readable_keys
from shardflow.derived.tables import KEY, Mentioned, stage_objects
from shardflow.errors import Failure, SampleError
from shardflow.fields import base
from shardflow.fields.decode import load_json
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.writer.parallel import in_order

log = logging.getLogger("shardflow")

FIELDS = ("cls", "json")
POSITION = "shardflow position"

_MOST_NAMES = 1000
_OWN = ("key", KEY, POSITION)


class Metadata:
    """Reads it, from shards that were opened for no more fields than `FIELDS`."""

    def __init__(self, shards: ShardSet, mentioned: Mentioned, skip_errors: bool) -> None:
        self._shards = shards
        self._fetcher = Fetcher(shards, room=Room(0))
        self._mentioned = mentioned
        self._skip_errors = skip_errors
        self.names = {"key": None}  # of the columns that were seen, mentioned or not
        self.skipped = 0

    def stage(self, database: Database, keys_only: bool) -> str:
        """SQL for its rows, with `POSITION` and the mentioned columns. Keys alone come from the indexes."""
        read = self._keys_of if keys_only else self._rows_of
        shard_count = len(self._shards.table.shards)
        with progress("Reading metadata", shard_count) as advance:

            def rows() -> Iterator[dict[str, Any]]:
                for shard_rows in in_order(read, range(shard_count), READERS, False, None):
                    yield from self._sound(shard_rows)
                    advance(1)

            staged = stage_objects(database, rows(), self._shards.name)
        return f"(SELECT *, {quote_name(KEY)} AS key FROM {staged})"

    def _sound(self, rows: list[dict[str, Any] | Failure]) -> Iterator[dict[str, Any]]:
        for row in rows:
            if not isinstance(row, Failure):
                yield row
            elif not self._skip_errors:
                raise SampleError(f'{row}. With errors="skip" (--errors skip) such samples are left out of the view')
            else:
                self.skipped += 1
                if self.skipped == 1:
                    log.warning("left out, as others like it will be: %s", row)

    def _keys_of(self, shard: int, report: Report) -> list[dict[str, Any] | Failure]:
        index = self._fetcher.index(shard)
        keys = readable_keys(index.keys(0, len(index)).values())
        return [{KEY: key, POSITION: at} for at, key in enumerate(keys, int(self._shards.table.firsts[shard]))]

    def _rows_of(self, shard: int, report: Report) -> list[dict[str, Any] | Failure]:
        positions = itertools.count(int(self._shards.table.firsts[shard]))
        return [
            self._row(block, i, {KEY: key, POSITION: next(positions)})
            for block in self._fetcher.blocks(shard)
            for i, key in enumerate(readable_keys(block.keys))
        ]

    def _row(self, block: Block, i: int, own: dict[str, Any]) -> dict[str, Any] | Failure:
        if i in block.failures:
            return block.failures[i]
        cells: dict[str, Any] = {}
        for field in ("json", "cls"):
            if field in block.columns and (data := block.column(field)[i]) is not None:
                try:
                    value = load_json(data) if field == "json" else {"cls": int(data)}
                except (ValueError, RecursionError) as error:
                    return block.failure(i, field, base.cause(error))
                if isinstance(value, dict):
                    cells |= value
        if len(self.names) < _MOST_NAMES:
            self.names.update(dict.fromkeys(cells))
        return {name: cell for name, cell in cells.items() if self._mentioned(name) and name.lower() not in _OWN} | own
