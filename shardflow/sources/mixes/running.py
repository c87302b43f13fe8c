"""A mix in which each source runs on by itself, with a state of its own. Its count depends on the data.

Its state has the number of items `drawn`, and for each source: its `signature`, its own `nodes`, the items `held`
from it, how many it has `given`, and among how many `sharers` it divided the window when it started.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shardflow.batches.chunk import Chunk
from shardflow.errors import StateError
from shardflow.execute.chain import Chain
from shardflow.graph.addresses import MIXED
from shardflow.graph.memory import CHUNK, Allowance
from shardflow.graph.node import Count, Node
from shardflow.graph.program import Program
from shardflow.graph.resharding import Remainder, Resharding
from shardflow.graph.snapshots import Journal, LazyState, Snapshot
from shardflow.graph.source import Opener, SavedChild, Source, SourceSetting
from shardflow.graph.states import State, read_count, read_list
from shardflow.plan.split import Layout
from shardflow.sources.mixes.base import MixNode, MixSource, saved_sources
from shardflow.sources.mixes.counted import CountedMix
from shardflow.sources.mixes.draws import Draws, ExactDraws, RandomDraws
from shardflow.sources.mixes.weights import Weights
from shardflow.stages.readers import ItemReader, Pending


class RunningMix(MixSource):
    """Each source repeats on its own, for ever or up to its `max_epochs`."""

    def with_fixed_count(self, lanes: int) -> Source | None:
        return CountedMix(self.recipes, self.weights, lanes) if self.exact else None

    def saved_children(self, state: State, epoch: int) -> dict[str, SavedChild]:
        for name, each in state["sources"].items():
            if name in self.recipes and each.get("max_epochs") != self.max_epochs(name):
                raise StateError(
                    f'the state has max_epochs={each.get("max_epochs")} for the source "{name}", and this mix has '
                    f"{self.max_epochs(name)}. Where the count depends on the data, that cannot change at a restart"
                )
        return {name: SavedChild(each["signature"], epoch, each["nodes"]) for name, each in state["sources"].items()}

    def start(self) -> Opener:
        return _MixOpener(self.weights)

    def reshard(self, program: Program, resharding: Resharding) -> State:
        begun = [saved_sources(program, remainder.own) for remainder in resharding.remainders if remainder.own]
        sources = {}
        for name, first in (begun[0] if begun else {}).items():
            own = replace(resharding, remainders=[_of_source(each, name) for each in resharding.remainders])
            nodes = program.children[name].reshard(own.upstream())
            sources[name] = first | {"nodes": nodes, "held": own.dealt("held"), "given": own.largest("given")}
        draws = ExactDraws.reshard(resharding) if self.exact else {}
        return {"drawn": resharding.largest("drawn"), "sources": sources, **draws}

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


def _of_source(remainder: Remainder, name: str) -> Remainder:
    """As if the source's entry were one more node after its own."""
    if remainder.own is None:
        return remainder
    source = remainder.own["sources"][name]
    return replace(remainder, states=[*source["nodes"], source])


class _MixOpener:
    """Keeps a chain for each source from epoch to epoch."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._chains: dict[str, Chain] = {}

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        if not self._chains:
            children = setting.program.children
            self._chains = {name: Chain(children[name], setting.resources) for name in self._weights.names}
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
        nodes = None if state is None else read_list(state, "nodes")
        self.node = chain.open(setting.epoch, nodes, setting.seat._replace(sharers=self.sharers))
        self.items = ItemReader(self.node, read_list(state, "held"), resources.ledger, resources.pull_bytes, 1)
        self._snapshot = self.node.snapshot()
        self._pulls = 0

    def mark(self) -> _Mark:
        if self._pulls != self.items.pulls:
            self._pulls = self.items.pulls
            self._snapshot = self.node.snapshot()
        return _Mark(self._snapshot, self.items.pending(), self.given)


class _Mixing(MixNode):
    """Takes each item from the source that is drawn for it."""

    def __init__(self, setting: SourceSetting, state: State | None, chains: dict[str, Chain], weights: Weights) -> None:
        self.program = setting.program
        self._lanes_held = setting.resources.lanes_held
        saved = saved_sources(self.program, state)
        self._by_name = {name: _Ingredient(name, chain, setting, saved.get(name)) for name, chain in chains.items()}
        self._ingredients = list(self._by_name.values())
        self._sharers = {name: ingredient.sharers for name, ingredient in self._by_name.items()}
        self._draws: Draws = ExactDraws(weights, setting, state) if weights.exact else RandomDraws(weights, setting)
        self._drawn = read_count(state, "drawn")
        self._marks = Journal()
        for ingredient in self._ingredients:
            self._marks.set(ingredient.name, ingredient.mark())

    def node_of(self, name: str) -> Node:
        return self._by_name[name].node

    def prepare(self) -> None:
        for number in set(self._draws.sources(self._drawn, CHUNK // self._lanes_held + 1)):
            self._ingredients[number].node.prepare()

    def pull(self, allowance: Allowance) -> Chunk | None:
        while numbers := self._draws.sources(self._drawn, allowance.items):
            if chunk := self._take(numbers, allowance.size):
                return chunk
        return None

    def _take(self, numbers: list[int], room: int) -> Chunk | None:
        """From these sources in turn, until one has run out."""
        items: list[tuple[Any, ...]] = []
        for number in numbers:
            ingredient = self._ingredients[number]
            item = ingredient.items.next()
            if not item:
                self._draws.retire(number, self._drawn + len(items))
                break
            value, address, seed, provenance, size = item
            items.append((value, [MIXED, ingredient.name, address], seed, provenance, size))
            ingredient.given += 1
            room -= size
            if room < size:
                break
        self._drawn += len(items)
        for number in set(numbers[: len(items) + 1]):
            ingredient = self._ingredients[number]
            ingredient.items.report()
            self._marks.set(ingredient.name, ingredient.mark())
        self._marks.compact()
        return Chunk.of(items) if items else None

    def save(self) -> LazyState:
        own = {"drawn": self._drawn, **self._draws.state()}
        return functools.partial(_state, self.program, self._sharers, own, self._marks.mark())

    def left(self) -> Count:
        return math.inf if self.program.source.endless else None

    def close(self) -> None:
        for ingredient in self._ingredients:
            ingredient.items.close()
            ingredient.node.close()


def _state(program: Program, sharers: dict[str, int], own: State, marks: Callable[[], dict[str, _Mark]]) -> State:
    sources: dict[str, State] = {
        name: {
            "sharers": sharers[name],
            "nodes": mark.snapshot.states(),
            "held": mark.pending.addresses(),
            "given": mark.given,
            "signature": program.children[name].signature(),
        }
        for name, mark in marks().items()
    }
    for name, source in sources.items():
        if max_epochs := program.source.max_epochs(name):
            source["max_epochs"] = max_epochs
    return own | {"sources": sources}
