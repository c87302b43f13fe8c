"""Reading samples out of a set of shards: by number with an index, or in order without one."""

import contextlib
import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Generator, Iterator

from shardflow.archive import block
from shardflow.archive.block import Block
from shardflow.archive.compression import Unpacked, compression
from shardflow.archive.grouping import Sample, group
from shardflow.archive.index import Index, digest
from shardflow.archive.tar import Readable, walk
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.finder import hash_head
from shardflow.catalog.table import Shard
from shardflow.errors import NotFound, ShardError
from shardflow.limits import MiB, refusal
from shardflow.plan.order import GROUP
from shardflow.storage import urls
from shardflow.storage.cache import CachedDownload
from shardflow.storage.store import Download, Info

log = logging.getLogger("shardflow")

INDEXED_SAMPLES = GROUP * 5 // 4
_FEWEST_INDEXES = 20  # more than the spans in a lane, so that a few giant shards do not evict each other


class Reader:
    """Safe to share among threads. Its calls end when `stop` is set. It keeps indexes for `indexed_samples`."""

    def __init__(
        self,
        shards: ShardSet,
        stop: threading.Event | None = None,
        counts: Counter[str] | None = None,
        indexed_samples: int = INDEXED_SAMPLES,
    ) -> None:
        self._set, self._most = shards, indexed_samples
        self._storage = shards.storage.scoped(stop or threading.Event(), Counter() if counts is None else counts)
        self._indexes: OrderedDict[int, Index] = OrderedDict()
        self._infos: dict[str, Info] = {}
        self._held = 0
        self.index_bytes = 0
        self._lock = threading.Lock()
        self._turns: dict[object, threading.Lock] = {}

    @contextlib.contextmanager
    def _turn(self, key: object) -> Iterator[None]:
        """Threads that want the same bytes go one by one, so that only the first fetches them."""
        with self._turns.setdefault(key, threading.Lock()):
            try:
                yield
            finally:
                self._turns.pop(key, None)

    def index(self, number: int) -> Index:
        with self._turn(number):
            index = self._indexes.get(number)
            if index is None:
                index = self._load_index(self._set.table.shards[number])
            with self._lock:
                if number not in self._indexes:
                    self._held += len(index)
                    self.index_bytes += index.file_size
                self._indexes[number] = index
                self._indexes.move_to_end(number)
                while self._held > self._most and len(self._indexes) > _FEWEST_INDEXES:
                    _, oldest = self._indexes.popitem(last=False)
                    self._held -= len(oldest)
                    self.index_bytes -= oldest.file_size
            return index

    def _load_index(self, shard: Shard) -> Index:
        if isinstance(shard.index, bytes):
            return Index(shard.index, shard.url)
        name, cache, key = urls.redact(shard.index), self._set.cache, ("index", shard.digest)
        if not cache or (data := cache.get(key)) is None:
            try:
                data = self._storage.read(shard.index, self._set.limits)
            except NotFound:
                raise NotFound(
                    f"{name}: the index is missing; copy it with its shard, or run `shardflow index`"
                ) from None
            if digest(data) != shard.digest:
                raise ShardError(f"{name}: this is not the index that the manifest names; run `shardflow index` again")
            if cache:
                cache.put(key, data)
        index = Index(data, name)
        if (len(index), index.size) != (shard.samples, shard.size):
            raise ShardError(f"{name}: the index and the manifest disagree; run `shardflow index` again")
        return index

    def read(self, number: int, first: int, stop: int, step: int = 1, diagnose: bool = True) -> Block:
        """Samples first:stop of a shard. The cache holds whole blocks, which start at multiples of `step`.

        With `diagnose`, checksums that point to a stale index are an error, and not bad samples.
        """
        shard, index, cache = self._set.table.shards[number], self.index(number), self._set.cache
        name, limits, run = urls.redact(shard.url), self._set.limits, index.extents(first, stop)
        if (largest := int((run.highs - run.lows).max(initial=0))) > limits.member:
            raise ShardError(f"{name}: " + refusal(limits, "member", f"a member has {largest:,} bytes"))

        def cut(data: bytes) -> Block:
            samples = block.cut(index, first, run, data, start, name, self._set.keep, self._set.verify)
            if diagnose:
                block.refuse_stale(samples, run, data, start, lambda most: self._probe(number, first, stop, most))
            return samples

        whole = index.extents(first - first % step, min(stop + -stop % step, len(index))) if cache else run
        start, end = int(whole.starts[0]), int(whole.ends[-1])
        if not cache:
            return cut(self._storage.read_range(shard.url, start, end, shard.size))
        key = (name, shard.digest, start, end)
        with self._turn(key):
            if (data := cache.get(key)) is not None:
                self._storage.counts["cache_hits"] += 1
                return cut(data)
            self._storage.counts["cache_misses"] += 1
            data = self._storage.read_range(shard.url, start, end, shard.size)
            if not block.mismatches(whole, data, start):  # damage may be mended at the source
                cache.put(key, data)
        return cut(data)

    def _probe(self, number: int, first: int, stop: int, most: int) -> list[bool]:
        """Whether their checksums fail, for up to `most` samples spread over the shard outside first:stop."""
        shard = self._set.table.shards[number]
        index = self.index(number)
        others = len(index) - (stop - first)
        count = min(most, others)
        failed = []
        for step in range(count):
            sample = (stop + (2 * step + 1) * others // (2 * count)) % len(index)
            run = index.extents(sample, sample + 1)
            start = int(run.starts[0])
            end = int(run.ends[0])
            if end - start <= self._set.limits.member:
                data = self._storage.read_range(shard.url, start, end, shard.size)
                failed.append(bool(block.mismatches(run, data, start)))
        return failed

    def spans(self, number: int) -> Iterator[tuple[int, int]]:
        """An indexed shard's samples, cut into runs that are good to `read`."""
        shard = self._set.table.shards[number]
        count = shard.samples or 0
        step = max(1, 8 * MiB * count // (shard.size or 1))
        return ((first, min(first + step, count)) for first in range(0, count, step))

    def stream(self, number: int, offset: int = 0) -> Generator[Sample, None, None]:
        """A shard's samples from `offset` on, which counts unpacked bytes and is the start of a sample."""
        name = urls.redact(self._set.table.shards[number].url)
        with self.open(number, offset) as stream:
            yield from group(walk(stream, name, self._set.limits, offset), name, self._set.limits)

    @contextlib.contextmanager
    def open(self, number: int, offset: int = 0) -> Iterator[Readable]:
        shard = self._set.table.shards[number]
        if shard.head and not self._set.table.indexed:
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
        found = None if self._set.table.indexed else shard.version
        if self._set.cache and urls.scheme(shard.url) != "pipe":
            if shard.url not in self._infos:
                self._infos[shard.url] = self._storage.info(shard.url)
            size, version, _ = self._infos[shard.url]
            if size and size == shard.size and version:  # without a version, staleness could not be told
                return CachedDownload(self._storage, self._set.cache, shard.url, start, size, found or version)
        return self._storage.open(shard.url, start, end, shard.size, found)
