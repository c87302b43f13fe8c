"""Reading streamed shards as blocks, several shards at once, and no further ahead than there is room for."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from shardflow.archive.block import Block, from_parts
from shardflow.archive.grouping import Sample, group_runs
from shardflow.archive.runs import Run
from shardflow.archive.tar import ANNOUNCED, Member, Readable, walk
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.errors import Cancelled
from shardflow.execute.resources import Resources
from shardflow.graph.memory import Account
from shardflow.limits import Limits
from shardflow.pools.threads import Threads
from shardflow.storage import urls
from shardflow.storage.waiting import wait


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
    members = walk(_PacedStream(stream, pacing), name, limits, offset, announce=True, runs=True)
    for member in members:
        yield member
        if member[4] is ANNOUNCED:
            yield pacing.read_large(member[2] - member[1], members.__next__)


def read_blocks(
    reader: Reader, shards: ShardSet, shard: int, offset: int, block_bytes: int, pacing: _Pacing | None = None
) -> Generator[StreamBlock, None, None]:
    """Blocks end at places that follow from the data alone, so a resumed read cuts the same ones."""
    name = urls.redact(shards.table.shards[shard].url)
    parts: list[Sample | Run] = []

    def cut() -> StreamBlock:
        nonlocal offset
        last = parts[-1]
        end = int(last.ends[-1]) if isinstance(last, Run) else last.end
        found = StreamBlock(from_parts(name, parts, shards.keep), shard, offset, end + 511 & ~511)
        offset = found.stop
        if isinstance(last, Sample):
            last.fields.clear()  # the generators that made it still refer to it
        parts.clear()
        return found

    with reader.open(shard, offset) as stream:
        if pacing:
            members = _paced_members(stream, name, shards.limits, offset, pacing)
        else:
            members = walk(stream, name, shards.limits, offset, announce=True, runs=True)
        for part in group_runs(members, name, shards.limits):
            if isinstance(part, Sample):
                parts.append(part)
                if part.end - offset >= block_bytes:
                    yield cut()
                continue
            while (count := int(part.ends.searchsorted(offset + block_bytes)) + 1) <= len(part.keys):
                first, part = part.split(count)
                parts.append(first)
                yield cut()
            if part.keys:
                parts.append(part)
    if parts:
        yield cut()


class Rereading:
    """One shard's blocks, from which some are picked in their order."""

    def __init__(self, shard: int, blocks: Generator[StreamBlock, None, None]) -> None:
        self._shard = shard
        self._blocks = blocks
        self._latest: StreamBlock | None = None

    def reaches(self, shard: int, offset: int) -> bool:
        return shard == self._shard and self._latest is not None and self._latest.start <= offset

    def block_at(self, offset: int) -> StreamBlock | None:
        if not self._latest or self._latest.start < offset:
            self._latest = next((found for found in self._blocks if found.start >= offset), None)
        return self._latest if self._latest and self._latest.start == offset else None

    def close(self) -> None:
        self._blocks.close()


class _Strand:
    """The blocks of some shards, read one after the other. None marks a shard's end."""

    def __init__(self, account: Account) -> None:
        self.queue: deque[StreamBlock | BaseException | None] = deque()
        self.account = account
        self.queued = 0  # bytes in the queue
        self.unfinished = 0  # bytes read that are in no block yet
        self.awaited = False
        self.reserved = 0  # for the large file that is being read

    @property
    def held(self) -> int:
        return self.queued + self.unfinished + self.reserved


class StreamReaders:
    """Owns a thread for each strand. One that finds no room reads only while its next block is waited for."""

    def __init__(
        self,
        shards: ShardSet,
        resources: Resources,
        strands: list[tuple[list[int], int]],
        block_bytes: int,
        lead: int,
        room: int,
    ) -> None:
        """Each of `strands` is the shards to read, and the offset in the first.

        They divide `lead`, but each may be one block ahead in any case, as far as all of them fit in `room`.
        """
        self._shards = shards
        self._resources = resources
        self._block_bytes = block_bytes
        self._lead = lead // len(strands)
        self._room = room
        self._changed = threading.Condition()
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

    def _reserve(self, strand: _Strand, size: int) -> bool:
        """Wait until that many more bytes fit, or are needed now. Gives whether they fit."""

        def fits() -> bool:
            if strand.queue and strand.held + size > self._lead:
                return False
            return sum(each.held for each in self._strands) + size <= self._room

        with self._changed:
            self._changed.wait_for(lambda: fits() or (strand.awaited and not strand.queue) or self._stop.is_set())
            if self._stop.is_set():
                raise Cancelled
            fitted = fits()
            strand.reserved = size
            strand.account.set(strand.held)
            return fitted

    def _before_read(self, strand: _Strand, size: int) -> None:
        if not strand.reserved:
            self._reserve(strand, size)
        with self._changed:
            strand.reserved = max(0, strand.reserved - size)
            strand.unfinished += size

    def _read_large(self, strand: _Strand, size: int, read: Callable[[], Member]) -> Member:
        fits = self._reserve(strand, 2 * size)  # it is there twice while it is read
        member = read() if fits else wait(self._oversized.submit(read), self._stop)
        with self._changed:
            strand.reserved = 0
            strand.account.set(strand.held)
            self._changed.notify_all()
        return member

    def _add(self, strand: _Strand, entry: StreamBlock | BaseException | None) -> None:
        with self._changed:
            strand.queue.append(entry)
            if isinstance(entry, StreamBlock):
                strand.queued += entry.stop - entry.start
                strand.unfinished = max(0, strand.unfinished - (entry.stop - entry.start))
            else:
                strand.unfinished = 0
            self._changed.notify_all()

    def next(self, number: int) -> StreamBlock | None:
        """The next block of that strand."""
        strand = self._strands[number]
        with self._changed:
            if not strand.queue:
                strand.awaited = True
                self._changed.notify_all()
                while not self._changed.wait_for(lambda: strand.queue, 0.05):
                    if self._resources.stop.is_set():
                        raise Cancelled
                strand.awaited = False
            entry = strand.queue.popleft()
            if isinstance(entry, BaseException):
                raise entry
            if entry:
                strand.queued -= entry.stop - entry.start
            strand.account.set(strand.held)
            self._changed.notify_all()
            return entry

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        for strand in self._strands:
            strand.account.close()
        self._oversized.close()
        self._threads.close()
