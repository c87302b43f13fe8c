"""The base of sources that know their size. It gives them the split over ranks, `len()`, `skip` and elastic resume."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardflow.batches import columns
from shardflow.batches.chunk import Address, Chunk
from shardflow.graph.addresses import unwrapped
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Located, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.source import Opener, Progress, Source, SourceSetting
from shardflow.graph.states import State
from shardflow.plan import hashing, split
from shardflow.plan.split import Layout
from shardflow.sources import lane
from shardflow.sources.lane import Lane, size_of_epoch, spot_of

_NUMBER_BYTES = 32


class SizedSource(Source):
    """As it stands, its items are the samples' numbers, in the epoch's order.

    So a subclass needs only `size`, `describe_data`, and a first stage that fetches a sample by its number.
    One that reads many samples at a time opens a `SizedNode` of its own.
    """

    size: int
    label = "the source"  # in the place of a shard's name, in the reports of bad samples

    def keys_of(self, numbers: list[int]) -> list[str]:
        """What `locate` calls these samples."""
        return list(map(str, numbers))

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        return _Numbering(setting, state, self)

    def start_dry(self) -> Opener:
        return _DryOpener()

    def reshard(self, program: Program, resharding: Resharding) -> State:
        return lane.reshard(program, resharding)

    def progress(self, program: Program, state: State, layout: Layout, counts: Counter[str]) -> Progress | None:
        return Progress(split.length(state["ranges"]), -(-self.size // layout.world_size))


class SizedNode(SourceNode):
    """Keeps the rank's lane. A subclass writes `fetch`, `derive` and `locate`, which turn addresses into items."""

    def __init__(self, setting: SourceSetting, state: State | None) -> None:
        self.program = setting.program
        self.resources = setting.resources
        self.lane = Lane(setting.program, setting.seat.layout, setting.epoch, state)
        self.allowed = self.lane.left  # fewer, once `limit` has been called

    def fetch(self, allowance: Allowance) -> Chunk:
        """The next items, whose addresses it takes with `lane.advance`. The lane has all that the allowance asks."""
        raise NotImplementedError

    def pull(self, allowance: Allowance) -> Chunk | None:
        if self.allowed <= 0:
            return None
        chunk = self.fetch(allowance if allowance.items <= self.allowed else Allowance(self.allowed, allowance.size))
        count = len(chunk)
        self.allowed -= count
        self.resources.count_samples(self.program, count)
        return chunk

    def save(self) -> LazyState:
        return self.lane.state()

    def left(self) -> Count:
        return self.lane.left

    def skip(self, count: int) -> None:
        self.lane.skip(count)
        self.allowed -= count

    def limit(self, count: int) -> None:
        self.allowed = min(self.allowed, count)

    def knows(self, address: Address) -> bool:
        return lane.is_address(self.program, address)

    def stand_in(self, address: Address, attempt: int) -> Address:
        spot = spot_of(address)
        draw = hashing.key("stand-in", self.program.options.seed, address, attempt)
        return address - spot.position + draw % size_of_epoch(self.program, spot.epoch, spot.lanes)


class _DryNode(SizedNode):
    """Gives only addresses."""

    def fetch(self, allowance: Allowance) -> Chunk:
        return Chunk.of_addresses(self.lane.advance(allowance.items))


class _DryOpener:
    """Opens those."""

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        return _DryNode(setting, state)


@functools.lru_cache(256)
def _epoch_key(seed: int, epoch: int) -> int:
    return hashing.key("sample", seed, epoch)


def sample_seeds(seed: int, epoch: int, numbers: np.ndarray) -> np.ndarray:
    return hashing.keys(_epoch_key(seed, epoch), numbers)


class _Numbering(SizedNode):
    """Gives the numbers of the samples, fully permuted where they are shuffled."""

    def __init__(self, setting: SourceSetting, state: State | None, source: SizedSource) -> None:
        super().__init__(setting, state)
        self._source = source

    def _numbers(self, first: int, count: int) -> np.ndarray:
        """For `count` consecutive addresses."""
        epoch, lanes, position = spot_of(first)
        shuffling = self.program.shuffling
        total = self.program.source.size
        assert total is not None
        key = hashing.key("order", self.program.options.seed, epoch)
        positions = np.arange(position, position + count)
        if shuffling.head is None:
            return hashing.permute(key, total, positions) if shuffling.permute else positions
        size = size_of_epoch(self.program, epoch, lanes)
        number = split.part_at(position, size, lanes)  # a range never crosses from one lane to the next
        start, stop = split.bounds(size, number, lanes)
        return split.bounds(total, number, lanes)[0] + hashing.permute(key, stop - start, positions - start)

    def _chunk(self, addresses: Sequence[Address]) -> Chunk:
        first = unwrapped(addresses[0])
        numbers = self._numbers(first, len(addresses))
        return Chunk(
            numbers.tolist(),
            addresses,
            sample_seeds(self.program.options.seed, spot_of(first).epoch, numbers),
            [(self._source.label, str(number), None) for number in numbers.tolist()],
            _NUMBER_BYTES * len(addresses),
        )

    def fetch(self, allowance: Allowance) -> Chunk:
        return self._chunk(self.lane.advance(allowance.items))

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        return Chunk.join([self._chunk([address]) for address in addresses])

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        keys = self._source.keys_of(columns.rows(self.derive(addresses).items))
        return [[Located(key, None, self.program.label)] for key in keys]
