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

    def era_of(self, epoch: int) -> Era | None:
        """None for an epoch of the whole source."""
        return next((era for era in self.eras if epoch <= era.last_epoch), None) if self.eras else None

    def first_whole_epoch(self, depth: int | None = None) -> int:
        """From this epoch on, the stream after the first `depth` steps draws on the whole source."""
        epoch = self.eras[-1].last_epoch + 1 if self.eras else 0
        for step in self.steps[:depth]:
            if isinstance(step, Step):
                epoch = -(-epoch // step.rounds)
        return epoch

    def family(self) -> list["Program"]:
        return [self, *(member for child in self.children.values() for member in child.family())]

    def descendant(self, names: Sequence[str]) -> "Program":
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
        order = [f"seed {self.options.seed}", *self.source.describe_order(self.shuffling)]
        if self.shuffling.head:
            order.append(f"the first {self.shuffling.head}")
        stages = [step.signature() for step in self.steps if isinstance(step, Step)]
        kind = "one state for all ranks" if self.shared else "a state for each rank"
        return {
            "data": self.source.describe_data(),
            "order": ", ".join(order),
            "stages": f"[{', '.join(stages)}], {kind}",
        }

    def reshard(self, resharding: Resharding) -> States:
        """The new rank's states. Each step makes its own, and passes on what is left."""
        states = []
        for step in reversed(self.steps):
            if isinstance(step, Step):
                state, resharding = step.reshard(resharding)
                states.append(state)
        states.append(self.source.reshard(self, resharding))
        return states[::-1]
