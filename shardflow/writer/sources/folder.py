"""A folder of files as a source."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.errors import SampleError, ShardflowError
from shardflow.limits import Limits, MiB, format_size, one_of
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.preparing import skipped_or_raised
from shardflow.writer.recognition import listing, splits
from shardflow.writer.recognition.names import media_kind
from shardflow.writer.sources.base import Context, Skip, Source, local_path
from shardflow.writer.sources.opening import read_file
from shardflow.writer.sources.tree import FileTree, Planned

log = logging.getLogger("shardflow")

_FEW = 20
_LARGE_TEXT = 4 * MiB


def _load(root: str, limits: Limits, planned: Planned) -> dict[str, Any]:
    key, folder, files, label = planned
    sample = {field: read_file(os.path.join(root, folder, name), limits) for field, name in files.items()}
    if label is not None and "cls" in sample:
        raise SampleError(f"{os.path.join(root, folder, files['cls'])}: its folder gives the sample a second label")
    return {"__key__": key, **sample, **({} if label is None else {"cls": label})}


class Folder(Source):
    """Files that share a stem are one sample, or those that `files` pairs.

    `classes` name the folders, or else the numbers in cls files.
    """

    shuffled = True

    def __init__(
        self,
        source: Any,
        context: Context,
        *,
        labels: str | None = None,
        classes: list[str] | None = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        self._root = local_path(source, "a folder of files")
        dest = os.path.realpath(context.dest)
        if os.path.realpath(self._root) == dest:
            raise ShardflowError(f"{self._root}: the shards need a folder of their own")
        self._walk = functools.partial(listing.on_disk, self._root, dest)
        labelled = bool(one_of(labels, "labels", (None, "folders")))
        if classes and not labelled and not files:
            labelled = not any(name.lower().endswith(".cls") for each in self._walk() for name, _ in each.files)
        self._tree = FileTree(self._root, self._walk, labelled, classes, "--format folder", context, files)
        self.classes = self._tree.classes
        self.load = functools.partial(_load, self._root, context.limits)
        self.left_out = self._tree.left_out
        self._is_paired = bool(files)
        self._has_strays = False
        self.reading = "files, paired by their patterns" if files else "files, one sample for each stem"
        if labelled:
            self.reading += ", labelled by their folders"
        elif len(next(self._walk()).subfolders) > 1 and not classes and not files and not context.split:
            self.reading += ", without labels (--labels folders takes them from the folders)"
        if labelled and not classes:
            self._compare_with_train()

    def _compare_with_train(self) -> None:
        parent, name = os.path.split(self._root)
        beside = os.listdir(parent) if splits.keyword(name) and os.access(parent, os.R_OK) else ()
        paths = (os.path.join(parent, other) for other in sorted(beside) if splits.keyword(other).startswith("train"))
        if train := next((path for path in paths if os.path.isdir(path) and os.access(path, os.R_OK)), None):
            theirs = next(listing.on_disk(train, "")).subfolders
            if theirs != self.classes and not set(theirs).isdisjoint(self.classes or ()):
                log.warning(
                    "%s: its classes are not those of %s; to have the same labels, pass that as --classes",
                    self._root,
                    train,
                )

    def items(self) -> Iterator[Any]:
        return self._tree.items(self._walk())

    def look_further(self, skips_errors: bool) -> None:
        if skips_errors or not self._is_paired:
            return
        for item in self.items():
            if isinstance(item, Skip):
                continue
            for name in item[2].values():
                if not os.path.lexists(path := os.path.join(self._root, name)):
                    skipped_or_raised(name, SampleError(f"{path}: No such file, though its partner is there"), False)

    def describe(self, fingerprint: Fingerprint) -> None:
        self.count = 0
        for item in self._tree.planned(self._walk()):
            fingerprint.add(item)
            if isinstance(item, Skip):
                self.count += 1
                continue
            is_stray = bool(self._tree.why_stray(item))
            self._has_strays |= is_stray
            self.count += len(item[2]) if is_stray else 1
            for name in item[2].values():
                path = os.path.join(self._root, item[1], name)
                if os.access(path, os.R_OK):  # if not, `load` says so
                    fingerprint.add_file(path, os.path.getsize(path))
        if self.count <= _FEW:
            self._note_large_files()

    def _note_large_files(self) -> None:
        planned = (item for item in self.items() if not isinstance(item, Skip))
        for path in (os.path.join(self._root, item[1], name) for item in planned for name in item[2].values()):
            size = os.path.getsize(path) if os.path.isfile(path) else 0
            if size > _LARGE_TEXT and media_kind(path) in (None, "array"):
                log.warning("%s: all of its %s are one field of one sample", path, format_size(size))
                return

    def departures(self) -> list[Any]:
        return ["strays", self.count] if self._has_strays else []
