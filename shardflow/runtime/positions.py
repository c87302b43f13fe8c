"""The source node for a map-style dataset. It gives indices; the first stage fetches the items."""

import numpy as np

from shardflow.plan import hashing
from shardflow.plan.split import bounds, part_at
from shardflow.runtime.lane import Lane, locate, total_of
from shardflow.runtime.program import Program
from shardflow.runtime.runner import Runner
from shardflow.stages.addresses import Address, unwrapped
from shardflow.stages.chunk import Chunk
from shardflow.stages.node import Lost, State


class Positions(Lane):
    def __init__(self, program: Program, runner: Runner, epoch: int, state: State | None) -> None:
        super().__init__(program, runner, epoch, state)
        self._counts = runner.meter.counts

    def _indices(self, first: int, count: int) -> np.ndarray:
        """For `count` consecutive addresses."""
        (epoch, lanes, position), size = locate(first), self.size_of(first)
        if position + count > size:
            raise Lost.because("its position is outside the data")
        shuffling, total = self._program.shuffling, total_of(self._program)
        key, positions = hashing.key("order", self._program.options.seed, epoch), np.arange(position, position + count)
        if shuffling.head is None:
            return hashing.permute(key, total, positions) if shuffling.permute else positions
        lane = part_at(position, size, lanes)  # a range never crosses from one lane to the next
        start, stop = bounds(size, lane, lanes)
        return bounds(total, lane, lanes)[0] + hashing.permute(key, stop - start, positions - start)

    def _chunk(self, addresses: list[Address]) -> Chunk:
        first = unwrapped(addresses[0])
        indices = self._indices(first, len(addresses))
        seeds = hashing.keys(hashing.key("sample", self._program.options.seed, locate(first)[0]), indices)
        return Chunk(indices.tolist(), addresses, seeds, [("the dataset", str(i), None) for i in indices.tolist()])

    def pull(self, most: int) -> Chunk | None:
        addresses = self.advance(most)
        self._counts["samples_read"] += len(addresses)
        return self._chunk(addresses) if addresses else None

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        return Chunk.join([self._chunk([address]) for address in addresses])
