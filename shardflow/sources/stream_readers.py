"""Reading streamed shards as blocks, several shards at once, and no further ahead than there is room for."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import NamedTuple

from shardflow.archive.block import Block, from_samples
from shardflow.archive.grouping import Sample, group
from shardflow.archive.tar import Readable, walk
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.reader import Reader
from shardflow.errors import Cancelled
from shardflow.execute.resources import Resources
from shardflow.graph.memory import Account
from shardflow.pools.threads import Threads
from shardflow.storage import urls


class StreamBlock(NamedTuple):
    """A block, and where it lies in its shard."""

    block: Block
    shard: int
    start: int
    stop: int


class _Asking:
    """A stream that asks before each read."""

    def __init__(self, stream: Readable, ask: Callable[[int], None]) -> None:
        self._stream = stream
        self._ask = ask

    def read(self, count: int) -> bytes:
        self._ask(count)
        return self._stream.read(count)


def read_blocks(
    reader: Reader,
    shards: ShardSet,
    shard: int,
    offset: int,
    block_bytes: int,
    ask: Callable[[int], None] | None = None,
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
        members = walk(_Asking(stream, ask) if ask else stream, name, shards.limits, offset, announce=True)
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
        self._changes = [threading.Condition() for _ in strands]
        self._threads = Threads(len(strands), lambda _, job, task: self._read(*job), "stream")
        for number, (numbers, offset) in enumerate(strands):
            self._threads.submit((number, numbers, offset))

    def _read(self, number: int, shards: list[int], offset: int) -> None:
        ask = functools.partial(self._wait_for_room, number)
        try:
            for shard in shards:
                blocks = read_blocks(self._reader, self._shards, shard, offset, self._block_bytes, ask)
                with contextlib.closing(blocks):
                    for found in blocks:
                        self._add(number, found)
                        del found  # or it would live on while this thread waits for room
                self._add(number, None)
                offset = 0
        except BaseException as error:
            self._add(number, error)

    def _wait_for_room(self, number: int, count: int) -> None:
        strand = self._strands[number]

        def admitted() -> bool:
            fits = strand.queued + strand.unfinished + count <= self._room
            return fits or (strand.awaited and not strand.queue) or self._stop.is_set()

        with self._changes[number]:
            self._changes[number].wait_for(admitted)
            if self._stop.is_set():
                raise Cancelled
            strand.unfinished += count
            strand.account.set(strand.queued + strand.unfinished)

    def _add(self, number: int, entry: StreamBlock | BaseException | None) -> None:
        strand = self._strands[number]
        with self._changes[number]:
            strand.queue.append(entry)
            if isinstance(entry, StreamBlock):
                strand.queued += entry.stop - entry.start
                strand.unfinished = max(0, strand.unfinished - (entry.stop - entry.start))
            else:
                strand.unfinished = 0
            self._changes[number].notify_all()

    def next(self, number: int) -> StreamBlock | None:
        strand = self._strands[number]
        changed = self._changes[number]
        with changed:
            if not strand.queue:
                strand.awaited = True
                changed.notify_all()
                while not changed.wait_for(lambda: strand.queue, 0.05):
                    if self._resources.stop.is_set():
                        raise Cancelled
                strand.awaited = False
            entry = strand.queue.popleft()
            if isinstance(entry, BaseException):
                raise entry
            if entry:
                strand.queued -= entry.stop - entry.start
            strand.account.set(strand.queued + strand.unfinished)
            changed.notify_all()
            return entry

    def close(self) -> None:
        self._stop.set()
        for strand, changed in zip(self._strands, self._changes):
            with changed:
                changed.notify_all()
            strand.account.close()
        self._threads.close()
