"""From a recipe to a program: fusing stages, placing the shuffle, and telling whether the count is fixed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardflow.graph.program import LastRound, Program
from shardflow.graph.recipe import Grouped, Operation, Recipe, Shuffle
from shardflow.graph.segment import Segment, Stage
from shardflow.graph.source import Source
from shardflow.graph.step import Form, Step
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.stages.batch import Batch
from shardflow.stages.collate import Collate, Tensorize, Unbatch
from shardflow.stages.decode import Decode
from shardflow.stages.fields import KeyRange
from shardflow.stages.flatten import Flatten
from shardflow.stages.functions import Expand, Function
from shardflow.stages.pack import Pack
from shardflow.stages.repeat import Repeat
from shardflow.stages.shuffle import Buffer
from shardflow.stages.synced_bucket import SyncedBucket
from shardflow.stages.take import Take

_DEFAULT_BUFFER = 1000


class _InMix(NamedTuple):
    """What a mix's source learns from the mix."""

    name: str
    shuffled: bool
    collated: bool  # a built-in collate comes after the mix
    riffle: bool  # it is part of an exact mix
    repeated: bool  # the mix opens it anew for each epoch
    max_epochs: float | None


class Lanes(NamedTuple):
    """The Loader's options for them."""

    number: int
    same_shards: bool


def compile_recipe(
    recipe: Recipe, endless: bool = False, lanes: Lanes | None = None, may_count: bool = True
) -> Program:
    """With `endless`, a finite recipe is repeated for ever. `may_count` allows an exact mix its fixed count."""
    if endless and any(isinstance(operation, SyncedBucket) for operation in _unpack(recipe.operations)):
        recipe = replace(recipe, operations=(*recipe.operations, Repeat(None)))
    for counts in (True, False) if may_count and recipe.source.exact else (False,):
        program = _compile(recipe, None, lanes, counts)
        if endless and not program.endless[-1]:
            _append(program, Repeat(None))
        _settle(program)
        if program.shared:
            break
    return program


def with_steps(program: Program, steps: Sequence[Segment | Step]) -> Program:
    """A copy of a whole pipeline's program, with these steps after its source."""
    other = replace(program, steps=[], counted=program.counted[:1], endless=program.endless[:1])
    for step in steps:
        _append(other, step)
    _settle(other)
    return other


def _settle(program: Program) -> None:
    repeats = any(isinstance(step, Repeat) for step in program.steps)
    drifts = program.options.uneven == "keep" and repeats  # ranks with shorter shares get ahead, round by round
    program.shared = program.counted[-1] and not drifts
    program.rotates = not program.counted[-1]


def _compile(recipe: Recipe, mix: _InMix | None, lanes: Lanes | None, counts: bool) -> Program:
    """With `counts`, exact mixes take their form of fixed count. It holds only if the whole program is then shared."""
    source = (recipe.source.with_fixed_count(lanes.number if lanes else 1) if counts else None) or recipe.source
    name = mix.name if mix else ""
    unpacked = _unpack(recipe.operations)
    if mix and mix.shuffled and not any(isinstance(operation, (Shuffle, Take)) for operation in unpacked):
        unpacked.insert(0, Shuffle(None))
    operations, shuffling = _place_shuffles(unpacked, source)
    if not mix:
        operations = _repeat_before_synced(operations)
    riffle = bool(lanes or source.exact or (mix and mix.riffle))
    shuffling = replace(shuffling, riffle=riffle, same_shards=bool(lanes and lanes.same_shards))
    operations, collated = _tell_what_follows(operations, bool(mix and mix.collated))
    children = {}
    for label, child in source.recipes.items():
        place = _InMix(
            f"{name}{label}/", shuffling.deal, collated, riffle, source.repeats_children, source.max_epochs(label)
        )
        children[label] = _compile(child, place, lanes, source.repeats_children)
    program = Program(source, recipe.options, shuffling, name, children, rotates=True, lanes=lanes and lanes.number)
    program.counted.append(source.counted and all(map(_has_fixed_epochs, children.values())))
    program.endless.append(source.endless)
    program.form = max((child.form for child in children.values()), default=source.form)
    kinds = {child.collated for child in children.values()} or {False}
    program.collated = kinds.pop() if len(kinds) == 1 else None
    operations = [*source.first_stages(recipe.options), *operations]
    _fuse(program, _tell_earlier_functions(operations) if source.has_window else operations)
    if mix and mix.repeated:
        # With steps, a rank's count does not follow from its share of the samples, so the shares are evened out.
        program.shared = bool(children) or any(isinstance(step, Step) for step in program.steps)
        program.rotates = not program.shared
    elif mix:
        _repeat_in_mix(program, mix.max_epochs)
    return program


def _tell_earlier_functions(operations: list[Stage | Step]) -> list[Stage | Step]:
    """For a source of stored bytes, as far as nothing else can have put the user's own objects among the items."""
    result = list(operations)
    earlier: tuple[Any, ...] = ()
    for place, operation in enumerate(operations):
        if isinstance(operation, Function):
            result[place] = replace(operation, earlier=earlier)
            earlier += (operation.function,)
        elif _may_add_objects(operation):
            break
    return result


def _may_add_objects(operation: Stage | Step) -> bool:
    if isinstance(operation, Step):
        return not isinstance(operation, (Batch, Buffer, Flatten, Repeat, Take))
    return operation.user or (isinstance(operation, Decode) and operation.allow_pickle)


def _repeat_before_synced(operations: list[Stage | Step]) -> list[Stage | Step]:
    """Ranks end a round at different steps, so a synced bucket that began anew with each would not stay in step."""
    result: list[Stage | Step] = []
    for operation in operations:
        steps = [place for place, earlier in enumerate(result) if isinstance(earlier, Step)]
        moves = isinstance(operation, Repeat) and steps and isinstance(result[steps[-1]], SyncedBucket)
        result.insert(steps[-1] if moves else len(result), operation)
    return result


