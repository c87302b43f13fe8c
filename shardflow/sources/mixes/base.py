"""What the two kinds of mix have in common: their description, and addresses that name a source."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from shardflow.batches.chunk import Address, Chunk
from shardflow.errors import StateError
from shardflow.graph.addresses import MIXED, is_kind, unwrapped
from shardflow.graph.node import Located, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.recipe import Recipe, Shuffle
from shardflow.graph.segment import Stage
from shardflow.graph.source import Source
from shardflow.graph.states import State, require_same
from shardflow.plan.order import Shuffling
from shardflow.sources.mixes.weights import Weights
from shardflow.stages.repeat import Repeat

T = TypeVar("T")


class MixSource(Source):
    """Each item comes from one of some named pipelines."""

    def __init__(self, recipes: Mapping[str, Recipe], weights: Weights) -> None:
        self.recipes = recipes
        self.weights = weights
        self.limits = next(iter(recipes.values())).source.limits
        self.exact = weights.exact
        self.endless = weights.endless

    def max_epochs(self, name: str) -> float | None:
        return self.weights.max_epochs.get(name)

    def describe_data(self) -> str:
        return "a mix"  # its sources are compared one by one, since more may be added

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        return ["exact"] if self.exact else []

    def describe_settings(self) -> str:
        return self.weights.describe()


def without_last_repeats(recipe: Recipe) -> Recipe:
    """The mix repeats a source anyway, and must see where its epochs end."""
    operations = list(recipe.operations)
    for place in reversed(range(len(operations))):
        if isinstance(operations[place], Repeat):
            del operations[place]
        elif not isinstance(operations[place], (Stage, Shuffle)):
            break
    return replace(recipe, operations=tuple(operations))


def saved_sources(
    program: Program, state: State | None, signature: Callable[[Program], dict[str, str]] = Program.signature
) -> dict[str, State]:
    """Each source's entry in a mix's state, if they all fit."""
    sources = {} if state is None else state["sources"]
    for name, source in sources.items():
        if name not in program.children:
            raise StateError(f'the state has a source "{name}" that this mix lacks; to retire it, give it weight 0')
        child = program.children[name]
        require_same(source["signature"], signature(child), f' for the source "{child.name[:-1]}"')
    return sources


class MixNode(SourceNode):
    """Leaves each address to a node of the source that it names."""

    program: Program

    def node_of(self, name: str) -> Node:
        raise NotImplementedError

    def _by_source(self, addresses: Sequence[Address], ask: Callable[[Node, list[Address]], Sequence[T]]) -> list[T]:
        places_by_name = defaultdict(list)
        for place, (_, name, _) in enumerate(addresses):
            places_by_name[name].append(place)
        found: dict[int, T] = {}
        for name, places in places_by_name.items():
            found |= zip(places, ask(self.node_of(name), [addresses[i][2] for i in places]))
        return [found[place] for place in range(len(addresses))]

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        items = self._by_source(addresses, lambda node, own: node.derive(own, trial).split())
        return Chunk.of([item._replace(address=address) for item, address in zip(items, addresses)])

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        return self._by_source(addresses, lambda node, own: node.locate(list(map(unwrapped, own))))

    def knows(self, address: Address) -> bool:
        return (
            is_kind(address, MIXED, 3)
            and address[1] in self.program.children
            and self.node_of(address[1]).knows(address[2])
        )

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [MIXED, address[1], self.node_of(address[1]).stand_in(address[2], attempt)]
