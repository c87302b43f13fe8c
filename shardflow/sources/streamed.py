"""Shards without an index as a source: several are read at once, and their blocks are interleaved."""

import contextlib
import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardflow.batches.chunk import Address, Chunk
from shardflow.errors import StateError
from shardflow.graph.addresses import EPOCH_SHIFT
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Located, Lost, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.source import Progress, SourceSetting
from shardflow.graph.states import State, is_count, read_count, read_list
from shardflow.limits import MiB
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout
from shardflow.sources.shards import NEARBY_ATTEMPTS, ShardSource
from shardflow.sources.stream_readers import Rereading, StreamBlock, StreamReaders, read_blocks
from shardflow.sources.stream_window import OFFSET_BITS, SAMPLE_BITS, StreamWindow, locate
from shardflow.storage import urls

# Saved states pin these three.
_STRANDS = 8
_UNSHUFFLED_STRANDS = 4
_LARGEST_BLOCK = MiB

_UNSHUFFLED_LEAD = 64 * MiB


class StreamedSource(ShardSource):
    """Whole shards are dealt to the ranks, and their samples are counted only by reading them."""

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        return [*super().describe_order(shuffling), *self.describe_sizes(shuffling)]

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        return _StreamedNode(self, setting, state)

    def reshard(self, program: Program, resharding: Resharding) -> State:
        raise StateError(
            f"the state is from {resharding.remainders[0].layout.world_size} ranks and this job has "
            f"{resharding.layout.world_size}, but streamed shards resume only at the same world size, each rank from "
            "its own place; `shardflow index` gives them an index, for the next run"
        )

    def progress(self, program: Program, state: State, layout: Layout, counts: Counter[str]) -> Progress | None:
        share = counts[_share_count(program)]
        return Progress(max(0, share - state["before"] - state["used"]), share) if share else None


def _share_count(program: Program) -> str:
    """The name under which the node counts its guess at the samples in this rank's share."""
    return f"{program.name}streamed_share"


class _Place(NamedTuple):
    """Where a strand stands."""

    shard: int  # which of its own
    offset: int
    sample: int  # the number in that shard of the sample at the offset


