"""Cutting a program in two: the front, which runs for each lane, and what a rank does with its lanes' items."""

import copy
import logging
from dataclasses import replace

from shardflow.compiler import Lanes, compile_recipe, with_steps
from shardflow.graph.program import Program
from shardflow.graph.recipe import Recipe
from shardflow.graph.segment import Segment
from shardflow.graph.step import Form, Step
from shardflow.lanes.base import Batching
from shardflow.lanes.counted import CountedLanes, LastBatch
from shardflow.lanes.running import RunningLanes
from shardflow.stages.batch import Batch
from shardflow.stages.repeat import Repeat
from shardflow.stages.take import Take

log = logging.getLogger("shardflow")

Steps = list[Segment | Step]


def compile_lanes(recipe: Recipe, endless: bool, lanes: Lanes) -> Program:
    whole = compile_recipe(recipe, endless, lanes)
    _check_sources(whole, lanes)
    in_lanes, batching, after = _cut_at_last_batch(whole)
    front = with_steps(whole, in_lanes)
    uneven = recipe.options.uneven
    source: CountedLanes | RunningLanes
    if front.shared:
        in_lanes, moved = _without_last_segments(front)
        front = with_steps(whole, in_lanes)
        source = CountedLanes(front, batching)
        after = [*moved, *([LastBatch(batching.size, batching.drop_last)] if after else []), *after]
    else:
        if uneven == "keep" and batching.drop_last and not front.endless[-1]:
            raise ValueError(
                'with lanes and uneven="keep", batches get shorter as lanes run out, and drop_last would drop other '
                'items at each world size; use uneven="drop"'
            )
        source = RunningLanes(front, batching)
    # With "skip", each segment that could drop an item has stayed in the front.
    options = replace(recipe.options, errors="raise") if recipe.options.errors == "skip" else recipe.options
    outer = Program(source, options, whole.shuffling, "", {}, form=whole.form, collated=whole.collated, front=front)
    outer.counted.append(source.counted)
    outer.endless.append(source.endless)
    return with_steps(outer, after)


def _check_sources(program: Program, lanes: Lanes) -> None:
    sources = [member for member in program.family() if not member.children]
    for member in sources:
        if member.source.size is None:
            what = f'the source "{member.name[:-1]}" has' if member.name else "these shards have"
            raise ValueError(f"lanes need an index, and {what} none; `shardflow index` gives plain TARs one")
    if lanes.same_shards and not any(member.source.has_window for member in sources):
        raise ValueError("same_shards is for shards, and this pipeline reads none")


def _cut_at_last_batch(program: Program) -> tuple[Steps, Batching, Steps]:
    """The steps that run in the lanes, how their items are batched, and the segments that work on those batches."""
    steps = program.steps
    place = max((place for place, step in enumerate(steps) if isinstance(step, Batch)), default=None)
    if place is None:
        return steps, Batching(), []
    batch = steps[place]
    assert isinstance(batch, Batch)
    later = steps[place + 1 :]
    if not _keep_batches(later):
        if program.form is Form.BATCHES and sum(isinstance(step, Segment) and step.collates for step in later) == 1:
            log.warning(
                "a stage after batch(%d) drops, replaces or reorders batches, or a take of them is repeated, so each "
                "lane makes whole batches. For the same run at another world size, keep that batch size and change "
                "the accumulation steps; or move that stage before batch",
                batch.size,
            )
        return steps, Batching(), []
    most = min((step.count for step in later if isinstance(step, Take)), default=None)
    repeats: Steps = [step for step in later if isinstance(step, Repeat)]
    segments: Steps = [_raising(step) for step in later if isinstance(step, Segment)]
    return [*steps[:place], *repeats], Batching(batch.size, batch.drop_last, most), segments


def _keep_batches(steps: Steps) -> bool:
    """Whether they give the same global batches however those are cut."""
    taken = False
    for step in steps:
        if isinstance(step, Segment):
            if any(stage.filters or stage.errors in ("skip", "replace") for stage in step.stages):
                return False
        elif not isinstance(step, (Take, Repeat)) or (taken and isinstance(step, Repeat)):
            return False
        taken |= isinstance(step, Take)
    return True


def _raising(segment: Segment) -> Segment:
    """The source's `errors=` is not for a whole batch here, which has other items at each world size."""
    stages = list(map(copy.copy, segment.stages))
    for stage in stages:
        stage.errors = "raise"
    return replace(segment, stages=stages)


def _without_last_segments(front: Program) -> tuple[Steps, Steps]:
    """The last per-item stages do the same after the lanes have been dealt, and there they run once, in large tasks."""
    kept = list(front.steps)
    moved: Steps = []
    for place in reversed(range(len(kept))):
        step = kept[place]
        if isinstance(step, Segment) and not step.collates:
            moved.insert(0, kept.pop(place))
        elif not isinstance(step, (Take, Repeat)):
            break
    return kept, moved
