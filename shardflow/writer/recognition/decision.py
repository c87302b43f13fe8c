"""The one place that decides how a path is read. Where two readings are plausible, it names the flag for each."""

import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.catalog import manifest, patterns
from shardflow.catalog.patterns import Exact
from shardflow.errors import Denied, NotFound, ShardflowError
from shardflow.storage import urls
from shardflow.writer.recognition import listing, names, splits
from shardflow.writer.recognition.folders import Walk
from shardflow.writer.recognition.inventory import Inventory, is_bookkeeping, is_temporary
from shardflow.writer.recognition.names import FOREIGN, JSON, TABLES
from shardflow.writer.recognition.signs import IN_PYTHON
from shardflow.writer.sources.base import Context, Skip
from shardflow.writer.sources.opening import open_file

log = logging.getLogger("shardflow")

_MOST_PROBED = 100  # more remote names than this are files, and are not asked whether they are folders
_JSON_PROBES = 8
_FEW_OTHERS = 8  # files beside the data, such as scripts and statistics
_LONGEST_LINE = 64 << 20
_TABLE_OPTIONS = {"key", "fields", "files", "dtype", "header", "delimiter", "encoding", "quoting"}
_MEANINGS = {
    **dict.fromkeys(TABLES, "each row as a sample"),
    "tar": "the samples inside the TARs",
    "lmdb": "each record as a sample",
    "hdf5": "each row of the arrays as a sample",
    "folder": "the files as samples, one for each stem",
}
_JOINING = "to join rows to the files that they name, write the table with --file FIELD=COLUMN"


@dataclass
class Reading:
    """How a source is to be read."""

    format: str
    urls: list[str]  # what the format's reader is given
    root: str = ""  # the folder below which folders' names are partitions
    left_out: list[Skip] = field(default_factory=list)  # the files that the reader is not given
    names_files: bool = False  # the tables describe the files around them
    from_folder: bool = False  # the files were found, and not typed
    split: str | None = None  # one that the reader is to find inside the files
    other_splits: list[str] = field(default_factory=list)  # the URLs of the files that `--split` left out


