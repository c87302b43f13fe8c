"""Putting together a loader's statistics from its meter, its sources and its stages."""

from shardflow.execute.stats import Stats
from shardflow.graph.program import Program
from shardflow.passes import saving
from shardflow.passes.cursor import Cursor
from shardflow.plan.split import Layout
from shardflow.stages.decode import Decode


def stats_of(program: Program, cursor: Cursor, layout: Layout) -> Stats:
    point = cursor.position.point
    nodes = point.nodes
    if point.skip and any(member.children for member in program.family()):
        nodes = saving.open_at(point, program, layout).snapshot()
    state = nodes.source_state() if nodes else None
    own = program.source.stats(program, state, layout, cursor.counts)
    values = cursor.meter.values() | own
    for source in {id(member.source): member.source for member in program.family()}.values():
        values |= {name: values.get(name, 0) + count for name, count in source.fixed_stats.items()}
    stages = (stage for segment in program.segments() for stage in segment.stages)
    if stores := {stage.store for stage in stages if isinstance(stage, Decode) and stage.store}:
        values["decoded_cache_bytes"] = sum(store.size for store in stores)
    return Stats(values)
