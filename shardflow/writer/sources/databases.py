"""LMDB and HDF5 as sources."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.errors import NotFound, ShardflowError
from shardflow.fields.base import extra
from shardflow.limits import MiB
from shardflow.writer.encoding import safe_key
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.recognition import splits
from shardflow.writer.recognition.names import shape, some
from shardflow.writer.sources.base import Context, Skip, Source, local_path
from shardflow.writer.sources.opening import unreadable

_BOOKKEEPING = (b"__len__", b"__keys__")
_DATABASE_RECORD = 48  # the bytes with which the main database lists a named one
_MOST_DATABASES = 1000
_MOST_NOTES = 20  # records beside a named database that are taken to be about it


def _text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


class Lmdb(Source):
    """The records of the main database, or of the one named database that is there or that is chosen."""

    def __init__(
        self, source: Any, context: Context, *, value_field: str = "bin", datasets: list[str] | None = None
    ) -> None:
        self._lmdb = extra("lmdb", "lmdb", "reading LMDB")
        path = local_path(source, "an LMDB")
        self._file = local_path(os.path.join(path, "data.mdb"), "an LMDB") if os.path.isdir(path) else path
        self._field = value_field
        self._storage = context.storage
        with self._open() as (store, reading):
            first = list(itertools.islice(reading.cursor().iternext(values=False), _MOST_DATABASES))
            named = [_text(key) for key in first if self._is_database(store, reading, key)]
            is_in_columns = reading.get(b"num-samples") is not None
        chosen = named if datasets is None else datasets
        if (chosen or datasets is not None) and (len(chosen) != 1 or chosen[0] not in named):
            raise ShardflowError(f"{self._file}: choose one database with --dataset; it has {some(named) or 'none'}")
        records = [_text(key) for key in first if _text(key) not in named and key not in _BOOKKEEPING]
        if chosen and not datasets and len(records) > _MOST_NOTES:
            chosen = []  # the records are the data, and the named database is listed as skipped
        if is_in_columns and not chosen and not context.settled:
            raise ShardflowError(
                f"{self._file}: its key num-samples suggests that records such as image-1 and label-1 form one sample. "
                "Pair them in Python with sf.write(range(1, n + 1), dest, fn), or pass --format lmdb for a sample each"
            )
        self._database = os.fsencode(chosen[0]) if chosen else None
        self.reading = "the records of an LMDB" + (f", in the database {chosen[0]}" if chosen else "")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        options = {"subdir": False, "readonly": True, "lock": False, "max_dbs": _MOST_DATABASES}
        try:
            with self._lmdb.open(self._file, **options) as store, store.begin() as reading:
                yield store, reading
        except self._lmdb.Error as error:
            raise unreadable(self._storage, self._file, "an LMDB", error) from None

    def _is_database(self, store: Any, reading: Any, key: bytes) -> bool:
        if b"\0" in key or len(reading.get(key)) != _DATABASE_RECORD:
            return False
        try:
            store.open_db(key, txn=reading, create=False)
        except self._lmdb.IncompatibleError:
            return False
        return True

    def items(self) -> Iterator[Any]:
        with self._open() as (store, reading):
            database = self._database and store.open_db(self._database, txn=reading, create=False)
            for key, value in reading.cursor(database):
                text = _text(key)
                if key in _BOOKKEEPING:
                    yield Skip(text, "a bookkeeping key")
                elif not database and len(value) == _DATABASE_RECORD and self._is_database(store, reading, key):
                    yield Skip(text, "a named database; choose it with --dataset")
                else:
                    yield {"__key__": safe_key(text) if text.isprintable() else key.hex(), self._field: value}
            if database:
                for key in reading.cursor().iternext(values=False):
                    if key != self._database:
                        yield Skip(_text(key), "not in the chosen database")

    def describe(self, fingerprint: Fingerprint) -> None:
        if self._database:
            fingerprint.add(self._database)
        fingerprint.add_file(self._file, os.path.getsize(local_path(self._file, "an LMDB")))


class Hdf5(Source):
    """Row i of each data set is a field of sample i."""

    def __init__(self, source: Any, context: Context, *, datasets: list[str] | None = None) -> None:
        self._h5py = extra("h5py", "hdf5", "reading HDF5")
        self._path = local_path(source, "an HDF5 file")
        self._storage = context.storage
        self._linked: list[str] = []  # the other files that hold some of the data
        with self._open() as file:
            shapes = dict(self._shapes(file, "", {file.id}))
        chosen = (
            [name for name, shape in shapes.items() if shape] if datasets is None else [n.strip("/") for n in datasets]
        )
        if datasets is None and not context.settled and (twins := _twins(chosen)):
            raise ShardflowError(
                f"{self._path}: {' and '.join(twins[:2])} look like splits or samples, and not like two fields; name "
                "the fields with --dataset, pass --format hdf5 to take all as fields, or build each sample in Python "
                "with sf.write(names, dest, fn)"
            )
        lengths = {(shapes.get(name) or [None])[0] for name in chosen}
        if len(lengths) != 1 or None in lengths:
            found = some([f"{name} {shape}" for name, shape in shapes.items()], 30) or "none"
            raise ShardflowError(
                f"{self._path}: choose data sets that share their first axis with --dataset; it has {found}"
            )
        self._rows = lengths.pop() or 0
        self._stems = {name: name.replace("/", "_").lstrip(".").lower() for name in chosen}
        if len(set(self._stems.values())) < len(chosen):
            raise ShardflowError(f"{self._path}: two data sets would get the same field name; choose with --dataset")
        self._skips = [Skip(name, "a scalar") for name in shapes if datasets is None and name not in chosen]
        self.count = self._rows + len(self._skips)
        self.left_out = [Skip(name, "not chosen") for name in shapes if datasets is not None and name not in chosen]
        self.reading = f"the {self._rows:,} rows of {some([f'{name} {shapes[name]}' for name in chosen])}"

    def _shapes(self, top: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        """`visititems` does not follow links. A soft link is only another name, but an external one is more data."""
        nodes = {"": top}
        if isinstance(top, self._h5py.Group):
            top.visititems(lambda name, node: nodes.update({name: node}))
        for name, node in nodes.items():
            path = f"{prefix}/{name}".strip("/")
            if isinstance(node, self._h5py.Dataset):
                self._check_parts(node, path)
                yield path, node.shape
            if not isinstance(node, self._h5py.Group):
                continue
            for child in node:
                link = node.get(child, getlink=True)
                if not isinstance(link, self._h5py.ExternalLink):
                    continue
                target = node.get(child)
                if target is None:
                    raise NotFound(
                        f"{self._path}: {child} is a link to {link.path} in {link.filename}, which is missing"
                    )
                if target.id not in seen:
                    self._linked.append(target.file.filename)
                    yield from self._shapes(target, f"{path}/{child}", seen | {target.id})

    def _check_parts(self, data: Any, path: str) -> None:
        """HDF5 gives fill values for the missing parts of a virtual data set."""
        if not data.is_virtual:
            return
        for part in data.virtual_sources():
            places = [os.path.join(os.path.dirname(data.file.filename), part.file_name), part.file_name]
            if not any(map(os.path.exists, places)):
                raise NotFound(f"{self._path}: a part of {path} is in {part.file_name}, which is missing")

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._h5py.File(self._path, "r") as file:
                yield file
        except OSError as error:
            raise unreadable(self._storage, self._path, "HDF5", error) from None

    def items(self) -> Iterator[Any]:
        with self._open() as file:
            columns = {}
            for name, stem in self._stems.items():
                data = file[name]
                if self._h5py.check_string_dtype(data.dtype) and data.ndim == 1:
                    columns[f"{stem}.txt"] = data
                else:
                    columns[f"{stem}.npy"] = data
            row_bytes = sum(
                max(data.nbytes // max(1, self._rows), 4096 * data.dtype.hasobject) for data in columns.values()
            )
            step = max(1, min(4096, 16 * MiB // max(1, row_bytes)))
            for first in range(0, self._rows, step):
                blocks = {field: data[first : first + step] for field, data in columns.items()}
                for i in range(min(step, self._rows - first)):
                    yield {f: bytes(b[i]) if f.endswith(".txt") else np.array(b[i]) for f, b in blocks.items()}
        yield from self._skips

    def describe(self, fingerprint: Fingerprint) -> None:
        for path in (self._path, *self._linked):
            fingerprint.add_file(path, os.path.getsize(path))


def _twins(paths: list[str]) -> list[str]:
    """Data sets whose names differ only in a split, or in a number that counts many."""
    alike = defaultdict(list)
    for path in paths:
        split = splits.keyword(path)
        alike[shape(path.lower().replace(split, "/") if split else path)].append(path)
    for found in alike.values():
        are_numbered = len(found) > 4 or re.search(r"(^|/)\d+(/|$)", found[0])
        if len(found) > 1 and (are_numbered or len(set(map(splits.keyword, found))) > 1):
            return found
    return []
