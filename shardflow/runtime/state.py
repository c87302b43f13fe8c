"""A loader's position, and its saved form. docs/formats.md describes that form."""

import base64
import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardflow.errors import StateError
from shardflow.plan.split import Layout
from shardflow.runtime import chain
from shardflow.runtime.chain import States
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import MOST_RANKS, Mix
from shardflow.runtime.runner import Runner
from shardflow.stages.node import Node, State

VERSION = 1
_KEY = "shardflow"
_LARGEST = 64 << 20

Saved = dict[str, Any]


@dataclass
class Position:
    epoch: int = 0
    step: int = 0  # batches handed out in this epoch
    origin: int = 0  # the epoch with which the chain is opened; an endless stream keeps it from pass to pass
    nodes: States = None  # None at the origin's start
    skip: int = 0  # outputs handed out since `nodes`, where the count is fixed
    lap: States = None  # where a dry rank stands in going round its share again
    follows: bool = False  # this is the start of an epoch, reached by finishing the one before


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turns whatever a state of the wrong shape raises into one plain error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, zlib.error) as error:
        raise StateError(f"this is not a sound shardflow loader state ({type(error).__name__}: {error})") from None


def pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


def unpack(text: str) -> Any:
    inflater = zlib.decompressobj()
    data = inflater.decompress(base64.b64decode(text), _LARGEST)
    if not inflater.eof:
        raise ValueError(f"it is cut short, or over {_LARGEST:,} bytes")
    return json.loads(data)


def dump(position: Position, program: Program, layout: Layout, steps_per_epoch: bool) -> dict[str, str]:
    """One key and one string, since torch.distributed.checkpoint flattens dicts and fills only keys that it sees."""
    nodes = _opened(position, program, layout).state() if position.skip else position.nodes
    saved: Saved = {"version": VERSION, **program.signature(), "steps_per_epoch": steps_per_epoch}
    saved |= {name: getattr(position, name) for name in ("epoch", "step", "origin", "follows")}
    saved["nodes"] = pack([nodes, position.lap])
    if program.shared:
        return {_KEY: json.dumps(saved)}
    return {f"{_KEY}/rank{layout.rank}": json.dumps(saved | layout._asdict())}


def parse(
    states: Mapping[str, Any] | Sequence[Mapping[str, Any]], program: Program, steps_per_epoch: bool
) -> list[Saved]:
    """Every rank's entry in one state or a list of them, each checked against the program."""
    with reading():
        every = [states] if isinstance(states, Mapping) else list(states)
        found = [json.loads(text) for state in every for key, text in state.items() if key.partition("/")[0] == _KEY]
        if not found:
            raise ValueError(f'it has no "{_KEY}" entry')
        for saved in found:
            if saved["version"] != VERSION:
                raise StateError(f"the state has version {saved['version']!r}, which needs a newer shardflow")
            if saved["steps_per_epoch"] != steps_per_epoch:
                raise StateError(
                    f"the state was saved with{'out' * steps_per_epoch} steps_per_epoch, unlike this loader"
                )
            _compare(saved, program)
            saved["nodes"], saved["lap"] = unpack(saved["nodes"])
            if not all(type(saved[name]) is int and saved[name] >= 0 for name in ("epoch", "step", "origin")):
                raise ValueError("its counters are not counts")
            if not program.shared and not 0 <= saved["rank"] < saved["world_size"] <= MOST_RANKS:
                raise ValueError("its rank is impossible")
            for nodes in (saved["nodes"], saved["lap"]):
                check_nodes(nodes, program)
    return found


def _compare(saved: Saved, program: Program) -> None:
    what = {"data": "other data", "order": "another order", "stages": "other stages"}
    for name, ours in program.signature().items():
        if saved[name] != ours:
            source = f' for the source "{program.name[:-1]}"' if program.name else ""
            raise StateError(
                f"the state is from {what[name]}{source}. The state has: {saved[name]}. This pipeline has: {ours}"
            )


def _are_counts(value: Any) -> bool:
    return all(map(_are_counts, value)) if type(value) is list else type(value) is int and value >= 0


def check_nodes(nodes: States, program: Program) -> None:
    for node in nodes or ():
        if not all(_are_counts(value) for name, value in node.items() if name not in ("held", "sources")):
            raise ValueError("its positions are not counts")
        history = node.get("history", [])
        if not all(0 < world_size <= MOST_RANKS for world_size, _ in history):
            raise ValueError("its history is impossible")
    if nodes and isinstance(program.source, Mix):
        for name, source in nodes[0]["sources"].items():
            if name not in program.children:
                raise StateError(f'the state has a source "{name}" that this mix lacks; to retire it, give it weight 0')
            _compare(source["signature"], program.children[name])
            check_nodes(source["nodes"], program.children[name])


def position_for(found: list[Saved], program: Program, layout: Layout) -> Position:
    with reading():
        position = _choose(found, program, layout)
        fresh = _opened(Position(), program, layout).state()
        for nodes in filter(None, (position.nodes, position.lap)):
            if list(map(_shape, nodes)) != list(map(_shape, fresh)):
                raise ValueError("its parts are not this pipeline's")
        _opened(position, program, layout)
    return position


def _shape(node: State) -> dict[str, type]:
    return {name: type(value) for name, value in node.items()}


def _position(saved: Saved) -> Position:
    return Position(
        saved["epoch"], saved["step"], saved["origin"], saved["nodes"], 0, saved["lap"], bool(saved["follows"])
    )


def _choose(found: list[Saved], program: Program, layout: Layout) -> Position:
    earliest = min(found, key=lambda saved: (saved["epoch"], -saved["step"]))
    # At an epoch's start all ranks are alike, except that with uneven="keep" others may not have got there yet.
    at_start = all(saved["nodes"] is None and saved["epoch"] == earliest["epoch"] for saved in found)
    if program.shared or (at_start and (program.options.uneven != "keep" or len(found) == earliest["world_size"])):
        return _position(earliest)
    by_rank, world_size = {saved["rank"]: saved for saved in found}, found[0]["world_size"]
    if any(saved["world_size"] != world_size for saved in found):
        raise StateError("the states come from jobs of different sizes")
    if world_size == layout.world_size and layout.rank in by_rank:
        return _position(by_rank[layout.rank])
    if len(by_rank) < world_size:
        raise StateError(
            f"this is the state of rank {', '.join(map(str, sorted(by_rank)))} of {world_size}, and cannot serve rank "
            f"{layout.rank} of {layout.world_size}: in this pipeline each rank has a position of its own. "
            "Save loader.gather_states(), called on every rank, and load that list"
        )
    ranks: list[States] = []
    for _, saved in sorted(by_rank.items()):
        finished = saved["nodes"] is None and saved["epoch"] == earliest["epoch"] + 1
        if not finished and (saved["nodes"] is None or saved["origin"] != earliest["origin"]):
            raise StateError("the ranks' states were not saved at the same point")
        ranks.append(saved["nodes"])
    return Position(earliest["epoch"], earliest["step"], earliest["origin"], chain.merge(program, ranks, layout))


def left(position: Position, program: Program, layout: Layout) -> int | float:
    """Outputs from `position` to the chain's end, where the count is fixed."""
    return _opened(position, program, layout).left() or 0


def _opened(position: Position, program: Program, layout: Layout) -> Node:
    opened = chain.open_chain(program, Runner(program, layout), position.origin, position.nodes)
    if position.skip:
        opened.skip(position.skip)
    return opened
