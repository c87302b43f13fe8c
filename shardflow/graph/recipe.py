"""A pipeline as the user described it. Frozen; the compiler works out how to run it."""

import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardflow.errors import ShardflowError
from shardflow.graph.segment import Stage
from shardflow.graph.source import Source
from shardflow.graph.step import Step
from shardflow.limits import check_int, one_of
from shardflow.plan.split import Layout
from shardflow.pools.channel import dumps
from shardflow.pools.cores import process_group

POLICIES = ("raise", "skip", "replace")
MOST_RANKS = 2**20 - 1


@dataclass(frozen=True)
class Options:
    """What every source takes, checked."""

    seed: int = 0
    rank: int | None = None
    world_size: int | None = None
    uneven: str = "pad"
    errors: str = "raise"
    max_errors: int | float = 0.05

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_int(self.seed, "seed", -(2**63)))
        one_of(self.uneven, "uneven", ("pad", "drop", "mask", "keep"))
        one_of(self.errors, "errors", POLICIES)
        if not isinstance(self.max_errors, float):
            check_int(self.max_errors, "max_errors", 0)
        elif not 0 <= self.max_errors <= 1:
            raise ValueError(f"max_errors is a count, or a share from 0.0 to 1.0, not {self.max_errors}")
        if (self.rank is None) != (self.world_size is None) and self.world_size != 1:
            raise ValueError("give rank and world_size together")
        if self.world_size is not None:
            _checked(self.rank or 0, self.world_size)

    def layout(self, inherited: Layout | None = None) -> Layout:
        """`inherited` is the trainer's, for a spawned DataLoader worker, which has no process group."""
        if self.world_size is not None:
            return _checked(self.rank or 0, self.world_size)
        if found := group_layout() or inherited:
            return found
        rank = os.environ.get("RANK") or ""
        world_size = os.environ.get("WORLD_SIZE") or "1"
        if (
            not world_size.isdigit()
            or not (rank.isdigit() or (world_size == "1" and not rank))
            or int(rank or 0) >= int(world_size)
        ):
            raise ShardflowError(
                f"RANK={rank!r} and WORLD_SIZE={world_size!r} do not name a rank; pass rank= and world_size="
            )
        return _checked(int(rank or 0), int(world_size))


def _checked(rank: int, world_size: int) -> Layout:
    layout = Layout(check_int(rank, "rank", 0), check_int(world_size, "world_size"))
    if not rank < world_size <= MOST_RANKS:
        raise ValueError(f"rank {rank} and world_size {world_size} must satisfy rank < world_size <= {MOST_RANKS}")
    return layout


def group_layout() -> Layout | None:
    group = process_group()
    return Layout(*group) if group else None


class Shuffle(NamedTuple):
    """A `shuffle()`, which the compiler puts into the plan or makes a buffer."""

    size: int | None


class Grouped(NamedTuple):
    """Batching, with the stages that run on the batch's samples before they are collated."""

    step: Step
    collate: Stage
    before: tuple[Stage, ...] = ()


Operation = Stage | Step | Shuffle | Grouped


@dataclass(frozen=True)
class Recipe:
    """A source and the stages after it, in the order in which the user named them."""

    source: Source
    options: Options
    operations: tuple[Operation, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """With the stages pickled as for our own workers, so that lambdas reach a spawned DataLoader worker too."""
        return _rebuild, (self.source, self.options, dumps(self.operations))


def _rebuild(source: Source, options: Options, operations: bytes) -> Recipe:
    return Recipe(source, options, pickle.loads(operations))
