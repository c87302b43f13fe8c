"""A set of shards with the options for reading it."""

import copy
import fnmatch
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardflow.archive.index import NotIndexable
from shardflow.catalog import patterns, sides
from shardflow.catalog.finder import Finder
from shardflow.catalog.scanning import scan
from shardflow.catalog.table import Listed, Shard, Table
from shardflow.catalog.view import View, read_view
from shardflow.deferred import cached
from shardflow.errors import ShardError
from shardflow.limits import DEFAULT_LIMITS, Limits, format_size, one_of, parse_size
from shardflow.plan.copies import Portions
from shardflow.storage import urls
from shardflow.storage.cache import DiskCache
from shardflow.storage.store import RETRY_DEADLINE, Storage

log = logging.getLogger("shardflow")

IndexOption = bool | str | os.PathLike[str]
Location = str | os.PathLike[str]
JoinOption = Location | Iterable[Location] | None
_CACHE_SIZE = "32GiB"


_said: dict[str, object] = {}


def say_once(message: str) -> None:
    """Also where threads come at the same time."""
    mark = object()
    if _said.setdefault(message, mark) is mark:
        log.warning("%s", message)


def warn_of_other_classes(lists: Mapping[str, list[str] | None]) -> bool:
    """Where one label has two meanings among these data sets. A list that only goes on further does no harm."""
    named = {name: classes for name, classes in lists.items() if classes}
    longest = max(named, key=lambda name: len(named[name]), default="")
    for name, classes in named.items():
        for label, (ours, theirs) in enumerate(zip(named[longest], classes)):
            if ours != theirs:
                say_once(
                    f"the class names differ: the label {label} is {ours!r} in {longest}, and {theirs!r} in {name}. "
                    "To make them agree, write one with --classes (classes=) and the path of the other"
                )
                return True
    return False


def listed(names: str | Iterable[str]) -> list[str]:
    """Wherever several names may be given, so may one."""
    return [names] if isinstance(names, str) else list(names)


def field_names(spec: str | Iterable[str]) -> list[str]:
    """Every name in "jpg;png" or in a list of such."""
    return [name for item in listed(spec) for name in item.split(";")]


def _matches(names: list[str], field: str) -> bool:
    return any(field == name or ("*" in name and fnmatch.fnmatchcase(field, name)) for name in names)


def keeper(names: list[str]) -> Callable[[str], bool]:
    """Whether a field is among them. Some may be patterns, such as "*.jpg"."""
    return functools.partial(_matches, names) if any("*" in name for name in names) else frozenset(names).__contains__