class _StreamedNode(SourceNode):
    """Its state is where each strand stood when the window began, the samples `before` it, and those `used` of it."""

    def __init__(self, source: StreamedSource, setting: SourceSetting, state: State | None) -> None:
        self._shards = source.shards
        self._program = setting.program
        self._resources = setting.resources
        self._epoch = setting.epoch
        self._layout = setting.seat.layout
        self._shuffling = source.divided_shuffling(setting)
        self._block_bytes = min(self._shuffling.block_bytes, _LARGEST_BLOCK)
        self._key = hashing.key("order", self._program.options.seed, self._epoch)
        self._every = 1
        self._phase = 0
        self._strands = self._deal()
        self._places = [_Place(0, 0, 0)] * len(self._strands)
        self._turn = read_count(state, "turn")
        if state is not None:
            self._places = [_Place(*place) for place in read_list(state, "places")]
            counts = all(is_count(value) for place in self._places for value in place)
            if not counts or len(self._places) != len(self._strands) or self._turn >= max(1, len(self._strands)):
                raise ValueError("its places in the shards are impossible")
        self._mark = self._marked(read_count(state, "before"))
        self._used = read_count(state, "used")
        self._readers: StreamReaders | None = None
        self._window: StreamWindow | None = None
        read_bytes = self._resources.read_bytes
        window = self._shuffling.window_bytes if self._shuffling.permute else 0
        self._lead = window or _UNSHUFFLED_LEAD
        self._reading_room = max(read_bytes // 8, (read_bytes - window) * 3 // 4)
        self._rereading: Rereading | None = None

    def _deal(self) -> list[list[int]]:
        """This reader's shards, as strands."""
        count = len(self._shards.table.shards)
        mine = (hashing.permutation(self._key, count) if self._shuffling.deal else np.arange(count)).tolist()
        for part, parts in (self._layout, self._resources.worker):
            if len(mine) >= parts:
                mine = mine[part::parts]
            else:  # too few to deal, so all read them and keep different samples
                self._phase += self._every * part
                self._every *= parts
        strands = min(len(mine), _STRANDS if self._shuffling.permute else _UNSHUFFLED_STRANDS)
        return [mine[strand::strands] for strand in range(strands)]

    def _marked(self, before: int) -> State:
        return {"before": before, "turn": self._turn, "places": list(map(list, self._places))}

    def _describe(self, shard: int) -> str:
        return f"reading {urls.redact(self._shards.table.shards[shard].url)}"

    def _read(self, strand: int) -> StreamBlock | None:
        if not self._readers:
            rest = [(shards[place.shard :], place.offset) for shards, place in zip(self._strands, self._places)]
            self._readers = StreamReaders(
                self._shards, self._resources, rest, self._block_bytes, self._lead, self._reading_room
            )
        place = self._places[strand]
        with self._resources.waiting("storage", functools.partial(self._describe, self._strands[strand][place.shard])):
            found = self._readers.next(strand)
        if found:
            self._places[strand] = _Place(place.shard, found.stop, place.sample + len(found.block))
        else:
            self._places[strand] = _Place(place.shard + 1, 0, 0)
        return found

    def _next_block(self) -> tuple[StreamBlock, np.ndarray] | None:
        """The next block, and the samples of it that are ours."""
        while any(place.shard < len(shards) for place, shards in zip(self._places, self._strands)):
            strand = self._turn
            place = self._places[strand]
            found = self._read(strand) if place.shard < len(self._strands[strand]) else None
            if self._shuffling.permute or not found:
                self._turn = (strand + 1) % len(self._strands)
            if found:
                first = (self._phase - place.sample - found.shard - self._epoch) % self._every
                return found, np.arange(first, len(found.block), self._every)
        return None

    def _gather(self, window: StreamWindow) -> None:
        shuffling = self._shuffling
        size = 0
        while not window.count or (
            shuffling.permute and (size < shuffling.window_bytes or window.count < shuffling.window_samples)
        ):
            if not (following := self._next_block()):
                return
            found, picks = following
            if len(picks):
                size += found.stop - found.start
                window.add(found, picks)
            del following, found  # the window may have written it out

    def _next_window(self) -> StreamWindow:
        if self._window:
            self._mark = self._marked(self._mark["before"] + self._window.count)
            self._used = 0
            self._window.close()
        resources = self._resources
        window = StreamWindow(self._program, resources, self._epoch, resources.read_bytes - self._reading_room)
        self._window = window
        self._gather(window)
        order = None
        if self._shuffling.permute:
            key = hashing.key(self._key, "window", self._layout.rank, resources.worker[0], self._mark["before"])
            order = hashing.permutation(key, window.count)
        window.arrange(order, self._used)
        self._guess_share(self._mark["before"] + window.count)
        return window

    def _guess_share(self, samples: int) -> None:
        """From the part of the share's bytes that these samples took."""
        done = 0.0
        for place, shards in zip(self._places, self._strands):
            size = place.shard < len(shards) and self._shards.table.shards[shards[place.shard]].size
            done += place.shard + (min(1.0, place.offset / size) if size else 0)
        share = round(samples * sum(map(len, self._strands)) / done) if done else samples
        self._resources.meter.counts[_share_count(self._program)] = share

    def pull(self, allowance: Allowance) -> Chunk | None:
        self._stop_rereading()
        window = self._window
        while not window or self._used >= window.count:
            window = self._next_window()
            if not window.count:
                return None
        chunk = window.take(allowance)
        self._used += len(chunk)
        self._resources.count_samples(self._program, len(chunk))
        return chunk

    def save(self) -> LazyState:
        return self._mark | {"used": self._used}

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by shard and block offset
        for place, address in enumerate(addresses):
            shard, offset, _ = locate(address)
            wanted[shard][offset].append(place)
        chunks: dict[int, Chunk] = {}
        for shard, places in sorted(wanted.items()):
            for offset in sorted(places):
                found = self._reread(shard, offset)
                chunks |= {place: self._sample(found, addresses[place]) for place in places[offset]}
        if trial:
            self._stop_rereading()
        return Chunk.join([chunks[place] for place in range(len(addresses))])

    def _reread(self, shard: int, offset: int) -> StreamBlock:
        """The shard stays open, since a state's items come back a few at a time and a pipe cannot seek."""
        if not self._rereading or not self._rereading.reaches(shard, offset):
            self._stop_rereading()
            reader = self._resources.fetcher(self._shards).readers[0]
            self._rereading = Rereading(shard, read_blocks(reader, self._shards, shard, offset, self._block_bytes))
        found = self._rereading.block_at(offset)
        if not found:
            raise Lost.because(f"{urls.redact(self._shards.table.shards[shard].url)} has changed")
        return found

    def _stop_rereading(self) -> None:
        if self._rereading:
            self._rereading.close()
            self._rereading = None

    def _sample(self, found: StreamBlock, address: int) -> Chunk:
        number = locate(address)[2] % len(found.block)  # a stand-in is chosen before its block's length is known
        with contextlib.closing(
            StreamWindow(self._program, self._resources, address >> EPOCH_SHIFT, math.inf)
        ) as window:
            window.add(found, np.array([number]))
            window.arrange(None)
            chunk = window.take(Allowance(1, sys.maxsize))
        chunk.addresses = [address]
        return chunk

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        """With no index, their blocks are read again."""
        provenances = self.derive(addresses, trial=True).provenances
        return [[Located(key, shard, self._program.label)] for shard, key, _ in provenances]

    def knows(self, address: Address) -> bool:
        return type(address) is int and address >= 0 and locate(address)[0] < len(self._shards.table.shards)

    def stand_in(self, address: Address, attempt: int) -> Address:
        """From the same block, or failing that from the start of any shard, which even a pipe reaches quickly."""
        draw = hashing.key("stand-in", self._program.options.seed, address, attempt)
        if attempt >= NEARBY_ATTEMPTS:
            shard = (draw >> 32) % len(self._shards.table.shards)
            address = (address >> EPOCH_SHIFT << EPOCH_SHIFT) + (shard << OFFSET_BITS + SAMPLE_BITS)
        return (address >> SAMPLE_BITS << SAMPLE_BITS) + draw % (1 << SAMPLE_BITS)

    def left(self) -> Count:
        return None

    def close(self) -> None:
        self._stop_rereading()
        if self._readers:
            self._readers.close()
        if self._window:
            self._window.close()
