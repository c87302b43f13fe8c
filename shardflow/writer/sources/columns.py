"""Turning a table's row into a sample, by the user's mapping of columns."""

import datetime
import decimal
import os
import unicodedata
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base
from shardflow.fields.decode import load_json
from shardflow.fields.encode import encode
from shardflow.limits import Limits
from shardflow.writer.encoding import safe_key
from shardflow.writer.sources.folder import read_file

Columns = str | int | Sequence[str | int]


class Row(NamedTuple):
    file: str
    place: str  # "row 3 (line 4)"
    cells: dict[str, Any]


def resolve(spec: Columns, names: list[str], file: str) -> list[str]:
    """Columns by name. Text may also be "a,b,c", a range "a..c", or "*" for all."""

    def find(name: str) -> int:
        close = [known for known in names if known.casefold() == name.strip().casefold()]
        if name not in names and len(close) != 1:
            shown = ", ".join(map(repr, names[:30]))
            hint = " (is a title above the header?)" * (len(names) == 1)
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


def _jsonable(value: Any) -> Any:
    """Parquet has types that JSON lacks."""
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, bytes):
        raise ValueError("JSON cannot hold bytes; give this column a field of its own with --field")
    return str(value) if isinstance(value, (decimal.Decimal, datetime.timedelta, uuid.UUID)) else value


@dataclass
class RowToSample:
    key: str | None
    fields: Mapping[str, list[str] | None]  # None is the whole row
    files: Mapping[str, str]
    classes: Mapping[str, int] | None
    dtype: str | None
    text_cells: bool
    limits: Limits

    def __call__(self, row: Row | SampleError) -> dict[str, Any]:
        if isinstance(row, SampleError):
            raise row
        sample: dict[str, Any] = {}
        if self.key is not None:
            sample["__key__"] = self._cell(row, self.key, lambda cell: safe_key(_filled(cell)))
        for field, column in self.files.items():
            sample[field] = self._cell(
                row, column, lambda cell: self._read(row.file, _filled(cell) and str(cell).strip())
            )
        for field, columns in self.fields.items():
            sample[field] = self._field(row, field, columns)
        return sample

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
            return convert(row.cells[column])
        except (ValueError, TypeError, OverflowError, SampleError) as error:
            raise SampleError(f'{row.file}: {row.place}, column "{column}": {error}') from None

    def _read(self, table: str, name: str) -> bytes:
        return read_file(os.path.join(os.path.dirname(table), os.path.expanduser(name)), self.limits)

    def _field(self, row: Row, field: str, columns: list[str] | None) -> Any:
        extension = base.extension(field.removesuffix(".gz"))
        if columns is None or (extension in (*base.JSON, *base.MSGPACK) and len(columns) > 1):
            if columns is None and self.text_cells:
                return row.cells
            return {name: self._cell(row, name, _jsonable) for name in columns or row.cells}
        if extension == "npy":
            parts = [self._cell(row, name, self._numbers) for name in columns]
            return parts[0] if len(parts) == 1 and parts[0].ndim else np.concatenate([part.ravel() for part in parts])
        if extension in base.INTEGER:
            return self._cell(row, columns[0], lambda cell: self._label(cell, self.classes if field == "cls" else None))
        return self._cell(row, columns[0], lambda cell: encode(field, _value(cell, extension)))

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
        number = classes[text] if classes else whole_number(cell)
        if number is None:
            raise ValueError(f"{cell!r} is not a whole number; for class names pass --labels names")
        return number


def _filled(cell: Any) -> str:
    if not (text := label_text(cell)):
        raise ValueError("it is empty")
    return text


def _value(cell: Any, extension: str) -> Any:
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):  # Hugging Face's image and audio columns
        return cell["bytes"]
    if extension in (*base.JSON, *base.MSGPACK):
        return _jsonable(cell)
    if cell is None:
        raise ValueError("it is empty")
    if isinstance(cell, str) and (extension in base.IMAGE or extension in base.AUDIO):
        raise ValueError("it is text; for a column of paths use `shardflow write --file`")
    return cell