class Decision:
    """What the caller asked for, and the reading that follows from it."""

    def __init__(self, format: str | None, split: str | None, options: Mapping[str, Any], context: Context) -> None:
        self._format = format or ("tar" if options.keys() & {"view", "join", "missing"} else None)
        self._pairs_files = any("*" in str(spec) for spec in options.get("files", {}).values())
        self._split = split
        self._by_class = options.get("labels") == "folders"
        self._wants_table = bool(options.keys() & _TABLE_OPTIONS) or options.get("labels") == "names"
        self._wants_database = bool(options.keys() & {"datasets", "value_field"})
        self._context = context

    def reading(self, source: Any) -> Reading:
        typed = patterns.expand(source, self._context.limits)
        parts = [self._of_path(url, len(typed)) for url in typed]
        data = [part for part in parts if part.urls]
        if not data:
            raise ShardflowError(f"{urls.redact(typed[0])}: this is about a data set, and is not one")
        if other := next((part for part in data if part.format != data[0].format), None):
            raise ShardflowError(
                f"{urls.redact(data[0].urls[0])} is {data[0].format} and {urls.redact(other.urls[0])} is "
                f"{other.format}; write one kind at a time, or read all as one with --format"
            )
        result = Reading(data[0].format, [], listing.common_folder(part.root for part in data), split=data[0].split)
        result.left_out = [skip for part in parts for skip in part.left_out]
        result.other_splits = [url for part in data for url in part.other_splits]
        result.names_files = all(part.names_files for part in data)
        result.from_folder = any(part.from_folder for part in data)
        chosen = self._choose_typed(result, [url for part in data if not part.from_folder for url in part.urls])
        result.urls = [each for part in data for url in part.urls for each in chosen.get(url, [url])]
        if self._pairs_files and result.format == "tar":
            raise ShardflowError(f"{urls.redact(typed[0])}: --file pairs the files of a folder; unpack the TAR first")
        if len(data) > 1:
            self._note_overlaps(result, [part.root for part in data if part.from_folder])
        return result

    def _note_overlaps(self, reading: Reading, folders: list[str]) -> None:
        found = Counter(
            match
            for url in reading.urls
            for match in patterns.named_by(self._context.storage, url, reading.format == "tar")
        )
        url, count = found.most_common(1)[0]
        if count > 1 and urls.scheme(url) != "pipe":
            log.warning("%s is named %d times, and is written as often", urls.redact(url), count)
        if not self._split:
            below = (folder.removeprefix(reading.root) for folder in folders)
            splits.warn_of_merging(reading.root, splits.named_in(below), "name one folder to keep them apart")

    def _choose_typed(self, reading: Reading, typed: list[str]) -> dict[str, list[str]]:
        """For each of the files and globs that were typed, those of the split. Empty if all are."""
        nothing_to_choose = not self._split and (len(typed) == 1 or self._format == "tar")
        if not typed or (nothing_to_choose and not patterns.is_glob(self._context.storage, typed[0])):
            return {}
        found = {url: patterns.named_by(self._context.storage, url, reading.format == "tar") for url in typed}
        paths = {match: urls.redact(match).removeprefix(reading.root) for each in found.values() for match in each}
        chosen = set(self._of_split(reading, list(paths.values()), typed=True))
        others = [Skip(path, "of another split") for path in paths.values() if path not in chosen]
        reading.left_out += others
        reading.other_splits += [url for url, path in paths.items() if path not in chosen]
        return {url: [Exact(match) for match in found[url] if paths[match] in chosen] for url in typed if others}

    def _of_split(self, reading: Reading, paths: list[str], typed: bool) -> list[str]:
        if reading.format == "tar" and self._by_class and not any(map(splits.keyword, paths)):
            reading.split = self._split
            return paths
        return splits.choose(reading.root.rstrip("/") or urls.redact(reading.urls[0]), paths, self._split, typed)

    def _of_path(self, url: str, typed: int) -> Reading:
        """A reading with no URLs is of a file that is left out."""
        if urls.scheme(url) == "pipe":
            return Reading(self._format or "tar", [url])
        if patterns.is_glob(self._context.storage, url):
            return self._of_glob(url)
        if walk := self._walk(url, typed):
            return self._of_folder(url, walk)
        name = urls.split(url)[1]
        if typed > 1 and not self._format and not names.format_by_name(name) and names.is_paperwork(name):
            return Reading("", [], left_out=[Skip(urls.redact(url), "about the data set")])
        return Reading(self._format or self._format_of_file(url), [url], listing.common_folder([urls.redact(url)]))

    def _of_glob(self, url: str) -> Reading:
        root = listing.common_folder([urls.redact(patterns.fixed_part(self._context.storage, url))])
        if format := self._format or names.format_by_name(urls.split(url)[1]):
            return Reading(format, [url], root)
        found = [match.removeprefix(root) for match in patterns.named_by(self._context.storage, url)]
        reading = self._of_files(root, Inventory(listing.of_names(found)), lambda: listing.of_names(found), typed=True)
        if reading.format == "folder" and urls.scheme(url) == "file":
            raise ShardflowError(f"{url}: these are not tables or TARs; name their folder, or their --format")
        return Reading("tar", [url], root) if reading.format == "folder" else reading

    def _walk(self, url: str, typed: int) -> Walk | None:
        """None unless it is a folder."""
        if urls.scheme(url) == "file":
            dest = os.path.realpath(self._context.dest)
            return (lambda: listing.on_disk(url, dest)) if os.path.isdir(url) else None
        if typed > _MOST_PROBED or names.format_by_name(urls.split(url)[1]) == "tar":
            return None
        storage = self._context.storage
        try:
            top = storage.files(url)
            below = top if top is None or manifest.NAME in top else storage.files(url, deep=True)
        except Denied:  # it may be read all the same, as a file or through its manifest
            return None
        dest = urls.join(self._context.dest, "")
        paths = [
            path for path in below or () if not urls.join(url, path).startswith(dest) or manifest.NAME in (top or ())
        ]
        return (lambda: listing.of_names(paths)) if paths else None

    def _format_of_file(self, url: str) -> str:
        kind = names.container_kind(urls.split(url)[1])
        name = urls.redact(url)
        if kind == JSON:
            shape = self._json_shape(url)
            if shape == "document":
                raise ShardflowError(
                    f"{name}: it is one JSON document, not rows; {IN_PYTHON}. If it is one row, pass --format jsonl"
                )
            return "tar" if shape == "manifest" else "jsonl"
        if kind == FOREIGN:
            advice = "unpack it" if names.extension_of(name) in ("zip", "7z", "rar") else IN_PYTHON
            if ".tar." not in name:  # pieces of one TAR are refused by the reader, with the place where one ends
                raise ShardflowError(f"{name}: there is no reader for this format; {advice}")
        elif kind:
            return kind
        if urls.scheme(url) != "file":
            return "tar"
        if not os.path.exists(url):
            raise NotFound(f"{url}: no such file or folder")
        raise ShardflowError(
            f"{url}: cannot tell what this is; name it with --format ({', '.join(_MEANINGS)}), or {IN_PYTHON}"
        )

    def _json_shape(self, url: str) -> str:
        """Lines, an array of objects, a manifest, or some other document."""
        with open_file(self._context.storage, url) as file:
            lines = io.BufferedReader(file)  # a remote file's own readline takes no limit
            first = lines.readline(_LONGEST_LINE).removeprefix(b"\xef\xbb\xbf")
            rest = lines.read(4096)
        start = (first[:4096] + rest).lstrip()
        if re.match(rb'\{\s*"format":\s*"shardflow-manifest"', start):
            return "manifest"
        if re.match(rb"\[\s*\{", start):
            return "array"
        return "lines" if start[:1] == b"{" and re.search(rb"(^|\n)\{", rest) else "document"

    def _of_folder(self, url: str, walk: Walk) -> Reading:
        root = urls.join(urls.redact(url), "")
        top = [name for name, _ in next(walk()).files]
        if self._format in (None, "tar") and manifest.NAME in top and not self._split:
            return Reading("tar", [url], root, from_folder=True)
        if self._format == "folder" or (self._pairs_files and not self._format):
            return self._of_loose_files(url)
        reading = self._of_files(urls.join(url, ""), Inventory(walk()), walk, typed=False)
        return self._of_loose_files(url) if reading.format == "folder" else reading

    def _of_loose_files(self, url: str) -> Reading:
        return Reading("folder", [url], url, from_folder=True, split=self._split)

    def _of_files(self, folder: str, inventory: Inventory, walk: Walk, typed: bool) -> Reading:
        name = urls.redact(folder).rstrip("/")
        has_arrays = self._settle_json(folder, inventory)
        self._settle_written(name, inventory)
        format = self._format or self._likely_format(name, inventory, has_arrays)
        reading = Reading(format, [folder], urls.redact(folder), from_folder=True)
        if format == "folder":
            return reading
        reading.names_files = self._describes_files(inventory, format)
        paths = inventory.metadata if reading.names_files else self._paths_of(format, inventory, walk)
        if not paths and format == "tar":
            return reading  # the reader says best why there are no shards
        if not paths:
            raise NotFound(f"{name}: no {format} files here")
        chosen = self._of_split(reading, _without_links(folder, paths), typed)
        is_flat = format == "tar" and chosen == paths and not any("/" in path for path in paths)
        reading.urls = (
            [folder.rstrip("/") or "/"] if is_flat and not typed else [Exact(folder + path) for path in chosen]
        )
        reading.other_splits = [folder + path for path in sorted(set(paths).difference(chosen))] if self._split else []
        reading.left_out = list(_left_out(walk, set(chosen), set(paths), format))
        return reading

    def _settle_json(self, folder: str, inventory: Inventory) -> bool:
        """Says whether they are arrays, which may also be one sample each."""
        paths = inventory.containers.get(JSON, [])
        shapes = set()
        if self._format == "jsonl" and "jsonl" not in inventory.containers:
            shapes = {"lines"}
        elif paths and len(paths) > inventory.loose.total() - _FEW_OTHERS and not self._by_class:
            shapes = {self._json_shape(folder + path) for path in paths[:: -(-len(paths) // _JSON_PROBES)]}
        are_arrays = shapes == {"array"} and len(inventory.containers) == 1
        inventory.settle_json("jsonl" if "lines" in shapes or are_arrays else None)
        return are_arrays

    def _settle_written(self, name: str, inventory: Inventory) -> None:
        """Data sets in subfolders are the source only if there is no other data, or if the caller wants TARs."""
        tars = inventory.containers.get("tar", [])
        if not inventory.written or any("/" not in path for path in tars):
            return
        documents = sum(count for extension, count in inventory.loose.items() if not names.is_tooling(extension))
        has_other_data = inventory.containers or inventory.media or documents > len(inventory.written)
        if self._format == "tar" or not has_other_data:
            inventory.containers["tar"] = sorted(tars + inventory.written)
        elif tars and not self._format:
            raise ShardflowError(
                f"{name}: {inventory.written[0]} has a manifest and {tars[0]} has none, so one may have been made from "
                "the other; name the folders to write, or take all with --format tar"
            )

    def _describes_files(self, inventory: Inventory, format: str) -> bool:
        kinds = {names.container_kind(path) for path in inventory.metadata}
        return kinds == {format} and bool(inventory.loose)

    def _paths_of(self, format: str, inventory: Inventory, walk: Walk) -> list[str]:
        if format == "tar":
            paths = inventory.containers.get("tar", [])
            top = [path for path in paths if "/" not in path]  # as the reader takes a folder of shards
            return top if top and not self._split else paths
        files = [(each.path + name, name) for each in walk() for name, problem in each.files if not problem]
        files = [(path, name) for path, name in files if not is_temporary(path) and not names.is_paperwork(name)]
        of_format = {path for path, name in files if names.format_by_name(name) == format and not is_bookkeeping(name)}
        if self._format:  # it also names the format of files with other extensions
            stems = {names.shape(path.partition(".")[0]) for path in of_format}
            alike = (path for path, name in files if not (names.media_kind(name) or names.is_tooling(name)))
            unknown = (
                path for path in alike if names.container_kind(path) in (None, JSON if format == "jsonl" else None)
            )
            of_format.update(path for path in unknown if names.shape(path.partition(".")[0]) in stems)
        return sorted(of_format.union(inventory.containers.get(format, ()))) or [path for path, _ in files]

    def _likely_format(self, name: str, inventory: Inventory, has_arrays: bool) -> str:
        found = inventory.containers
        if inventory.is_mostly("tar") and not self._wants_table and not self._wants_database:
            return "tar"
        if self._by_class or not found:
            return "folder"
        if inventory.has_change_log:
            raise ShardflowError(
                f"{name}: this is a Delta table, whose log may have removed some of the files; {IN_PYTHON}, "
                "or pass --format parquet to read all files"
            )
        if inventory.metadata and self._describes_files(
            inventory, kind := str(names.container_kind(inventory.metadata[0]))
        ):
            return kind
        wanted: tuple[str, ...] = ()
        if self._wants_table:
            wanted = TABLES
        elif self._wants_database:
            wanted = ("lmdb", "hdf5")
        if len(asked := [kind for kind in found if kind in wanted]) == 1:
            return asked[0]
        kind = max(found, key=lambda kind: len(found[kind]))
        is_nested = all("/" in path for paths in found.values() for path in paths)
        documents = inventory.loose.total() - inventory.sidecars - inventory.loose["json"]
        are_large = any(kind in ("tar", "parquet") or any(map(splits.is_piece, paths)) for kind, paths in found.items())
        if is_nested and not inventory.media and not are_large and documents >= 20 * sum(map(len, found.values())):
            return "folder"  # a tree of source code, say, where a table is one more file
        if kind != FOREIGN and inventory.is_mostly(kind):
            may_be_samples = kind in ("csv", "tsv", "hdf5") or has_arrays
            if len(found[kind]) == 1 or not may_be_samples or all(map(splits.is_piece, found[kind])):
                return kind
            if self._context.has_fn:  # which is there to parse them
                return "folder"
        raise _ambiguous(name, inventory)


def _ambiguous(name: str, inventory: Inventory) -> ShardflowError:
    arrays = inventory.containers.get("hdf5", [])
    kinds = [kind for kind in inventory.containers if kind != FOREIGN and (kind != "hdf5" or len(arrays) == 1)]
    choices = [f"--format {kind} takes {_MEANINGS[kind]}" for kind in (*kinds, "folder")]
    if inventory.media and not set(kinds).isdisjoint(TABLES):
        choices.append(_JOINING)
    if len(arrays) > 1:
        choices.append(f"write one HDF5 file at a time, or if a sample's parts are in several, {IN_PYTHON}")
    if foreign := inventory.containers.get(FOREIGN):
        choices.append(f"there is no reader for {foreign[0]}, so unpack it, or {IN_PYTHON}")
    return ShardflowError(f"{name}: cannot tell how to read these files ({inventory}): {'; '.join(choices)}")


def _without_links(folder: str, paths: list[str]) -> list[str]:
    """A folder such as "latest" may be a link to one that is read under its own name."""
    if urls.scheme(folder) != "file":
        return sorted(paths)
    homes = {home: os.path.realpath(folder + home) for home in {os.path.dirname(path) for path in paths}}
    is_link = {
        home: real != os.path.normpath(os.path.join(os.path.realpath(folder), home)) for home, real in homes.items()
    }
    first = {homes[home]: home for home in sorted(homes, key=lambda home: (is_link[home], home), reverse=True)}
    return sorted(path for path in paths if first[homes[os.path.dirname(path)]] == os.path.dirname(path))


def _left_out(walk: Walk, chosen: set[str], of_any_split: set[str], format: str) -> Iterator[Skip]:
    for directory in walk():
        for name, problem in directory.files:
            path = directory.path + name
            if path in chosen or is_bookkeeping(name):
                continue
            if path in of_any_split:
                problem = "of another split, or read under another name"
            elif format == "tar" and patterns.is_tar_name(name):
                problem = problem or "in a subfolder of a folder of shards; name it with ** to take all"
            yield Skip(path, problem or ("no row names it" if format in TABLES else f"not {format} data"))
