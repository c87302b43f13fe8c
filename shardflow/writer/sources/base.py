"""What `write` needs from a source."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shardflow.errors import NotFound, ShardflowError
from shardflow.limits import Limits
from shardflow.plan.split import bounds
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.fingerprint import Fingerprint

Item = tuple[int, Any]  # its number in the source, which is its default key, and its payload


class Skip(NamedTuple):
    """Stands in the place of something that is left out, so that it is counted and listed."""

    name: str
    reason: str


class Context(NamedTuple):
    """What a source may need to know of the call that reads it."""

    storage: Storage
    limits: Limits
    dest: str
    part: tuple[int, int] | None = None
    append: bool = False
    has_fn: bool = False
    settled: bool = False  # the caller has said how to read the source, so a doubt is only a warning
    other_splits: Sequence[str] = ()  # the files that --split left out, whose labels must agree
    text_column: str | None = None  # of a table, only this is wanted
    keeps_strays: bool = False  # samples are looked up by key, so an odd one does no harm
    root: str = ""  # the folder that was named, with its slash
    split: str | None = None  # one that is to be found inside the source


class Source:
    """Items in a fixed order, each of which becomes a sample."""

    reading = ""  # what a path was taken for, in words
    left_out: Sequence[Skip] = ()  # files beside the source. They are not items, which would move the default keys
    shuffled = False  # by default
    heavy = False  # `load` is Python work, which threads would not speed up
    classes: list[str] | None = None
    count: int | None = None
    # Run by a worker on each payload, to give a sample. It is pickled, so it must not be a method of the source.
    load: Callable[[Any], Any] | None = None

    def items(self) -> Iterator[Any]:
        """Payloads and Skips, in the same order every time."""
        raise NotImplementedError

    def describe(self, fingerprint: Fingerprint) -> None:
        raise NotImplementedError

    def departures(self) -> list[Any]:
        """After `describe`: what makes the samples differ from those that version 0.1 gave. Mostly there is nothing."""
        return []

    def look_further(self, skips_errors: bool) -> None:
        """Raise now what the first items would not show, even if that takes a while."""

    def content(self) -> str:
        """A hash of the items given so far, for a source that `describe` cannot see through."""
        return ""

    def outline(self) -> str:
        """`content` as version 0.1 made it."""
        return ""

    def opaque(self) -> set[str]:
        """The types among those items whose values `content` does not cover."""
        return set()

    def numbered(self) -> Iterator[Item]:
        return enumerate(self.items())

    def part(self, part: int, parts: int, spread: bool) -> Iterator[Item]:
        """A run of the items, or with `spread` every `parts`-th one, so that sorted input is mixed in each part."""
        if spread:
            return itertools.islice(self.numbered(), part, None, parts)
        count = sum(1 for _ in self.items()) if self.count is None else self.count
        return itertools.islice(self.numbered(), *bounds(count, part, parts))


def local_path(source: Any, what: str) -> str:
    if isinstance(source, (list, tuple)):
        raise ShardflowError(
            f"{what} is named by one path; write each further one with --append. If the files hold parts of the "
            "same samples, such as images and labels, read them in Python, and pass the items to sf.write"
        )
    path = urls.normalize(source)
    if urls.scheme(path) != "file":
        raise ShardflowError(f"{urls.redact(path)}: {what} must be on a local disk")
    if not os.path.exists(path):
        raise NotFound(f"{path}: no such file or folder")
    return path
