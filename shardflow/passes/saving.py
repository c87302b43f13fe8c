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
from shardflow.passes.position import Position
from shardflow.plan.split import Layout

VERSION = 1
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


def open_at(point: Point, program: Program, layout: Layout) -> Node:
    """An idle chain that stands at the point."""
    node = open_idle(program, layout, point.origin, point.nodes.states() if point.nodes else None)
    if point.skip:
        node.skip(point.skip)
    return node


def dump(position: Position, program: Program, layout: Layout, steps_per_epoch: bool) -> StateDict:
    """One key and one string, since torch.distributed.checkpoint flattens dicts and fills only keys that it sees."""
    point = position.point
    nodes = open_at(point, program, layout).snapshot() if point.skip else point.nodes
    content = {
        "version": VERSION,
        **program.signature(),
        "steps_per_epoch": steps_per_epoch,
        "epoch": position.epoch,
        "step": position.step,
        "origin": point.origin,
        "follows": position.follows,
        "nodes": encode([snapshot.states() if snapshot else None for snapshot in (nodes, point.lap)]),
    }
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
) -> list[Saved]:
    """Every rank's entry in one state or a list of them, each checked against the program's signature."""
    with reading():
        every = [states] if isinstance(states, Mapping) else list(states)
        texts = [text for state in every for key, text in state.items() if key.partition("/")[0] == _KEY]
        if not texts:
            raise ValueError(f'it has no "{_KEY}" entry')
        signature = program.signature()
        return [_parse_entry(json.loads(text), signature, program.shared, steps_per_epoch) for text in texts]


def _parse_entry(content: dict[str, Any], signature: dict[str, str], shared: bool, steps_per_epoch: bool) -> Saved:
    if content["version"] != VERSION:
        raise StateError(f"the state has version {content['version']!r}, which needs a newer shardflow")
    if content["steps_per_epoch"] != steps_per_epoch:
        saved_with = "without" if steps_per_epoch else "with"
        raise StateError(f"the state was saved {saved_with} steps_per_epoch, unlike this loader")
    require_same(content, signature)
    layout = None
    if not shared or "rank" in content:
        layout = Layout(content["rank"], content["world_size"])
        if not all(map(is_count, layout)) or not layout.rank < layout.world_size <= MOST_RANKS:
            raise ValueError("its rank is impossible")
    epoch, step, origin = (read_count(content, name) for name in ("epoch", "step", "origin"))
    nodes, lap = decode(content["nodes"])
    return Saved(epoch, step, origin, bool(content["follows"]), nodes, lap, layout)
