"""The folders of a tree in one fixed order, whether it is on disk or is only a list of names."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardflow.catalog import manifest
from shardflow.storage.store import as_storage_error
from shardflow.writer.recognition.names import is_hidden, media_kind

_HIDDEN = "a hidden or system file"
WRITTEN = "of a data set of shards in a subfolder"


class Directory(NamedTuple):
    """One folder. Its files come before those of its subfolders."""

    path: str  # below the root: "" or "a/b/"
    files: list[tuple[str, str | None]]  # each name, and why it cannot be data; a hidden folder is here too
    subfolders: list[str]
    has_output: bool = False  # it has shards with a manifest, or the folder that is being written


def _written(name: str) -> str | None:
    return WRITTEN if media_kind(name) in (None, "array") else None


def _marked(directory: Directory) -> Directory:
    """Shards below a source are often what an earlier write made of it."""
    if directory.path and any(
        name == manifest.NAME or name.startswith(manifest.UNFINISHED) for name, _ in directory.files
    ):
        files = [(name, problem or _written(name)) for name, problem in directory.files]
        return directory._replace(files=files, has_output=True)
    return directory


def on_disk(root: str, dest: str, path: str = "", parents: frozenset[str] = frozenset()) -> Iterator[Directory]:
    """Without the folder `dest`, which is a real path."""
    folder = os.path.join(root, path)
    real = os.path.realpath(folder)
    if real in parents:
        yield Directory(path, [("", "a link to a folder that holds it")], [])
        return
    directory = Directory(path, [], [])
    with as_storage_error(folder), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir() and os.path.realpath(entry.path) == dest:
                directory = directory._replace(has_output=True)
                continue
            if is_hidden(entry.name):
                directory.files.append((entry.name, _HIDDEN))
            elif entry.is_dir():
                directory.subfolders.append(entry.name)
            elif entry.is_file() or entry.is_symlink():
                directory.files.append((entry.name, None))
            else:
                directory.files.append((entry.name, "not a regular file"))
    yield _marked(directory)
    for name in directory.subfolders:
        yield from on_disk(root, dest, f"{path}{name}/", parents | {real})


def of_names(names: Iterable[str]) -> Iterator[Directory]:
    """From paths below a root, as a bucket's listing or a TAR has them."""
    root: dict[str, Any] = {}
    for name in names:
        *folders, file = name.split("/")
        tree = root
        for folder in folders:
            tree = tree.setdefault(folder + "/", {})
        if file:  # object storage has markers for folders
            tree[file] = None
    return _branches(root, "")


def _branches(tree: dict[str, Any], path: str) -> Iterator[Directory]:
    directory = Directory(path, [], [])
    for entry in sorted(tree, key=lambda entry: entry.rstrip("/")):
        name = entry.rstrip("/")
        if is_hidden(name):
            directory.files.append((name, _HIDDEN))
        elif tree[entry] is None:
            directory.files.append((name, None))
        else:
            directory.subfolders.append(name)
    yield _marked(directory)
    for name in directory.subfolders:
        yield from _branches(tree[name + "/"], f"{path}{name}/")


def common_folder(paths: Iterable[str]) -> str:
    """The longest folder, with its slash, that holds them all."""
    prefix = os.path.commonprefix(list(paths))
    return prefix[: prefix.rfind("/") + 1]
