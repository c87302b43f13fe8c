"""Turning a table's row into a sample, by the user's mapping of columns."""

import contextlib
import dataclasses
import datetime
import decimal
import functools
import os
import re
import unicodedata
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base
from shardflow.fields.decode import load_json
from shardflow.fields.encode import encode
from shardflow.limits import Limits
from shardflow.writer.classes import unknown_class
from shardflow.writer.encoding import safe_key
from shardflow.writer.recognition.names import media_kind, stem_and_field
from shardflow.writer.sources import media
from shardflow.writer.sources.opening import read_file

Columns = str | int | Sequence[str | int]


_PATH_ADVICE = "paths start at the table's folder, and --file 'jpg=images/{COLUMN}.jpg' adds to them"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")  # in a path such as "clips/{id}.wav"


class Row(NamedTuple):
    """One row of a table."""

    file: str
    place: str  # "row 3 (line 4)"
    cells: dict[str, Any]


class Unreadable(NamedTuple):
    """Stands for a cell that has no Python value, so that it matters only if its column is used."""

    cause: str


def resolve(spec: Columns, names: list[str], file: str) -> list[str]:
    """Columns by name. Text may also be "a,b,c", a range "a..c", or "*" for all."""

    def find(name: str) -> int:
        close = [known for known in names if known.casefold() == name.strip().casefold()]
        if name not in names and len(close) != 1:
            shown = ", ".join(map(repr, names[:30]))
            hint = " (is a title above the header?)" if len(names) == 1 and "." not in name else ""
            raise ShardflowError(f"{file}: there is no column {name!r}; the columns are {shown}{hint}")
        return names.index(name if name in names else close[0])

    if not isinstance(spec, (str, int)):
        return [name for part in spec for name in resolve(part, names, file)]
    spec = str(spec)
    if spec not in names:
        if spec == "*":
            return names
        if "," in spec:
            return resolve(spec.split(","), names, file)
        if ".." in spec:
            first, last = sorted(map(find, spec.split("..", 1)))
            return names[first : last + 1]
    return [names[find(spec)]]


def whole_number(cell: Any) -> int | None:
    """Also "3.0", which is how a column with a gap leaves pandas."""
    try:
        number = decimal.Decimal(int(cell) if isinstance(cell, bool) else str(cell))
        return int(number) if abs(number) < 2**63 and number == int(number) else None
    except (ArithmeticError, ValueError):
        return None


def label_text(cell: Any) -> str:
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def _jsonable(value: Any, with_bytes: bool = False) -> Any:
    """Parquet has types that JSON lacks."""
    if isinstance(value, dict):
        return {name: _jsonable(item, with_bytes) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item, with_bytes) for item in value]
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, bytes) and not with_bytes:
        raise ValueError("JSON cannot hold bytes; give this column a field of its own with --field, or one of msgpack")
    return str(value) if isinstance(value, (decimal.Decimal, datetime.timedelta, uuid.UUID)) else value


