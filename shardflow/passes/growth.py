"""Loading a state after shards were appended. The epochs that had begun keep the old shards, on every rank."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardflow.errors import StateError
from shardflow.graph.program import Era, Program
from shardflow.graph.source import SavedChild, Source
from shardflow.graph.states import States, is_count
from shardflow.graph.step import Step

log = logging.getLogger("shardflow")

Eras = dict[str, list[list[int]]]  # by program's name, each era's last epoch and its number of shards


class Stand(NamedTuple):
    """Where one rank stood, as its state says. `signature` is changed in place to describe the grown data."""

    signature: dict[str, Any]
    epoch: int
    nodes: States | None


class _Reached(NamedTuple):
    """How far one rank had got in one source."""

    program: Program
    signature: dict[str, Any] | None  # None for a mix's source before its first item
    last_epoch: int  # the latest that it had begun


def saved_eras(program: Program) -> Eras:
    return {each.name: [[era.last_epoch, era.shards] for era in each.eras] for each in program.family() if each.eras}


def with_eras(program: Program, eras: Mapping[str, Any]) -> Program:
    """A copy that shares the program's steps."""
    if program.front:
        return replace(program, front=with_eras(program.front, eras))
    own = eras.get(program.name, [])
    if not all(type(last_epoch) is int and last_epoch >= 0 and is_count(shards) for last_epoch, shards in own):
        raise ValueError("its record of growth is impossible")
    return replace(
        program,
        eras=tuple(Era(last_epoch, shards, program.source.size_of(shards)) for last_epoch, shards in own),
        children={name: with_eras(child, eras) for name, child in program.children.items()},
    )


def _reached(
    program: Program, signature: dict[str, Any] | None, epoch: int, nodes: States | None
) -> Iterator[_Reached]:
    if program.front:
        lanes: Sequence[States | None] = [] if nodes is None else program.source.saved_lanes(nodes[0])
        for lane_nodes in lanes or [None]:
            yield from _reached(program.front, signature, epoch, lane_nodes)
        return
    steps = [step for step in program.steps if isinstance(step, Step)]
    for number, step in reversed(list(enumerate(steps, 1))):
        epoch = epoch * step.rounds + step.read_round(None if nodes is None else nodes[number])
    yield _Reached(program, signature, epoch - 1 if nodes is None else epoch)
    children = {} if nodes is None else program.source.saved_children(nodes[0], epoch)
    for name, child in program.children.items():
        yield from _reached(child, *children.get(name, SavedChild(None, epoch * program.source.rounds, None)))


def _update(signatures: list[dict[str, Any]], source: Source) -> None:
    for signature in signatures:
        signature["data"] = source.describe_data()


def take_in(program: Program, stands: list[Stand], eras: Eras, refusal: str | None) -> Eras:
    """The saved `eras`, with one more for each source that has grown since.

    All ranks must end the era at the same epoch. Where the `stands` cannot tell which that is, the caller gives the
    `refusal` that growth gets.
    """
    by_name: dict[str, list[_Reached]] = {}
    for stand in stands:
        for reached in _reached(program, *stand):
            by_name.setdefault(reached.program.name, []).append(reached)
    eras = dict(eras)
    for name, ranks in by_name.items():
        source = ranks[0].program.source
        signatures = [each.signature for each in ranks if each.signature]
        described = {signature["data"] for signature in signatures} - {source.describe_data()}
        if described and all(map(source.was_described_as, described)):
            _update(signatures, source)
            continue
        alike = len({signature["data"] for signature in signatures}) == 1
        if not described or not alike or not (shards := source.earlier_shards(data := described.pop())):
            continue
        what = f'the source "{name[:-1]}"' if name else "the data"
        if not source.growing:
            raise StateError(
                f"the state is from other data: {what} has grown since, from {data} to {source.describe_data()}. "
                "With sf.shards(..., growing=True) the epoch ends on the old shards, and the next takes in the new"
            )
        if refusal:
            raise StateError(f"{what} has grown, and all ranks must take in the new shards together. {refusal}")
        last_epoch = max(each.last_epoch for each in ranks)
        earlier = eras.get(name, [])
        if last_epoch > (earlier[-1][0] if earlier else -1):
            eras[name] = [*earlier, [last_epoch, shards]]
        _update(signatures, source)
        log.warning("%s has grown since the state was saved; its new shards are read from its next epoch on", what)
    return eras
