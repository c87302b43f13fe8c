"""Writing a whole source as shards."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

from shardflow.catalog.manifest import Entry
from shardflow.catalog.tokens.format import refuse_appending
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.classes import class_names
from shardflow.writer.destination import Destination, Part, check_part
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import add_function
from shardflow.writer.job import Product, Run, carry_out
from shardflow.writer.parallel import in_order
from shardflow.writer.preparing import Prepare
from shardflow.writer.sink import Sink, shard_limits
from shardflow.writer.sources.base import Context, Item
from shardflow.writer.sources.formats import open_source


class Written(NamedTuple):
    """What `write` made.

    Attributes:
        samples: Those written.
        shards: Their shards.
        bytes: The size of those.
        skipped: The rows, files and samples that were left out.
        already_done: The folder held this job before the call. The counts are then the folder's.
    """

    samples: int
    shards: int
    bytes: int
    skipped: int
    already_done: bool = False


def write(
    source: Any,
    dest: str | os.PathLike[str],
    fn: Callable[[Any], Any] | None = None,
    *,
    format: str | None = None,
    max_bytes: int | str | None = None,
    max_samples: int | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    max_side: int | None = None,
    quality: int | None = None,
    errors: str = "raise",
    workers: int = 0,
    executor: Executor | None = None,
    part: Part | None = None,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    storage_options: dict[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> Written:
    """Write `source` to the folder `dest` as shards, with their indexes and a manifest.

    After a kill, the same call goes on from the finished shards.

    Args:
        source: A path or URL (a folder, table, LMDB, HDF5 file or TARs), a map-style dataset, or any iterable.
        dest: A path or URL.
        fn: Turns each item into a sample, a list of samples, or None to leave it out.
        format: "folder", "csv", "tsv", "jsonl", "parquet", "lmdb", "hdf5" or "tar", where the files do not tell.
        max_bytes: Where a shard ends. With no `max_samples` either, at 256 MiB.
        max_samples: The most samples in a shard.
        shuffle: Whether to shuffle all samples first. By default only those of a folder.
        seed: Decides that shuffle.
        max_side: Shrink larger images to this, keeping their format and EXIF. Smaller ones keep their bytes.
        quality: For the images that are shrunk.
        errors: "skip" lists bad rows, files and samples, and goes on.
        workers: The processes that read and encode. With an `executor`, the tasks that it runs at once.
        executor: Any `concurrent.futures.Executor`, in the place of those processes.
        part: `(i, n)` writes the i-th of n parts, from 0. `shardflow merge` joins them.
        append: Add to the shards in `dest`. Without this or `overwrite`, a folder with other shards is refused.
        overwrite: Replace them.
        dry_run: Print what the source is taken for and its first sample, and write nothing.
        storage_options: For the fsspec file system.
        limits: The sizes past which input is refused.
        **options: Those of the source's format, such as `labels`, `classes`, `split` and `fields`. The manual's page on
            what `write` reads lists them.
    """
    sizes = shard_limits(max_bytes, max_samples)
    storage = Storage(storage_options)
    url = urls.normalize(dest)
    if quality is not None and (max_side is None or not 1 <= quality <= 100):
        raise ValueError("quality runs from 1 to 100, and applies only with max_side")
    skip_errors = one_of(errors, "errors", ("raise", "skip")) == "skip"
    if options.get("classes") is not None and not isinstance(options["classes"], (list, tuple)):
        options["classes"] = class_names(options["classes"], storage)
    reader = open_source(source, format, Context(storage, limits, url, check_part(part), append, bool(fn)), options)
    shuffle = reader.shuffled if shuffle is None else shuffle
    run = Run(storage, url, part, append, overwrite, shuffle, seed, dry_run)
    prepare = Prepare(
        reader.load,
        fn,
        max_side if max_side is None else check_int(max_side, "max_side"),
        quality or 90,
        skip_errors,
        limits,
    )
    job = Fingerprint()
    job.add((type(reader).__name__, sorted(options.items()), sizes, shuffle, seed, max_side, quality, part and part[1]))
    add_function(job, fn, with_values=not part)  # each part's fn may be bound to its own device or scratch folder
    product = _Samples(prepare, sizes, workers, bool(fn or max_side) or reader.heavy, executor)
    shards, skipped, already_done = carry_out(reader, product, job, run)
    samples = sum(entry["samples"] for entry in shards)
    return Written(samples, len(shards), sum(entry["size"] for entry in shards), skipped, already_done)


class _Samples(Product):
    """Samples of fields."""

    def __init__(
        self,
        prepare: Prepare,
        sizes: tuple[int | None, int | None],
        workers: int,
        heavy: bool,
        executor: Executor | None,
    ) -> None:
        self.prepare = prepare
        self.has_function = bool(prepare.fn)
        self._sizes = sizes
        self._workers = workers
        self._heavy = heavy
        self._executor = executor

    def unasked_preview(self) -> Prepare:
        return replace(self.prepare, fn=None)

    def check(self, entries: list[Entry], name: str) -> None:
        refuse_appending(entries, name)

    def sink(self, destination: Destination) -> Sink:
        return Sink(destination, *self._sizes)

    def results(self, chunks: Iterator[list[Item]]) -> Any:
        return in_order(self.prepare, chunks, self._workers, self._heavy, self._executor)
