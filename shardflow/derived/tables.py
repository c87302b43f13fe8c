"""Users' tables and key lists, read as `write` reads them, and copied to where DuckDB can query them."""

import csv
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardflow.catalog import patterns
from shardflow.derived.column_types import JsonType, typed_cells, warn_of_text_among_numbers
from shardflow.derived.database import ROWS_AT_ONCE, Database, Stored, arrow, quote_name, quote_text
from shardflow.derived.matching import readable_keys
from shardflow.errors import NotFound, ShardflowError
from shardflow.fields.encode import encode
from shardflow.limits import one_of
from shardflow.storage import urls
from shardflow.writer.recognition.names import TABLES, format_by_name
from shardflow.writer.sources.base import Context
from shardflow.writer.sources.columns import resolve
from shardflow.writer.sources.formats import FORMATS, check_options
from shardflow.writer.sources.opening import open_file
from shardflow.writer.sources.parquet import Parquet
from shardflow.writer.sources.tables import NoRows, Table
from shardflow.writer.sources.text_tables import Csv

READING_OPTIONS = ("header", "delimiter", "quoting", "encoding")
KEY = "shardflow key"  # a staged table's keys as text, beside the column that they came from

_LARGEST_ROW = 16 << 20  # of the columns that a query mentions

Mentioned = Callable[[str], bool]  # whether a query may use the column of that name


def _files(source: Any, context: Context) -> list[str]:
    found: list[str] = []
    for url in patterns.expand(source, context.limits):
        if matches := patterns.glob(context.storage, url, shards_only=False):
            found += matches
        elif os.path.isdir(url) or not (urls.scheme(url) == "file" or format_by_name(urls.split(url)[1])):
            names = sorted(context.storage.files(url) or ())
            tables = [name for name in names if format_by_name(name) in TABLES and not name.startswith((".", "_"))]
            if names and not tables:
                raise NotFound(f"{urls.redact(url)}: no Parquet, CSV or JSON Lines files here")
            found += [urls.join(url, name) for name in tables] or [url]
        else:
            found.append(url)
    return found


def open_table(source: Any, format: str | None, context: Context, options: dict[str, Any]) -> Table:
    """Files, patterns or folders. Of a folder only the tables count, so it may hold shards too."""
    files = _files(source, context)
    kinds = {format_by_name(urls.split(url)[1]) for url in files}
    if not format:
        if len(kinds) > 1 or not kinds <= set(TABLES):
            context.storage.info(files[0])  # a mistyped path is likelier
            raise ShardflowError(
                f"{urls.redact(files[0])}: cannot tell what kind of table this is, or the files differ in kind; "
                f"name it with format= (--format): {', '.join(TABLES)}"
            )
        format = kinds.pop()
    check_options(FORMATS[one_of(format, "format", TABLES)], str(format), options)
    return FORMATS[str(format)](files, context, **options)


def key_column(table: Table, on: str | int) -> str:
    found = resolve(on, table.names, table.name)
    if len(found) != 1:
        raise ValueError(f"on= names one column, not {on!r}")
    return found[0]


def key_texts(cells: Iterable[Any]) -> list[str | None]:
    return [cell if cell is None or type(cell) is str else _key_text(cell) for cell in cells]


def _key_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # as an integer column with a gap leaves pandas
        return str(int(cell))
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def stage_table(database: Database, table: Table, on: str, mentioned: Mentioned) -> str:
    """SQL for its rows, with `KEY` and the mentioned columns."""
    if isinstance(table, Parquet):
        return _stage_parquet(database, table, on, mentioned)
    if isinstance(table, Csv):
        return _stage_csv(database, table, on, mentioned)
    return stage_objects(database, (_pruned(row.cells, on, mentioned) for row in table.sound_rows()), table.name)


def _pruned(cells: dict[str, Any], on: str, mentioned: Mentioned) -> dict[str, Any]:
    return {KEY: key_texts([cells.get(on)])[0], **{name: cell for name, cell in cells.items() if mentioned(name)}}


def _refuse_twins(names: Iterable[str], table: str) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise ShardflowError(f"{table}: SQL cannot tell the columns {other!r} and {name!r} apart; rename one")


