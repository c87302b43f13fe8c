"""Reading the samples of indexed shards through their view and side sets.

A place is one copy of a sample in a shard's part of an epoch. A row is a sample's number in the reader's index, which
under a view holds only the chosen samples.
"""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from shardflow.archive.block import MISMATCH, Block, Spans
from shardflow.archive.gathering import Gathering
from shardflow.archive.grouping import RESERVED, find_field
from shardflow.archive.index import Index
from shardflow.catalog.dataset import ShardSet, say_once
from shardflow.catalog.old_values import OldValues
from shardflow.catalog.reader import ROOM_FOR_A_GROUP, Reader
from shardflow.catalog.recent import Recent, Room
from shardflow.catalog.sides import MISSING
from shardflow.catalog.view import Chosen
from shardflow.errors import Failure, ShardError
from shardflow.limits import KiB, MiB
from shardflow.plan import copies, hashing
from shardflow.storage import urls

_SWEEP = 8 * MiB
_WEIGHTED_CELL = 256 * KiB  # the cache's unit where reads skip about in a shard, and differ from epoch to epoch


class Picked(NamedTuple):
    """The samples at some places of one shard."""

    rows: np.ndarray
    numbers: np.ndarray  # in the whole shard
    copies: np.ndarray | None  # which copy of its sample each is, from 0


@dataclass(frozen=True)
class _Places:
    """The row and the copy at each place of a weighted shard, in one epoch."""

    rows: np.ndarray
    copies: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def size_in_memory(self) -> int:
        return self.rows.nbytes + self.copies.nbytes


class Request(Protocol):
    """A read that has been worked out from the indexes, and not yet made."""

    size: int  # the stored bytes that it brings
    count: int  # the samples in those

    def read(self) -> tuple[Block, np.ndarray | None]:
        """A block, and where each of the rows is in it; None if it holds just those, in that order."""


