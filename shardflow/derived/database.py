"""A scratch DuckDB. All data goes in and out as files in its temporary folder, so only plain SQL is relied on."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from shardflow.errors import ShardflowError
from shardflow.fields.base import extra
from shardflow.limits import MiB, format_size
from shardflow.pools.cores import cores_per_rank
from shardflow.storage.store import SCRATCH, as_storage_error

ROWS_AT_ONCE = 1 << 16

_MEMORY_A_THREAD = 256 * MiB


class QueryError(ShardflowError):
    """DuckDB does not accept a query, or a value in it."""


def arrow(name: str = "") -> ModuleType:
    return extra(f"pyarrow.{name}" if name else "pyarrow", "sql", "matching keys")


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class Database:
    """Owns a connection and its folder. It downloads no extension, and spills to the folder beyond `memory`."""

    def __init__(self, memory: int) -> None:
        self._duckdb = extra("duckdb", "sql", "matching keys")
        self._memory = memory
        self._numbers = itertools.count()
        with as_storage_error(SCRATCH):
            self._folder = tempfile.TemporaryDirectory(prefix="shardflow-")
        self._connection = self._duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": f"{memory}B",
                "temp_directory": self.new_path("spill"),
                "threads": max(1, min(cores_per_rank(), memory // _MEMORY_A_THREAD)),
            }
        )
        self.rows("SET enable_progress_bar = false")
        self.rows("SET ieee_floating_point_ops = false")  # so 0 / 0 is empty, and not a NaN that is above every bound
        with contextlib.suppress(QueryError):  # before 2.0 there is no such setting, and no such error
            self.rows("SET error_on_division_by_zero = false")

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *exception: object) -> None:
        self.disconnect()
        self._folder.cleanup()

    def disconnect(self) -> None:
        """Gives back its memory. Its files can still be read."""
        self._connection.close()

    def new_path(self, extension: str) -> str:
        return os.path.join(self._folder.name, f"{next(self._numbers)}.{extension}")

    @contextlib.contextmanager
    def new_file(self, extension: str, mode: str = "wb", **options: Any) -> Iterator[Any]:
        with as_storage_error(SCRATCH), open(self.new_path(extension), mode, **options) as file:
            yield file

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        try:
            return self._connection.execute(query).fetchall()
        except self._duckdb.OutOfMemoryException:
            raise ShardflowError(
                f"the query needs more than {format_size(self._memory)} of memory, or more room in {SCRATCH}; "
                "memory= (--memory) raises the first"
            ) from None
        except self._duckdb.IOException as error:
            raise ShardflowError(f"{SCRATCH}: {_first_line(error)}") from None
        except self._duckdb.Error as error:
            raise QueryError(_first_line(error)) from None

    def check_expression(self, text: str) -> None:
        """So that it cannot reach out of the brackets that it is put in."""
        try:
            self._duckdb.SQLExpression(text)
        except self._duckdb.Error as error:
            raise QueryError(_first_line(error)) from None

    def columns(self, relation: str) -> dict[str, str]:
        """Their names and types."""
        return {name: kind for name, kind, *_ in self.rows(f"DESCRIBE SELECT * FROM {relation}")}

    def store(self, query: str) -> "Stored":
        stored = Stored(self.new_path("parquet"))
        self.rows(f"COPY ({query}) TO {quote_text(stored.path)} (FORMAT parquet)")
        return stored

    def store_batches(self, schema: Any, batches: Iterable[Any]) -> "Stored":
        """Each batch is a list of columns."""
        stored = Stored(self.new_path("parquet"))
        waiting: list[Any] = []
        rows = 0
        # Statistics leave out NaN, and DuckDB would conclude from them that there is none.
        open_writer = functools.partial(arrow("parquet").ParquetWriter, write_statistics=False, use_dictionary=False)
        with as_storage_error(SCRATCH), open_writer(stored.path, schema) as writer:
            for columns in batches:
                waiting.append(arrow().record_batch(columns, schema=schema))
                rows += len(waiting[-1])
                if rows >= ROWS_AT_ONCE:
                    writer.write_table(arrow().Table.from_batches(waiting))
                    waiting = []
                    rows = 0
            writer.write_table(arrow().Table.from_batches(waiting, schema))
        return stored


class Stored:
    """Rows in a Parquet file. In a query it stands for them, with their numbers as `file_row_number`."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return f"read_parquet({quote_text(self.path)}, file_row_number=true, hive_partitioning=false)"

    def by_shard(self, firsts: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """For rows sorted by `position`: each shard's columns, with `number`, the position within that shard."""
        with arrow("parquet").ParquetFile(self.path, pre_buffer=False) as file:
            batches = file.iter_batches(ROWS_AT_ONCE, use_threads=False)
            held = {field.name: np.empty(0, field.type.to_pandas_dtype()) for field in file.schema_arrow}
            for first, stop in itertools.pairwise(firsts.tolist()):
                parts = [held]
                while not (parts[-1]["position"][-1:] >= stop).any() and (batch := next(batches, None)) is not None:
                    parts.append({name: batch[name].to_numpy(zero_copy_only=False) for name in held})
                if len(parts) > 1:
                    held = {name: np.concatenate([part[name] for part in parts]) for name in held}
                count = int(np.searchsorted(held["position"], stop))
                own = {name: column[:count] for name, column in held.items()}
                held = {name: column[count:] for name, column in held.items()}
                yield own | {"number": own["position"] - first}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
