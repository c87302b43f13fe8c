"""An endless, weighted blend of named pipelines as a source.

Its state has the number of items `drawn`, and for each source: its `signature`, its own `nodes`, the items `held`
from it, how many it has `given`, and among how many `sharers` it divided the window when it started.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.errors import StateError
from shardflow.execute.chain import Chain
from shardflow.graph.addresses import MIXED, is_kind
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.recipe import Recipe
from shardflow.graph.resharding import Remainder, Resharding
from shardflow.graph.snapshots import Journal, LazyState, Snapshot
from shardflow.graph.source import Opener, Source, SourceSetting
from shardflow.graph.states import State, States, read_count, read_list, require_same
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout
from shardflow.stages.readers import ItemReader, Pending


class MixSource(Source):
    """Each item comes from a source that is drawn by weight, and each source repeats on its own."""

    endless = True

    def __init__(self, recipes: Mapping[str, Recipe], weights: Mapping[str, float]) -> None:
        self.recipes = recipes
        self.weights = weights
        self.limits = next(iter(recipes.values())).source.limits

    def describe_data(self) -> str:
        return "a mix"  # its sources are compared one by one, since more may be added

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        return []

    def saved_children(self, state: State) -> dict[str, tuple[dict[str, str], States]]:
        return {name: (source["signature"], source["nodes"]) for name, source in state["sources"].items()}

    def start(self) -> Opener:
        return _MixOpener(self.weights)

    def reshard(self, program: Program, resharding: Resharding) -> State:
        begun = [_saved_sources(program, remainder.own) for remainder in resharding.remainders if remainder.own]
        sources = {}
        for name, first in (begun[0] if begun else {}).items():
            own = replace(resharding, remainders=[_of_source(each, name) for each in resharding.remainders])
            nodes = program.children[name].reshard(own.upstream())
            sources[name] = first | {"nodes": nodes, "held": own.dealt("held"), "given": own.largest("given")}
        return {"drawn": resharding.largest("drawn"), "sources": sources}

    def stats(self, program: Program, state: State | None, layout: Layout, counts: Counter[str]) -> dict[str, float]:
        """Each source's share of the items, and how many epochs of it have been read."""
        sources = state["sources"] if state else {}
        given = max(1, sum(source["given"] for source in sources.values()))
        values: dict[str, float] = {}
        for name, child in program.children.items():
            source = sources.get(name)
            values[f"mix/{name}/share"] = source["given"] / given if source else 0.0
            values[f"mix/{name}/epochs"] = _epochs_read(child, source, layout, counts) if source else 0.0
        return values


def _epochs_read(child: Program, source: State, layout: Layout, counts: Counter[str]) -> float:
    rounds = max(node.get("round", 0) for node in source["nodes"])
    progress = child.source.progress(child, source["nodes"][0], layout, counts)
    if not progress:
        return float(rounds)
    return rounds + max(0.0, 1 - (progress.left + len(source["held"])) / max(1, progress.share))


def _saved_sources(program: Program, state: State | None) -> dict[str, State]:
    sources = {} if state is None else state["sources"]
    for name, source in sources.items():
        if name not in program.children:
            raise StateError(f'the state has a source "{name}" that this mix lacks; to retire it, give it weight 0')
        child = program.children[name]
        require_same(source["signature"], child.signature(), f' for the source "{child.name[:-1]}"')
    return sources


def _of_source(remainder: Remainder, name: str) -> Remainder:
    """As if the source's entry were one more node after its own."""
    if remainder.own is None:
        return remainder
    source = remainder.own["sources"][name]
    return replace(remainder, states=[*source["nodes"], source])


