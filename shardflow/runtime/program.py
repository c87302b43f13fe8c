"""From a recipe to the steps that run: fusing stages, placing the shuffle, and telling whether the count is fixed."""

from dataclasses import dataclass, field, replace

from shardflow.limits import DEFAULT_LIMITS, Limits
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.runtime.recipe import Dataset, Grouped, Mix, Operation, Options, Recipe, Shards, Shuffle
from shardflow.stages.batch import Batch, Flatten
from shardflow.stages.collate import Collate, Tensorize, Unbatch
from shardflow.stages.decode import Decode
from shardflow.stages.flow import Repeat, Take
from shardflow.stages.functions import Expand, Fetch
from shardflow.stages.node import Step
from shardflow.stages.pack import Pack
from shardflow.stages.segment import Segment, Stage
from shardflow.stages.shuffle import Buffer

_DEFAULT_BUFFER = 1000


@dataclass(eq=False)
class Program:
    source: Shards | Dataset | Mix
    options: Options
    shuffling: Shuffling
    limits: Limits
    name: str  # its path in a mix, such as "web/"
    steps: list[Segment | Step] = field(default_factory=list)
    children: dict[str, "Program"] = field(default_factory=dict)
    # Entry d of these describes the stream after the first d steps.
    counted: list[bool] = field(default_factory=list)
    endless: list[bool] = field(default_factory=list)

    @property
    def streamed(self) -> bool:
        return isinstance(self.source, Shards) and not self.source.shards.table.indexed

    @property
    def shared(self) -> bool:
        """Whether all ranks move in step through equal lanes, so that one state describes them all."""
        drifts = self.options.uneven == "keep" and any(isinstance(step, Repeat) for step in self.steps)
        return self.counted[-1] and not drifts and not self.name

    def family(self) -> list["Program"]:
        return [self, *(member for child in self.children.values() for member in child.family())]

    def policy(self, stage: Stage) -> str:
        return stage.errors or self.options.errors

    def drops(self, segment: Segment) -> bool:
        return self.options.errors == "skip" or any(stage.filters or stage.errors == "skip" for stage in segment.stages)

    def signature(self) -> dict[str, str]:
        """What must be the same for a state to load."""
        data, order = "a mix", f"seed {self.options.seed}"
        if not isinstance(self.source, Mix):
            order += ", shuffled" if self.shuffling.permute else ", in order"
        if isinstance(self.source, Dataset):
            data = f"a dataset of {self.source.size:,} items"
        elif isinstance(self.source, Shards):
            data, options = self.source.shards.table.identity, self.shuffling
            if options.permute or self.streamed:
                order += f", block_size {options.block_bytes}, window_size {options.window_bytes}"
                order += f", shuffle({options.window_samples})" * (options.window_samples > 1)
        if self.shuffling.head:
            order += f", the first {self.shuffling.head}"
        stages = [step.signature() for step in self.steps if isinstance(step, Step)]
        kind = "one state for all ranks" if self.shared else "a state for each rank"
        return {"data": data, "order": order, "stages": f"[{', '.join(stages)}], {kind}"}

    def _add(self, step: Segment | Step) -> None:
        counted, endless = self.counted[-1], self.endless[-1]
        if isinstance(step, Segment):
            counted &= not self.drops(step)
        else:
            counted &= step.counted
            endless = (endless or step == Repeat(None)) and not isinstance(step, Take)
        self.steps.append(step)
        self.counted.append(counted)
        self.endless.append(endless)


