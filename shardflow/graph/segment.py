"""Stages that treat each item by itself, and running a fused row of them over a chunk."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shardflow.archive.grouping import DOT_RULE
from shardflow.batches import columns
from shardflow.batches.columns import Column
from shardflow.batches.placing import Place
from shardflow.errors import ShardflowError, StorageError, annotate
from shardflow.fields import base
from shardflow.limits import Limits
from shardflow.plan import hashing
from shardflow.pools.crew import Crew
from shardflow.pools.threads import Report

T = TypeVar("T")

NO_SUCH_FIELD = "there is no such field"


class Bad(NamedTuple):
    """Why a stage could not treat an item."""

    field: str | None
    cause: str


Removed = dict[int, Bad | None]  # by position; None where an item is merely filtered out


@dataclass
class Context:
    """What a stage is given besides the items."""

    seeds: np.ndarray  # one for each item, and different for each stage
    keys: Sequence[str]
    limits: Limits
    seed_globals: bool
    place: Place | None = None  # where the items' arrays will lie in their batch
    crew: Crew | None = None  # other threads that may help

    def select(self, chosen: list[int]) -> "Context":
        return replace(self, seeds=self.seeds[chosen], keys=[self.keys[i] for i in chosen], place=None)


class Stage:
    """Treats each item by itself and keeps no state, so any worker can run it on any chunk."""

    user = False  # it runs the user's code
    heavy = False  # it is worth sending to a pool
    draws = False  # it is built in, and random
    filters = False  # it only drops items
    fetches = False  # its outputs are the samples, so their `__key__` names them from here on
    errors: str | None = None  # its own policy, which also covers the user's exceptions

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        """One output for each input, with anything at all in the places that are to be removed."""
        raise NotImplementedError

    def call_each(
        self, function: Callable[..., Any], context: Context, *arguments: Iterable[Any], field: str | None = None
    ) -> tuple[list[Any], Removed]:
        """Run the user's function once for each item."""
        results: list[Any] = []
        removed: Removed = {}
        calls = zip(*arguments)
        for call in _seeding(calls, context.seeds.tolist()) if context.seed_globals else calls:
            try:
                results.append(function(*call))
            except Exception as error:
                if self.errors in (None, "raise") or isinstance(error, StorageError):
                    blame(error, repr(self), context.keys[len(results)], field)
                    raise
                removed[len(results)] = Bad(field, f"{self!r} raised {type(error).__name__}: {error}")
                results.append(None)
        return results, removed


def blame(error: Exception, stage: str, key: str, field: str | None = None) -> None:
    where = f'in {stage}, for sample "{key}"' + (f', field "{field}"' if field else "")
    if isinstance(error, StopIteration):  # it would pass for the end of the data
        raise ShardflowError(f"StopIteration was raised {where}") from error
    annotate(error, where)


def _seeding(calls: Iterable[T], seeds: list[int]) -> Iterator[T]:
    """Seeds the global generators before each call. That can cost more than the call, so wrappers are passed by."""
    python: Any = random.seed.__self__  # type: ignore[attr-defined]
    seed_python = super(random.Random, python).seed
    seed_numpy = np.random.seed
    seed_torch = torch.default_generator.manual_seed
    for call, seed in zip(calls, seeds):
        seed_python(seed)
        python.gauss_next = None
        seed_numpy(seed >> 32)
        seed_torch(seed)
        yield call


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def own_key(item: Any) -> str | None:
    """The `__key__` of an item that is one sample."""
    key = item.get("__key__") if isinstance(item, Mapping) else None
    return str(key) if isinstance(key, (str, int)) else None


def missing_field(spec: str, present: Iterable[Any]) -> Bad:
    seen = [str(name) for name in present if name not in ("__key__", "__url__")]
    rule = f" ({DOT_RULE})" if any("." in name for name in seen) else ""
    media = next((kind for kind in (base.IMAGE, base.AUDIO, base.VIDEO) if spec in kind), ())
    others = [name for name in seen if name in media]
    hint = f'; rename({spec}="{spec};{others[0]}") takes either' if others else ""
    return Bad(spec, f"{NO_SUCH_FIELD}; the sample has {', '.join(seen) or 'none'}{rule}{hint}")


