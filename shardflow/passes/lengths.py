"""Counting batches by arithmetic, where the count is fixed."""

import math

from shardflow.execute import chain
from shardflow.graph.program import Program
from shardflow.passes import saving
from shardflow.passes.position import Position
from shardflow.plan.split import Layout


def known_length(program: Program, layout: Layout, epoch: int = 0) -> int:
    length = chain.length(program, layout, epoch)
    if length is None or length == math.inf:
        why = "this pipeline is endless" if length else "this pipeline's length depends on the data"
        if not length and program.source.size is None and not program.children:
            why += " (its shards have no index)"
        raise TypeError(f"{why}; sf.Loader(pipe, steps_per_epoch=N) gives it a length")
    return int(length)


def position_after(position: Position, batches: int, program: Program, layout: Layout, steps: int | None) -> Position:
    """So many batches on from a settled position. `steps` is the loader's `steps_per_epoch`."""
    if steps:
        return position.skipped(batches, max(0, steps - position.step), steps)
    left = saving.open_at(position.point, program, layout).left() or 0
    # Data that has grown has epochs of several lengths.
    while batches >= left and position.epoch + 1 < program.first_whole_epoch():
        batches -= int(left)
        left = known_length(program, layout, position.epoch + 1)
        position = position.at_epoch(position.epoch + 1, None)
    length = known_length(program, layout, position.epoch + 1) if batches >= left else 0
    return position.skipped(batches, left, length)