class _MixOpener:
    """Keeps a chain for each source from epoch to epoch."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._chains: dict[str, Chain] = {}

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        if not self._chains:
            children = setting.program.children
            # Sorted, so that the order in which they were given does not matter.
            self._chains = {name: Chain(children[name], setting.resources) for name in sorted(children)}
        return _Mixing(setting, state, self._chains, self._weights)


class _Mark(NamedTuple):
    """Where one source stood at some moment."""

    snapshot: Snapshot
    pending: Pending
    given: int


class _Ingredient:
    """One source of a running mix."""

    def __init__(self, name: str, chain: Chain, setting: SourceSetting, state: State | None) -> None:
        resources = setting.resources
        self.name = name
        # The window decides the order, so a source keeps the share that it started with when others are added.
        self.sharers = resources.windows if state is None else max(1, read_count(state, "sharers"))
        self.given = read_count(state, "given")
        self.node = chain.open(setting.epoch, None if state is None else read_list(state, "nodes"), self.sharers)
        self.items = ItemReader(self.node, read_list(state, "held"), resources.ledger, resources.pull_bytes, 1)
        self._snapshot = self.node.snapshot()
        self._pulls = 0

    def mark(self) -> _Mark:
        if self._pulls != self.items.pulls:
            self._pulls = self.items.pulls
            self._snapshot = self.node.snapshot()
        return _Mark(self._snapshot, self.items.pending(), self.given)


class _Mixing(SourceNode):
    """Draws the source of each item from a counter."""

    def __init__(
        self, setting: SourceSetting, state: State | None, chains: dict[str, Chain], weights: Mapping[str, float]
    ) -> None:
        self._program = setting.program
        saved = _saved_sources(self._program, state)
        self._by_name = {name: _Ingredient(name, chain, setting, saved.get(name)) for name, chain in chains.items()}
        self._ingredients = list(self._by_name.values())
        self._sharers = {name: ingredient.sharers for name, ingredient in self._by_name.items()}
        edges = np.cumsum([weights[name] for name in chains], dtype=np.float64)
        self._edges = edges / edges[-1]
        self._drawn = read_count(state, "drawn")
        rank = setting.resources.layout.rank
        worker = setting.resources.worker[0]
        self._key = hashing.key("mix", self._program.options.seed, self._program.name, setting.epoch, rank, worker)
        self._marks = Journal()
        for ingredient in self._ingredients:
            self._marks.set(ingredient.name, ingredient.mark())

    def pull(self, allowance: Allowance) -> Chunk | None:
        draws = hashing.keys(self._key, np.arange(self._drawn, self._drawn + allowance.items)) >> np.uint64(11)
        numbers = np.searchsorted(self._edges, draws / 2.0**53, "right").tolist()
        room = allowance.size
        items = []
        for number in numbers:
            ingredient = self._ingredients[number]
            item = ingredient.items.next()
            assert item, "sources repeat for ever"
            value, address, seed, provenance, size = item
            items.append((value, [MIXED, ingredient.name, address], seed, provenance, size))
            ingredient.given += 1
            room -= size
            if room < size:
                break
        self._drawn += len(items)
        for number in set(numbers[: len(items)]):
            ingredient = self._ingredients[number]
            ingredient.items.report()
            self._marks.set(ingredient.name, ingredient.mark())
        self._marks.compact()
        return Chunk.of(items)

    def save(self) -> LazyState:
        return functools.partial(_state, self._program, self._sharers, self._drawn, self._marks.mark())

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        places_by_name = defaultdict(list)
        for place, (_, name, _) in enumerate(addresses):
            places_by_name[name].append(place)
        found: dict[int, Item] = {}
        for name, places in places_by_name.items():
            found |= zip(places, self._by_name[name].node.derive([addresses[i][2] for i in places], trial).split())
        return Chunk.of([found[place]._replace(address=address) for place, address in enumerate(addresses)])

    def knows(self, address: Address) -> bool:
        return (
            is_kind(address, MIXED, 3)
            and address[1] in self._by_name
            and self._by_name[address[1]].node.knows(address[2])
        )

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [MIXED, address[1], self._by_name[address[1]].node.stand_in(address[2], attempt)]

    def left(self) -> Count:
        return math.inf

    def close(self) -> None:
        for ingredient in self._ingredients:
            ingredient.items.close()
            ingredient.node.close()


def _state(program: Program, sharers: dict[str, int], drawn: int, marks: Callable[[], dict[str, _Mark]]) -> State:
    sources = {
        name: {
            "sharers": sharers[name],
            "nodes": mark.snapshot.states(),
            "held": mark.pending.addresses(),
            "given": mark.given,
            "signature": program.children[name].signature(),
        }
        for name, mark in marks().items()
    }
    return {"drawn": drawn, "sources": sources}
