"""Cutting packed samples into shards, each of which gets its name only when it is whole."""

import contextlib
import os
import pathlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from shardflow.archive.index import SUFFIX, IndexBuilder
from shardflow.archive.pack import END, Packed
from shardflow.catalog.manifest import Entry, make_entry
from shardflow.limits import MiB, check_int, parse_size
from shardflow.storage import urls
from shardflow.storage.store import as_storage_error
from shardflow.writer.destination import SKIPPED, Destination


def shard_limits(max_bytes: int | str | None, max_samples: int | None) -> tuple[int | None, int | None]:
    if max_bytes is None and max_samples is None:
        max_bytes = 256 * MiB
    return (
        None if max_bytes is None else parse_size(max_bytes, "max_bytes"),
        None if max_samples is None else check_int(max_samples, "max_samples"),
    )


class Sink:
    """The open shard of one write."""

    def __init__(self, destination: Destination, max_bytes: int | None, max_samples: int | None) -> None:
        self._destination = destination
        self._max_bytes = max_bytes or 2**62
        self._max_samples = max_samples
        self._number = len(destination.journal.shards)
        self._uploader = ThreadPoolExecutor(1, "shardflow-upload")
        self._upload: Future[None] | None = None
        self._file: BinaryIO | None = None
        self._reset()

    def _reset(self) -> None:
        self._index = IndexBuilder()
        self._size = 0
        self._last = ""
        self._seen: dict[str, tuple[str, ...]] = {}
        self.skipped: list[bytes] = []  # JSON lines, stored beside the shard

    def _url(self) -> str:
        return urls.join(self._destination.url, self._destination.shard_name(self._number))

    def is_full(self, packed: Packed) -> bool:
        """Whether the sample belongs in the next shard. One larger than `max_bytes` gets a shard of its own."""
        if len(self._index) == self._max_samples:
            return True
        return self._size > 0 and self._size + len(packed.data) + len(END) > self._max_bytes

    def clashes(self, packed: Packed) -> bool:
        """Whether a reader would take the sample for a part of an earlier one."""
        earlier = self._seen.get(packed.key)
        return earlier is not None and (packed.key == self._last or set(earlier).isdisjoint(packed.fields))

    def add(self, packed: Packed) -> None:
        try:
            if not self._file:
                self._file = open(self._destination.storage.staging_path(self._url()), "wb", buffering=MiB)  # noqa: SIM115
            self._file.write(packed.data)
        except OSError:
            with as_storage_error(self._destination.name):
                raise
        self._index.add(packed, self._size)
        self._size += len(packed.data)
        self._seen[packed.key] = packed.fields
        self._last = packed.key

    def cut(self, **progress: Any) -> None:
        """Finish the open shard, and then note `progress` in the journal. The upload runs beside the next shard."""
        self._wait()
        path = None
        entry = None
        if self._file:
            with as_storage_error(self._destination.name), self._file:
                self._file.write(END)
            path = self._file.name
            self._file = None
        size = self._size + len(END)
        index = self._index.finish(size)
        name = self._destination.shard_name(self._number)
        if path:
            entry = self._noted(make_entry(name, len(self._index), size, index))
        self._upload = self._uploader.submit(self._publish, path, self._url(), index, entry, self.skipped, progress)
        self._number += 1
        self._reset()

    def _noted(self, entry: Entry) -> Entry:
        """With whatever else the manifest says of the open shard."""
        return entry

    def _publish(
        self,
        path: str | None,
        url: str,
        index: bytes,
        entry: Entry | None,
        skipped: list[bytes],
        progress: dict[str, Any],
    ) -> None:
        storage = self._destination.storage
        journal = self._destination.journal
        claim = self._destination.claim
        if path and entry:
            try:
                with claim.held():
                    storage.publish(path, url)
            finally:
                pathlib.Path(path).unlink(missing_ok=True)
            with claim.held():
                storage.write(url + SUFFIX, index)
            journal.shards.append(entry)
        if skipped:
            with claim.held():
                storage.write(url + SKIPPED, b"".join(skipped))
        vars(journal).update(progress, skipped=journal.skipped + len(skipped))
        if entry:
            self._destination.save()

    def _wait(self) -> None:
        if self._upload:
            self._upload.result()

    def finish(self, **progress: Any) -> None:
        self.cut(**progress)
        self._wait()
        self._uploader.shutdown()
        self._destination.finish()

    def abort(self) -> None:
        """Drop the open shard. The finished ones stay, and no manifest is written."""
        if self._file:
            with contextlib.suppress(OSError):
                os.unlink(self._file.name)
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None
        self._uploader.shutdown()
        if not (self._upload and self._upload.exception()):  # otherwise storage is failing, and would only stall us
            self._destination.abandon()
