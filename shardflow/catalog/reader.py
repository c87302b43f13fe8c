"""Reading samples out of a set of shards: by number with an index, or in order without one."""

import contextlib
import functools
import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardflow.archive import block
from shardflow.archive.block import Block
from shardflow.archive.compression import Unpacked, compression
from shardflow.archive.gathering import Gathering, Ranges
from shardflow.archive.grouping import Sample, group
from shardflow.archive.index import Extents, Index, digest, without_member_checksums
from shardflow.archive.members import SKIPPABLE
from shardflow.archive.tar import Readable, walk
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.finder import hash_head
from shardflow.catalog.recent import Recent, Room, Turns
from shardflow.catalog.table import Shard
from shardflow.errors import NotFound, ShardError
from shardflow.limits import KiB, MiB, refusal
from shardflow.plan import hashing
from shardflow.plan.order import GROUP
from shardflow.plan.split import bounds
from shardflow.storage import urls
from shardflow.storage.cache import CachedDownload
from shardflow.storage.download import Download
from shardflow.storage.store import Info

log = logging.getLogger("shardflow")

INDEXED_SAMPLES = GROUP * 5 // 4
ROOM_FOR_A_GROUP = Room(INDEXED_SAMPLES)
REMOTE_GAP = 256 * KiB  # fewer unwanted bytes than this cost less than another request
_LARGEST_SWEEP = 4 * MiB  # of bytes that are read at once, and then thinned out


def _whole_blocks(index: Index, first: int, stop: int, step: int) -> Extents:
    return index.extents(first - first % step, min(stop + -stop % step, len(index)))


