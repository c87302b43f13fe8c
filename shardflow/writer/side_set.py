"""The folder of a side set while it is written. Any number of processes share the work with no word between them.

Each finished shard leaves a record beside it. Whoever finds that all shards have one writes the manifest.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shardflow.archive.grouping import RESERVED
from shardflow.archive.index import SUFFIX, IndexBuilder
from shardflow.archive.pack import END, pack, pack_run
from shardflow.catalog import manifest
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.manifest import Entry, Manifest, make_entry
from shardflow.catalog.patterns import is_tar_name
from shardflow.catalog.sides import MISSING
from shardflow.errors import Denied, NotFound, SampleError, ShardflowError
from shardflow.limits import DEFAULT_LIMITS, MiB
from shardflow.storage import urls
from shardflow.storage.store import Storage, as_storage_error
from shardflow.writer.destination import Journal, existing_manifest, read_journal
from shardflow.writer.encoding import stored_name

_JOB = "side set"  # in the place of a write's job, in the file that marks the folder as unfinished
_RECORD = ".done"
_OWN_FILE = re.compile(r"\.?shard-\d{6,}\.tar(\.sfi|\.done)?(\.[0-9a-f]+\.partial)?").fullmatch
_NO_VALUE = {MISSING: b""}


class Job(NamedTuple):
    """Hashes of what makes one side shard."""

    method: str
    values: str  # those bound to a function; empty where they may differ from process to process
    inputs: str  # what is read for this shard besides the source

    def __str__(self) -> str:
        return ":".join(self)

    def made(self, entry: Entry) -> bool:
        method, values, inputs = [*entry.get("job", "").split(":"), "", ""][:3]
        return (method, inputs) == (self.method, self.inputs) and (values == self.values or "" in (values, self.values))


def field_name(field: str) -> str:
    if stored_name(field) in (*RESERVED, MISSING):
        raise SampleError(f'"{field}" cannot name a field, since the name is reserved')
    return stored_name(field)


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def _runs(samples: Iterable[tuple[str, dict[str, bytes]]]) -> Iterator[tuple[list[str], list[dict[str, bytes]]]]:
    """Of about a MiB each."""
    keys = []
    some = []
    size = 0
    for key, fields in samples:
        keys.append(key)
        some.append(fields or _NO_VALUE)
        size += 1024 + sum(map(len, fields.values()))
        if size >= MiB:
            yield keys, some
            keys = []
            some = []
            size = 0
    if keys:
        yield keys, some


class SideShard:
    """One side shard, built in a local file."""

    def __init__(
        self, storage: Storage, folder: str, number: int, samples: Iterable[tuple[str, dict[str, bytes]]]
    ) -> None:
        """Takes every key of the source's shard in order, each with its fields, which may be none."""
        self._storage = storage
        self._url = urls.join(folder, shard_name(number))
        self._path = storage.staging_path(self._url)
        index = IndexBuilder()
        size = 0
        missing = 0
        try:
            with as_storage_error(urls.redact(folder)), open(self._path, "wb", buffering=MiB) as file:
                for keys, some in _runs(samples):
                    missing += some.count(_NO_VALUE)
                    if run := pack_run(keys, some):
                        index.add_run(run, size)
                        size += file.write(run.data)
                        continue
                    for packed in map(pack, keys, some):
                        index.add(packed, size)
                        size += file.write(packed.data)
                size += file.write(END)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            raise
        self._index = index.finish(size)
        self._entry = make_entry(shard_name(number), len(index), size, self._index)
        if missing:
            self._entry["missing"] = missing

    def publish(self, source: str, job: Job) -> Entry:
        """`source` is the content of the shard that it belongs to."""
        self._entry["source"] = source
        self._entry["job"] = str(job)
        self._storage.publish(self._path, self._url)
        self._storage.write(self._url + SUFFIX, self._index)
        self._storage.write(self._url + _RECORD, Manifest([self._entry]).dumps())
        return self._entry


