"""A count of all the files below a folder, by what they may be."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from shardflow.archive.index import SUFFIX
from shardflow.catalog import manifest
from shardflow.catalog.patterns import is_tar_name
from shardflow.writer.destination import SKIPPED
from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.listing import WRITTEN, Directory
from shardflow.writer.recognition.names import FOREIGN, JSON, TABLES

_MOST_TOOLING = 8  # more scripts and pages than this are a corpus
_METADATA = re.compile(r"metadata\.[a-z]+(\.[a-z0-9]+)?")
_LAST_NUMBER = re.compile(r"(\d+)\D*$")


def is_bookkeeping(name: str) -> bool:
    """Files that are read along with shards or an LMDB, or that say nothing of the data."""
    return name in (manifest.NAME, "lock.mdb") or name.endswith((SUFFIX, SKIPPED, "-lock"))


def is_temporary(path: str) -> bool:
    """Spark and its like mark with "_" what is not part of a table. A partition's column may start so too."""
    return any(part.startswith("_") and "=" not in part for part in path.split("/"))


def _first_part(name: str) -> str:
    return name.partition(".")[0]


def _last_number(path: str) -> int | None:
    found = _LAST_NUMBER.search(path.rpartition("/")[2].rpartition(".")[0].removesuffix(".tar"))
    return int(found[1]) if found else None


class Inventory:
    """A container is a file that may hold many samples. Only their paths are kept, and other files are counted."""

    def __init__(self, directories: Iterable[Directory]) -> None:
        self.containers: dict[str, list[str]] = defaultdict(list)  # by kind
        self.metadata: list[str] = []  # tables that are named as the description of the files around them
        self.loose: Counter[str] = Counter()  # the other files, by extension
        self.has_change_log = False
        self.written: list[str] = []  # the shards of data sets in subfolders, which may be earlier output
        for directory in directories:
            self.has_change_log |= "_delta_log" in directory.subfolders
            self.written += (
                directory.path + name for name, problem in directory.files if problem == WRITTEN and is_tar_name(name)
            )
            self._add(directory)
        self._drop_what_goes_with_tars()
        self.containers = {kind: sorted(paths) for kind, paths in self.containers.items() if paths}

    def _add(self, directory: Directory) -> None:
        usable = (name for name, problem in directory.files if not problem and "." in name)
        files = [name for name in usable if not (names.is_paperwork(name) or is_bookkeeping(name))]
        kinds = {name: names.container_kind(name) for name in files}
        others = [name for name in files if not kinds[name] and names.extension_of(name) not in names.SIDECARS]
        is_corpus = len(others) > _MOST_TOOLING
        plain = {_first_part(name) for name in others if is_corpus or name[0].isdigit() or not names.is_tooling(name)}
        documents = {_first_part(name) for name in files if kinds[name] == JSON}
        recorded = {_first_part(name) for name in files if names.media_kind(name) not in (None, "array")}
        shards = {_first_part(name) for name in files if kinds[name] == "tar"}
        for name, kind in kinds.items():
            stem = _first_part(name)
            if kind != "tar" and stem in shards and stem not in recorded:
                continue  # such as a shard's embeddings
            # A table with the stem of another file is a field of that file's sample.
            is_large = kind in ("parquet", FOREIGN) or (kind in TABLES and splits.is_piece(name))
            is_field = stem in (recorded if is_large else plain) and kind not in ("tar", "lmdb")
            is_field |= kind in ("csv", "tsv", "hdf5") and stem in documents and not is_large
            if not kind or is_field:
                self.loose[names.extension_of(name)] += 1
            elif kind not in (*TABLES, JSON) or not is_temporary(directory.path + name):
                self.containers[kind].append(directory.path + name)
                if kind in TABLES and _METADATA.fullmatch(name.lower()):
                    self.metadata.append(directory.path + name)

    def _drop_what_goes_with_tars(self) -> None:
        """Such as 00000_stats.json, or manifests/manifest_0.json."""
        numbers = set(map(_last_number, self.containers["tar"])) - {None}
        self.containers[JSON] = [path for path in self.containers[JSON] if _last_number(path) not in numbers]

    def settle_json(self, kind: str | None) -> None:
        """Take the JSON files for tables of that kind, or for loose documents."""
        paths = self.containers.pop(JSON, [])
        if paths and kind:
            self.containers[kind] = sorted([*self.containers.get(kind, []), *paths])
        elif paths:
            self.loose["json"] += len(paths)

    @property
    def media(self) -> int:
        return sum(count for extension, count in self.loose.items() if names.media_kind(extension))

    @property
    def sidecars(self) -> int:
        return sum(self.loose[extension] for extension in names.SIDECARS)

    def is_mostly(self, kind: str) -> bool:
        """Whether the other files are no more than a data set of that kind is shipped with."""
        count = len(self.containers.get(kind, ()))
        rivals = sum(map(len, self.containers.values())) - count
        tooling = sum(count for extension, count in self.loose.items() if names.is_tooling(extension))
        others = rivals + self.loose.total() - min(tooling, _MOST_TOOLING + min(self.sidecars, 2 * count))
        if not count or (rivals and kind != "tar"):
            return False
        return others < count or (others == 1 and not rivals and not self.media)

    def __str__(self) -> str:
        parts = [f"{count:,} .{extension}" for extension, count in self.loose.most_common(4)]
        for paths in self.containers.values():
            parts.append(paths[0] + (f" and {len(paths) - 1:,} like it" if len(paths) > 1 else ""))
        return ", ".join(parts)
