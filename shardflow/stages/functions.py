"""Stages that call the user's functions."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardflow.archive.grouping import find_field
from shardflow.batches import columns
from shardflow.batches.columns import Column
from shardflow.deferred import cached
from shardflow.graph.segment import Context, Removed, Stage, all_bad, by_layout, missing_field, name_of
from shardflow.plan import hashing
from shardflow.stages.purity import cannot_draw


def _generator(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def _generator_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest, torch.get_rng_state().numpy().tobytes()


@dataclass(repr=False, eq=False)
class Function(Stage):
    """Calls one function with each item, and with `rng` also with that item's generator."""

    function: Callable[..., Any]
    errors: str | None = None
    rng: bool = False
    # The user's functions that its items have been through. None if they may hold anything, as a dataset's do.
    earlier: tuple[Callable[..., Any], ...] | None = None
    user = True
    heavy = True
    label = ""

    def __repr__(self) -> str:
        return f"{self.label}({name_of(self.function)})"

    @cached
    def _may_draw(self) -> bool:
        """Asked in the worker, where the values that the function refers to no longer change."""
        return self.rng or self.earlier is None or not all(map(cannot_draw, (*self.earlier, self.function)))

    def _call(self, function: Callable[..., Any], items: Column, context: Context) -> tuple[list[Any], Removed]:
        if context.seed_globals and not self._may_draw:
            context = replace(context, seed_globals=False)
        generators = [map(_generator, context.seeds.tolist())] if self.rng else []
        return self.call_each(function, context, columns.rows(items), *generators)


class Map(Function):
    """Replaces each item by the result."""

    label = "map"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        results, removed = self._call(self.function, items, context)
        for i, result in enumerate(results):
            if result is None and i not in removed:
                raise TypeError(f'{self!r} returned None for sample "{context.keys[i]}"; to drop samples, use filter')
        return results, removed


class Filter(Function):
    """Keeps the items whose result is true."""

    label = "filter"
    filters = True

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        verdicts, removed = self._call(lambda *arguments: bool(self.function(*arguments)), items, context)
        return items, {i: None for i, verdict in enumerate(verdicts) if not verdict} | removed


class Children:
    """One item's outputs, which the next node lays out. Not a list, so that nothing takes it for a column."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class Expand(Function):
    """The first half of `flat_map`: makes each item's children."""

    label = "flat_map"

    def _children(self, *arguments: Any) -> Children:
        result = self.function(*arguments)
        if result is None or isinstance(result, (str, bytes, Mapping)):
            raise TypeError(f"flat_map needs a list or a generator of items, not a {type(result).__name__}")
        return Children(list(result))

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return self._call(self._children, items, context)


@dataclass(repr=False, eq=False)
class Fetch(Function):
    """A source's first stage, whose function gives the sample of a number. Errors and statistics call it `name`."""

    name: str = "fetch"
    many: Callable[[list[Any]], Any] | None = None  # gives a list of samples, as torch's `__getitems__` does
    fetches = True

    def __repr__(self) -> str:
        return self.name

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        if (samples := self._all_at_once(columns.rows(items), context)) is not None:
            return samples, {}
        return self._call(self.function, items, context)

    def _all_at_once(self, numbers: list[Any], context: Context) -> list[Any] | None:
        """None where they must be fetched one by one: to name the one that fails, or to seed each one's draws."""
        if not (many := self.many):
            return None
        before = _generator_states() if context.seed_globals else None
        try:
            samples = many(numbers)
        except Exception:
            return None
        if context.seed_globals and _generator_states() != before:
            self.many = None
            return None
        if not isinstance(samples, list) or len(samples) != len(numbers):
            raise TypeError(f"the dataset's __getitems__ must give a list of the {len(numbers)} samples, and no batch")
        return samples


@dataclass(repr=False, eq=False)
class MapDict(Stage):
    """Replaces some fields by a function of each."""

    functions: dict[str, Callable[[Any], Any]]
    errors: str | None = None
    user = True
    heavy = True

    def __repr__(self) -> str:
        return f"map_dict({', '.join(f'{field}={name_of(function)}' for field, function in self.functions.items())})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return by_layout(self, items, context, self._apply)

    def _apply(self, fields: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        removed: Removed = {}
        for spec, function in self.functions.items():
            if (name := find_field(spec, fields)) is None:
                return all_bad(context, missing_field(spec, fields))
            fields[name], failed = self.call_each(function, context, columns.rows(fields[name]), field=name)
            removed = failed | removed
            context = replace(context, seeds=hashing.keys(1, context.seeds))
        return columns.dicts(fields), removed