def _has_fixed_epochs(child: Program) -> bool:
    return child.counted[-1] and not child.endless[-1] and not (child.shared and child.options.uneven == "keep")


def _repeat_in_mix(program: Program, max_epochs: float | None) -> None:
    if max_epochs is None:
        if not program.endless[-1]:
            _append(program, Repeat(None))
        return
    label = program.name[:-1]
    if program.endless[-1]:
        raise ValueError(f'max_epochs cannot retire the source "{label}", which is endless')
    if max_epochs % 1:
        if program.source.size is None:
            raise ValueError(f'max_epochs must be whole for the source "{label}", since its size is not known')
        inner = math.prod(step.rounds for step in program.steps if isinstance(step, Step))
        program.last_round = LastRound(math.ceil(max_epochs) * inner, inner, max_epochs % 1)
    _append(program, Repeat(math.ceil(max_epochs)))


def _fuse(program: Program, operations: list[Stage | Step]) -> None:
    limits = program.source.limits
    # A source of samples is always followed by a segment, which deals with its bad ones.
    segment = None if program.children else Segment([], [], limits)
    for number, operation in enumerate(operations):
        operation = _tell_what_precedes(operation, program)
        program.form = _form_after(operation, program.form)
        program.collated = _collated_after(operation, program.collated)
        if segment and isinstance(operation, (Step, Collate)):
            _append(program, segment)
            segment = None
        if isinstance(operation, Stage):
            segment = segment or Segment([], [], limits, collates=isinstance(operation, Collate))
            segment.stages.append(operation)
            segment.salts.append(hashing.key("stage", program.name, number))
        elif not (isinstance(operation, Repeat) and program.endless[-1]):
            _append(program, operation)
    if segment:
        _append(program, segment)


def _append(program: Program, step: Segment | Step) -> None:
    keeps_count = not program.drops(step) if isinstance(step, Segment) else step.counted
    endless = program.endless[-1] or (isinstance(step, Repeat) and step.times is None)
    program.steps.append(step)
    program.counted.append(program.counted[-1] and keeps_count)
    program.endless.append(endless and not isinstance(step, Take))


def _form_after(operation: Stage | Step, form: Form) -> Form:
    if isinstance(operation, Step):
        return operation.form_after(form)
    return Form.BATCHES if isinstance(operation, Collate) else form


def _collated_after(operation: Stage | Step, collated: bool | None) -> bool | None:
    if isinstance(operation, Collate):
        return operation.built_in or None
    if isinstance(operation, Flatten):
        return False
    changes = isinstance(operation, Stage) and operation.user and not operation.filters
    return None if collated and changes else collated


def _tell_what_precedes(operation: Stage | Step, program: Program) -> Stage | Step:
    if isinstance(operation, Pack):
        return replace(operation, masks=program.options.uneven == "mask")
    if isinstance(operation, Flatten):
        return replace(operation, keeps_members=operation.name == "unbatch" and bool(program.collated))
    if isinstance(operation, KeyRange):
        if program.form > Form.UNGROUPED:
            raise ValueError(
                "split goes by each sample's key, and these items hold several samples, which would change sides "
                "from epoch to epoch; put split before batch, bucket and pack, or before sf.tokenize"
            )
        return replace(operation, own_keys=program.form is Form.UNGROUPED)
    return operation


def _tell_what_follows(operations: list[Stage | Step], collated: bool) -> tuple[list[Stage | Step], bool]:
    """Tell each stage whether a built-in collate or an unbatch comes after it. Gives the first for the source."""
    result = []
    unbatched = False
    for operation in reversed(operations):
        if isinstance(operation, Collate):
            collated |= operation.built_in
            operation = replace(operation, reversible=unbatched)
        elif isinstance(operation, Decode):
            operation = replace(operation, marks=collated)
        elif isinstance(operation, (Tensorize, Pack)):
            collated = isinstance(operation, Tensorize)
        unbatched |= isinstance(operation, Unbatch)
        result.append(operation)
    return result[::-1], collated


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


def _place_shuffles(operations: list[Stage | Step | Shuffle], source: Source) -> tuple[list[Stage | Step], Shuffling]:
    """A shuffle acts on the plan where it can. After a stage that makes new items, one with a size is a buffer."""
    result: list[Stage | Step] = []
    shuffling = source.shuffling
    remade = bool(source.recipes)
    taken = None
    # Until something drops, repeats or regroups samples, a `take` is a cut of the lane, which the plan can shuffle.
    plain = source.size is not None
    for operation in operations:
        if isinstance(operation, Take):
            result.append(operation)
            taken = min(operation.count, taken or operation.count)
        elif not isinstance(operation, Shuffle):
            result.append(operation)
            remade |= isinstance(operation, Step) and operation.remakes
            plain &= isinstance(operation, Stage) and not operation.filters
        elif taken and plain:
            if not shuffling.permute:
                shuffling = replace(shuffling, permute=True, head=taken)
            shuffling = replace(shuffling, window_samples=max(shuffling.window_samples, operation.size or 1))
        elif taken:
            result.append(Buffer(operation.size or min(taken, _DEFAULT_BUFFER)))
        elif remade and (operation.size or shuffling.permute):
            result.append(Buffer(operation.size or _DEFAULT_BUFFER))
            shuffling = replace(shuffling, deal=True, permute=True)
        else:
            size = max(shuffling.window_samples, operation.size or 1)
            shuffling = replace(shuffling, deal=True, permute=True, window_samples=size)
    return result, shuffling
