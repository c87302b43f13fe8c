"""The contract of a source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from shardflow.errors import Failure
from shardflow.graph.node import Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.segment import Stage
from shardflow.graph.states import State, States
from shardflow.limits import DEFAULT_LIMITS, Limits
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout

if TYPE_CHECKING:
    from shardflow.execute.resources import Resources
    from shardflow.graph.program import Program
    from shardflow.graph.recipe import Options, Recipe


class SourceSetting(NamedTuple):
    """What a source's node is opened with."""

    program: "Program"
    resources: "Resources"
    epoch: int
    sharers: int  # the sources of a mix that divide the default window


class Progress(NamedTuple):
    """How far a rank is in one epoch of a source, in samples."""

    left: int
    share: int


class Opener(Protocol):
    """Opens a source's node for each epoch."""

    def open(self, setting: SourceSetting, state: State | None) -> Node: ...


class Source:
    """The description of where a pipeline's items come from. It never changes, and it can be pickled."""

    size: int | None = None  # the samples in an epoch, where that is known without reading them
    endless = False
    has_window = False  # it shuffles within a window of stored bytes, and takes a share of the budget for reads
    local = True  # its reads go to this machine's disk
    growing = False  # a state from before shards were added to it may be loaded
    limits: Limits = DEFAULT_LIMITS
    shuffling = Shuffling()  # its order before any `shuffle()`
    classes: list[str] | None = None
    recipes: Mapping[str, "Recipe"] = MappingProxyType({})  # other pipelines that it draws on

    def describe_data(self) -> str:
        """Names the data by content. A state of other data is refused."""
        raise NotImplementedError

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        """Whatever decides the order besides the seed."""
        return ["shuffled" if shuffling.permute else "in order"]

    def was_described_as(self, data: str) -> bool:
        """Whether `data` is what an older release gives for this same data."""
        return False

    def earlier_shards(self, data: str) -> int | None:
        """If `data` is what `describe_data` gave before this source grew, how many shards it had then."""
        return None

    def size_of(self, shard_count: int) -> int:
        """Its `size` when it had that many."""
        raise ValueError("its source cannot have grown")

    def saved_children(self, state: State) -> dict[str, tuple[dict[str, str], States]]:
        """The signature and the states of each of its `recipes`, as they lie in its own state."""
        return {}

    def explain(self, failure: Failure) -> str:
        """A sentence on the likely cause of a bad sample, if it knows of one."""
        return ""

    def first_stages(self, options: "Options") -> Sequence[Stage]:
        """Per-item stages that come before the user's, for work that belongs in the pool."""
        return ()

    def start(self) -> Opener:
        """What opens its nodes in one run. A source that keeps nothing from epoch to epoch is its own opener."""
        return self

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        """Its node for one epoch, fresh or going on from what that node's `save` gave."""
        raise NotImplementedError

    def reshard(self, program: "Program", resharding: Resharding) -> State:
        """Its state on a rank of another world size. It raises StateError if it cannot be dealt anew."""
        raise NotImplementedError

    def progress(self, program: "Program", state: State, layout: Layout, counts: Counter[str]) -> Progress | None:
        """For reports only, so an estimate will do."""
        return None

    def stats(self, program: "Program", state: State | None, layout: Layout, counts: Counter[str]) -> dict[str, float]:
        """Its own entries in `Loader.stats()`."""
        return {}