class Reader:
    """Safe to share among threads. Its calls end when `stop` is set. It keeps the indexes that fit `room`.

    With `narrow`, which gives a shard's chosen samples, it knows only those, and numbers them from 0.
    """

    def __init__(
        self,
        shards: ShardSet,
        stop: threading.Event | None = None,
        counts: Counter[str] | None = None,
        room: Room = ROOM_FOR_A_GROUP,
        narrow: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        self.shards = shards
        self._storage = shards.storage.scoped(stop or threading.Event(), Counter() if counts is None else counts)
        self._narrow = narrow
        self._indexes: Recent[Index] = Recent(room)
        self._infos: dict[str, Info] = {}
        self._turn = Turns()

    @property
    def index_bytes(self) -> int:
        return self._indexes.size_in_memory

    def index(self, number: int) -> Index:
        def load() -> Index:
            index = self._load_index(self.shards.table.shards[number])
            return index.only(self._narrow(number)) if self._narrow else index

        return self._indexes.get(number, load)

    def _load_index(self, shard: Shard) -> Index:
        if isinstance(shard.index, bytes):
            return Index(shard.index, shard.url)
        name = urls.redact(shard.index)
        cache = self.shards.cache
        key = ("index", shard.digest)
        if not cache or (data := cache.get(key)) is None:
            try:
                data = self._storage.read(shard.index, self.shards.limits)
            except NotFound:
                raise NotFound(
                    f"{name}: the index is missing; copy it with its shard, or run `shardflow index`"
                ) from None
            if digest(data) != shard.digest:
                data = without_member_checksums(data)  # another release may have indexed the same shard meanwhile
                if digest(data) != shard.content:
                    raise ShardError(
                        f"{name}: this is not the index that the manifest names; run `shardflow index` again"
                    )
            elif cache:
                cache.put(key, data)
        index = Index(data, name)
        if (len(index), index.size) != (shard.samples, shard.size):
            raise ShardError(f"{name}: the index and the manifest disagree; run `shardflow index` again")
        return index

    def read(self, number: int, first: int, stop: int, step: int = 1, diagnose: bool = True) -> Block:
        """Samples first:stop of a shard. The cache holds whole blocks, which start at multiples of `step`.

        With `diagnose`, checksums that point to a stale index are an error, and not bad samples.
        """
        shard = self.shards.table.shards[number]
        index = self.index(number)
        cache = self.shards.cache
        name = urls.redact(shard.url)
        run = index.extents(first, stop)
        self._check_member(name, int((run.highs - run.lows).max(initial=0)))

        def cut(data: bytes) -> Block:
            samples = block.cut(index, first, run, data, start, name, self.shards.keep, self.shards.verify)
            if diagnose:
                block.refuse_stale(samples, run, data, start, lambda most: self._probe(number, first, stop, most))
            return samples

        whole = _whole_blocks(index, first, stop, step) if cache else run
        start = int(whole.starts[0])
        end = int(whole.ends[-1])
        fetch = functools.partial(self._storage.read_range, shard.url, start, end, shard.size)
        key = (name, shard.content, start, end)
        return cut(self._through_cache(shard, key, fetch, lambda data: not block.mismatches(whole, data, start)))

    def fitting_step(self, number: int, first: int, stop: int, step: int) -> int:
        """The cache holds whole blocks, but not one that a few huge samples have made many times too large."""
        if not self.shards.cache or step == 1:
            return step
        table = self.shards.table
        whole = _whole_blocks(self.index(number), first, stop, step)
        expected = step * int(table.sizes[number] // table.counts[number])
        return step if (whole.ends - whole.starts).sum() <= 3 * expected + MiB // 2 else 1

    def gather(self, number: int, gathering: Gathering) -> bytes:
        """The bytes of its ranges, laid end to end."""
        ranges = gathering.ranges
        if not ranges:
            return b""
        shard = self.shards.table.shards[number]
        name = urls.redact(shard.url)
        self._check_member(name, gathering.largest_member)
        key = (name, shard.content, xxh3_128_hexdigest(repr(ranges).encode()) if self.shards.cache else "")
        fetch = functools.partial(self._read_ranges, shard, ranges)
        return self._through_cache(shard, key, fetch, lambda data: not gathering.mismatches(data))

    def _read_ranges(self, shard: Shard, ranges: Ranges, any_replica: bool) -> bytes:
        gap = SKIPPABLE if urls.scheme(shard.url) == "file" else REMOTE_GAP
        parts: list[bytes] = []
        for _, sweep in itertools.groupby(ranges, lambda each: (each[0] - ranges[0][0]) // _LARGEST_SWEEP):
            reads: list[Ranges] = []
            for low, high in sweep:
                if not reads or low - reads[-1][-1][1] >= gap:
                    reads.append([])
                reads[-1].append((low, high))
            bounds = [(read[0][0], read[-1][1]) for read in reads]
            for read, data in zip(reads, self._storage.read_ranges(shard.url, bounds, shard.size, any_replica)):
                parts += [data[low - read[0][0] : high - read[0][0]] for low, high in read]
        return b"".join(parts)

    def _check_member(self, name: str, size: int) -> None:
        if size > self.shards.limits.member:
            raise ShardError(f"{name}: " + refusal(self.shards.limits, "member", f"a member has {size:,} bytes"))

    def _fetch(self, shard: Shard, fetch: Callable[[bool], bytes], is_sound: Callable[[bytes], bool]) -> bytes:
        """Sound bytes may come from any of a web server's replicas. Others must be the first version's own damage."""
        data = fetch(self.shards.verify)
        return fetch(False) if self._storage.has_varied(shard.url) and not is_sound(data) else data

    def _through_cache(
        self, shard: Shard, key: tuple[object, ...], fetch: Callable[[bool], bytes], is_sound: Callable[[bytes], bool]
    ) -> bytes:
        cache = self.shards.cache
        if not cache:
            return self._fetch(shard, fetch, is_sound)
        with self._turn(key):
            if (data := cache.get(key)) is not None:
                self._storage.counts["cache_hits"] += 1
                return data
            self._storage.counts["cache_misses"] += 1
            data = self._fetch(shard, fetch, is_sound)
            if is_sound(data):  # damage may be mended at the source
                cache.put(key, data)
        return data

    def _probe(self, number: int, first: int, stop: int, most: int) -> list[bool]:
        """Whether their checksums fail, for up to `most` samples spread over the shard outside first:stop."""
        shard = self.shards.table.shards[number]
        index = self.index(number)
        others = len(index) - (stop - first)
        count = min(most, others)
        failed = []
        for step in range(count):
            low, high = bounds(others, step, count)
            sample = (stop + low + hashing.key(first, step) % (high - low)) % len(index)  # damage may be periodic
            run = index.extents(sample, sample + 1)
            start = int(run.starts[0])
            end = int(run.ends[0])
            if end - start <= self.shards.limits.member:
                data = self._storage.read_range(shard.url, start, end, shard.size, any_replica=True)
                failed.append(bool(block.mismatches(run, data, start)))
        return failed

    def stream(self, number: int, offset: int = 0) -> Generator[Sample, None, None]:
        """A shard's samples from `offset` on, which counts unpacked bytes and is the start of a sample."""
        name = urls.redact(self.shards.table.shards[number].url)
        with self.open(number, offset) as stream:
            yield from group(walk(stream, name, self.shards.limits, offset), name, self.shards.limits)

    @contextlib.contextmanager
    def open(self, number: int, offset: int = 0) -> Iterator[Readable]:
        shard = self.shards.table.shards[number]
        if shard.head and not self.shards.table.indexed:
            self._accept_touch(shard)
        seek = False
        if offset and urls.scheme(shard.url) != "pipe":
            with contextlib.closing(self._download(shard, 0, 512)) as head:
                seek = not compression(head.read(512))
        with contextlib.closing(self._download(shard, offset if seek else 0)) as download:
            stream = download if seek else Unpacked(download, urls.redact(shard.url))
            while offset and not seek and (skipped := stream.read(min(offset, MiB))):
                offset -= len(skipped)
            yield stream

    def _accept_touch(self, shard: Shard) -> None:
        """Local files are touched to keep them from being purged, or are copied back, and that changes no sample."""
        now = self._storage.info(shard.url)
        if now.version != shard.version and now.size == shard.size and hash_head(shard.url) == shard.head:
            shard.version = now.version
            log.warning("%s: its time changed, but not its size or first bytes, so it is read as the same", shard.url)

    def _download(self, shard: Shard, start: int, end: int | None = None) -> Download | CachedDownload:
        found = None if self.shards.table.indexed else shard.version
        if self.shards.cache and urls.scheme(shard.url) != "pipe":
            if shard.url not in self._infos:
                self._infos[shard.url] = self._storage.info(shard.url)
            size, version, _ = self._infos[shard.url]
            if size and size == shard.size and version:  # without a version, staleness could not be told
                return CachedDownload(self._storage, self.shards.cache, shard.url, start, size, found or version)
        return self._storage.open(shard.url, start, end, shard.size, found)
