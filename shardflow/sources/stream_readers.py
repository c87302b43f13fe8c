"""Reading streamed shards as blocks, several shards at once, and no further ahead than there is room for."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from shardflow.archive.block import Block, from_samples
from shardflow.archive.grouping import Sample, group
from shardflow.archive.tar import ANNOUNCED, Member, Readable, walk
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.errors import Cancelled
from shardflow.execute.resources import Resources
from shardflow.graph.memory import Account
from shardflow.limits import Limits
from shardflow.pools.threads import Threads
from shardflow.storage import urls
from shardflow.storage.backend import wait


class StreamBlock(NamedTuple):
    """A block, and where it lies in its shard."""

    block: Block
    shard: int
    start: int
    stop: int


class _Pacing(NamedTuple):
    """How a strand's reading is held back. Both functions take a number of bytes, and may wait."""

    before_read: Callable[[int], None]
    read_large: Callable[[int, Callable[[], Member]], Member]


class _PacedStream:
    """Asks before each read."""

    def __init__(self, stream: Readable, pacing: _Pacing) -> None:
        self._stream = stream
        self._pacing = pacing

    def read(self, count: int) -> bytes:
        self._pacing.before_read(count)
        return self._stream.read(count)


def _paced_members(stream: Readable, name: str, limits: Limits, offset: int, pacing: _Pacing) -> Iterator[Member]:
    members = walk(_PacedStream(stream, pacing), name, limits, offset, announce=True)
    for member in members:
        yield member
        if member[4] is ANNOUNCED:
            yield pacing.read_large(member[2] - member[1], members.__next__)


def read_blocks(
    reader: Reader, shards: ShardSet, shard: int, offset: int, block_bytes: int, pacing: _Pacing | None = None
) -> Generator[StreamBlock, None, None]:
    """Blocks end at places that follow from the data alone, so a resumed read cuts the same ones."""
    name = urls.redact(shards.table.shards[shard].url)
    samples: list[Sample] = []

    def cut() -> StreamBlock:
        nonlocal offset
        found = StreamBlock(from_samples(name, samples, shards.keep), shard, offset, samples[-1].end + 511 & ~511)
        offset = found.stop
        samples[-1].fields.clear()  # the generators that made it still refer to it
        samples.clear()
        return found

    with reader.open(shard, offset) as stream:
        if pacing:
            members = _paced_members(stream, name, shards.limits, offset, pacing)
        else:
            members = walk(stream, name, shards.limits, offset, announce=True)
        for sample in group(members, name, shards.limits):
            samples.append(sample)
            if sample.end - offset >= block_bytes:
                yield cut()
    if samples:
        yield cut()


class _Strand:
    """The blocks of some shards, read one after the other. None marks a shard's end."""

    def __init__(self, account: Account) -> None:
        self.queue: deque[StreamBlock | BaseException | None] = deque()
        self.account = account
        self.queued = 0  # bytes in the queue
        self.unfinished = 0  # bytes read that are in no block yet
        self.awaited = False
        self.changed = threading.Condition()


class StreamReaders:
    """Owns a thread for each strand. One that is past its room reads only while its next block is waited for."""

    def __init__(
        self, shards: ShardSet, resources: Resources, strands: list[tuple[list[int], int]], block_bytes: int, room: int
    ) -> None:
        """Each of `strands` is the shards to read, and the offset in the first. They divide `room`."""
        self._shards = shards
        self._resources = resources
        self._block_bytes = block_bytes
        self._room = room // len(strands)
        self._stop = threading.Event()
        self._reader = Reader(shards, self._stop, resources.meter.counts)
        self._strands = [_Strand(Account(resources.ledger)) for _ in strands]
        # malloc keeps what a thread has freed for that thread, so files that do not fit are all read by one.
        self._oversized = Threads(1, lambda _, read, task: read(), "stream-oversized")
        self._threads = Threads(len(strands), lambda _, job, task: self._read(*job), "stream")
        for strand, (numbers, offset) in zip(self._strands, strands):
            self._threads.submit((strand, numbers, offset))

    def _read(self, strand: _Strand, shards: list[int], offset: int) -> None:
        pacing = _Pacing(functools.partial(self._before_read, strand), functools.partial(self._read_large, strand))
        try:
            for shard in shards:
                blocks = read_blocks(self._reader, self._shards, shard, offset, self._block_bytes, pacing)
                with contextlib.closing(blocks):
                    for found in blocks:
                        self._add(strand, found)
                        del found  # or it would live on while this thread waits for room
                self._add(strand, None)
                offset = 0
        except BaseException as error:
            self._add(strand, error)

    def _wait_for_turn(self, strand: _Strand, size: int) -> bool:
        """Until that many more bytes fit, or are needed now. Gives whether they fit."""

        def fits() -> bool:
            return strand.queued + strand.unfinished + size <= self._room

        with strand.changed:
            strand.changed.wait_for(lambda: fits() or (strand.awaited and not strand.queue) or self._stop.is_set())
            if self._stop.is_set():
                raise Cancelled
            return fits()

    def _before_read(self, strand: _Strand, size: int) -> None:
        self._wait_for_turn(strand, size)
        with strand.changed:
            strand.unfinished += size
            strand.account.set(strand.queued + strand.unfinished)

    def _read_large(self, strand: _Strand, size: int, read: Callable[[], Member]) -> Member:
        if self._wait_for_turn(strand, 2 * size):  # it is there twice while it is read
            return read()
        return wait(self._oversized.submit(read), self._stop)

    def _add(self, strand: _Strand, entry: StreamBlock | BaseException | None) -> None:
        with strand.changed:
            strand.queue.append(entry)
            if isinstance(entry, StreamBlock):
                strand.queued += entry.stop - entry.start
                strand.unfinished = max(0, strand.unfinished - (entry.stop - entry.start))
            else:
                strand.unfinished = 0
            strand.changed.notify_all()

    def next(self, number: int) -> StreamBlock | None:
        """The next block of that strand."""
        strand = self._strands[number]
        with strand.changed:
            if not strand.queue:
                strand.awaited = True
                strand.changed.notify_all()
                while not strand.changed.wait_for(lambda: strand.queue, 0.05):
                    if self._resources.stop.is_set():
                        raise Cancelled
                strand.awaited = False
            entry = strand.queue.popleft()
            if isinstance(entry, BaseException):
                raise entry
            if entry:
                strand.queued -= entry.stop - entry.start
            strand.account.set(strand.queued + strand.unfinished)
            strand.changed.notify_all()
            return entry

    def close(self) -> None:
        self._stop.set()
        for strand in self._strands:
            with strand.changed:
                strand.changed.notify_all()
            strand.account.close()
        self._oversized.close()
        self._threads.close()
