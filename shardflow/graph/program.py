"""A pipeline as it runs: a source, and then segments and steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardflow.graph.recipe import Options
from shardflow.graph.resharding import Resharding
from shardflow.graph.segment import Segment, Stage
from shardflow.graph.source import Source
from shardflow.graph.states import States
from shardflow.graph.step import Form, Step
from shardflow.plan.order import Shuffling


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