class _Contents:
    """What the folder holds at one moment."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage = storage
        self._folder = folder
        listed = storage.list(folder)
        if listed is None:
            raise ShardflowError(f"{urls.redact(folder)}: this kind of URL cannot be written to")
        self.listed = listed
        self._read_manifest()

    def _read_manifest(self) -> None:
        """After the listing, since records go only once the manifest has them."""
        try:
            self.manifest = existing_manifest(self._storage, self._folder)
        except Denied:
            if manifest.NAME in self.listed:
                raise
            self.manifest = None
        self.published = {entry["name"]: entry for entry in self.manifest.shards} if self.manifest else {}

    def has(self, number: int) -> bool:
        name = shard_name(number)
        files = name in self.listed and name + SUFFIX in self.listed
        if name + _RECORD in self.listed:
            return files
        return files and name in self.published and self.published[name]["size"] == self.listed[name]

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        """Of shards that it has."""
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self._entry, map(shard_name, numbers)))

    def _entry(self, name: str) -> Entry:
        if name + _RECORD in self.listed:
            try:
                url = urls.join(self._folder, name + _RECORD)
                return manifest.read_manifest(self._storage, url, DEFAULT_LIMITS).shards[0]
            except NotFound:
                self._read_manifest()  # another process has just finished the set
        if name not in self.published:
            raise ShardflowError(f"{urls.redact(self._folder)}: another writer is replacing this folder's files")
        return self.published[name]


class SideSet:
    """One process's view of the folder."""

    def __init__(self, shards: ShardSet, storage: Storage, folder: str, classes: list[str] | None = None) -> None:
        self._shards = shards
        self.storage = storage
        self._classes = classes
        self.folder = folder
        self.name = urls.redact(folder)
        if is_tar_name(self.name):
            raise ShardflowError(f"{self.name}: give a folder to write to; the shards in it are named for you")
        if shards.lies_in(folder):
            raise ShardflowError(f"{self.name}: the side set needs another folder than the shards that are read")

    def clear(self) -> None:
        names = self.storage.list(self.folder) or {}
        for name in sorted(names, key=lambda name: name != manifest.NAME):
            data = is_tar_name(name.removesuffix(SUFFIX)) or _OWN_FILE(name)
            if data or name == manifest.NAME or name.startswith(manifest.UNFINISHED):
                self.storage.delete(urls.join(self.folder, name))

    def _refuse(self, what: str) -> ShardflowError:
        return ShardflowError(f"{self.name}: {what}; choose another folder, or pass --overwrite (overwrite=True)")

    def survey(self, own: Sequence[int], jobs: Sequence[Job], append: bool) -> tuple[list[int], list[int]]:
        """Which of this process's shards are still to be written, and which of all are kept from another job."""
        found = _Contents(self.storage, self.folder)
        self._refuse_strangers(found)
        contents = self._shards.table.contents
        there = [number for number in range(len(contents)) if found.has(number)]
        # Each process reads its own records, and one more to see that the others are doing the same job.
        recorded = [number for number in there if shard_name(number) + _RECORD in found.listed]
        checked = sorted(set(there) - (set(recorded[1:]) - set(own)))
        kept = []
        for number, entry in zip(checked, found.entries(checked)):
            if entry.get("source") != contents[number]:
                raise self._refuse("it holds a side set of other data")
            if jobs[number].made(entry):
                continue
            if entry != found.published.get(entry["name"]):
                raise self._refuse("an unfinished side set is here, made from other input or with other options")
            if not append:
                grown = len(found.published) < len(contents)
                advice = ". To keep that and add only the new shards, pass --append (append=True)" if grown else ""
                raise self._refuse(f"it holds a side set made from other input or with other options{advice}")
            kept.append(number)
        if len(kept) == len(contents):
            raise self._refuse("append adds values only for new shards, and it has all of the source's already")
        if kept and found.manifest and found.manifest.classes != self._classes:
            raise self._refuse("its class names differ from the new data's, so the labels would not agree")
        return [number for number in own if not found.has(number)], kept

    def _refuse_strangers(self, found: _Contents) -> None:
        marks = [name for name in found.listed if name.startswith(manifest.UNFINISHED)]
        with contextlib.suppress(NotFound):  # another process has just finished the set
            if marks and read_journal(self.storage, urls.join(self.folder, marks[0])).job != _JOB:
                raise self._refuse("an unfinished write is here")
        names = set(map(shard_name, range(len(self._shards.table.shards))))
        tars = set(filter(is_tar_name, found.listed))
        if (tars | found.published.keys()) - names or (tars and not marks and not found.manifest):
            raise self._refuse("it already holds other data")

    def begin(self) -> None:
        journal = Journal(_JOB, classes=self._classes, position=len(self._shards.table.shards))
        self.storage.write(urls.join(self.folder, manifest.UNFINISHED), journal.dumps())

    def is_written(self, number: int) -> bool:
        """By another process, just now."""
        return bool(self.storage.list(self.folder, shard_name(number) + _RECORD))

    def finish(self) -> Manifest | None:
        """The manifest, or None while other processes have shards left to write."""
        return _finish(self.storage, self.folder, len(self._shards.table.shards), self._classes)[0]


def _marked(storage: Storage, folder: str) -> Journal | None:
    """The mark of an unfinished side set. Its `position` is the number of shards that the set is to have."""
    try:
        journal = read_journal(storage, urls.join(folder, manifest.UNFINISHED))
    except NotFound:
        return None
    return journal if journal.job == _JOB else None


def _finish(storage: Storage, folder: str, count: int, classes: list[str] | None) -> tuple[Manifest | None, list[int]]:
    found = _Contents(storage, folder)
    if lacking := [number for number in range(count) if not found.has(number)]:
        return None, lacking
    result = Manifest(found.entries(range(count)), classes)
    if result != found.manifest:
        new = [entry for entry in result.shards if entry != found.published.get(entry["name"])]
        if len({entry["job"].partition(":")[0] for entry in new}) > 1:
            raise ShardflowError(f"{urls.redact(folder)}: its parts come from different data or options; overwrite it")
        storage.write(urls.join(folder, manifest.NAME), result.dumps())
    leftovers = [name for name in found.listed if _OWN_FILE(name) and name.endswith((_RECORD, ".partial"))]
    if manifest.UNFINISHED in found.listed:
        leftovers.append(manifest.UNFINISHED)
    with contextlib.suppress(Denied), ThreadPoolExecutor(16) as pool:  # what is left behind stops nobody
        list(pool.map(lambda name: storage.delete(urls.join(folder, name)), leftovers))
    return result, []


def merge(storage: Storage, folder: str) -> Manifest | None:
    """Finish the folder's unfinished side set; None if it has none. The last part does this itself, unless killed."""
    if not storage.list(folder, manifest.UNFINISHED) or not (journal := _marked(storage, folder)):
        return None
    result, lacking = _finish(storage, folder, journal.position, journal.classes)
    if not result:
        numbers = ", ".join(map(str, lacking[:20]))
        raise ShardflowError(
            f"{urls.redact(folder)}: {len(lacking):,} of {journal.position:,} shards have not been written: {numbers}. "
            "Part I of N writes shards I, I+N and so on; run those parts again"
        )
    return result
