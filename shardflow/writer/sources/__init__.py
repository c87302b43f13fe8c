"""The kinds of input that `write` reads, and telling them apart."""

import inspect
import os
from typing import Any

from shardflow.catalog import manifest, patterns
from shardflow.errors import NotFound, ShardflowError
from shardflow.limits import one_of
from shardflow.storage import urls
from shardflow.writer.sources.base import Context, Source
from shardflow.writer.sources.databases import Hdf5, Lmdb
from shardflow.writer.sources.folder import Folder
from shardflow.writer.sources.objects import Dataset, Stream, is_map_style
from shardflow.writer.sources.tables import Csv, JsonLines, Parquet, Tsv
from shardflow.writer.sources.tars import Tars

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
_EXTENSIONS = {"ndjson": "jsonl", "pq": "parquet", "h5": "hdf5", "hdf": "hdf5", "mdb": "lmdb", "tab": "tsv"}


def format_by_name(name: str) -> str | None:
    if patterns.is_tar_name(name) or name == manifest.NAME:
        return "tar"
    extension = name.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".xz").rpartition(".")[2]
    return _EXTENSIONS.get(extension, extension if extension in FORMATS and "." in name else None)


def _recognize(source: Any, context: Context) -> str:
    url = patterns.expand(source, context.limits)[0]
    local = urls.scheme(url) == "file"
    if local and os.path.isdir(url):
        names = [name for name in os.listdir(url) if not name.startswith((".", "_"))]
        kinds = set(map(format_by_name, names))
        return (
            "lmdb"
            if "data.mdb" in names
            else "tar"
            if "tar" in kinds
            else "parquet"
            if kinds == {"parquet"}
            else "folder"
        )
    if urls.scheme(url) == "pipe":
        return "tar"
    if kind := format_by_name(urls.split(url)[1]):
        return kind
    if not local:
        return "tar"
    if not os.path.exists(url) and not patterns.is_glob(url):
        raise NotFound(f"{url}: no such file or folder")
    raise ShardflowError(f"{url}: cannot tell what this is; name it with --format ({', '.join(FORMATS)})")


def _is_path(source: Any, fn: bool) -> bool:
    """A list of strings is items for `fn`, if there is one, unless they all name shards."""
    if isinstance(source, (list, tuple)) and source and all(isinstance(item, (str, os.PathLike)) for item in source):
        return not fn or all(format_by_name(urls.split(os.fspath(item))[1]) == "tar" for item in source)
    return isinstance(source, (str, os.PathLike))


def open_source(source: Any, format: str | None, fn: bool, context: Context, options: dict[str, Any]) -> Source:
    kind: Any
    if format or _is_path(source, fn):
        format = one_of(format or _recognize(source, context), "format", FORMATS)
        kind = FORMATS[format]
    else:
        format, kind = "Python", Dataset if is_map_style(source) else Stream
    check_options(kind, format, options)
    return kind(source, context, **options)


def check_options(kind: type, format: str, options: dict[str, Any]) -> None:
    known = {
        name
        for base in kind.__mro__
        if "__init__" in vars(base)
        for name in inspect.signature(vars(base)["__init__"]).parameters
    }
    if unknown := sorted(options.keys() - (known - {"self", "source", "context", "options", "args", "kwargs"})):
        raise ValueError(f"the option {unknown[0]!r} does not apply to a {format} source")