def by_layout(
    stage: Stage, items: Column, context: Context, apply: Callable[[dict[Any, Column], Context], tuple[Column, Removed]]
) -> tuple[Column, Removed]:
    """Run a stage that works on whole fields, once for each set of fields that the samples have."""
    items = columns.as_records(items)
    if isinstance(items, columns.Records) and items.names is not None:
        return apply(items.by_name(), context)
    samples = columns.rows(items)
    layouts: dict[tuple[Any, ...], list[int]] = {}
    for i, sample in enumerate(samples):
        if not hasattr(sample, "keys"):
            raise TypeError(f"{stage!r} needs dicts, but the stages before it give a {type(sample).__name__}")
        layouts.setdefault(tuple(sample.keys()), []).append(i)
    results: list[Any] = [None] * len(samples)
    removed: Removed = {}
    for names, chosen in layouts.items():
        outputs, bad = apply({name: [samples[i][name] for i in chosen] for name in names}, context.select(chosen))
        removed |= {chosen[i]: reason for i, reason in bad.items()}
        for i, output in zip(chosen, columns.rows(outputs)):
            results[i] = output
    return results, removed


def all_bad(context: Context, reason: Bad) -> tuple[Column, Removed]:
    return [None] * len(context.seeds), dict.fromkeys(range(len(context.seeds)), reason)


class Work(NamedTuple):
    """What a worker needs of a chunk."""

    items: Column
    seeds: np.ndarray
    keys: Sequence[str]
    filters: bool  # False for items that are made again, and have passed them before
    place: Place | None = None
    crew: Crew | None = None


@dataclass
class Outcome:
    """What a segment made of a chunk."""

    items: Column
    kept: list[int] | None = None  # None if all were
    bad: dict[int, tuple[int, Bad]] = field(default_factory=dict)  # position -> stage and reason
    timings: list[tuple[int, float]] = field(default_factory=list)  # items in and seconds, for each stage
    keys: list[str] | None = None  # one for each input, where they were fetched and have keys of their own
    cpu: float = 0.0  # seconds, of the thread that ran the task and of its crew
    shared_cpu: float = 0.0  # those of them that a crew can share


def _clock(crew: Crew | None) -> float:
    """It also counts the time that helpers spend."""
    return time.perf_counter() + (crew.helpers_cpu if crew else 0)


@dataclass(eq=False)
class Segment:
    """Consecutive stages, which a worker runs in one go."""

    stages: list[Stage]
    salts: list[int]
    limits: Limits
    collates: bool = False  # its first stage turns the whole chunk into one batch

    def run(self, work: Work, report: Report, seed_globals: bool) -> Outcome:
        outcome = Outcome(work.items)
        seeds = work.seeds
        keys = work.keys
        for number, (stage, salt) in enumerate(zip(self.stages, self.salts)):
            count = len(seeds)
            if not count or (stage.filters and not work.filters):
                outcome.timings.append((0, 0.0))
                continue
            report(number)
            started = _clock(work.crew)
            own_seeds = hashing.keys(salt, seeds) if stage.draws or stage.user else seeds
            context = Context(own_seeds, keys, self.limits, seed_globals, work.place, work.crew)
            outcome.items, removed = stage.apply(outcome.items, context)
            if stage.fetches and any(found := list(map(own_key, columns.rows(outcome.items)))):
                outcome.keys = [own or key for own, key in zip(found, keys)]
                keys = outcome.keys
            if self.collates and not number:
                seeds = seeds[:1]  # and the first sample's key names the batch
            if removed:
                positions = outcome.kept or range(len(seeds))
                outcome.bad |= {positions[i]: (number, reason) for i, reason in removed.items() if reason}
                chosen = [i for i in range(len(seeds)) if i not in removed]
                outcome.items = columns.select(outcome.items, chosen)
                outcome.kept = [positions[i] for i in chosen]
                seeds = seeds[chosen]
                keys = [keys[i] for i in chosen]
            outcome.timings.append((count, _clock(work.crew) - started))
        return outcome