class Fetcher:
    """Safe to share among threads. It owns a reader for the source and one for each side set."""

    def __init__(
        self,
        shards: ShardSet,
        stop: threading.Event | None = None,
        counts: Counter[str] | None = None,
        room: Room = ROOM_FOR_A_GROUP,
    ) -> None:
        self.shards = shards
        stop = stop or threading.Event()
        counts = Counter() if counts is None else counts
        self._storage = shards.storage.scoped(stop, counts)
        self._chosen: Recent[Chosen] = Recent(room)
        self._places: Recent[_Places] = Recent(room)
        self._judged = -1  # the latest shard whose fields were compared with the wanted ones
        narrow = (lambda shard: self.chosen(shard).numbers) if shards.view else None
        self.readers = [Reader(layer, stop, counts, room, narrow) for layer in (shards, *shards.sides)]
        self.old_values = OldValues(self.readers)

    @property
    def size_in_memory(self) -> int:
        indexes = sum(reader.index_bytes for reader in self.readers)
        return indexes + self._chosen.size_in_memory + self._places.size_in_memory

    def chosen(self, shard: int) -> Chosen:
        view = self.shards.view
        assert view
        samples = int(self.shards.table.counts[shard])
        return self._chosen.get(shard, functools.partial(view.load, shard, samples, self._storage))

    def index(self, shard: int) -> Index:
        return self.readers[0].index(shard)

    def pick(self, shard: int, places: np.ndarray, seed: int = 0, epoch: int = 0) -> Picked:
        if not self.shards.view:
            return Picked(places, places, None)
        chosen = self.chosen(shard)
        if chosen.weights is None:
            return Picked(places, chosen.numbers[places].astype(np.int64), None)
        key = hashing.key("copies", seed, epoch, shard)
        count = int(self.shards.view.items[shard])
        weights = chosen.weights
        laid_out = self._places.get(key, lambda: _Places(*copies.lay_out(copies.draw(weights, count, key))))
        rows = laid_out.rows[places].astype(np.int64)
        return Picked(rows, chosen.numbers[rows].astype(np.int64), laid_out.copies[places])

    def _reads_plain_runs(self, shard: int) -> bool:
        shards = self.shards
        if shards.view or shards.sides:
            return False
        return not shards.keep or self.index(shard).member_checksums is None

    def sizes(self, shard: int, rows: np.ndarray) -> np.ndarray:
        """The stored bytes that are read for each of these."""
        if self._reads_plain_runs(shard):
            index = self.index(shard)
            return index.offsets(rows + 1) - index.offsets(rows)
        distinct, picks = np.unique(rows, return_inverse=True)
        return np.sum([gathering.sizes for gathering in self.gatherings(shard, distinct)], axis=0)[picks]

    def offsets(self, shard: int, rows: np.ndarray) -> np.ndarray:
        """Where each would start in the bytes of one request for all."""
        if self._reads_plain_runs(shard):
            return self.index(shard).offsets(rows)
        sizes = self.sizes(shard, rows)
        return np.cumsum(sizes) - sizes

    def request(self, shard: int, rows: np.ndarray, step: int, diagnose: bool = True) -> Request:
        """The disk cache holds `step` rows together. With `diagnose`, a stale index is an error, not bad samples."""
        if self.shards.keep and shard != self._judged:
            self._judged = shard
            self._warn_of_fields(shard)
        if self._reads_plain_runs(shard):
            return _Run(self.readers[0], shard, rows, step, diagnose)
        if self.shards.cache and self.shards.view and self.chosen(shard).weights is not None:
            mean = int(self.shards.table.sizes[shard] // self.shards.table.counts[shard])
            step = max(1, min(step, _WEIGHTED_CELL // mean))
        return self.gather(shard, rows, step, diagnose)

    def gather(self, shard: int, rows: np.ndarray, step: int, diagnose: bool = True) -> Request:
        """As `request`, for stored samples that may lie far apart."""
        return _Gather(self, shard, rows, step, diagnose)

    def keys(self, shard: int, rows: np.ndarray) -> list[list[str]]:
        """What `locate` names for each row."""
        return [[key] for key in self.index(shard).keys_of(rows)]

    def blocks(self, shard: int, diagnose: bool = True) -> Iterator[Block]:
        """Each of the shard's rows once, in order."""
        count = int(self.shards.row_counts[shard])
        step = max(1, _SWEEP // int(self.shards.mean_sizes[shard]))
        for first in range(0, count, step):
            yield self.request(shard, np.arange(first, min(first + step, count)), 1, diagnose).read()[0]

    def samples(self, shard: int, start: int, stop: int) -> Iterator[dict[str, object] | Failure]:
        """Those at these places in epoch 0."""
        step = max(1, _SWEEP // int(self.shards.mean_sizes[shard]))
        for first in range(start, stop, step):
            rows = self.pick(shard, np.arange(first, min(first + step, stop))).rows
            block, picks = self.request(shard, rows, 1).read()
            for i in range(len(block)) if picks is None else picks.tolist():
                yield block.failures.get(i) or block.row(i)

    def _warn_of_fields(self, shard: int) -> None:
        keep = self.shards.keep
        assert keep
        index = self.index(shard)
        joined = [field for reader in self.readers[1:] for field in reader.index(shard).fields]
        if not self.shards.quiet:
            for spec in self.shards.fields or ():
                if spec not in RESERVED and "*" not in spec and not find_field(spec, [*index.fields, *joined]):
                    say_once(f'{self.shards.name}: fields= names "{spec}", which some shard does not have at all')
        reads_source = any(keep(field) and field not in joined for field in index.fields)
        if reads_source and not all(map(keep, index.unskippable_fields)):
            say_once(
                f"{self.shards.name}: large fields that fields= leaves out are read all the same, since the index has "
                "no checksums of single members; `shardflow index` adds them"
            )

    def gatherings(self, shard: int, rows: np.ndarray) -> list[Gathering]:
        """For the source and each side set. A field is read from the last that has it for a sample."""
        keep = self.shards.keep
        found: dict[str, np.ndarray] = {}
        gatherings = []
        for layer in reversed(range(len(self.readers))):
            index = self.readers[layer].index(shard)
            if layer and index.keys_hash != self.index(shard).keys_hash:
                raise self._other_keys(layer, shard)
            wanted = np.zeros((len(rows), len(index.fields)), bool)
            for number, field in enumerate(index.fields):
                if (not keep or keep(field)) and not (layer and field == MISSING):
                    wanted[:, number] = ~found[field] if field in found else True
            gatherings.append(Gathering(index, rows, wanted))
            if layer:
                for field, present in zip(index.fields, gatherings[-1].present().T):
                    found[field] = found[field] | present if field in found else present
        return gatherings[::-1]

    def _other_keys(self, layer: int, shard: int) -> ShardError:
        source, side = (Reader(reader.shards).index(shard) for reader in (self.readers[0], self.readers[layer]))
        pairs = enumerate(zip(source.keys(0, len(source)), side.keys(0, len(side))))
        number, (ours, theirs) = next((number, pair) for number, pair in pairs if pair[0] != pair[1])
        return ShardError(
            f'{self.name(layer, shard)}: cannot be joined: its sample {number:,} has the key "{theirs}", where '
            f'{self.name(0, shard)} has "{ours}"; `shardflow attach` (sf.attach) matches samples by key'
        )

    def name(self, layer: int, shard: int) -> str:
        return urls.redact(self.readers[layer].shards.table.shards[shard].url)


class _Run:
    """Whole samples that lie close together in one shard, read as one range. This is the fast, common case."""

    def __init__(self, reader: Reader, shard: int, rows: np.ndarray, step: int, diagnose: bool) -> None:
        self._reader = reader
        self._shard = shard
        self._rows = rows
        self._diagnose = diagnose
        self._first = int(rows[0])
        self._stop = int(rows[-1]) + 1
        index = reader.index(shard)
        self.size = index.offset(self._stop) - index.offset(self._first)
        self.count = self._stop - self._first
        self._step = reader.fitting_step(shard, self._first, self._stop, step)

    def read(self) -> tuple[Block, np.ndarray | None]:
        rows = self._rows
        block = self._reader.read(self._shard, self._first, self._stop, self._step, self._diagnose)
        every = len(rows) == self.count and bool((rows[1:] != rows[:-1]).all())
        return block, None if every else rows - self._first


class _Gather:
    """The wanted members of any samples of one shard and of its side shards."""

    def __init__(self, fetcher: Fetcher, shard: int, rows: np.ndarray, step: int, diagnose: bool) -> None:
        self._fetcher = fetcher
        self._shard = shard
        self._step = step
        self._diagnose = diagnose
        self._rows, picks = np.unique(rows, return_inverse=True)
        self._picks = None if np.array_equal(self._rows, rows) else picks
        self._gatherings = fetcher.gatherings(shard, self._rows)
        fetcher.old_values.look_in(shard, self._gatherings)
        self.size = sum(int(gathering.sizes[picks].sum()) for gathering in self._gatherings)
        self.count = len(rows)

    def _through_cache(self) -> list[bytes]:
        """The cache holds cells of rows that start at multiples of the step, whichever of them were asked for."""
        fetcher = self._fetcher
        shard = self._shard
        row_count = len(fetcher.index(shard))
        parts: list[list[bytes]] = [[] for _ in fetcher.readers]
        for rows in np.split(self._rows, np.flatnonzero(np.diff(self._rows // self._step)) + 1):
            step = fetcher.readers[0].fitting_step(shard, int(rows[0]), int(rows[-1]) + 1, self._step)
            first = int(rows[0]) // step * step
            cell = np.arange(first, min(first + step, row_count)) if step == self._step else rows
            wholes = fetcher.gatherings(shard, cell)
            asked = wholes if len(rows) == len(cell) else fetcher.gatherings(shard, rows)
            for reader, whole, some, layer_parts in zip(fetcher.readers, wholes, asked, parts):
                if some.ranges:
                    layer_parts.append(whole.part_for(some, reader.gather(shard, whole)))
        return [b"".join(layer_parts) for layer_parts in parts]

    def read(self) -> tuple[Block, np.ndarray | None]:
        fetcher = self._fetcher
        if fetcher.shards.cache:
            datas = self._through_cache()
        else:
            datas = [reader.gather(self._shard, each) for reader, each in zip(fetcher.readers, self._gatherings)]
        keys = fetcher.index(self._shard).keys_of(self._rows)
        block = Block(fetcher.name(0, self._shard), keys, self._gatherings[0].starts, {}, {})
        layers = [gathering.columns(data) for gathering, data in zip(self._gatherings, datas)]
        # In the order of the indexes, which does not depend on which samples are read together.
        fields = itertools.chain.from_iterable(reader.index(self._shard).fields for reader in fetcher.readers)
        for field in dict.fromkeys(fields):
            if parts := [columns[field] for columns in layers if field in columns]:
                block.columns[field] = parts[0] if len(parts) == 1 else _merged(parts)
                block.gaps |= sum(int((part.lows >= 0).sum()) for part in parts) < len(block)
        for layer, data in enumerate(datas):
            self._note_failures(block, layer, data)
        return block, self._picks

    def _note_failures(self, block: Block, layer: int, data: bytes) -> None:
        reader = self._fetcher.readers[layer]
        gathering = self._gatherings[layer]
        faults = reader.index(self._shard).faults
        found = {i: faults[row] for i, row in enumerate(self._rows.tolist()) if row in faults} if faults else {}
        wrong = gathering.mismatches(data) if self._fetcher.shards.verify else {}
        if wrong and self._diagnose:
            row = int(self._rows[min(wrong)])
            reader.read(self._shard, row, row + 1)  # raises if the shard was replaced
        found |= {i: (fields, MISMATCH) for i, fields in wrong.items()}
        for i, (field, cause) in found.items():
            name = self._fetcher.name(layer, self._shard)
            block.failures[i] = Failure(name, block.keys[i], field, cause, int(gathering.starts[i]))


def _merged(parts: list[Spans]) -> list[bytes | None]:
    """A field that some samples have from one set, and some from another."""
    values: list[bytes | None] = [None] * len(parts[0].lows)
    for data, lows, highs in parts:
        for i in np.flatnonzero(lows >= 0).tolist():
            values[i] = data[lows[i] : highs[i]]
    return values
