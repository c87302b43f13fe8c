"""Taking items from a node one by one."""

from collections import deque

from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Item
from shardflow.stages.node import CHUNK, Node, restore


class Inlet:
    """The items of the last chunk that its node has not looked at yet. They are part of that node's state."""

    def __init__(self, upstream: Node, saved: list[Address]) -> None:
        self._upstream, self._saved = upstream, saved
        self._items: deque[Item] = deque()

    def next(self) -> Item | None:
        if not self._items:
            if self._saved:
                self._items += restore(self._upstream, self._saved)
                self._saved = []
            elif chunk := self._upstream.pull(CHUNK):
                self._items += chunk.split()
            else:
                return None
        return self._items.popleft()

    def put_back(self, item: Item) -> None:
        self._items.appendleft(item)

    def addresses(self) -> list[Address]:
        return self._saved or [item.address for item in self._items]
