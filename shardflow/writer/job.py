"""Carrying out a write: in parallel, the same every time, and going on after a kill."""

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from shardflow.archive.pack import Packed
from shardflow.catalog.manifest import Entry
from shardflow.errors import ShardflowError, printable
from shardflow.limits import MiB
from shardflow.plan import hashing
from shardflow.progress import progress
from shardflow.storage.store import Storage
from shardflow.writer.destination import SKIPPED, Destination, Journal, Part
from shardflow.writer.encoding import rekey
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.preview import preview
from shardflow.writer.sink import Sink
from shardflow.writer.sources.base import Item, Skip, Source
from shardflow.writer.spill import Shuffled

log = logging.getLogger("shardflow")

_CHUNK_BYTES = 4 * MiB
_CHUNK_ITEMS = 512
_SHOWN = 20
_TOO_LITTLE = "shardflow 0.1 recorded too little of the items or of fn to compare them"


@dataclass(frozen=True)
class Run:
    """The options of any write."""

    storage: Storage
    url: str
    part: Part | None
    append: bool
    overwrite: bool
    shuffle: bool
    seed: int
    dry_run: bool

    def __post_init__(self) -> None:
        if self.seed and not self.shuffle:
            raise ValueError("seed applies only with shuffle")


class Product:
    """What a write makes of its items. Each output has a `key` and its `data`."""

    prepare: Any  # a dataclass with `skip_errors`, which gives the outputs and Skips for each of some items
    has_function = False  # of the user's

    def unasked_preview(self) -> Any:
        """What prepares the first item for the line that every write prints, if anything may."""
        return self.prepare

    def check(self, entries: list[Entry], name: str) -> None:
        """Refuse to append to these shards."""
        raise NotImplementedError

    def sink(self, destination: Destination) -> Sink:
        raise NotImplementedError

    def results(self, chunks: Iterator[list[Item]]) -> Any:
        """A generator of what `prepare` gives for each."""
        raise NotImplementedError


class Outcome(NamedTuple):
    """The shards that a write made, or if it was `already_done`, those in the folder."""

    shards: list[Entry]
    skipped: int
    already_done: bool = False


def carry_out(reader: Source, product: Product, job: Fingerprint, run: Run) -> Outcome:
    """`job` has all that the shards depend on besides the source."""
    if run.dry_run or run.overwrite:
        reader.look_further(product.prepare.skip_errors)
    if run.dry_run:
        print(*map(printable, preview(reader, reader.numbered(), product.prepare, strict=True)[0]), sep="\n")
        return Outcome([], 0)
    reader.describe(job)
    former_job = job.hexdigest()
    if departures := reader.departures():
        job.add(departures)
    destination = Destination(
        run.storage, run.url, Journal(job.hexdigest(), run.part, reader.classes), run.append, run.overwrite
    )
    if outcome := _done_before(destination, reader, product, job, former_job, run):
        return outcome
    if run.append and destination.before:
        product.check(destination.before.shards, destination.name)
    items = reader.part(*run.part, spread=run.shuffle) if run.part else reader.numbered()
    if reader.reading:  # also so that a refusal comes before anything is overwritten
        lines, items = preview(reader, items, product.unasked_preview(), strict=False)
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
        sink = product.sink(destination)
        try:
            with contextlib.ExitStack() as stack:
                key = hashing.key("write", run.seed) if run.shuffle else None
                items, count = _ordered(reader, items, destination.journal, key, stack)
                left_out = () if run.part and run.part[0] else reader.left_out
                _Job(content, destination, sink, left_out).run(items, count, product.results)
        except BaseException:
            sink.abort()
            raise
    journal = destination.journal
    if journal.skipped:
        log.warning("%s skipped, all listed in %s/*%s", f"{journal.skipped:,}", destination.name, SKIPPED)
    return Outcome(journal.shards, journal.skipped)


def _done_before(
    destination: Destination, reader: Source, product: Product, job: Fingerprint, former_job: str, run: Run
) -> Outcome | None:
    """`former_job` is what version 0.1 called this one."""
    if records := destination.finished(job.hexdigest()) or destination.finished(job.outline()):
        outcome = _already_done(destination, reader, records)
        _voice_doubt(destination.name, job, reader, records, run.append)
        if run.append and product.has_function:
            log.warning(
                "%s: nothing is appended, since these items were written with this fn before. If fn now reads other "
                "data through a global or an object's state, name that data in the items",
                destination.name,
            )
        return outcome
    if destination.finished(former_job):  # appending would repeat its samples
        log.warning(
            "%s: shardflow 0.1 wrote this source here, and misread some of it; overwrite=True writes it anew",
            destination.name,
        )
        return _already_done(destination, reader, [])
    return None


def _already_done(destination: Destination, reader: Source, records: list[str]) -> Outcome:
    assert destination.before
    if reader.content():  # only its items can tell whether it is the same
        deque(reader.items(), maxlen=0)
        if {reader.content(), reader.outline()}.isdisjoint(_contents(records)):
            raise ShardflowError(
                f"{destination.name}: it holds other data that starts alike; choose another folder, or overwrite"
            )
    return Outcome(destination.before.shards, 0, already_done=True)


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
        items = shuffled.read_from(journal.position)
        count = shuffled.count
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
        journal = self._destination.journal
        sink = self._sink
        position = journal.position
        first_child = journal.child
        written = bool(journal.shards)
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
                        size += len(output.data)
                        written = True
                    position += 1
                    first_child = 0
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
        key = packed.key
        numbers = itertools.count(2)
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
