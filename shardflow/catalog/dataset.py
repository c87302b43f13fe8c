"""A set of shards with the options for reading it."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

from shardflow.archive.index import NotIndexable
from shardflow.catalog import patterns
from shardflow.catalog.finder import Finder
from shardflow.catalog.scanning import scan
from shardflow.catalog.table import Listed, Shard, Table
from shardflow.errors import ShardError
from shardflow.limits import DEFAULT_LIMITS, Limits, format_size, one_of, parse_size
from shardflow.storage import urls
from shardflow.storage.cache import DiskCache
from shardflow.storage.store import RETRY_DEADLINE, Storage

log = logging.getLogger("shardflow")

IndexOption = bool | str | os.PathLike[str]
_CACHE_SIZE = "32GiB"


@functools.cache
def _say_once(message: str) -> None:
    log.warning("%s", message)


def field_names(spec: str | Iterable[str]) -> list[str]:
    """Every name in "jpg;png" or in a list of such."""
    return [name for item in ([spec] if isinstance(spec, str) else spec) for name in item.split(";")]


class ShardSet:
    """Opening it finds the shards, so a mistake in the source shows at once."""

    def __init__(
        self,
        source: patterns.Source,
        *,
        index: IndexOption = "auto",
        fields: str | Iterable[str] | None = None,
        missing: str = "raise",
        verify: bool = True,
        storage_options: dict[str, Any] | None = None,
        retry_deadline: float = RETRY_DEADLINE,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        limits: Limits = DEFAULT_LIMITS,
        quiet: bool = False,
        check: bool = True,
    ) -> None:
        if cache_size is not None and cache_dir is None:
            raise ValueError("cache_size needs cache_dir")
        size = parse_size(_CACHE_SIZE if cache_size is None else cache_size, "cache_size")
        self.cache = None if cache_dir is None else DiskCache(cache_dir, size)
        self.fields = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
        self.keep = None if self.fields is None else frozenset(field_names(self.fields)).__contains__
        self.storage, self.limits, self.verify = Storage(storage_options, retry_deadline), limits, verify

        manifests = index if isinstance(index, bool) else index == "auto" or os.fspath(index)
        finder = Finder(self.storage, limits, manifests, one_of(missing, "missing", ("raise", "skip")) == "skip")
        shards = finder.find(source, check)
        self.name = urls.redact(os.fspath(source) if isinstance(source, (str, os.PathLike)) else "")
        if shards and (not self.name or "::" in self.name or "?" in str(source)):
            self.name = urls.redact(shards[0].url) + (f" and {len(shards) - 1:,} more" if len(shards) > 1 else "")
        obstacle = "index=False" if index is False else self._index(shards, index)
        if obstacle and index is not False:
            if index != "auto":
                raise ShardError(f"{self.name}: an index is needed, but {obstacle}")
            if not quiet:
                _say_once(f"{self.name}: streaming, without len(), checksums or elastic resume, because {obstacle}")
        self.table = Table(shards, not obstacle, finder.classes)

    def _index(self, shards: Sequence[Shard], index: IndexOption) -> str | None:
        """Give every shard an index, or say what prevents it."""
        bare = [] if isinstance(shards, Listed) else [shard for shard in shards if shard.samples is None]
        if not bare:
            if shards and urls.is_http(shards[0].url) and not self.storage.info(shards[0].url).ranged:
                return "the server ignores Range requests"
            return None
        advice = "`shardflow index SRC` writes one"
        if index not in (True, "auto"):
            return f"the one given does not list {urls.redact(bare[0].url)}"
        if remote := next((shard.url for shard in bare if urls.scheme(shard.url) != "file"), None):
            if urls.scheme(remote) == "pipe":
                return "a pipe: command can only be read from its start"
            return f"no manifest lists {urls.redact(remote)}; {advice}"
        size = sum(shard.size or 1024 for shard in bare)
        if index == "auto" and size > self.limits.scan:
            return f"there is no manifest, and {format_size(size)} is too much to index unasked; {advice}"
        try:
            scan(bare, self.storage, self.limits)
        except NotIndexable as error:
            return str(error)
        return None
