"""Shards with an index as a source: the plan's windows, read by ranges."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from shardflow.batches.chunk import Address, Chunk
from shardflow.catalog.dataset import ShardSet
from shardflow.errors import Failure
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Node
from shardflow.graph.segment import NO_SUCH_FIELD
from shardflow.graph.source import Opener, SourceSetting
from shardflow.graph.states import State
from shardflow.plan import split
from shardflow.plan.copies import Portions
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Ranges
from shardflow.sources.lane import Lane, spot_of
from shardflow.sources.piece_queue import PieceQueue
from shardflow.sources.planner import Planner
from shardflow.sources.shards import NEARBY_ATTEMPTS, ShardSource
from shardflow.sources.sized import SizedNode, SizedSource


class IndexedSource(ShardSource, SizedSource):
    """Its order is that of `plan.order`."""

    def __init__(self, shards: ShardSet, block_bytes: int, window_bytes: int | None, growing: bool = False) -> None:
        super().__init__(shards, block_bytes, window_bytes)
        self.size = int(shards.item_counts.sum())
        self.growing = growing

    def explain(self, failure: Failure) -> str:
        partial = [side.name for side in self.shards.sides if side.table.missing.any()]
        if not partial or not failure.cause.startswith(NO_SUCH_FIELD):
            return ""
        return f"{partial[-1]} has no value for some samples; if it was made for a view, read through that. "

    def portions(self, shard_count: int | None) -> Portions:
        return self.shards.portions(shard_count)

    def was_described_as(self, data: str) -> bool:
        return not self.shards.view and data == self.shards.table.identity(by_index=True)

    def earlier_shards(self, data: str) -> int | None:
        """States hold the number of shards only in this text, whose form is therefore fixed."""
        found = re.search(r"samples in ([\d,]+) shards", data)
        count = int(found[1].replace(",", "")) if found else 0
        return count if 0 < count < len(self.shards.table.shards) and self.shards.identity(count) == data else None

    def size_of(self, shard_count: int) -> int:
        if not 0 < shard_count <= len(self.shards.table.shards):
            raise ValueError("it names more shards than there are")
        return int(self.shards.item_counts[:shard_count].sum())

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        return [*super().describe_order(shuffling), *(self.describe_sizes(shuffling) if shuffling.permute else ())]

    def start(self) -> Opener:
        return _IndexedOpener(self)


class _IndexedOpener:
    """Keeps what lasts from one epoch's node to the next: the planner, and the reads that were started early."""

    def __init__(self, source: IndexedSource) -> None:
        self._source = source
        self._planner: Planner | None = None
        self._early: PieceQueue | None = None

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        shuffling = self._source.divided_shuffling(setting)
        if not self._planner or self._planner.shuffling != shuffling:
            self._drop_early()
            self._planner = Planner(self._source.shards, self._source.portions, shuffling, setting)
        return _IndexedNode(setting, state, self, self._planner)

    def _drop_early(self) -> None:
        if self._early:
            self._early.close()
            self._early = None

    def begin(self, setting: SourceSetting, planner: Planner, ranges: Ranges) -> PieceQueue:
        """The reads for these ranges, which are under way already if the epoch before guessed them right."""
        early = self._early
        if early and early.ranges == ranges:
            self._early = None
            return early
        self._drop_early()
        return PieceQueue(planner, setting.resources, ranges)

    def next_epoch(self, setting: SourceSetting, planner: Planner, limit: int | None) -> PieceQueue:
        if not self._early:
            lane = Lane(setting.program, setting.resources.layout, setting.epoch + 1, None)
            self._early = PieceQueue(planner, setting.resources, split.section(lane.ranges, 0, limit))
        return self._early


class _IndexedNode(SizedNode):
    """Takes its items off the pieces that are read ahead."""

    def __init__(self, setting: SourceSetting, state: State | None, opener: _IndexedOpener, planner: Planner) -> None:
        super().__init__(setting, state)
        self._setting = setting
        self._opener = opener
        self._planner = planner
        self._queue: PieceQueue | None = None
        self._limit: int | None = None  # the next epoch is likely to be cut as short as this one

    def _next_epoch(self) -> PieceQueue | None:
        if not self.resources.settings.reads_next_epoch:
            return None
        return self._opener.next_epoch(self._setting, self._planner, self._limit)

    def fetch(self, allowance: Allowance) -> Chunk:
        if not self._queue:
            self._limit = self.allowed if self.allowed < self.lane.left else None
            ranges = split.section(self.lane.ranges, 0, self.allowed)
            self._queue = self._opener.begin(self._setting, self._planner, ranges)
        buffer = self._queue.front(self._next_epoch).buffer
        return buffer.take(self.lane.advance(buffer.fitting(allowance)))

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        order = sorted(range(len(addresses)), key=addresses.__getitem__)
        groups = []
        first = 0
        while first < len(order):
            address = addresses[order[first]]
            spot = spot_of(address)
            window = self._planner.window(address)
            base = address - spot.position
            rest = (addresses[i] for i in itertools.islice(order, first, None))
            some = list(itertools.takewhile((base + window.stop).__gt__, rest))
            first += len(some)
            piece = self._planner.piece_at(spot.epoch, window, np.array([each - base for each in some]))
            if trial and len(piece.waiting) == 1:
                piece.read_here()
            piece.start()
            groups.append((piece, some))
        chunks = []
        for piece, some in groups:
            piece.finish()
            chunks.append(piece.buffer.take(some))
            piece.close()
        return Chunk.join(chunks).select(np.argsort(order).tolist())

    def stand_in(self, address: Address, attempt: int) -> Address:
        """First from the same window, whose indexes are at hand."""
        anywhere = super().stand_in(address, attempt)
        if attempt >= NEARBY_ATTEMPTS:
            return anywhere
        window = self._planner.window(address)
        position = window.start + spot_of(anywhere).position % (window.stop - window.start)
        return address - spot_of(address).position + position

    def close(self) -> None:
        if self._queue:
            self._queue.close()
