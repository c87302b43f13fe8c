"""Writing a whole source as shards: in parallel, the same every time, and going on after a kill."""

import contextlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from shardflow.archive.pack import Packed
from shardflow.errors import ShardflowError, printable
from shardflow.limits import DEFAULT_LIMITS, Limits, MiB, check_int, one_of
from shardflow.plan import hashing
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.classes import class_names
from shardflow.writer.destination import SKIPPED, Destination, Journal, Part, check_part
from shardflow.writer.encoding import rekey
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import add_function
from shardflow.writer.parallel import in_order
from shardflow.writer.preparing import Prepare
from shardflow.writer.preview import preview
from shardflow.writer.sink import Sink, shard_limits
from shardflow.writer.sources.base import Context, Item, Skip, Source
from shardflow.writer.sources.formats import open_source
from shardflow.writer.spill import Shuffled

log = logging.getLogger("shardflow")

_CHUNK_BYTES, _CHUNK_ITEMS = 4 * MiB, 512
_SHOWN = 20
_TOO_LITTLE = "shardflow 0.1 recorded too little of the items or of fn to compare them"


class Written(NamedTuple):
    """What `write` made. After a rerun of a finished job, `already_done` is set and the counts are the folder's."""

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

    `source` is a path or URL (a folder, table, LMDB, HDF5 file or TARs), a map-style dataset, or any iterable.
    `fn` turns each item into a sample, a list of samples, or None to leave it out. `options` belong to the source's
    format; docs/sources.md lists them. After a kill, the same call goes on from the finished shards.
    `dry_run` prints what the source is taken for and its first sample, and writes nothing.
    """
    sizes, storage, url = shard_limits(max_bytes, max_samples), Storage(storage_options), urls.normalize(dest)
    if quality is not None and (max_side is None or not 1 <= quality <= 100):
        raise ValueError("quality runs from 1 to 100, and applies only with max_side")
    skip_errors = one_of(errors, "errors", ("raise", "skip")) == "skip"
    if options.get("classes") is not None and not isinstance(options["classes"], (list, tuple)):
        options["classes"] = class_names(options["classes"], storage)
    reader = open_source(source, format, Context(storage, limits, url, check_part(part), append, bool(fn)), options)
    shuffle = reader.shuffled if shuffle is None else shuffle
    if seed and not shuffle:
        raise ValueError("seed applies only with shuffle")
    prepare = Prepare(
        reader.load,
        fn,
        max_side if max_side is None else check_int(max_side, "max_side"),
        quality or 90,
        skip_errors,
        limits,
    )
    if dry_run or overwrite:
        reader.look_further()
    if dry_run:
        print(*map(printable, preview(reader, reader.numbered(), prepare, strict=True)[0]), sep="\n")
        return Written(0, 0, 0, 0)

    job = Fingerprint()
    job.add((type(reader).__name__, sorted(options.items()), sizes, shuffle, seed, max_side, quality, part and part[1]))
    add_function(job, fn, with_values=not part)  # each part's fn may be bound to its own device or scratch folder
    reader.describe(job)
    former_job = job.hexdigest()
    if departures := reader.departures():
        job.add(departures)
    journal = Journal(job.hexdigest(), part, reader.classes)
    destination = Destination(storage, url, journal, append, overwrite)
    if records := destination.finished(job.hexdigest()) or destination.finished(job.outline()):
        written = _already_done(destination, reader, records)
        _voice_doubt(destination.name, job, reader, records, append)
        if append and fn:
            log.warning(
                "%s: nothing is appended, since these items were written with this fn before. If fn now reads other "
                "data through a global or an object's state, name that data in the items",
                destination.name,
            )
        return written
    if departures and destination.finished(former_job):  # appending would repeat its samples
        log.warning(
            "%s: shardflow 0.1 wrote this source here, and misread some of it; overwrite=True writes it anew",
            destination.name,
        )
        return _already_done(destination, reader, [])
    items = reader.part(*part, spread=shuffle) if part else reader.numbered()
    if reader.reading:  # also so that a refusal comes before anything is overwritten
        lines, items = preview(reader, items, replace(prepare, fn=None), strict=False)
        for line in lines:
            log.info("%s", line)
    destination.begin(job.outline())
    content = reader.content
    if destination.journal.job != job.hexdigest():
        content = reader.outline
        log.warning("%s: going on, though %s", destination.name, _TOO_LITTLE)
    elif job.opaque and destination.journal.shards:
        log.warning("%s: going on, though %s", destination.name, _cannot_compare(job.opaque))
    if not destination.journal.done:
        sink = Sink(destination, *sizes)
        try:
            with contextlib.ExitStack() as stack:
                key = hashing.key("write", seed) if shuffle else None
                items, count = _ordered(reader, items, destination.journal, key, stack)
                left_out = () if part and part[0] else reader.left_out
                heavy = bool(fn or max_side) or reader.heavy
                _Job(content, destination, sink, left_out).run(
                    items, count, lambda chunks: in_order(prepare, chunks, workers, heavy, executor)
                )
        except BaseException:
            sink.abort()
            raise
    journal = destination.journal
    if journal.skipped:
        log.warning("%s skipped, all listed in %s/*%s", f"{journal.skipped:,}", destination.name, SKIPPED)
    return _summary(journal.shards, journal.skipped)


def _summary(shards: list[Any], skipped: int, already_done: bool = False) -> Written:
    return Written(
        sum(e["samples"] for e in shards), len(shards), sum(e["size"] for e in shards), skipped, already_done
    )


def _already_done(destination: Destination, reader: Source, records: list[str]) -> Written:
    assert destination.before
    if reader.content():  # only its items can tell whether it is the same
        deque(reader.items(), maxlen=0)
        if {reader.content(), reader.outline()}.isdisjoint(_contents(records)):
            raise ShardflowError(
                f"{destination.name}: it holds other data that starts alike; choose another folder, or overwrite"
            )
    return _summary(destination.before.shards, 0, already_done=True)


def _contents(records: list[str]) -> set[str]:
    return {record.partition(":")[2] for record in records}


def _cannot_compare(kinds: set[str]) -> str:
    return f"items that hold a {min(kinds)} cannot be compared with those written before"


def _voice_doubt(name: str, job: Fingerprint, reader: Source, records: list[str], append: bool) -> None:
    """Where a finished write only looks like this one, appending would either lose samples or repeat them."""
    opaque = job.opaque | reader.opaque()
    items_unseen = reader.content() not in _contents(records)
    if opaque:
        doubt = _cannot_compare(opaque)
    elif items_unseen or not records[0].startswith(job.hexdigest()):
        doubt = _TOO_LITTLE
    else:
        return
    # Where only inner code of fn went unseen, the items are known to be in the folder.
    if append and (opaque or items_unseen or job.outline_misses_values):
        raise ShardflowError(
            f"{name}: cannot tell whether this data is there already, since {doubt}. If it is, leave out append; "
            "if not, add it with sf.ShardWriter(append=True), or write it to another folder"
        )
    log.warning("%s: taken as already written, though %s; overwrite=True writes it anew", name, doubt)


def _ordered(
    reader: Source, items: Iterator[Item], journal: Journal, key: int | None, stack: contextlib.ExitStack
) -> tuple[Iterator[Item], int | None]:
    """This part's items in their final order, from where the journal stands, and how many there are in all."""
    count = None if journal.part else reader.count
    if key is None:
        deque(itertools.islice(items, journal.position), maxlen=0)
    else:
        shuffled = Shuffled(items, key, stack, show=True)
        items, count = shuffled.read_from(journal.position), shuffled.count
    if journal.shards and journal.content not in (reader.content(), reader.outline()):
        raise ShardflowError("the items differ from those of the unfinished write; choose another folder, or overwrite")
    return items, count


