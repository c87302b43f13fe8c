"""Side sets: shards with more fields for the samples of a source, one shard for each of the source's."""

import numpy as np

from shardflow.catalog.table import Table
from shardflow.errors import ShardError

# The one, empty member of a sample that has no value, so that a side shard has all of the source's keys.
MISSING = "__missing__"
MISSING_BYTES = 512

_RUN_AGAIN = "run the `shardflow attach`, sf.attach or sf.annotate that made it again"


def match_shards(source: Table, source_name: str, side: Table, side_name: str) -> np.ndarray:
    """For each shard of the source, the number of its side shard. Any other data is refused."""
    if all(side.sources):
        numbers = _by_content(source, source_name, side, side_name)
    elif len(side.shards) == len(source.shards):
        numbers = np.arange(len(side.shards))
    else:
        raise _other_layout(source, source_name, side, side_name)
    if (side.counts[numbers] != source.counts).any():
        raise _other_layout(source, source_name, side, side_name)
    return numbers


def _by_content(source: Table, source_name: str, side: Table, side_name: str) -> np.ndarray:
    if side.sources == source.contents:
        return np.arange(len(side.shards))
    places = {content: place for place, content in enumerate(side.sources)}
    new = sum(content not in places for content in source.contents)
    if new and side.sources == source.contents[: len(side.sources)]:
        raise ShardError(
            f"{side_name}: this side set was made before {source_name} grew by {new:,} of its "
            f"{len(source.shards):,} shards; {_RUN_AGAIN}, which adds only those"
        )
    if new and places.keys() <= set(source.contents):
        raise ShardError(
            f"{side_name}: this side set lacks {new:,} of the {len(source.shards):,} shards of {source_name}; "
            f"{_RUN_AGAIN}, with overwrite if those were not there then"
        )
    if new:
        raise ShardError(
            f"{side_name}: this side set was made for other data than {new:,} of the {len(source.shards):,} shards of "
            f"{source_name}; `shardflow attach` (sf.attach) matches its fields to these samples by key"
        )
    return np.array([places[content] for content in source.contents], np.int64)


def _other_layout(source: Table, source_name: str, side: Table, side_name: str) -> ShardError:
    return ShardError(
        f"{side_name}: cannot be joined, since it does not have the same samples in the same shards as {source_name} "
        f"({side.total:,} in {len(side.shards):,} against {source.total:,} in {len(source.shards):,}); "
        "`shardflow attach` (sf.attach) makes a side set of it"
    )


def mean_sizes(side: Table) -> np.ndarray:
    """For each shard, the stored bytes of a sample that has a value."""
    return (side.sizes - MISSING_BYTES * side.missing) // np.maximum(1, side.counts - side.missing)
