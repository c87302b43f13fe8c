"""A folder of files as a source."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from shardflow.errors import SampleError, ShardflowError
from shardflow.limits import Limits, one_of
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.recognition import listing
from shardflow.writer.sources.base import Context, Skip, Source, local_path
from shardflow.writer.sources.opening import read_file
from shardflow.writer.sources.tree import FileTree, Planned


def _load(root: str, limits: Limits, planned: Planned) -> dict[str, Any]:
    key, folder, files, label = planned
    sample = {field: read_file(os.path.join(root, folder, name), limits) for field, name in files.items()}
    if label is not None and "cls" in sample:
        raise SampleError(f"{os.path.join(root, folder, files['cls'])}: its folder gives the sample a second label")
    return {"__key__": key, **sample, **({} if label is None else {"cls": label})}


class Folder(Source):
    """Files that share a stem are one sample. `classes` name the folders, or else the numbers in cls files."""

    shuffled = True

    def __init__(
        self, source: Any, context: Context, *, labels: str | None = None, classes: list[str] | None = None
    ) -> None:
        self._root = local_path(source, "a folder of files")
        dest = os.path.realpath(context.dest)
        if os.path.realpath(self._root) == dest:
            raise ShardflowError(f"{self._root}: the shards need a folder of their own")
        self._walk = functools.partial(listing.on_disk, self._root, dest)
        labelled = bool(one_of(labels, "labels", (None, "folders")))
        if classes and not labelled:
            labelled = not any(name.lower().endswith(".cls") for each in self._walk() for name, _ in each.files)
        self._tree = FileTree(self._root, self._walk, labelled, classes, "--format folder", context)
        self.classes = self._tree.classes
        self.load = functools.partial(_load, self._root, context.limits)
        self.reading = "files, one sample for each stem"
        if labelled:
            self.reading = "files, labelled by their folders"
        elif len(next(self._walk()).subfolders) > 1 and not classes:
            self.reading += ", without labels (--labels folders takes them from the folders)"

    def items(self) -> Iterator[Any]:
        return self._tree.items(self._walk())

    def describe(self, fingerprint: Fingerprint) -> None:
        self.count = 0
        for item in self.items():
            self.count += 1
            fingerprint.add(item)
            for name in () if isinstance(item, Skip) else item[2].values():
                path = os.path.join(self._root, item[1], name)
                if os.access(path, os.R_OK):  # if not, `load` says so
                    fingerprint.add_file(path, os.path.getsize(path))
