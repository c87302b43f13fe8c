"""Where a token set's documents lie, and their keys. No tokens are read for that."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.archive.block import Block, Spans
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.tokens import format
from shardflow.catalog.tokens.format import KEYS, STARTS, Notes
from shardflow.errors import ShardError

_SAMPLES_IN_A_READ = 64


class Documents:
    """Safe to share among threads. Damage is an error whatever the policy for bad samples, since rows are not read."""

    def __init__(self, shards: ShardSet, notes: list[Notes]) -> None:
        self._notes = notes
        self._limits = shards.limits
        self._fetcher = Fetcher(shards.keeping([STARTS, KEYS]))

    def _samples(self, shard: int, numbers: np.ndarray) -> Iterator[tuple[Block, int, int]]:
        for first in range(0, len(numbers), _SAMPLES_IN_A_READ):
            some = numbers[first : first + _SAMPLES_IN_A_READ]
            block, _ = self._fetcher.gather(shard, some, 1).read()
            if block.failures:
                raise _damaged(min(block.failures.items())[1])
            yield from ((block, place, number) for place, number in enumerate(some.tolist()))

    def edges(self, shard: int) -> np.ndarray:
        """Where each of the shard's documents starts, and then its number of tokens."""
        notes = self._notes[shard]
        parts = []
        for block, place, number in self._samples(shard, np.arange(-(-notes.count // notes.sample_tokens))):
            try:
                parts.append(format.read_starts(member(block, STARTS, place), notes, number))
            except ValueError as error:
                raise _damaged(block.failure(place, STARTS, str(error))) from None
        return np.concatenate([*parts, [notes.count]])

    def keys(self, shard: int, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """For each part of a document in these samples: its first token, whether it starts there, and its key."""
        notes = self._notes[shard]
        firsts = []
        starts = []
        keys: list[str] = []
        for block, place, number in self._samples(shard, samples):
            members = {name: member(block, name, place) for name in (STARTS, KEYS)}
            try:
                own_firsts, own_keys = format.read_keys(members, notes, number, self._limits)
            except ValueError as error:
                raise _damaged(block.failure(place, KEYS, str(error))) from None
            firsts.append(own_firsts)
            starts.append(format.read_starts(members[STARTS], notes, number))
            keys += own_keys
        every = np.concatenate(firsts)
        return every, np.isin(every, np.concatenate(starts)), keys


def member(block: Block, name: str, place: int) -> Any:
    """Its bytes, uncopied. None if the sample lacks it."""
    column = block.columns.get(name)
    if not isinstance(column, Spans):
        return column and block.column(name)[place]
    low = column.lows.item(place)
    return memoryview(column.data)[low : column.highs.item(place)] if low >= 0 else None


def _damaged(failure: object) -> ShardError:
    return ShardError(f"{failure}. The documents' places cannot be read; restore the shard")
