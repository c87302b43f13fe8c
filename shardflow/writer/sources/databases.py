"""LMDB and HDF5 as sources."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.errors import ShardflowError
from shardflow.fields.base import extra
from shardflow.limits import MiB
from shardflow.writer.encoding import safe_key
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.sources.base import Context, Skip, Source, local_path

_BOOKKEEPING = (b"__len__", b"__keys__")


class Lmdb(Source):
    def __init__(self, source: Any, context: Context, *, value_field: str = "bin") -> None:
        self._lmdb = extra("lmdb", "lmdb", "reading LMDB")
        path = local_path(source, "an LMDB")
        self._file, self._field = os.path.join(path, "data.mdb") if os.path.isdir(path) else path, value_field

    def items(self) -> Iterator[Any]:
        try:
            with (
                self._lmdb.open(self._file, subdir=False, readonly=True, lock=False) as store,
                store.begin() as reading,
            ):
                for key, value in reading.cursor():
                    text = key.decode(errors="surrogateescape")
                    if key in _BOOKKEEPING:
                        yield Skip(text, "a bookkeeping key")
                    else:
                        yield {"__key__": safe_key(text) if text.isprintable() else key.hex(), self._field: value}
        except self._lmdb.Error as error:
            raise ShardflowError(f"{self._file}: cannot be read as an LMDB ({error})") from None

    def describe(self, fingerprint: Fingerprint) -> None:
        fingerprint.add_file(self._file, os.path.getsize(local_path(self._file, "an LMDB")))


class Hdf5(Source):
    def __init__(self, source: Any, context: Context, *, datasets: list[str] | None = None) -> None:
        self._h5py = extra("h5py", "hdf5", "reading HDF5")
        self._path = local_path(source, "an HDF5 file")
        with self._open() as file:
            shapes: dict[str, tuple[int, ...] | None] = {}
            file.visititems(lambda name, node: shapes.update({name: node.shape}) if hasattr(node, "shape") else None)
        chosen = (
            [name for name, shape in shapes.items() if shape] if datasets is None else [n.strip("/") for n in datasets]
        )
        lengths = {(shapes.get(name) or [None])[0] for name in chosen}
        if len(lengths) != 1 or None in lengths:
            found = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "none"
            raise ShardflowError(
                f"{self._path}: choose data sets that share their first axis with --dataset; it has {found}"
            )
        self._rows = lengths.pop() or 0
        self._stems = {name: name.replace("/", "_").lstrip(".").lower() for name in chosen}
        if len(set(self._stems.values())) < len(chosen):
            raise ShardflowError(f"{self._path}: two data sets would get the same field name; choose with --dataset")
        self._skips = [Skip(name, "a scalar") for name in shapes if datasets is None and name not in chosen]
        self.count = self._rows + len(self._skips)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._h5py.File(self._path, "r") as file:
                yield file
        except OSError as error:
            raise ShardflowError(f"{self._path}: cannot be read as HDF5 ({error})") from None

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
        fingerprint.add_file(self._path, os.path.getsize(self._path))
