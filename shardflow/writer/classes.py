"""The class names that a caller gives, so that the labels of several splits agree."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardflow.catalog import manifest
from shardflow.errors import NotFound, ShardflowError
from shardflow.limits import DEFAULT_LIMITS
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.destination import existing_manifest
from shardflow.writer.recognition import listing
from shardflow.writer.recognition.names import container_kind, some
from shardflow.writer.sources.opening import open_file

log = logging.getLogger("shardflow")

Classes = Iterable[object] | str | os.PathLike[str]

MOST_CLASSES = 1_000_000


def class_names(classes: Classes, storage: Storage) -> list[str]:
    """From a list, a data set, a folder of class folders, a file with a name on each line, "a,b,c" or "0..9"."""
    if not isinstance(classes, (str, os.PathLike)):
        return [str(name) for name in classes]
    text = os.fspath(classes)
    url = urls.normalize(text)
    if urls.scheme(url) != "file" or os.path.exists(url):
        return _stored_at(url, storage)
    if span := re.fullmatch(r"(\d+)\.\.(\d+)", text):
        if not 0 <= int(span[2]) - int(span[1]) < MOST_CLASSES:
            raise ValueError(f"the classes {text} must count upward, and be at most {MOST_CLASSES:,}")
        return [str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2]) + 1)]
    if "," not in text:
        raise NotFound(f"{url}: no such data set or file to take the classes from; a list is given as a,b,c")
    return [name.strip() for name in text.split(",")]


def _stored_at(url: str, storage: Storage) -> list[str]:
    name = urls.split(url)[1]
    is_local = urls.scheme(url) == "file"
    if name == manifest.NAME:
        found = manifest.read_manifest(storage, url, DEFAULT_LIMITS).classes
    elif not os.path.isfile(url) and (stored := existing_manifest(storage, url)):
        found = stored.classes
    elif is_local and os.path.isdir(url):
        found = next(listing.on_disk(url, "")).subfolders
    elif container_kind(name) == "tar":
        raise ShardflowError(f"{urls.redact(url)}: a TAR has no list of classes; write it, and name that data set")
    else:
        with open_file(storage, url, "rt", encoding="utf-8-sig") as file:
            found = list(filter(None, map(str.strip, file)))
    if not found:
        raise ShardflowError(f"{urls.redact(url)}: it has no class names")
    return found


def numbers_of(classes: Sequence[str]) -> dict[str, int]:
    """For looking labels up by name."""
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        twice = Counter(classes).most_common(1)[0][0]
        raise ShardflowError(f"the class {twice!r} is listed twice, so its number is unclear")
    return numbers


def unknown_class(name: object, classes: Sequence[str]) -> str:
    return f"the class {name!r} is not among those given with --classes ({some(list(map(repr, classes[:7])))})"


def note_numbers(source: str, classes: list[str]) -> None:
    """Folders that are named by numbers look as if they were the labels."""
    if all(name.isascii() and name.isdigit() for name in classes):
        moved = [(name, number) for number, name in enumerate(classes) if int(name) != number]
        if moved:
            log.warning(
                "%s: the classes are numbered from 0 in the order of their names as text, so the folder %s gets the "
                "label %d; --classes 0..%d makes each folder's number its label",
                source,
                *moved[0],
                max(map(int, classes)),
            )
