"""The shard table: all that planning knows about a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardflow.archive.index import SUFFIX
from shardflow.catalog.manifest import Entry, content_of
from shardflow.deferred import cached
from shardflow.storage import urls


@dataclass(slots=True)
class Shard:
    """One TAR, with what its manifest or its listing says of it."""

    url: str
    size: int | None = None
    samples: int | None = None  # None without an index
    digest: str = ""  # of its index
    index: str | bytes = ""  # the index's URL, or the index itself where it could not be stored
    content: str = ""  # names its samples, whichever release made the index
    source: str = ""  # in a side set, the content of the shard that it belongs to
    missing: int = 0  # in a side set, the samples that have no value
    tokens: dict[str, Any] | None = None  # in a token set, what it holds
    version: str | None = None  # when it was found; without checksums, only this shows that it was replaced
    head: str = ""  # a hash of a local shard's first bytes then, since its version also changes when it is touched

    def described(self, entry: Entry, index_url: str) -> "Shard":
        self.size = entry["size"]
        self.samples = entry["samples"]
        self.digest = entry["index"]
        self.index = index_url
        self.content = content_of(entry)
        self.source = entry.get("source", "")
        self.missing = entry.get("missing", 0)
        self.tokens = entry.get("tokens")
        return self


class Listed(Sequence[Shard]):
    """A large manifest's shards, made when they are asked for: so many objects would take longer than all the rest."""

    def __init__(self, prefix: str, entries: list[Entry]) -> None:
        self._prefix = prefix
        self._names = [entry["name"] for entry in entries]
        self.columns: dict[str, list[Any]] = {
            "size": [entry["size"] for entry in entries],
            "samples": [entry["samples"] for entry in entries],
            "digest": [entry["index"] for entry in entries],
            "content": list(map(content_of, entries)),
            "source": [entry.get("source", "") for entry in entries],
            "missing": [entry.get("missing", 0) for entry in entries],
            "tokens": [entry.get("tokens") for entry in entries],
        }

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return [self[number] for number in range(len(self))[i]]
        url = self._prefix + self._names[i]
        return Shard(url, index=url + SUFFIX, **{name: column[i] for name, column in self.columns.items()})


@dataclass
class Table:
    """A data set's shards, in their order."""

    shards: Sequence[Shard]
    indexed: bool
    classes: list[str] | None = None

    def _column(self, name: str) -> list[Any]:
        if isinstance(self.shards, Listed):
            return self.shards.columns[name]
        return [getattr(shard, name) for shard in self.shards]

    @cached
    def counts(self) -> np.ndarray:
        return np.array(self._column("samples"), np.int64)

    @cached
    def sizes(self) -> np.ndarray:
        return np.array([size or 0 for size in self._column("size")], np.int64)

    @cached
    def missing(self) -> np.ndarray:
        return np.array(self._column("missing"), np.int64)

    @cached
    def contents(self) -> list[str]:
        return self._column("content")

    @cached
    def sources(self) -> list[str]:
        return self._column("source")

    @cached
    def tokens(self) -> list[dict[str, Any] | None]:
        return self._column("tokens")

    @cached
    def firsts(self) -> np.ndarray:
        """The number of each shard's first sample in the whole data set, and then the total."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def total(self) -> int:
        return int(self.firsts[-1])

    def identity(self, shard_count: int | None = None, by_index: bool = False) -> str:
        """Describes the data, or its first shards, and not where it is, so that a state survives a move.

        Version 0.1 goes `by_index`, since it does not know the checksums of members from the rest of an index.
        """
        if self.indexed:
            parts = (self._column("digest") if by_index else self.contents)[:shard_count]
            what = f"{self.firsts[len(parts)]:,} samples in {len(parts):,} shards"
        else:
            parts = [f"{urls.split(urls.redact(shard.url))[1]} {shard.size}" for shard in self.shards]
            what = f"{len(self.shards):,} streamed shards"
        return f"{what}, fingerprint {xxh3_128_hexdigest(chr(0).join(parts).encode(errors='surrogateescape'))[:16]}"
