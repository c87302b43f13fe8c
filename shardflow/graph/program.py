"""A pipeline as it runs: a source, and then segments and steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardflow.graph.recipe import Options
from shardflow.graph.resharding import Resharding
from shardflow.graph.segment import Segment, Stage
from shardflow.graph.source import Source
from shardflow.graph.states import States
from shardflow.graph.step import Form, Step
from shardflow.plan.order import Shuffling


class Era(NamedTuple):
    """Epochs of a source that had begun before it grew, and so keep to the shards that it had then."""

    last_epoch: int
    shards: int
    size: int


class LastRound(NamedTuple):
    """Of every `rounds` epochs of a source, the `last` ones end after a share of their samples."""

    rounds: int
    last: int
    share: float


@dataclass(eq=False)
class Program:
    """What the compiler makes of a recipe. It holds nothing that runs."""

    source: Source
    options: Options
    shuffling: Shuffling
    name: str  # its path in a mix, such as "web/"; draws and statistics are named by it
    children: dict[str, "Program"]  # the programs of the source's recipes
    steps: list[Segment | Step] = field(default_factory=list)
    # Entry d of these describes the stream after the first d steps.
    counted: list[bool] = field(default_factory=list)
    endless: list[bool] = field(default_factory=list)
    form: Form = Form.SAMPLES  # of its outputs
    # True for batches as a built-in collate made them, None once the user's code has had a hand in them.
    collated: bool | None = False
    # The ranks' shares are not evened out, so the ranks take turns with the odd samples.
    rotates: bool = False
    # All ranks move in step through equal lanes, so that one state describes them all.
    shared: bool = False
    eras: tuple[Era, ...] = ()  # from a loaded state, the oldest first
    last_round: LastRound | None = None  # for a mix's source whose `max_epochs` is not whole
    # With lanes, the outermost program deals out the items of its `front`, which is opened once for each lane.
    front: "Program | None" = None
    lanes: int | None = None  # set in the front and its children

    @property
    def label(self) -> str | None:
        """Its name in a mix, as the user would write it."""
        return self.name[:-1] or None

    def era_of(self, epoch: int) -> Era | None:
        """None for an epoch of the whole source."""
        return next((era for era in self.eras if epoch <= era.last_epoch), None) if self.eras else None

    def length_changes(self, depth: int | None = None) -> set[int]:
        """The epochs at which growth may change the length of the stream after the first `depth` steps."""
        if self.front:
            return self.front.length_changes()
        epochs = {era.last_epoch + 1 for era in self.eras}
        if self.source.counted:
            for child in self.children.values():
                epochs |= _in_rounds(child.length_changes(), self.source.rounds)
        if epochs:
            for step in self.steps[:depth]:
                if isinstance(step, Step):
                    epochs = _in_rounds(epochs, step.rounds)
        return epochs

    def first_whole_epoch(self, depth: int | None = None) -> int:
        """From this epoch on, that stream draws on the whole source."""
        return max(self.length_changes(depth), default=0)

    def family(self) -> list["Program"]:
        children = [self.front] if self.front else self.children.values()
        return [self, *(member for child in children for member in child.family())]

    def descendant(self, names: Sequence[str]) -> "Program":
        if self.front:
            return self.front.descendant(names)
        return self.children[names[0]].descendant(names[1:]) if names else self

    def segments(self) -> list[Segment]:
        """Its own and its children's."""
        return [step for member in self.family() for step in member.steps if isinstance(step, Segment)]

    def policy(self, stage: Stage) -> str:
        return stage.errors or self.options.errors

    def drops(self, segment: Segment) -> bool:
        return self.options.errors == "skip" or any(stage.filters or stage.errors == "skip" for stage in segment.stages)

    def signature(self) -> dict[str, str]:
        """What must be the same for a state to load."""
        if self.front:
            front = self.front.signature()
            return front | {"order": ", ".join([front["order"], *self.source.describe_order(self.shuffling)])}
        order = [f"seed {self.options.seed}", *self.source.describe_order(self.shuffling)]
        if self.shuffling.head:
            order.append(f"the first {self.shuffling.head}")
        if self.last_round:
            order.append(f"{self.last_round.share:g} of the last epoch")
        stages = [step.signature() for step in self.steps if isinstance(step, Step)]
        kind = "one state for all ranks" if self.shared else "a state for each rank"
        return {
            "data": self.source.describe_data(),
            "order": ", ".join(order),
            "stages": f"[{', '.join(stages)}], {kind}",
        }

    def describe_settings(self) -> str:
        """What else decides its items, and may change at a restart unless they are found again by counting."""
        parts = [step.describe_settings() for step in self.steps if isinstance(step, Step)]
        parts += [
            f"{name}: {text}" for name in sorted(self.children) if (text := self.children[name].describe_settings())
        ]
        return ", ".join(filter(None, [self.source.describe_settings(), *parts]))

    def reshard(self, resharding: Resharding) -> States:
        """The new rank's states. Each step makes its own, and passes on what is left."""
        states = []
        for step in reversed(self.steps):
            if isinstance(step, Step):
                state, resharding = step.reshard(resharding)
                states.append(state)
        states.append(self.source.reshard(self, resharding))
        return states[::-1]


def _in_rounds(epochs: set[int], rounds: int) -> set[int]:
    return {epoch // rounds for epoch in epochs} | {-(-epoch // rounds) for epoch in epochs}