@dataclass
class RowToSample:
    """The mapping from columns to fields. Workers are sent a copy."""

    key: str | None
    fields: Mapping[str, list[str] | None]  # None is the whole row
    files: Mapping[str, list[str]]  # a path's pieces: text and a column by turns
    classes: Mapping[str, int] | None  # by a cell's text
    dtype: str | None
    text_cells: bool
    limits: Limits
    root: str = ""  # the data set's folder
    embedded: Mapping[str, str] = dataclasses.field(default_factory=dict)  # fields of columns that hold files
    described: Mapping[str, str] = dataclasses.field(default_factory=dict)  # columns that name files -> field prefixes

    def __call__(self, row: Row | SampleError) -> dict[str, Any]:
        if isinstance(row, SampleError):
            raise row
        sample: dict[str, Any] = {}
        for column in self.described:
            sample = self._cell(row, column, lambda cell: self._described_files(row, column, cell)) | sample  # noqa: B023
        if self.described and not sample:
            raise SampleError(f"{row.file}: {row.place} names no file")
        if self.key is not None:
            sample["__key__"] = self._cell(row, self.key, lambda cell: safe_key(_filled(cell)))
        for field, pieces in self.files.items():
            path = self._path(row, pieces)
            sample[field] = self._cell(row, pieces[1], lambda _: self._read(path, _PATH_ADVICE))  # noqa: B023
        for field, column in self.embedded.items():
            if row.cells.get(column) is not None:
                sample |= self._embedded_files(row, field, column)
        for field, columns in self.fields.items():
            if field in sample:
                raise SampleError(f'{row.file}: {row.place}: its file and its cells are both "{field}"; use --field')
            if columns and len(columns) == 1 and _holds_files(field, row.cells.get(columns[0])):
                sample |= self._embedded_files(row, field, columns[0])
            else:
                sample[field] = self._field(row, field, columns)
        return sample

    def columns(self) -> set[str] | None:
        """Those that are used; None for all."""
        if None in self.fields.values():
            return None
        used = {name for names in self.fields.values() for name in names or ()}
        used.update(name for pieces in self.files.values() for name in pieces[1::2])
        return used.union(self.embedded.values(), self.described, [] if self.key is None else [self.key])

    def only_column(self, field: str) -> str | None:
        """The column of `field`, if a sample has nothing else."""
        columns = self.fields.get(field) or []
        has_more = self.key is not None or self.files or self.embedded or self.described or len(self.fields) > 1
        return columns[0] if len(columns) == 1 and not has_more else None

    def paths(self, row: Row) -> Iterator[str]:
        """The files that the row's sample is read from."""
        with contextlib.suppress(SampleError, ValueError):  # the row's own fault, which is told when it is written
            for pieces in self.files.values():
                yield self._path(row, pieces)
            for column in self.described:
                yield from (self._below_root(row, name) for name in _names_in(row.cells.get(column)))
            for cell in row.cells.values():
                named = filter(None, map(media.path_in, media.files_in(cell)))
                yield from (self._find(row, name) for name in named)

    def _path(self, row: Row, pieces: list[str]) -> str:
        texts = list(pieces)
        texts[1::2] = [self._cell(row, name, lambda cell: _filled(cell) and str(cell).strip()) for name in pieces[1::2]]
        return os.path.join(os.path.dirname(row.file), os.path.expanduser("".join(texts)))

    def _below_root(self, row: Row, name: str) -> str:
        """The caller did not choose this column, so it must not bring in any file of the machine."""
        path = os.path.normpath(os.path.join(os.path.dirname(row.file), name.replace("\\", "/")))
        if not path.startswith(self.root):
            raise ValueError(f"{name!r} lies outside the data set's folder; to allow that, name the column with --file")
        return path

    def _described_files(self, row: Row, column: str, cell: Any) -> dict[str, Any]:
        files: dict[str, Any] = {}
        for number, name in enumerate(_names_in(cell)):
            path = self._below_root(row, name)
            stem, extension = stem_and_field(path.removeprefix(self.root))
            if not stem or "/" in extension:
                raise ValueError(f"{name!r} has no extension to name its field; use --file 'jpg={{{column}}}.jpg'")
            field = self.described[column] + (f"{number}." if isinstance(cell, list) else "") + extension
            files = {"__key__": safe_key(stem), **files, field: self._read(path)}
        return files

    def _embedded_files(self, row: Row, field: str, column: str) -> dict[str, bytes]:
        def read(cell: Any) -> dict[str, bytes]:
            if not isinstance(cell, list):
                return {field: self._content(row, cell)}
            files = ((number, file) for number, file in enumerate(cell) if file is not None)
            return {media.numbered(field, number): self._content(row, file) for number, file in files}

        return self._cell(row, column, read)

    def _content(self, row: Row, file: Any) -> bytes:
        if not media.is_file(file):
            raise ValueError("it has neither bytes nor a path")
        if path := media.path_in(file):
            return self._read(self._find(row, path))
        return file["bytes"] if isinstance(file, dict) else file

    def _find(self, row: Row, name: str) -> str:
        """The Hub's paths are absolute, or start at the table's folder or at the data set's."""
        if "://" in name or not media_kind(name):
            raise ValueError(f"it has only the path {name!r}, which is not that of a local image, sound or video")
        folder = os.path.dirname(row.file)
        places = [os.path.join(start, name) for start in (folder, self.root or folder, os.path.dirname(folder))]
        return next(filter(os.path.exists, places), places[0])

    def encoded(self, row: Row, field: str) -> bytes:
        value = self._field(row, field, self.fields[field])
        try:
            return encode(field, value)
        except (ValueError, TypeError, OverflowError) as error:
            raise SampleError(f'{row.file}: {row.place}, field "{field}": {error}') from None

    def _cell(self, row: Row, column: str, convert: Any) -> Any:
        try:
            if column not in row.cells:
                raise ValueError("it is missing")
            if isinstance(row.cells[column], Unreadable):
                raise ValueError(row.cells[column].cause)
            return convert(row.cells[column])
        except (ValueError, TypeError, OverflowError, SampleError) as error:
            raise SampleError(f'{row.file}: {row.place}, column "{column}": {error}') from None

    def _read(self, path: str, advice: str = "") -> bytes:
        if "://" in path:
            raise ValueError("files that a table names are read only from a local disk, so download them first")
        if advice and not os.path.lexists(path):
            raise ValueError(f"{path}: No such file; {advice}")
        return read_file(path, self.limits)

    def _field(self, row: Row, field: str, columns: list[str] | None) -> Any:
        extension = base.inner_extension(field)
        if columns is None or (extension in (*base.JSON, *base.MSGPACK) and len(columns) > 1):
            if columns is None and self.text_cells:
                return row.cells
            plain = functools.partial(_jsonable, with_bytes=extension in base.MSGPACK)
            row = row if columns else self._without_files(row)
            return {name: self._cell(row, name, plain) for name in columns or row.cells}
        if extension == "npy":
            parts = [self._cell(row, name, self._numbers) for name in columns]
            return parts[0] if len(parts) == 1 and parts[0].ndim else np.concatenate([part.ravel() for part in parts])
        if extension in base.INTEGER:
            return self._cell(row, columns[0], lambda cell: self._label(cell, self.classes if field == "cls" else None))
        if _holds_files(field, row.cells.get(columns[0])) and not isinstance(row.cells[columns[0]], list):
            return self._cell(row, columns[0], functools.partial(self._content, row))
        return self._cell(row, columns[0], lambda cell: encode(field, _value(cell, extension)))

    def _without_files(self, row: Row) -> Row:
        """The whole row, but for the files that have fields of their own."""
        stored = set(self.embedded.values())
        for field, columns in self.fields.items():
            stored.update(name for name in columns or () if _holds_files(field, row.cells.get(name)))
        cells = {name: media.beside_files(cell) if name in stored else cell for name, cell in row.cells.items()}
        return row._replace(cells={name: cell for name, cell in cells.items() if cell or name not in stored})

    def _numbers(self, cell: Any) -> np.ndarray:
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = load_json(cell.encode())
        if isinstance(cell, list):
            array = np.array(cell)
            if array.dtype.kind not in "biuf":
                raise ValueError("the list holds something that is not a number")
            # A list of whole numbers may be tokens. JSON cannot say, so --dtype settles it.
            result = array.astype(self.dtype or ("float32" if array.dtype.kind == "f" else "int64"))
            if result.dtype.kind != "f" and (result != array).any():
                raise ValueError(f"the list does not fit {self.dtype}")
            return result
        dtype = np.dtype(self.dtype or "float32")
        try:
            number = (
                float(cell if isinstance(cell, bool) else _filled(cell)) if dtype.kind == "f" else whole_number(cell)
            )
            if number is None or (dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max):
                raise ValueError
            with np.errstate(over="raise"):
                return np.array(number).astype(dtype)
        except (ValueError, FloatingPointError):
            raise ValueError(f"{cell!r} is not a {dtype} number") from None

    def _label(self, cell: Any, classes: Mapping[str, int] | None) -> int:
        text = _filled(cell)
        number = whole_number(cell)
        if classes and (number := classes.get(text, classes.get(str(number)))) is None:
            raise ValueError(unknown_class(cell, [name for name in classes if not name.isdigit()] or list(classes)))
        if number is None:
            raise ValueError(f"{cell!r} is not a whole number; for class names pass --labels names")
        return number


def _filled(cell: Any) -> str:
    if not (text := label_text(cell)):
        raise ValueError("it is empty")
    return text


def _names_in(cell: Any) -> list[str]:
    names = cell if isinstance(cell, list) else [cell]
    return [str(name).strip() for name in names if label_text(name)]


def _holds_files(field: str, cell: Any) -> bool:
    extension = base.inner_extension(field)
    if extension in (*base.JSON, *base.MSGPACK):
        return False
    return bool(media.files_in(cell)) or (cell == [] and media_kind(field) not in (None, "array"))


def _value(cell: Any, extension: str) -> Any:
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):  # Hugging Face's image and audio columns
        return cell["bytes"]
    if extension in (*base.JSON, *base.MSGPACK):
        return _jsonable(cell, extension in base.MSGPACK)
    if cell is None:
        raise ValueError("it is empty")
    if isinstance(cell, str) and (extension in base.IMAGE or extension in base.AUDIO):
        raise ValueError("it is text; for a column of paths use `shardflow write --file`")
    return cell