def stage_objects(database: Database, rows: Iterable[dict[str, Any]], table: str) -> str:
    types = JsonType()
    with database.new_file("jsonl") as file:
        for row in rows:
            file.write(encode("json", types.admit(row)) + b"\n")
    if not types.members:
        raise ShardflowError(f"{table}: there is no sample to choose from")
    _refuse_twins(types.members, table)
    columns = ", ".join(f"{quote_text(name)}: {quote_text(kind.sql())}" for name, kind in types.members.items())
    staged = (
        f"read_json({quote_text(file.name)}, format='newline_delimited', columns={{{columns}}}, "
        f"maximum_object_size={_LARGEST_ROW}, hive_partitioning=false)"
    )
    for name, kind in types.members.items():
        if kind.mixed:
            warn_of_text_among_numbers(database, staged, name, table)
    return staged


def _stage_csv(database: Database, table: Table, on: str, mentioned: Mentioned) -> str:
    names = list(filter(mentioned, table.all_names()))
    _refuse_twins(names, table.name)
    with database.new_file("csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for columns in table.batches([on, *names]):
            writer.writerows(zip(*columns))
    texts = ", ".join(f"{quote_text(name)}: 'VARCHAR'" for name in (KEY, *names))
    rows = (
        f"read_csv({quote_text(file.name)}, auto_detect=false, header=false, columns={{{texts}}}, delim=',', "
        f"quote='\"', escape='\"', new_line='\\n', max_line_size={_LARGEST_ROW}, buffer_size={2 * _LARGEST_ROW}, "
        "hive_partitioning=false)"
    )
    return f"(SELECT {', '.join([quote_name(KEY), *typed_cells(database, rows, names, table.name)])} FROM {rows})"


def _stage_parquet(database: Database, table: Parquet, on: str, mentioned: Mentioned) -> str:
    paths = []
    for url in table.urls:
        with table.open_parquet(url, [on]) as file:
            fields = [field for field in file.schema_arrow if mentioned(field.name)]
            names = [field.name for field in fields]
            _refuse_twins(names, table.name)
            schema = arrow().schema([(KEY, arrow().string()), *fields])
            batches = file.iter_batches(ROWS_AT_ONCE, columns=list({on: None, **dict.fromkeys(names)}))
            columns = ([_as_text(batch[on]), *(batch[name] for name in names)] for batch in batches)
            paths.append(quote_text(database.store_batches(schema, columns).path))
    return f"read_parquet([{', '.join(paths)}], union_by_name=true, hive_partitioning=false)"


def _as_text(keys: Any) -> Any:
    """As `key_texts` does, and where the two agree, without a Python object for each."""
    types = arrow("types")
    if types.is_string(keys.type) or types.is_large_string(keys.type) or types.is_integer(keys.type):
        return keys.cast(arrow().string())
    return key_texts(keys.to_pylist())


def is_table(keys: Any, context: Context) -> bool:
    is_path = isinstance(keys, (str, os.PathLike))
    return is_path and all(format_by_name(urls.split(url)[1]) in TABLES for url in _files(keys, context))


def stage_keys(database: Database, keys: Any, on: str | int, context: Context) -> Stored:
    """From a list, a table, or a text file with a key on each line."""
    if not isinstance(keys, (str, os.PathLike)):
        batches = _listed_keys(keys)
    elif is_table(keys, context):
        batches = _keys_in_table(keys, on, context)
    else:
        batches = _in_batches(_lines(_files(keys, context), context))
    return database.store_batches(arrow().schema([("key", arrow().string())]), ([batch] for batch in batches))


def _keys_in_table(source: Any, on: str | int, context: Context) -> Iterator[list[Any]]:
    try:
        table = open_table(source, None, context, {})
    except NoRows as error:
        if error.header and on not in error.header:  # its one line may be a key
            raise
        return
    for (cells,) in table.batches([key_column(table, on)]):
        yield key_texts(cells)


def _in_batches(values: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(values)
    while batch := list(itertools.islice(iterator, ROWS_AT_ONCE)):
        yield batch


def _can_be_key(key: Any) -> bool:
    """Truth values are a mask that was given by mistake."""
    if isinstance(key, (str, os.PathLike)):
        return True
    return hasattr(key, "__index__") and not isinstance(key, bool) and "bool" not in str(getattr(key, "dtype", ""))


def _listed_keys(keys: Iterable[Any]) -> Iterator[list[Any]]:
    for batch in _in_batches(keys):
        if wrong := list(itertools.filterfalse(_can_be_key, batch)):
            raise TypeError(f"a key is text or an integer, not {wrong[0]!r}")
        yield readable_keys([str(int(key)) if hasattr(key, "__index__") else str(key) for key in batch])


def _lines(files: list[str], context: Context) -> Iterator[str]:
    for url in files:
        with open_file(context.storage, url, "rt", encoding="utf-8-sig") as file:
            yield from filter(None, map(str.strip, file))
