"""From the samples that pass a selection's conditions to a view's: the fraction, the balance, and whole counts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardflow.catalog.table import Table
from shardflow.catalog.view import Chosen
from shardflow.errors import ShardflowError
from shardflow.plan import hashing
from shardflow.plan.copies import MOST_REPEATS, UNIT
from shardflow.storage import urls


class Candidates(NamedTuple):
    """Some samples of one shard."""

    numbers: np.ndarray
    weights: np.ndarray
    labels: np.ndarray  # numbered from 0

    def only(self, places: np.ndarray) -> "Candidates":
        return Candidates(self.numbers[places], self.weights[places], self.labels[places])


ByShard = Callable[[], Iterator[Candidates]]  # gives those of every shard in turn, and can be called again


def every_sample(table: Table) -> Iterator[Candidates]:
    for count in table.counts.tolist():
        yield Candidates(np.arange(count), np.ones(count), np.zeros(count, np.int64))


def fraction_of(candidates: ByShard, table: Table, fraction: float, seed: int) -> Iterator[Candidates]:
    """What rounding takes from one shard goes to the next, so the total is exact and appending changes no shard."""
    seen = 0
    taken = 0
    for content, some in zip(table.contents, candidates()):
        seen += len(some.numbers)
        count = int(seen * fraction + 0.5) - taken
        taken += count
        draws = hashing.keys(hashing.key("fraction", seed, content), some.numbers)
        yield some.only(np.sort(np.argsort(draws)[:count]))


def balanced(candidates: ByShard, label_count: int) -> Iterator[Candidates]:
    """Each label gets an equal share of the same total. Within it, samples keep the ratios of their weights."""
    totals = np.zeros(label_count)
    for some in candidates():
        np.add.at(totals, some.labels, some.weights)
    share = totals.sum() / max(1, np.count_nonzero(totals))
    for some in candidates():
        yield some._replace(weights=some.weights * share / totals[some.labels])


def counted(candidates: ByShard, table: Table) -> Iterator[tuple[Chosen, int]]:
    """Each shard's part of the view, and how many items it gives in every epoch."""
    total = 0
    given = 0
    for shard, some in enumerate(candidates()):
        if some.weights.sum() > len(some.numbers) + MOST_REPEATS - 1:
            raise ShardflowError(
                f"{urls.redact(table.shards[shard].url)}: the weights repeat its samples {some.weights.sum():,.0f} "
                f"times in an epoch, and the limit for a shard is {MOST_REPEATS:,}; scale the weights down"
            )
        weights = np.maximum(1, np.rint(some.weights * UNIT)).astype(np.int64)
        total += int(weights.sum())
        items = (total + UNIT // 2) // UNIT - given
        given += items
        yield Chosen(some.numbers, None if (weights == UNIT).all() else weights), items
