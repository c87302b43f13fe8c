"""One lane whose length is known only once it has run dry."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shardflow.batches.chunk import Address, Item
from shardflow.errors import ShardflowError
from shardflow.execute.resources import Resources
from shardflow.graph.addresses import STAND_IN
from shardflow.graph.memory import Account
from shardflow.graph.node import Node
from shardflow.graph.snapshots import Snapshot
from shardflow.graph.states import State, States, is_count, read_count, read_list
from shardflow.stages.readers import ItemReader, Pending

OpenLane = Callable[[int, States | None, bool], Node]  # takes a lane, its states, and whether it is for padding


class Mark(NamedTuple):
    """Where a lane stood at some moment."""

    lane: int
    turn: int
    length: int | None
    lap: int | None
    snapshot: Snapshot
    ahead: list[Address]
    pending: Pending

    def state(self) -> State:
        own = {"lane": self.lane, "turn": self.turn, "length": self.length, "lap": self.lap}
        return own | {"nodes": self.snapshot.states(), "held": [*self.ahead, *self.pending.addresses()]}


class LaneReader:
    """Gives a lane's item of any later turn. It owns the lane's node.

    `turn` is that of its next item, and `length` is None until it has run dry. To pad it then goes round the share of
    the lane `lap`: its own, or if that has no items, the next that has.
    """

    def __init__(self, lane: int, lanes: int, saved: State | None, open_lane: OpenLane, resources: Resources) -> None:
        self._lane = lane
        self._lanes = lanes
        self._open_lane = open_lane
        self._resources = resources
        self.turn = read_count(saved, "turn")
        self.length: int | None = saved["length"] if saved else None
        self._lap: int | None = saved["lap"] if saved else None
        if not all(value is None or is_count(value) for value in (self.length, self._lap)) or (self._lap or 0) >= lanes:
            raise ValueError("a lane's place is impossible")
        self._ahead: deque[Item] = deque()
        self._account = Account(resources.ledger, buffer=f"the next items of lanes={lanes}")
        self._open(saved["nodes"] if saved else None, read_list(saved, "held"))

    def _open(self, states: States | None, held: list[Address]) -> None:
        resources = self._resources
        self.node = self._open_lane(self._lane if self._lap is None else self._lap, states, self._lap is not None)
        self._items = ItemReader(self.node, held, resources.ledger, resources.pull_bytes, 1)
        self._snapshot = self.node.snapshot()
        self._pulls = 0
        self._mark: Mark | None = None

    @property
    def known_turns(self) -> int:
        """It has at least that many items."""
        return self.turn + len(self._ahead) if self.length is None else self.length

    def look_ahead(self, turns: int, is_wanted: Callable[[int, int], bool]) -> None:
        """Until it is known whether the lane has that many items. `is_wanted` takes the lane and a turn."""
        while self.length is None and self.turn + len(self._ahead) < turns:
            self._mark = None
            if item := self._items.next():
                wanted = is_wanted(self._lane, self.turn + len(self._ahead))
                self._ahead.append(item if wanted else item._replace(value=None, size=0))
            else:
                self.length = self.turn + len(self._ahead)

    def take(self, turn: int, pads: bool) -> Item | None:
        """Those of the turns before it are other ranks'."""
        self._mark = None
        if not pads and self.length is not None and turn >= self.length:
            self.turn = turn + 1
            return None
        item = None
        while self.turn <= turn:
            item = self._ahead.popleft() if self._ahead else self._items.next()
            if not item:
                self.length = self.turn if self.length is None else self.length
                item = self._go_round() if pads else None
            self.turn += 1
        if item and self.length is not None and turn >= self.length:
            return item._replace(address=[STAND_IN, item.address])
        return item

    def _go_round(self) -> Item:
        first = self._lane if self._lap is None else self._lap
        for lane in range(first, first + self._lanes):
            self._close_node()
            self._lap = lane % self._lanes
            self._open(None, [])
            if item := self._items.next():
                return item
        raise ShardflowError("the pass is empty: its stages drop every item, in every lane")

    def mark(self) -> Mark:
        if not self._mark:
            if self._pulls != self._items.pulls:
                self._pulls = self._items.pulls
                self._snapshot = self.node.snapshot()
            self._items.report()
            self._account.set(sum(item.size for item in self._ahead))
            ahead = [item.address for item in self._ahead]
            pending = self._items.pending()
            self._mark = Mark(self._lane, self.turn, self.length, self._lap, self._snapshot, ahead, pending)
        return self._mark

    def _close_node(self) -> None:
        self._items.close()
        self.node.close()

    def close(self) -> None:
        self._account.close()
        self._close_node()
