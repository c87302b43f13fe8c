"""A folder of files: grouped by stem, and labelled by their top folder on request."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shardflow.errors import SampleError, ShardflowError
from shardflow.fields.base import IMAGE
from shardflow.limits import Limits, one_of, refusal
from shardflow.storage.store import as_storage_error
from shardflow.writer.encoding import safe_key
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.sources.base import Context, Skip, Source, local_path

_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini"}
_Files = dict[str, str]  # field -> file name


def read_file(path: str, limits: Limits) -> bytes:
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limits.member:
                raise SampleError(f"{path}: " + refusal(limits, "member", f"it has {size:,} bytes"))
            return file.read()
    except (OSError, ValueError) as error:
        raise SampleError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM


def _split(name: str) -> tuple[str, str]:
    stem, _, field = name.rpartition(".")
    if field.lower() == "gz" and "." in stem:
        stem, _, inner = stem.rpartition(".")
        field = f"{inner}.gz"
    return stem, "jpg" if field.lower() == "jpeg" else field.lower()


def _group(names: list[str], one_image_each: bool) -> list[tuple[str, _Files]]:
    stems = {_split(name)[0] for name in names}
    groups: dict[str, list[_Files]] = defaultdict(lambda: [{}])
    for name in sorted(names, key=lambda name: (_split(name)[1] not in IMAGE, name)):
        stem, field = _split(name)
        # "7.left.png" belongs to "7.cls" if there is such a file. "take 2.0.mp3" is a sample of its own.
        first, _, middle = stem.partition(".")
        if middle[:1].isalpha() and first in stems and not (one_image_each and field in IMAGE):
            stem, field = first, f"{middle.lower()}.{field}"
        if field in groups[stem][-1] or (one_image_each and field in IMAGE and groups[stem][-1]):
            groups[stem].append({})
        groups[stem][-1][field] = name
    return [(stem, files) for stem in sorted(groups) for files in groups[stem]]


class Folder(Source):
    shuffled = True

    def __init__(self, source: Any, context: Context, *, labels: str | None = None) -> None:
        self._root, self._dest = local_path(source, "a folder of files"), os.path.realpath(context.dest)
        if os.path.realpath(self._root) == self._dest:
            raise ShardflowError(f"{self._root}: the shards need a folder of their own")
        if one_of(labels, "labels", (None, "folders")):
            self.classes = [e.name for e in self._entries(self._root) if e.is_dir() and not _is_hidden(e.name)]
            if not self.classes:
                raise ShardflowError(
                    f"{self._root}: --labels folders needs a subfolder for each class, and there are none"
                )
        root, limits = self._root, context.limits

        def load(payload: tuple[str, str, _Files, int | None]) -> dict[str, Any]:
            key, folder, files, label = payload
            sample = {field: read_file(os.path.join(root, folder, name), limits) for field, name in files.items()}
            if label is not None and "cls" in sample:
                raise SampleError(
                    f"{os.path.join(root, folder, files['cls'])}: its folder gives the sample a second label"
                )
            return {"__key__": key, **sample, **({} if label is None else {"cls": label})}

        self.load = load

    def _entries(self, path: str) -> list[os.DirEntry[str]]:
        with as_storage_error(path), os.scandir(path) as entries:
            wanted = (e for e in entries if not e.is_dir() or os.path.realpath(e.path) != self._dest)
            return sorted(wanted, key=lambda entry: entry.name)

    def items(self) -> Iterator[Any]:
        return self._walk("", None, frozenset())

    def _walk(self, folder: str, label: int | None, parents: frozenset[str]) -> Iterator[Any]:
        path = os.path.join(self._root, folder)
        if (real := os.path.realpath(path)) in parents:
            yield Skip(folder, "a link to a folder that holds it")
            return
        names, subfolders = [], []
        for entry in self._entries(path):
            if _is_hidden(entry.name):
                yield Skip(folder + entry.name, "a hidden or system file")
            elif entry.is_dir():
                subfolders.append(entry.name)
            elif not entry.is_file() and not entry.is_symlink():
                yield Skip(folder + entry.name, "not a regular file")
            elif not all(_split(entry.name)):
                yield Skip(folder + entry.name, "no extension to name its field")
            elif self.classes and label is None:
                yield Skip(entry.name, "not in a class folder")
            else:
                names.append(entry.name)
        yield from self._samples(folder, names, label)
        for number, name in enumerate(subfolders):
            yield from self._walk(
                f"{folder}{name}/", number if self.classes and not folder else label, parents | {real}
            )

    def _samples(self, folder: str, names: list[str], label: int | None) -> Iterator[Any]:
        groups, keys = _group(names, one_image_each=label is not None), set()
        photos = label is not None and 2 * sum(not IMAGE.keys().isdisjoint(files) for _, files in groups) >= len(groups)
        for stem, files in groups:
            if photos and IMAGE.keys().isdisjoint(files):
                yield from (Skip(folder + name, "not an image, in a folder of images") for name in files.values())
                continue
            key, number = safe_key(folder + stem), 1
            while key in keys:
                number += 1
                key = f"{safe_key(folder + stem)}~{number}"
            keys.add(key)
            yield key, folder, files, label

    def describe(self, fingerprint: Fingerprint) -> None:
        self.count = 0
        for item in self.items():
            self.count += 1
            fingerprint.add(item)
            for name in () if isinstance(item, Skip) else item[2].values():
                path = os.path.join(self._root, item[1], name)
                if os.access(path, os.R_OK):  # if not, `load` says so
                    fingerprint.add_file(path, os.path.getsize(path))
