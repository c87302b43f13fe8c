"""A position's saved form. docs/formats.md describes it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardflow.errors import StateError
from shardflow.execute.chain import open_idle
from shardflow.execute.outputs import Point
from shardflow.graph.node import Node
from shardflow.graph.program import Program
from shardflow.graph.recipe import MOST_RANKS
from shardflow.graph.states import States, decode, encode, is_count, read_count, reading, require_same
from shardflow.passes import growth
from shardflow.passes.position import Position
from shardflow.plan.split import Layout
from shardflow.stages.batch import Batch

VERSION = 1
GROWN_VERSION = 2  # has "eras", which an older reader must not pass over
_KEY = "shardflow"

StateDict = dict[str, str]


class Saved(NamedTuple):
    """One rank's entry of a state."""

    epoch: int
    step: int
    origin: int
    follows: bool
    nodes: States | None
    lap: States | None
    layout: Layout | None  # None where it stands for all ranks
    batch_sizes: list[int]  # empty where they do not matter
    step_items: int  # with lanes, the items that all ranks handed out at each step


def telling_batch_sizes(program: Program) -> list[int]:
    """The batch sizes, where only they can tell a rank that has ended early from one that has run ahead."""
    batches = [step for step in program.steps if isinstance(step, Batch)]
    matter = (
        program.shared
        and not program.front
        and program.options.uneven == "keep"
        and any(step.drop_last for step in batches)
    )
    return [step.size for step in batches] if matter else []


def open_at(point: Point, program: Program, layout: Layout) -> Node:
    """An idle chain that stands at the point."""
    node = open_idle(program, layout, point.origin, point.nodes.states() if point.nodes else None)
    if point.skip:
        node.skip(point.skip)
    return node


def header(program: Program) -> dict[str, Any]:
    if eras := growth.saved_eras(program):
        return {"version": GROWN_VERSION, "eras": eras, **program.signature()}
    return {"version": VERSION, **program.signature()}


def read_eras(content: dict[str, Any]) -> growth.Eras:
    if content["version"] not in (VERSION, GROWN_VERSION):
        raise StateError(f"the state has version {content['version']!r}, which needs a newer shardflow")
    return content["eras"] if content["version"] == GROWN_VERSION else {}


def dump(position: Position, program: Program, layout: Layout, steps_per_epoch: bool) -> StateDict:
    """One key and one string, since torch.distributed.checkpoint flattens dicts and fills only keys that it sees."""
    point = position.point
    nodes = open_at(point, program, layout).snapshot() if point.skip else point.nodes
    content = {
        **header(program),
        "steps_per_epoch": steps_per_epoch,
        "epoch": position.epoch,
        "step": position.step,
        "origin": point.origin,
        "follows": position.follows,
        "nodes": encode([snapshot.states() if snapshot else None for snapshot in (nodes, point.lap)]),
    }
    if batch_sizes := telling_batch_sizes(program):
        content["batch_sizes"] = batch_sizes
    if program.front:
        content["step_items"] = layout.world_size * program.source.items_in_step
    if program.shared:
        return {_KEY: json.dumps(content)}
    return {f"{_KEY}/rank{layout.rank}": json.dumps(content | layout._asdict())}


def name_ranks(states: list[StateDict]) -> list[StateDict]:
    """A state for all ranks names none. Where the ranks were not in step after all, each must say whose it is."""
    return [
        {_KEY: json.dumps(json.loads(state[_KEY]) | Layout(rank, len(states))._asdict())}
        for rank, state in enumerate(states)
    ]


def parse(
    states: Mapping[str, Any] | Sequence[Mapping[str, Any]], program: Program, steps_per_epoch: bool
) -> tuple[list[Saved], Program]:
    """Every rank's entry in one state or a list of them, checked, and the program with their record of growth."""
    with reading():
        every = [states] if isinstance(states, Mapping) else list(states)
        texts = [text for state in every for key, text in state.items() if key.partition("/")[0] == _KEY]
        if not texts:
            raise ValueError(f'it has no "{_KEY}" entry')
        contents = list(map(json.loads, texts))
        eras, *others = map(read_eras, contents)
        if any(other != eras for other in others):
            raise StateError("the states come from different runs, which took in new shards at different times")
        signature = program.signature()
        entries = [_parse_entry(content, signature, program.shared, steps_per_epoch) for content in contents]
        eras = _take_in_growth(program, contents, entries, eras)
        for content in contents:
            require_same(content, signature)
        return entries, growth.with_eras(program, eras)


def _take_in_growth(
    program: Program, contents: list[dict[str, Any]], entries: list[Saved], eras: growth.Eras
) -> growth.Eras:
    stands = [growth.Stand(content, saved.origin, saved.nodes) for content, saved in zip(contents, entries)]
    stands += [growth.Stand(content, saved.origin, saved.lap) for content, saved in zip(contents, entries) if saved.lap]
    layouts = {saved.layout for saved in entries if saved.layout}
    lacks_ranks = any(len(layouts) < layout.world_size for layout in layouts)
    refusal = "Save loader.gather_states(), called on every rank, and load that list" if lacks_ranks else None
    return growth.take_in(program, stands, eras, refusal)


def _parse_entry(content: dict[str, Any], signature: dict[str, str], shared: bool, steps_per_epoch: bool) -> Saved:
    if content["steps_per_epoch"] != steps_per_epoch:
        saved_with = "without" if steps_per_epoch else "with"
        raise StateError(f"the state was saved {saved_with} steps_per_epoch, unlike this loader")
    if any(content[name] != signature[name] for name in ("order", "stages")):
        require_same(content, signature)  # other data alone may only have grown
    layout = None
    if not shared or "rank" in content:
        layout = Layout(content["rank"], content["world_size"])
        if not all(map(is_count, layout)) or not layout.rank < layout.world_size <= MOST_RANKS:
            raise ValueError("its rank is impossible")
    epoch, step, origin = (read_count(content, name) for name in ("epoch", "step", "origin"))
    nodes, lap = decode(content["nodes"])
    batch_sizes = list(content.get("batch_sizes", ()))
    if not all(is_count(size) and size for size in batch_sizes):
        raise ValueError("its batch sizes are impossible")
    step_items = read_count(content, "step_items") if "step_items" in content else 0
    return Saved(epoch, step, origin, bool(content["follows"]), nodes, lap, layout, batch_sizes, step_items)
