"""An endless, weighted blend of named streams."""

import math
from collections.abc import Callable

import numpy as np

from shardflow.plan import hashing
from shardflow.stages.addresses import MIXED, Address
from shardflow.stages.chunk import Chunk, Item
from shardflow.stages.inlet import Inlet
from shardflow.stages.node import Count, Node, State


class Mixing(Node):
    """Its state has, for each source: the source's own nodes, its held items, and how many it has given."""

    def __init__(
        self,
        weights: dict[str, float],
        sources: dict[str, State],
        drawn: int,
        key: int,
        open_source: Callable[[str], Node],
    ) -> None:
        self._names = sorted(weights)  # so that the order in which they were given does not matter
        self._edges = np.cumsum([weights[name] for name in self._names], dtype=np.float64)
        self._sources, self._drawn, self._key = sources, drawn, key
        self._nodes = {name: open_source(name) for name in self._names}
        self._inlets = {name: Inlet(node, sources[name]["held"]) for name, node in self._nodes.items()}
        self._given = {name: sources[name]["given"] for name in self._names}

    def pull(self, most: int) -> Chunk | None:
        draws = hashing.keys(self._key, np.arange(self._drawn, self._drawn + most)) >> np.uint64(11)
        items = []
        for number in np.searchsorted(self._edges / self._edges[-1], draws / 2.0**53, "right").tolist():
            name = self._names[number]
            item = self._inlets[name].next()
            assert item, "sources repeat for ever"
            items.append(Item(item.value, [MIXED, name, item.address], item.seed, item.origin))
            self._given[name] += 1
        self._drawn += most
        return Chunk.of(items)

    def state(self) -> list[State]:
        sources = {
            name: self._sources[name]
            | {"nodes": node.state(), "held": self._inlets[name].addresses(), "given": self._given[name]}
            for name, node in self._nodes.items()
        }
        return [{"drawn": self._drawn, "sources": sources}]

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        found: dict[int, Item] = {}
        for name, node in self._nodes.items():
            if places := [i for i, address in enumerate(addresses) if address[1] == name]:
                found |= zip(places, node.derive([addresses[i][2] for i in places], trial).split())
        return Chunk.of([found[i]._replace(address=address) for i, address in enumerate(addresses)])

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [MIXED, address[1], self._nodes[address[1]].stand_in(address[2], attempt)]

    def left(self) -> Count:
        return math.inf

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()
