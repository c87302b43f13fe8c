"""Opening a source with the reader of its format."""

import inspect
import os
from typing import Any

from shardflow.limits import one_of
from shardflow.storage import urls
from shardflow.writer.recognition.decision import Decision
from shardflow.writer.recognition.names import TABLES, format_by_name, is_paperwork
from shardflow.writer.sources.base import Context, Source
from shardflow.writer.sources.databases import Hdf5, Lmdb
from shardflow.writer.sources.folder import Folder
from shardflow.writer.sources.objects import Dataset, Stream, is_map_style
from shardflow.writer.sources.parquet import Parquet
from shardflow.writer.sources.tables import Table
from shardflow.writer.sources.tars import Tars
from shardflow.writer.sources.text_tables import Csv, JsonLines, Tsv

FORMATS: dict[str, Any] = {
    "folder": Folder,
    "csv": Csv,
    "tsv": Tsv,
    "jsonl": JsonLines,
    "parquet": Parquet,
    "lmdb": Lmdb,
    "hdf5": Hdf5,
    "tar": Tars,
}


def _is_path(source: Any, fn: bool) -> bool:
    """A list of strings is items for `fn`, if there is one, unless they all name shards."""
    if isinstance(source, (list, tuple)) and source and all(isinstance(item, (str, os.PathLike)) for item in source):
        return not fn or all(format_by_name(urls.split(os.fspath(item))[1]) == "tar" for item in source)
    return isinstance(source, (str, os.PathLike))


def open_source(source: Any, format: str | None, context: Context, options: dict[str, Any]) -> Source:
    if not format and not _is_path(source, context.has_fn):
        kind = Dataset if is_map_style(source) else Stream
        check_options(kind, "Python", options)
        return kind(source, context, **options)
    if format:
        one_of(format, "format", FORMATS)
    options = {name: value for name, value in options.items() if value is not None}
    if "classes" in options:
        options["classes"] = [str(name) for name in options["classes"]]
    reading = Decision(format, options.pop("split", None), options, context).reading(source)
    check_options(FORMATS[reading.format], reading.format, options)
    if context.text_column and reading.format in TABLES and not options.keys() & {"fields", "files"}:
        options["fields"] = {"txt": [context.text_column]}
    context = context._replace(
        settled=bool(format) or context.has_fn,
        root=reading.root,
        split=reading.split,
        other_splits=reading.other_splits,
    )
    reader = FORMATS[reading.format](reading.urls[0] if len(reading.urls) == 1 else reading.urls, context, **options)
    left_out = reading.left_out
    if isinstance(reader, Table):
        if reading.names_files and not options.get("files"):
            reader.check_reading(from_folder=False)
            reader.join_files()
        else:
            reader.check_reading(reading.from_folder and not reading.names_files)
        if not all(is_paperwork(os.path.basename(skip.name)) for skip in left_out):
            named = reader.named_files()
            left_out = [skip for skip in left_out if os.path.join(reading.root, skip.name) not in named]
    reader.left_out = [*left_out, *reader.left_out]
    name = urls.redact(os.fspath(source)) if isinstance(source, (str, os.PathLike)) else reading.root
    reader.reading = f"{name} as {reader.reading}"
    return reader


def check_options(kind: type, format: str, options: dict[str, Any]) -> None:
    known = {
        name
        for base in kind.__mro__
        if "__init__" in vars(base)
        for name in inspect.signature(vars(base)["__init__"]).parameters
    }
    if unknown := sorted(options.keys() - (known - {"self", "source", "context", "options", "args", "kwargs"})):
        raise ValueError(f"the option {unknown[0]!r} does not apply to a {format} source")
