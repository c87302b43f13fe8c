"""Shards with an index as a source: the plan's windows, read by ranges."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardflow.batches.chunk import Address, Chunk
from shardflow.catalog.dataset import ShardSet
from shardflow.errors import Failure
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Node
from shardflow.graph.segment import NO_SUCH_FIELD
from shardflow.graph.source import Opener, SourceSetting
from shardflow.graph.states import State
from shardflow.plan import riffle, split
from shardflow.plan.copies import Portions
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Ranges
from shardflow.sources.lane import Lane, spot_of
from shardflow.sources.piece_queue import PieceQueue
from shardflow.sources.pieces import Piece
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
        parts = ["riffled"] if shuffling.riffles else super().describe_order(shuffling)
        return [*parts, *(self.describe_sizes(shuffling) if shuffling.permute else ())]

    def divided_shuffling(self, setting: SourceSetting) -> Shuffling:
        program = setting.program
        if not program.shuffling.riffle:
            return super().divided_shuffling(setting)
        whole = replace(program.shuffling, rotates=program.rotates)
        return riffle.divided(whole, program.lanes or 1, setting.seat.sharers)

    def start(self) -> Opener:
        return _IndexedOpener(self)


class _IndexedOpener:
    """Keeps what lasts from one epoch's node to the next: the planner, and the reads that were started early."""

    def __init__(self, source: IndexedSource) -> None:
        self._source = source
        self._planner: Planner | None = None
        self._early: dict[int, PieceQueue] = {}  # for each of the rank's lanes, if it has any

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        shuffling = self._source.divided_shuffling(setting)
        if not self._planner or self._planner.shuffling != shuffling:
            while self._early:
                self._early.popitem()[1].close()
            self._planner = Planner(self._source.shards, self._source.portions, shuffling, setting)
        return _IndexedNode(setting, state, self, self._planner)

    def begin(self, setting: SourceSetting, planner: Planner, ranges: Ranges) -> PieceQueue:
        """The reads for these ranges, which are under way already if the epoch before guessed them right."""
        early = None if setting.seat.padding else self._early.pop(setting.seat.lane, None)
        if early and early.ranges == ranges:
            return early
        if early:
            early.close()
        return PieceQueue(planner, setting.resources, ranges)

    def next_epoch(self, setting: SourceSetting, planner: Planner, limit: int | None) -> PieceQueue:
        if setting.seat.lane not in self._early:
            lane = Lane(setting.program, setting.seat.layout, setting.epoch + 1, None)
            ranges = split.section(lane.ranges, 0, limit)
            self._early[setting.seat.lane] = PieceQueue(planner, setting.resources, ranges)
        return self._early[setting.seat.lane]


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
        if not self.resources.settings.reads_next_epoch or self._setting.seat.padding:
            return None
        return self._opener.next_epoch(self._setting, self._planner, self._limit)

    def _begun_queue(self) -> PieceQueue:
        if not self._queue:
            self._limit = self.allowed if self.allowed < self.lane.left else None
            ranges = split.section(self.lane.ranges, 0, self.allowed)
            self._queue = self._opener.begin(self._setting, self._planner, ranges)
        return self._queue

    def prepare(self) -> None:
        if self.allowed > 0:
            self._begun_queue().prepare()

    def fetch(self, allowance: Allowance) -> Chunk:
        buffer = self._begun_queue().front(self._next_epoch).buffer
        return buffer.take(self.lane.advance(buffer.fitting(allowance)))

    def _pieces(self, addresses: list[int]) -> Iterator[tuple[Piece, list[int]]]:
        """For sorted addresses, a piece for those in each window."""
        first = 0
        while first < len(addresses):
            spot = spot_of(addresses[first])
            window = self._planner.window(addresses[first])
            base = addresses[first] - spot.position
            some = addresses[first : bisect.bisect_left(addresses, base + window.stop)]
            first += len(some)
            yield self._planner.piece_at(spot.epoch, window, np.array([each - base for each in some])), some

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        found = {
            address: [Located(key, url, self.program.label) for key in keys]
            for piece, some in self._pieces(sorted(set(addresses)))
            for address, (keys, url) in zip(some, piece.keys())
        }
        return [found[address] for address in addresses]

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        order = sorted(range(len(addresses)), key=addresses.__getitem__)
        groups = []
        for piece, some in self._pieces([addresses[i] for i in order]):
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
