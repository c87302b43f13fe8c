"""Writing shards sample by sample."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.catalog.tokens.format import refuse_appending
from shardflow.errors import SampleError, ShardflowError
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.classes import class_names
from shardflow.writer.destination import Destination, Journal
from shardflow.writer.encoding import pack_sample
from shardflow.writer.sink import Sink, shard_limits

log = logging.getLogger("shardflow")


def _never_closed(sink: Sink, name: str, pid: int) -> None:
    if os.getpid() == pid:
        log.error("%s: the ShardWriter was never closed, so its last shard and the manifest are missing", name)
        sink.abort()


class ShardWriter:
    """Writes samples to the folder `dest` as plain TAR shards, with their indexes and a manifest.

        with sf.ShardWriter("s3://bucket/train", max_bytes="256MiB") as out:
            out.write({"__key__": "cat/001", "jpg": jpeg_bytes, "cls": 3})

    Bytes are stored as they are, and other values are encoded by the field's extension. It cannot go on after a kill,
    as `write` can. `classes` names the labels, and the other options are those of `write`.
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        max_bytes: int | str | None = None,
        max_samples: int | None = None,
        classes: Sequence[str] | str | os.PathLike[str] | None = None,
        append: bool = False,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        limits = shard_limits(max_bytes, max_samples)
        storage = Storage(storage_options)
        journal = Journal("", classes=None if classes is None else class_names(classes, storage))
        destination = Destination(storage, urls.normalize(dest), journal, append, overwrite)
        if append and destination.before:
            refuse_appending(destination.before.shards, destination.name)
        destination.begin()
        self._sink = Sink(destination, *limits)
        self._open = weakref.finalize(self, _never_closed, self._sink, destination.name, os.getpid())
        self._failed = False

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a `sample`: a dict of `__key__` and fields. One that is refused leaves the writer usable."""
        if not self._open.alive:
            raise ShardflowError("the ShardWriter is closed")
        packed = pack_sample(sample)
        sink = self._sink
        full = sink.is_full(packed)
        if not full and sink.clashes(packed):
            raise SampleError(
                f'the key "{packed.key}" was already written, and readers would take the two samples for one'
            )
        try:
            if full:
                sink.cut()
            sink.add(packed)
        except BaseException:
            self._abort()
            self._failed = True
            raise

    def close(self) -> None:
        """Finish the last shard and write the manifest, as leaving a `with` block does unless it raises."""
        if self._failed:
            raise ShardflowError("an earlier write failed, so the shards are incomplete and no manifest was written")
        if self._open.detach():
            try:
                self._sink.finish()
            except BaseException:
                self._failed = True
                self._sink.abort()
                raise

    def _abort(self) -> None:
        if self._open.detach():
            self._sink.abort()

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind:
            self._abort()
        else:
            self.close()