class _Job:
    """Feeds items to the workers and their results to the sink, noting at each cut where to go on from."""

    def __init__(
        self, content: Callable[[], str], destination: Destination, sink: Sink, left_out: Sequence[Skip]
    ) -> None:
        self._left_out = left_out
        self._content = content
        self._destination = destination
        self._sink = sink
        self._contents: deque[str] = deque()  # the source's running hash before each item in flight
        self._chunk = 1
        self._notes = 0

    def _chunks(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        chunk: list[Item] = []
        self._contents.append(self._content())
        for item in items:
            self._contents.append(self._content())
            chunk.append(item)
            if len(chunk) >= self._chunk:
                yield chunk
                chunk = []
        if chunk:
            yield chunk

    def run(self, items: Iterator[Item], count: int | None, prepare: Callable[[Iterator[list[Item]]], Any]) -> None:
        journal, sink = self._destination.journal, self._sink
        position, first_child, written = journal.position, journal.child, bool(journal.shards)
        with contextlib.closing(prepare(self._chunks(items))) as results, progress("Writing", count) as advance:
            advance(position)
            for result in results:
                size = 1
                for outputs in result:
                    content = self._contents.popleft()
                    for child, output in enumerate(outputs[first_child:], first_child):
                        if isinstance(output, Skip):
                            self._skip(output)
                            continue
                        if sink.is_full(output):
                            sink.cut(position=position, child=child, content=content)
                        sink.add(self._distinct(output))
                        size, written = size + len(output.data), True
                    position, first_child = position + 1, 0
                self._chunk = max(1, min(2 * len(result), _CHUNK_ITEMS, _CHUNK_BYTES * len(result) // size))
                advance(len(result))
        if not written and not journal.part:
            raise ShardflowError("the source holds no samples" + (", apart from those skipped" if sink.skipped else ""))
        for skip in self._left_out:
            self._skip(skip)
        sink.finish(position=position, child=0, content=self._content())

    def _skip(self, skip: Skip) -> None:
        self._note("skipped %s: %s", *skip)
        self._sink.skipped.append(_json_line(skip))

    def _distinct(self, packed: Packed) -> Packed:
        key, numbers = packed.key, itertools.count(2)
        while self._sink.clashes(packed):
            packed = rekey(packed, f"{key}~{next(numbers)}")
        if packed.key != key:
            self._note('the key "%s" repeats, so one sample is stored as "%s"', key, packed.key)
        return packed

    def _note(self, message: str, *values: str) -> None:
        self._notes += 1
        if self._notes <= _SHOWN:
            log.warning(message, *values)


def _json_line(skip: Skip) -> bytes:
    return (
        orjson.dumps({name: text.encode(errors="backslashreplace").decode() for name, text in skip._asdict().items()})
        + b"\n"
    )
