"""The contract of a source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from shardflow.catalog.tokens.format import TokenizerName
from shardflow.errors import Failure
from shardflow.graph.node import Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.segment import Stage
from shardflow.graph.states import State, States
from shardflow.graph.step import Form
from shardflow.limits import DEFAULT_LIMITS, Limits
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout

if TYPE_CHECKING:
    from shardflow.execute.resources import Resources
    from shardflow.graph.program import Program
    from shardflow.graph.recipe import Options, Recipe


class Seat(NamedTuple):
    """For whom a chain is opened. One rank opens it for each of its lanes, as if they were ranks."""

    layout: Layout
    lane: int = 0  # which of the lanes it serves, if there are any
    sharers: int = 1  # the sources of a mix that divide the default window
    padding: bool = False  # its items have been read before, so their failures have been counted


class SavedChild(NamedTuple):
    """Where one of a source's `recipes` stands, as its state says."""

    signature: dict[str, str] | None  # None before its first item
    epoch: int
    nodes: States | None


class SourceSetting(NamedTuple):
    """What a source's node is opened with."""

    program: "Program"
    resources: "Resources"
    epoch: int
    seat: Seat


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
    form = Form.SAMPLES  # of its own items
    tokenizer: TokenizerName | None = None  # if they are rows of a token set
    has_segments = True  # False for token rows without "segment_ids"
    fixed_stats: Mapping[str, int] = MappingProxyType({})  # what an epoch of it adds to `Loader.stats()`
    recipes: Mapping[str, "Recipe"] = MappingProxyType({})  # other pipelines that it draws on
    rounds = 1  # their epochs that are set aside for each of its own
    repeats_children = False  # it opens them anew for each of their epochs, where otherwise each ends in a `repeat`
    exact = False  # it is an exact mix
    items_in_step = 0  # with lanes, those of a batch

    @property
    def counted(self) -> bool:
        """Its nodes have `left` and `skip`."""
        return self.size is not None

    def with_fixed_count(self, lanes: int) -> "Source | None":
        """A form of it that is counted, if its `recipes` and all later stages are."""
        return None

    def max_epochs(self, name: str) -> float | None:
        """For one of its `recipes`."""
        return None

    def describe_data(self) -> str:
        """Names the data by content. A state of other data is refused."""
        raise NotImplementedError

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        """Whatever decides the order besides the seed."""
        return ["shuffled" if shuffling.permute else "in order"]

    def describe_settings(self) -> str:
        """Whatever else decides its items. That may change at a restart, unless items are found again by counting."""
        return ""

    def was_described_as(self, data: str) -> bool:
        """Whether `data` is what an older release gives for this same data."""
        return False

    def earlier_shards(self, data: str) -> int | None:
        """If `data` is what `describe_data` gave before this source grew, how many shards it had then."""
        return None

    def size_of(self, shard_count: int) -> int:
        """Its `size` when it had that many."""
        raise ValueError("its source cannot have grown")

    def saved_children(self, state: State, epoch: int) -> dict[str, SavedChild]:
        """For its `recipes`. The signatures are those that lie in the state, and no copies."""
        return {}

    def saved_lanes(self, state: State) -> list[States]:
        """Likewise, the states of the program's `front`."""
        return []

    def explain(self, failure: Failure) -> str:
        """A sentence on the likely cause of a bad sample, if it knows of one."""
        return ""

    def first_stages(self, options: "Options") -> Sequence[Stage]:
        """Per-item stages that come before the user's, for work that belongs in the pool."""
        return ()

    def start(self) -> Opener:
        """What opens its nodes in one run. A source that keeps nothing from epoch to epoch is its own opener."""
        return self

    def start_dry(self) -> Opener:
        """The same for nodes that read nothing, and give only addresses. Only where the count is fixed."""
        return self.start()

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
