"""Taking many items from each lane at once, and putting them in order column by column."""

from collections.abc import Callable

import numpy as np

from shardflow.batches.chunk import Chunk
from shardflow.graph.memory import Account, Allowance, Ledger
from shardflow.graph.node import Node

_FROM_EACH_LANE = 512
_FEWEST = 2048
_GROWTH = 8


class _Lane:
    """The items that were pulled from one lane and not yet swept. They are those of the turns from `first` on."""

    def __init__(self, node: Node, turn: int) -> None:
        self.node = node
        self.first = turn
        self.stop = turn
        self.chunks: list[Chunk] = []

    def fill(self, first: int, stop: int, room: int) -> int:
        """Pull up to the turn `stop`, as far as there is room, and in any case up to `first`. Gives the bytes held."""
        size = sum(chunk.size for chunk in self.chunks)
        while self.stop <= first or (self.stop < stop and size < room):
            if self.stop <= first:  # all so far are a neighbour's
                self.first = self.stop
                self.chunks = []
                size = 0
            chunk = self.node.pull(Allowance(stop - self.stop, max(1, room - size)))
            assert chunk, "its count is fixed"
            self.chunks.append(chunk)
            self.stop += len(chunk)
            size += chunk.size
        return size

    def pass_to(self, turn: int) -> None:
        while self.chunks and self.first < turn:
            chunk = self.chunks.pop(0)
            passed = min(len(chunk), turn - self.first)
            if passed < len(chunk):
                self.chunks.insert(0, chunk.select(slice(passed, None)))
            self.first += passed


class Sweeps:
    """Gives the items with the numbers that it is asked for, which ascend. It owns the lanes' nodes.

    `open_lane` takes a lane and the turn at which to open it. A sweep holds about `room` bytes.
    """

    def __init__(self, lanes: int, held: int, open_lane: Callable[[int, int], Node], ledger: Ledger, room: int) -> None:
        self._count = lanes
        self._open_lane = open_lane
        self._room = room
        self._most = max(_FEWEST, _FROM_EACH_LANE * held)
        self._lanes: dict[int, _Lane] = {}
        self._account = Account(ledger)
        self._swept: Chunk | None = None
        self._order = np.empty(0, np.int64)  # the places in that of the items which are still to be given
        self.wanted = 1  # the items for the next sweep; one at first, since a sample may have any size

    def __len__(self) -> int:
        return len(self._order)

    def open(self, first_turns: dict[int, int]) -> None:
        """All lanes start to read at once."""
        for lane, turn in first_turns.items():
            self._lanes[lane] = _Lane(self._open_lane(lane, turn), turn)
            self._lanes[lane].node.prepare()

    def sweep(self, numbers: np.ndarray) -> None:
        """Take in the first of these items, and as many more as fit."""
        turns, lanes = np.divmod(numbers, self._count)
        present, firsts, groups = np.unique(lanes, return_index=True, return_inverse=True)
        lasts = np.zeros(len(present), np.int64)
        lasts[groups] = turns  # the later of each lane's wins
        stops = np.zeros(len(present), np.int64)
        size = 0
        for group in np.argsort(firsts).tolist():
            if size < 2 * self._room:
                lane = self._lanes[int(present[group])]
                size += lane.fill(int(turns[firsts[group]]), int(lasts[group]) + 1, 2 * self._room // len(present))
                stops[group] = lane.stop
        missing = np.flatnonzero(turns >= stops[groups])
        count = int(missing[0]) if len(missing) else len(numbers)
        self._join(present.tolist(), groups[:count], turns[:count])
        assert self._swept
        self._account.set(self._swept.size + sum(chunk.size for lane in self._lanes.values() for chunk in lane.chunks))
        self.wanted = max(1, min(self._most, _GROWTH * count, self._room * count // max(1, self._swept.size)))

    def _join(self, present: list[int], groups: np.ndarray, turns: np.ndarray) -> None:
        stops = np.zeros(len(present), np.int64)
        stops[groups] = turns + 1
        shifts = np.zeros(len(present), np.int64)
        chunks: list[Chunk] = []
        joined = 0
        for group in np.flatnonzero(stops).tolist():
            lane = self._lanes[present[group]]
            shifts[group] = joined - lane.first
            joined += lane.stop - lane.first
            chunks += lane.chunks
            lane.pass_to(int(stops[group]))
        self._swept = Chunk.join(chunks, stored=True)
        self._order = turns + shifts[groups]

    def take(self, allowance: Allowance) -> Chunk:
        assert self._swept
        count = allowance.fitting(self._swept.size // len(self._swept))
        chunk = self._swept.pick(self._order[:count])
        self._order = self._order[count:]
        if not len(self._order):
            self._account.add(-self._swept.size)
            self._swept = None
        return chunk

    def close(self) -> None:
        self._account.close()
        for lane in self._lanes.values():
            lane.node.close()
