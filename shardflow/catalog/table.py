"""The shard table: all that planning knows about a data set."""

import functools
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardflow.storage import urls


@dataclass(slots=True)
class Shard:
    url: str
    size: int | None = None
    samples: int | None = None  # None without an index
    digest: str = ""
    index: str | bytes = ""  # the index's URL, or the index itself where it could not be stored


@dataclass
class Table:
    shards: list[Shard]
    indexed: bool
    classes: list[str] | None = None

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.array([shard.samples for shard in self.shards], np.int64)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([shard.size or 0 for shard in self.shards], np.int64)

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        """The number of each shard's first sample in the whole data set, and then the total."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def total(self) -> int:
        return int(self.firsts[-1])

    @functools.cached_property
    def identity(self) -> str:
        """Describes the data and not where it is, so that a state survives a move."""
        if self.indexed:
            parts, what = (
                [shard.digest for shard in self.shards],
                f"{self.total:,} samples in {len(self.shards):,} shards",
            )
        else:
            parts = [f"{urls.split(urls.redact(shard.url))[1]} {shard.size}" for shard in self.shards]
            what = f"{len(self.shards):,} streamed shards"
        return f"{what}, fingerprint {xxh3_128_hexdigest(chr(0).join(parts).encode(errors='surrogateescape'))[:16]}"