def compile_recipe(
    recipe: Recipe, repeat: bool = False, name: str = "", shuffle: bool = False, marks: bool = False
) -> Program:
    """With `repeat`, a finite recipe is made endless. `shuffle` and `marks` come from the stages after a mix."""
    source = recipe.source
    unpacked = _unpack(recipe.operations)
    if shuffle and not any(isinstance(operation, (Shuffle, Take)) for operation in unpacked):
        unpacked.insert(0, Shuffle(None))
    operations, shuffling = _place_shuffles(unpacked, source)
    operations, marks = _mark(operations, marks)
    program = Program(source, recipe.options, shuffling, DEFAULT_LIMITS, name)
    if isinstance(source, Mix):
        program.children = {
            label: compile_recipe(child, True, f"{name}{label}/", shuffling.deal, marks)
            for label, child in source.recipes.items()
        }
        program.limits = next(iter(program.children.values())).limits
    elif isinstance(source, Shards):
        program.limits = source.shards.limits
    else:
        operations = [Fetch(source.dataset.__getitem__, recipe.options.errors), *operations]
    program.counted = [not isinstance(source, Mix) and not program.streamed]
    program.endless = [isinstance(source, Mix)]

    # Shards are always followed by a segment, which deals with their bad samples.
    segment = Segment([], [], program.limits) if isinstance(source, Shards) else None
    for number, operation in enumerate([*operations, None]):
        if segment and (not isinstance(operation, Stage) or isinstance(operation, Collate)):
            program._add(segment)
            segment = None
        if isinstance(operation, Stage):
            segment = segment or Segment([], [], program.limits, isinstance(operation, Collate))
            segment.stages.append(operation)
            segment.salts.append(hashing.key("stage", name, number))
        elif operation and not (isinstance(operation, Repeat) and program.endless[-1]):
            program._add(operation)
    if repeat and not program.endless[-1]:
        program._add(Repeat(None))
    return program


def _unpack(operations: tuple[Operation, ...]) -> list[Stage | Step | Shuffle]:
    result: list[Stage | Step | Shuffle] = []
    for operation in operations:
        if isinstance(operation, Grouped):
            result += [operation.step, *operation.before, operation.collate]
        elif isinstance(operation, Unbatch) and _ends_in_plain_batch(result):
            result[-2:] = [Tensorize()]
        elif isinstance(operation, (Expand, Unbatch)):
            result += [operation, Flatten("unbatch" if isinstance(operation, Unbatch) else "flat_map")]
        else:
            result.append(operation)
    return result


def _ends_in_plain_batch(operations: list[Stage | Step | Shuffle]) -> bool:
    batch, collate = [None, None, *operations][-2:]
    return isinstance(batch, Batch) and not batch.drop_last and isinstance(collate, Collate) and not collate.function


def _place_shuffles(
    operations: list[Stage | Step | Shuffle], source: Shards | Dataset | Mix
) -> tuple[list[Stage | Step], Shuffling]:
    """A shuffle acts on the plan where it can. After a stage that makes new items, one with a size is a buffer."""
    shuffling = Shuffling()
    if isinstance(source, Shards):
        shuffling = Shuffling(source.block_bytes, source.window_bytes or shuffling.window_bytes)
    result: list[Stage | Step] = []
    remade, taken = isinstance(source, Mix), None
    # Until something drops, repeats or regroups samples, a `take` is a cut of the lane, which the plan can shuffle.
    plain = isinstance(source, Dataset) or (isinstance(source, Shards) and source.shards.table.indexed)
    for operation in operations:
        if not isinstance(operation, Shuffle):
            result.append(operation)
            if isinstance(operation, Take):
                taken = min(operation.count, taken or operation.count)
            else:
                remade |= isinstance(operation, Step) and not isinstance(operation, Repeat)
                plain &= isinstance(operation, Stage) and not operation.filters
        elif taken and plain:
            if not shuffling.permute:
                shuffling = replace(shuffling, permute=True, head=taken)
            shuffling = replace(shuffling, window_samples=max(shuffling.window_samples, operation.size or 1))
        elif taken or (remade and (operation.size or shuffling.permute)):
            result.append(Buffer(operation.size or min(taken or _DEFAULT_BUFFER, _DEFAULT_BUFFER)))
            shuffling = shuffling if taken else replace(shuffling, deal=True, permute=True)
        else:
            size = max(shuffling.window_samples, operation.size or 1)
            shuffling = replace(shuffling, deal=True, permute=True, window_samples=size)
    return result, shuffling


def _mark(operations: list[Stage | Step], collated: bool) -> tuple[list[Stage | Step], bool]:
    """Tell each stage whether a built-in collate or an unbatch comes after it. Gives the same for the source."""
    result, unbatched = [], False
    for operation in reversed(operations):
        if isinstance(operation, Collate):
            operation, collated = replace(operation, reversible=unbatched), operation.built_in or collated
        elif isinstance(operation, Decode):
            operation = replace(operation, marks=collated)
        elif isinstance(operation, (Tensorize, Pack)):
            collated = isinstance(operation, Tensorize)
        unbatched |= isinstance(operation, Unbatch)
        result.append(operation)
    return result[::-1], collated
