"""Finding the samples that `show` and `locate` display, by key or position."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.lookup import Lookup
from shardflow.catalog.reader import Reader
from shardflow.errors import ShardflowError
from shardflow.storage import urls

Shown = tuple[int, dict[str, Any]]  # a position and its sample


def _stream(shards: ShardSet) -> Iterator[dict[str, Any]]:
    for number, shard in enumerate(shards.table.shards):
        for sample in Reader(shards).stream(number):
            yield {"__key__": sample.key, "__url__": urls.redact(shard.url), **sample.fields}


def first(shards: ShardSet, count: int) -> list[Shown]:
    if shards.table.indexed:
        return choose(shards, list(range(min(count, int(shards.item_counts.sum())))))
    return list(itertools.islice(enumerate(_stream(shards)), count))


def choose(shards: ShardSet, wanted: list[str | int]) -> list[Shown]:
    """Text is a key. Failing that, if it is a number, it is a position."""
    numbers = {one: int(one) for one in wanted if re.fullmatch(r"-?\d+", str(one))}
    found: dict[str | int, list[Shown]] = {}
    if shards.table.indexed:
        lookup = Lookup(shards)
        for one in wanted:
            samples = lookup.with_key(one) if isinstance(one, str) else []
            if not samples and abs(numbers.get(one, math.inf) + 0.5) < lookup.total:
                samples = [lookup.at(numbers[one])]
            found[one] = [(sample.position, lookup.read(sample).row(0)) for sample in samples]
    else:
        for shown in enumerate(_stream(shards)):
            found |= {
                one: [shown] for one in (shown[0], shown[1]["__key__"]) if one in wanted or one in numbers.values()
            }
            if found.keys() >= set(wanted):
                break
        found = {one: found.get(one) or found.get(numbers.get(one, -1), []) for one in wanted}
    if absent := [one for one in wanted if not found[one]]:
        raise ShardflowError(f"{shards.name}: there is no sample {absent[0]!r}")
    return [shown for one in wanted for shown in found[one]]


def in_shard(shards: ShardSet, url: str, keys: set[str]) -> Iterator[dict[str, Any]]:
    """The samples that have these keys, damaged or not."""
    number = next(number for number, shard in enumerate(shards.table.shards) if urls.redact(shard.url) == url)
    if not shards.table.indexed:
        yield from ({"__key__": each.key, **each.fields} for each in Reader(shards).stream(number) if each.key in keys)
        return
    fetcher = Fetcher(shards)
    index = fetcher.index(number)
    for row, key in enumerate(index.keys(0, len(index))):
        if key in keys:
            yield fetcher.request(number, np.array([row]), 1).read()[0].row(0)
