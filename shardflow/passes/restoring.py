"""From the saved entries of some ranks to this rank's position. What cannot be made exact is refused."""

import math
import sys
from dataclasses import replace

from shardflow.errors import StateError
from shardflow.execute import chain
from shardflow.execute.outputs import Point
from shardflow.graph.program import Program
from shardflow.graph.resharding import Remainder, Resharding
from shardflow.graph.snapshots import Snapshot
from shardflow.graph.states import States, reading
from shardflow.passes.end_policy import needs_agreement
from shardflow.passes.position import Position
from shardflow.passes.saving import Saved, telling_batch_sizes
from shardflow.plan.split import Layout
from shardflow.stages.batch import Batch
from shardflow.stages.take import Take


def restore(entries: list[Saved], program: Program, layout: Layout) -> Position:
    with reading():
        choose = _choose_shared if program.shared else _choose_own
        saved = choose(entries, program, layout)
        for states in (saved.nodes, saved.lap):
            chain.open_idle(program, layout, saved.origin, states)  # each node checks its own
        point = Point(saved.origin, Snapshot.of(saved.nodes), 0, saved.lap is not None, Snapshot.of(saved.lap))
    step = saved.step
    if program.front:  # as an unbroken run of this size would count, also with other accumulation
        step = -(-step * saved.step_items // (layout.world_size * program.source.items_in_step))
    return Position(program.endless[-1], saved.epoch, step, point, saved.follows, loaded=True)


def _leader(entries: list[Saved]) -> Saved:
    """The furthest of those that are still in the earliest epoch."""
    return min(entries, key=lambda saved: (saved.epoch, -saved.step))


def _has_finished(saved: Saved, leader: Saved, program: Program) -> bool:
    return saved.epoch == leader.epoch + 1 and saved.nodes is None and not program.endless[-1]


def _places(entries: list[Saved]) -> str:
    places = sorted({(saved.epoch, saved.step) for saved in entries})
    return ", ".join(f"epoch {epoch} step {step}" for epoch, step in places[:8])


def in_step(entries: list[Saved], program: Program) -> bool:
    """For states that stand for all ranks: whether the furthest of these really does."""
    if any(saved.layout for saved in entries):
        return False
    leader = _leader(entries)
    others = [saved for saved in entries if saved._replace(follows=leader.follows) != leader]
    if not others:
        return True
    if program.options.uneven != "keep" or not all(_has_finished(saved, leader, program) for saved in others):
        return False
    if program.front:
        ended = [Layout(rank, len(entries)) for rank, saved in enumerate(entries) if saved in others]
        return not any(chain.open_idle(program, each, leader.origin, leader.nodes).left() for each in ended)
    # Shares get shorter from rank to rank, so those that have ended a step before the others are the last ones.
    first_short = Layout(len(entries) - len(others), len(entries))
    if leader.batch_sizes:
        return not _left(leader, program, first_short, leader.batch_sizes)
    left = _left(leader, program, first_short)
    if not left:
        return True
    # Version 0.1 saved no batch size. With drop_last, a share that is one short of a batch of left + 1 ends early too.
    share = _left(leader._replace(nodes=None), program, first_short)
    shorter = left < _left(leader, program, Layout(0, len(entries)))
    return bool(telling_batch_sizes(program)) and shorter and 0 < share - left == leader.step * (left + 1)


def _left(saved: Saved, program: Program, layout: Layout, batch_sizes: list[int] | None = None) -> int | float:
    """Batches of the sizes with which the state was saved, or without those, samples."""
    steps = list(program.steps)
    batches = 0
    for place, step in enumerate(steps):
        if isinstance(step, Batch):
            steps[place] = replace(step, size=batch_sizes[batches]) if batch_sizes else Batch(1, False)
            batches += 1
        elif batches and isinstance(step, Take) and not batch_sizes:  # its count is of batches
            steps[place] = Take(sys.maxsize)
    return chain.open_idle(replace(program, steps=steps), layout, saved.origin, saved.nodes).left() or 0


def _choose_shared(entries: list[Saved], program: Program, layout: Layout) -> Saved:
    if in_step(entries, program):
        return _leader(entries)
    for saved in entries:
        if saved.layout == layout:
            return saved
    raise StateError(
        f"the ranks' states were saved at different steps ({_places(entries)}), and such states go on exactly only at "
        "the same world size, each on its own rank: load what loader.gather_states() gave, or states[rank]. "
        "To change the world size, save all ranks at the same step"
    )


def _choose_own(entries: list[Saved], program: Program, layout: Layout) -> Saved:
    leader = _leader(entries)
    by_layout = {saved.layout: saved for saved in entries if saved.layout}
    assert leader.layout
    world_size = leader.layout.world_size
    # At an epoch's start all ranks are alike, except that with uneven="keep" others may not have got there yet.
    at_start = all(saved.nodes is None and saved.epoch == leader.epoch for saved in entries)
    if at_start and (program.options.uneven != "keep" or len(by_layout) == world_size):
        return leader
    if any(other.world_size != world_size for other in by_layout):
        raise StateError("the states come from jobs of different sizes")
    if len({(saved.layout, saved.epoch, saved.step) for saved in entries}) > len(by_layout):
        raise StateError(f"the list has several states of one rank ({_places(entries)})")
    one_epoch = all(saved.epoch == leader.epoch for saved in entries)
    # Neighbours that share a lane have it at different turns, and only the later one is right for other settings.
    joins_lanes = program.front and len(by_layout) == world_size and len({saved[:3] for saved in entries}) == 1
    if layout in by_layout and not joins_lanes and (one_epoch or not needs_agreement(program, layout)):
        return by_layout[layout]
    if len(by_layout) < world_size:
        raise StateError(
            f"this is the state of rank {', '.join(str(other.rank) for other in sorted(by_layout))} of {world_size}, "
            f"and cannot serve rank {layout.rank} of {layout.world_size}: in this pipeline each rank has a position "
            "of its own. Save loader.gather_states(), called on every rank, and load that list"
        )
    return leader._replace(nodes=_deal(by_layout, leader, program, layout), lap=None)


def _deal(by_layout: dict[Layout, Saved], leader: Saved, program: Program, layout: Layout) -> States:
    """This rank's part of what all the earlier ranks had left."""
    remainders = []
    for old, saved in sorted(by_layout.items()):
        if saved.origin == leader.origin:
            remainders.append(Remainder(old, saved.origin, saved.nodes))
        elif not _has_finished(saved, leader, program):
            raise StateError(
                f"the ranks' states were not saved at the same point ({_places(list(by_layout.values()))}), so they "
                "go on only at the same world size; save all ranks in the same epoch"
            )
    resharding = Resharding(remainders, layout, leader.origin, finished=len(remainders) < len(by_layout))
    # A pipeline with a length has no agreement on its end, so the dealing must leave all ranks equal steps.
    has_length = program.options.uneven != "keep" and chain.length(program, layout) not in (None, math.inf)
    if has_length and not _leaves_equal_steps(resharding, program):
        resharding = replace(resharding, even=True)
        if not _leaves_equal_steps(resharding, program):
            raise StateError(
                f"what this pipeline's take had left cannot be dealt to {layout.world_size} ranks in equal steps. "
                "Resume at the same world size; with take as the last stage, or steps_per_epoch, any size would do"
            )
    return chain.reshard(program, resharding)


def _leaves_equal_steps(resharding: Resharding, program: Program) -> bool:
    """The first rank is dealt the most of everything, and the last the least."""
    world_size = resharding.layout.world_size
    steps = set()
    for layout in (Layout(0, world_size), Layout(world_size - 1, world_size)):
        states = chain.reshard(program, replace(resharding, layout=layout))
        steps.add(chain.open_idle(program, layout, resharding.epoch, states).left())
    return len(steps) == 1
