"""Storing a view."""

import contextlib
import logging
import os
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from shardflow.catalog import view
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.catalog.recent import Room
from shardflow.catalog.view import Chosen, View
from shardflow.derived.matching import READERS
from shardflow.errors import NotFound, ShardError, ShardflowError
from shardflow.plan import copies
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.storage.store import as_storage_error
from shardflow.writer.parallel import in_order

log = logging.getLogger("shardflow")


class ViewWriter:
    """Writes one view into a folder. The JSON file comes last, so a view is there whole or not at all."""

    def __init__(self, shards: ShardSet, folder: str, made_with: dict[str, Any], overwrite: bool) -> None:
        self._shards = shards
        self._storage = shards.storage
        self._reader = Reader(shards, room=Room(0))
        self._folder = folder
        self._name = urls.redact(folder)
        self._made_with = made_with
        self._drawn = False
        self.columns: dict[str, list[Any]] = {name: [] for name in ("content", "hash", *view.COUNTS)}
        if self._storage.files(folder, view.NAME) is None:
            raise ShardflowError(f"{self._name}: this kind of URL cannot be written to")
        self._before = None if overwrite else self._existing()
        if self._before and self._before.made_with != made_with:
            raise self._occupied()

    def _existing(self) -> View | None:
        try:
            return view.read_view(self._storage, self._folder, self._shards.limits)
        except NotFound:
            return None
        except ShardError:
            raise self._occupied() from None

    def _occupied(self) -> ShardflowError:
        return ShardflowError(
            f"{self._name}: another view is here, which saved states may need; choose another folder, or pass "
            "--overwrite (overwrite=True)"
        )

    def _measure(self, part: tuple[int, tuple[Chosen, int]], report: Report) -> tuple[Chosen, int, int]:
        """Adds the stored bytes of the shard's items."""
        shard, (chosen, items) = part
        if not items:
            return chosen, 0, 0
        index = self._reader.index(shard)
        sizes = index.offsets(chosen.numbers + 1) - index.offsets(chosen.numbers)
        if chosen.weights is None:
            return chosen, items, int(sizes.sum())
        # Python's integers, so that every machine makes the same view.
        weights = chosen.weights.tolist()
        return chosen, items, sum(map(int.__mul__, sizes.tolist(), weights)) * items // sum(weights)

    def _write_records(self, parts: Iterable[tuple[Chosen, int]], file: BinaryIO) -> None:
        contents = self._shards.table.contents
        measured = in_order(self._measure, enumerate(parts), READERS, False, None)
        with contextlib.closing(measured), progress("Writing the view", len(contents)) as advance:
            for content, (chosen, items, size) in zip(contents, measured):
                record = chosen.dumps()
                file.write(record)
                weights = np.array([copies.UNIT]) if chosen.weights is None else chosen.weights
                self._drawn |= bool((weights % copies.UNIT).any())
                row = content, view.record_hash(record), len(chosen), items, size, copies.portions_for(weights)
                for column, value in zip(self.columns.values(), (*row, len(record))):
                    column.append(value)
                advance(1)

    def _check(self) -> None:
        columns = self.columns
        if sum(columns["samples"]) and not sum(columns["items"]):
            raise ShardflowError(f"{self._shards.name}: the weights add up to less than one sample; scale them up")
        if not sum(columns["items"]):
            raise ShardflowError(f"{self._shards.name}: no sample is chosen, so no view is written")
        if unseen := sum(samples for samples, items in zip(columns["samples"], columns["items"]) if not items):
            log.warning(
                "chosen samples that will never be read, since their shard's weights add up to less than one: %s. "
                "Scale the weights up",
                f"{unseen:,}",
            )
        # The same view again, or the same with appended shards, takes nothing away from a saved state.
        if before := self._before:
            count = len(before.hashes)
            if (before.contents, before.hashes) != (columns["content"][:count], columns["hash"][:count]):
                raise self._occupied()

    def write(self, parts: Iterable[tuple[Chosen, int]]) -> None:
        """Takes each shard's chosen samples, and its number of items."""
        storage = self._storage
        path = storage.staging_path(urls.join(self._folder, view.NAME))
        try:
            with as_storage_error(self._name), open(path, "wb") as file:
                self._write_records(parts, file)
            self._check()
            records = view.records_name(self.columns["hash"])
            storage.publish(path, urls.join(self._folder, records))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        content = view.dumps(self._shards.table.identity(), self._made_with, self._drawn, self.columns)
        storage.write(urls.join(self._folder, view.NAME), content)
        # A view that was only extended keeps its old records, which a running job still reads.
        if not self._before:
            for name in storage.files(self._folder) or ():
                if name.endswith(view.SUFFIX) and name != records:
                    storage.delete(urls.join(self._folder, name))
