"""The shard table: all that planning knows about a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardflow.archive.index import SUFFIX
from shardflow.catalog.manifest import Entry
from shardflow.deferred import cached
from shardflow.storage import urls


@dataclass(slots=True)
class Shard:
    url: str
    size: int | None = None
    samples: int | None = None  # None without an index
    digest: str = ""
    index: str | bytes = ""  # the index's URL, or the index itself where it could not be stored
    version: str | None = None  # when it was found; without checksums, only this shows that it was replaced
    head: str = ""  # a hash of a local shard's first bytes then, since its version also changes when it is touched


class Listed(Sequence[Shard]):
    """A large manifest's shards, made when they are asked for: so many objects would take longer than all the rest."""

    def __init__(self, prefix: str, entries: list[Entry]) -> None:
        self._prefix, self._names = prefix, [entry["name"] for entry in entries]
        self.sizes, self.counts = [entry["size"] for entry in entries], [entry["samples"] for entry in entries]
        self.digests = [entry["index"] for entry in entries]

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return [self[number] for number in range(len(self))[i]]
        url = self._prefix + self._names[i]
        return Shard(url, self.sizes[i], self.counts[i], self.digests[i], url + SUFFIX)


@dataclass
class Table:
    shards: Sequence[Shard]
    indexed: bool
    classes: list[str] | None = None

    @cached
    def counts(self) -> np.ndarray:
        shards = self.shards
        return np.array(shards.counts if isinstance(shards, Listed) else [s.samples for s in shards], np.int64)

    @cached
    def sizes(self) -> np.ndarray:
        shards = self.shards
        return np.array(shards.sizes if isinstance(shards, Listed) else [s.size or 0 for s in shards], np.int64)

    @cached
    def firsts(self) -> np.ndarray:
        """The number of each shard's first sample in the whole data set, and then the total."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def total(self) -> int:
        return int(self.firsts[-1])

    @cached
    def identity(self) -> str:
        """Describes the data and not where it is, so that a state survives a move."""
        if self.indexed:
            parts = self.shards.digests if isinstance(self.shards, Listed) else [s.digest for s in self.shards]
            what = f"{self.total:,} samples in {len(self.shards):,} shards"
        else:
            parts = [f"{urls.split(urls.redact(shard.url))[1]} {shard.size}" for shard in self.shards]
            what = f"{len(self.shards):,} streamed shards"
        return f"{what}, fingerprint {xxh3_128_hexdigest(chr(0).join(parts).encode(errors='surrogateescape'))[:16]}"