class ShardSet:
    """Opening it finds the shards, its view and its side sets, so a mistake in any shows at once."""

    def __init__(
        self,
        source: patterns.Source,
        *,
        index: IndexOption = "auto",
        view: Location | None = None,
        join: JoinOption = None,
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
        self.fields = None if fields is None else listed(fields)
        self.keep = None if self.fields is None else keeper(field_names(self.fields))
        self.storage = Storage(storage_options, retry_deadline)
        self.limits = limits
        self.verify = verify

        self.quiet = quiet
        self.view: View | None = None
        self.sides: list[ShardSet] = []  # each with its shards in the order of these
        skip_missing = one_of(missing, "missing", ("raise", "skip")) == "skip"
        joined = [join] if isinstance(join, (str, os.PathLike)) else list(join or ())
        needs_index = view is not None or bool(joined)
        self._find(source, index, skip_missing, check, quiet or needs_index)
        if needs_index:
            self.require_index("a view" if view else "a join")
        self.sides = [self._open_side(side, check, skip_missing) for side in joined]
        warn_of_other_classes({each.name: each.table.classes for each in (self, *self.sides)})
        if view is not None:
            found = read_view(self.storage, urls.normalize(view), limits)
            self.view = found.fitted(self.table, self.name, skip_missing)
        else:
            self._refuse_mixed_labels()

    def _refuse_mixed_labels(self) -> None:
        classes = self.table.classes
        for side in self.sides:
            if classes and side.table.classes not in (None, classes) and side.table.missing.any():
                raise ShardError(
                    f"{side.name}: it has labels for only some samples, and other class names than the rest have; "
                    "read through the view that it was made for"
                )
            classes = side.table.classes or classes

    def _find(self, source: patterns.Source, index: IndexOption, skip_missing: bool, check: bool, quiet: bool) -> None:
        manifests = index if isinstance(index, bool) else index == "auto" or os.fspath(index)
        finder = Finder(self.storage, self.limits, manifests, skip_missing)
        shards = finder.find(source, check)
        self.name = urls.redact(os.fspath(source) if isinstance(source, (str, os.PathLike)) else "")
        if shards and (not self.name or "::" in self.name or "?" in str(source)):
            self.name = urls.redact(shards[0].url) + (f" and {len(shards) - 1:,} more" if len(shards) > 1 else "")
        obstacle = "index=False" if index is False else self._index(shards, index)
        if obstacle and index is not False:
            if index != "auto":
                raise ShardError(f"{self.name}: an index is needed, but {obstacle}")
            if not quiet:
                say_once(f"{self.name}: streaming, without len(), checksums or elastic resume, because {obstacle}")
        self._obstacle = obstacle
        self.table = Table(shards, not obstacle, finder.classes)
        self.classes_differ = warn_of_other_classes(finder.class_lists)

    def require_index(self, purpose: str) -> None:
        if self._obstacle:
            advice = "" if "`shardflow index" in self._obstacle else ". `shardflow index` gives plain TARs one"
            raise ShardError(f"{self.name}: {purpose} needs an index, and there is none: {self._obstacle}{advice}")

    def _open_side(self, source: Location, check: bool, skip_missing: bool) -> "ShardSet":
        side = copy.copy(self)
        side._find(source, "auto", skip_missing, check, quiet=True)
        side.require_index("a side set")
        numbers = sides.match_shards(self.table, self.name, side.table, side.name)
        if not np.array_equal(numbers, np.arange(len(side.table.shards))):
            side.table = Table([side.table.shards[number] for number in numbers.tolist()], True, side.table.classes)
        return side

    def lies_in(self, folder: str) -> bool:
        """Whether any of its shards or of its side sets' does."""
        folders = {urls.split(shard.url)[0] for each in (self, *self.sides) for shard in each.table.shards}
        return any(urls.same_folder(each, folder) for each in folders)

    def without_weights(self) -> "ShardSet":
        """The same, with each of the view's samples once."""
        other = copy.copy(self)
        other.view = self.view and self.view.without_weights()
        for name in ("mean_sizes", "_identity"):
            vars(other).pop(name, None)
        return other

    def keeping(self, fields: list[str]) -> "ShardSet":
        """The same, of which only these fields are read, and always checked."""
        other = copy.copy(self)
        other.keep = frozenset(fields).__contains__
        other.verify = True
        return other

    @property
    def classes(self) -> list[str] | None:
        """A side set names classes only if it has labels, which then replace the source's."""
        return next((each.table.classes for each in (*self.sides[::-1], self) if each.table.classes), None)

    @property
    def row_counts(self) -> np.ndarray:
        """For each shard, the samples that can be read."""
        return self.view.samples if self.view else self.table.counts

    @property
    def item_counts(self) -> np.ndarray:
        """For each shard, the samples in an epoch, where a copy counts as one."""
        return self.view.items if self.view else self.table.counts

    @cached
    def firsts(self) -> np.ndarray:
        """For each shard, the number in the whole set of the first that `Fetcher.pick` counts."""
        return self.table.firsts

    @cached
    def mean_sizes(self) -> np.ndarray:
        """For each shard, the stored bytes of one such sample with its joined fields."""
        means = (self.view.sizes if self.view else self.table.sizes) // np.maximum(1, self.item_counts)
        return np.maximum(1, means + sum(sides.mean_sizes(side.table) for side in self.sides))

    def portions(self, shard_count: int | None = None) -> Portions:
        """What an epoch of the first shards is planned from. Side sets have no part in it."""
        some = slice(shard_count)
        if self.view:
            return Portions.cut(self.view.items[some], self.view.sizes[some], self.view.portions[some])
        return Portions.whole(self.table.counts[some], self.table.sizes[some])

    def identity(self, shard_count: int | None = None) -> str:
        """Describes all that an epoch of the first shards holds. A state of anything else is refused."""
        return self._identity if shard_count is None else self._describe(shard_count)

    @cached
    def _identity(self) -> str:
        return self._describe(len(self.table.shards))

    def _describe(self, shard_count: int) -> str:
        source = self.table.identity(shard_count)
        if not self.view:
            return source
        items = int(self.view.items[:shard_count].sum())
        return f"the view {self.view.fingerprint(shard_count)}, which gives {items:,} of {source}"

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
