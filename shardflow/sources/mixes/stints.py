"""The history of a mix of fixed count, from which every rank works out what is left.

A stint is a stretch with one world size and one set of weights. Replaying the stints is arithmetic.
"""

import functools
import json
import math
from typing import Any, NamedTuple

import numpy as np

from shardflow.deferred import cached
from shardflow.errors import ShardflowError
from shardflow.graph.program import Program
from shardflow.graph.recipe import MOST_RANKS
from shardflow.graph.states import State, is_count, read_count
from shardflow.plan import hashing
from shardflow.plan.blend import Blend, Progress
from shardflow.plan.shares import Phase
from shardflow.sources.mixes.stock import Epochs, Stock, Unread
from shardflow.sources.mixes.weights import Weights

_KEPT = 4  # of the replayed histories


class Standing(NamedTuple):
    """One source between two stints: what it has given over all ranks, what it should have, and what is left."""

    given: int
    ideal: int
    unread: Unread


class Stint:
    """Its `terms` are plain JSON: the `world_size`, the sources' `names`, the `phases`, and the `caps` in items."""

    def __init__(
        self, terms: State, earlier: list[State], before: dict[str, Standing], epochs: dict[str, Epochs], key: int
    ) -> None:
        self.terms = terms
        self.earlier = earlier  # each one's terms, and the `items` that each rank gave
        self.names: list[str] = terms["names"]
        self.before = before
        self._epochs = epochs
        self._world_size = terms["world_size"]
        progress = Progress([before[name].given for name in self.names], [before[name].ideal for name in self.names])
        phases = [Phase(*phase) for phase in terms["phases"]]
        self.blend = Blend(phases, terms["caps"], self._world_size, key, sum(progress.given), progress)

    @cached
    def stocks(self) -> list[Stock]:
        caps = self.terms["caps"]
        totals = self.blend.final_counts() if any(cap is not None for cap in caps) else None
        return [
            Stock(
                self._epochs[name],
                self.before[name].unread,
                self._world_size,
                None if totals is None or caps[number] is None else totals[:, number],
            )
            for number, name in enumerate(self.names)
        ]

    def counts(self, items: int) -> np.ndarray:
        """For each source, what each rank has given of it after that many items."""
        return self.blend.counts(np.arange(self._world_size), items).T

    def after(self, items: int) -> dict[str, Standing]:
        counts = self.counts(items)
        ideals = self.blend.shares.after(int(counts.sum()))
        return self.before | {
            name: Standing(self.before[name].given + int(given.sum()), ideal, stock.after(given))
            for name, given, ideal, stock in zip(self.names, counts, ideals, self.stocks)
        }


class Stints:
    """Replays one mix's histories, from any thread. It keeps the latest, since every saved state needs the same."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program = program
        self._weights = weights
        self.epochs = {name: Epochs(child) for name, child in program.children.items()}
        self._replayed = functools.lru_cache(_KEPT)(self._replay)
        self._stint = functools.lru_cache(_KEPT)(self._make_stint)

    def present(self, epoch: int, history: list[State], world_size: int) -> tuple[Stint, int]:
        """The stint that goes on from a history, and the items that each rank has given in it."""
        if history:
            stint = self._stint(epoch, json.dumps(history[:-1]), world_size)
            if stint.terms == self._checked_terms(history[-1]):
                return stint, read_count(history[-1], "items")
        stint = self._stint(epoch, json.dumps(history), world_size)
        self._refuse_empty_sources(stint.before, world_size)
        return stint, 0

    def _key(self, epoch: int, number: int) -> int:
        return hashing.key("mix", self.program.options.seed, self.program.name, epoch, number)

    def _make_stint(self, epoch: int, history: str, world_size: int) -> Stint:
        earlier = json.loads(history)
        standings = self._replayed(epoch, history)
        terms = self._terms(standings, epoch * self.program.source.rounds, world_size)
        return Stint(terms, earlier, standings, self.epochs, self._key(epoch, len(earlier)))

    def _replay(self, epoch: int, history: str) -> dict[str, Standing]:
        entries = json.loads(history)
        start = Standing(0, 0, Unread([], epoch * self.program.source.rounds))
        standings = dict.fromkeys(self.program.children, start)
        for number, entry in enumerate(entries):
            stint = Stint(self._checked_terms(entry), [], standings, self.epochs, self._key(epoch, number))
            standings = stint.after(read_count(entry, "items"))
        return standings

    def _terms(self, standings: dict[str, Standing], first_epoch: int, world_size: int) -> State:
        caps: list[int | None] = []
        for name in self._weights.names:
            given, _, unread = standings[name]
            whole, share = divmod(self._weights.max_epochs.get(name, 0), 1)
            left = unread.count_until(self.epochs[name], world_size, first_epoch + int(whole), share)
            caps.append(given + left if name in self._weights.max_epochs else None)
        phases = [[start, list(weights)] for start, weights in self._weights.phases]
        return {"world_size": world_size, "names": self._weights.names, "phases": phases, "caps": caps}

    def _refuse_empty_sources(self, standings: dict[str, Standing], world_size: int) -> None:
        for number, name in enumerate(self._weights.names):
            drawn = any(weights[number] for _, weights in self._weights.phases)
            if drawn and not self.epochs[name].length(standings[name].unread.epoch, world_size):
                raise ShardflowError(
                    f'the source "{name}" is empty: it has too few samples for {world_size} ranks or lanes, '
                    "or for drop_last"
                )

    def _checked_terms(self, entry: Any) -> State:
        terms = {name: entry[name] for name in ("world_size", "names", "phases", "caps")}
        count = len(terms["names"])
        sound = (
            0 < read_count(terms, "world_size") <= MOST_RANKS
            and len(self.program.children.keys() & terms["names"]) == count == len(terms["caps"])
            and all(cap is None or is_count(cap) for cap in terms["caps"])
            and all(is_count(start) and len(weights) == count for start, weights in terms["phases"])
            and all(0 <= weight < math.inf for _, weights in terms["phases"] for weight in weights)
        )
        if not sound:
            raise ValueError("its history of weights is impossible")
        return terms
