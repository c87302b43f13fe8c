"""Speeding up unchanged `webdataset` code, and giving it object storage."""

import importlib
import inspect
import io
import multiprocessing
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

from fsspec.registry import available_protocols

from shardflow.archive.compression import Unpacked
from shardflow.archive.tar import SPARSE, walk
from shardflow.errors import ShardError, ShardflowError
from shardflow.limits import Limits
from shardflow.storage import urls
from shardflow.storage.readahead import ReadAhead
from shardflow.storage.store import Storage

__all__ = ["accelerate_webdataset", "restore_webdataset"]

_OLDEST = (0, 2, 86)
_FIRST_UNKNOWN = (1, 1)
_PARAMETERS = ["fileobj", "skip_meta", "handler", "select_files", "rename_files"]
_LIMITS = Limits(member=2**62)  # webdataset has none
_HEIRLOOM = "shardflow.compat"

_undo: list[Callable[[], object]] = []


class _DamagedTar(ShardError, tarfile.ReadError):
    """Also a ReadError, which is what existing handlers expect."""


def _members(
    fileobj: Any, skip_meta: str | None, handler: Callable[[Exception], bool], select_files: Any, rename_files: Any
) -> Iterator[dict[str, Any]]:
    shard = urls.scrub(str(getattr(fileobj, "name", None) or fileobj))
    skipped = skip_meta is not None and re.compile(skip_meta).match
    started = False
    try:
        for name, _, _, data, special in walk(Unpacked(fileobj, shard), shard, _LIMITS):
            started = True
            meta = name.startswith("__") and name.endswith("__") and "/" not in name
            if special not in (None, SPARSE) or meta or (skipped and skipped(name)):
                continue
            try:
                name = rename_files(name) if rename_files else name
                if select_files is None or select_files(name):
                    if special:
                        raise _DamagedTar(f'{shard}: "{name}" is a sparse file, which shardflow does not read')
                    yield {"fname": name, "data": data}
            except Exception as error:
                if not handler(error):
                    return
    except ShardError as error:
        if isinstance(error, _DamagedTar):  # the handler has raised it already
            raise
        if not started:  # as when tarfile cannot open the stream
            raise _DamagedTar(str(error)) from None
        handler(_DamagedTar(str(error)))


def _stand_in(fileobj: Any, skip_meta: Any, handler: Any, select_files: Any, rename_files: Any) -> Iterator[Any]:
    """This code runs with webdataset's globals and defaults."""
    from shardflow.compat import _members

    yield from _members(fileobj, skip_meta, handler, select_files, rename_files)


class _Heirloom:
    """Processes that multiprocessing spawns inherit their parent's config by pickle, and this acts as it arrives."""

    def __init__(self, storage_options: dict[str, Any] | None) -> None:
        self._storage_options = storage_options

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._storage_options,)


def _inherit(storage_options: dict[str, Any] | None) -> _Heirloom:
    accelerate_webdataset(storage_options)
    return _Heirloom(storage_options)


def accelerate_webdataset(storage_options: dict[str, Any] | None = None) -> None:
    """Make the installed `webdataset` use shardflow's TAR reader, and read `s3://` and other fsspec URLs.

    It also affects names that were imported earlier, and DataLoader workers that start later. Samples and their
    order stay the same, but damage that `tarfile` passes over silently now reaches the handler.
    `storage_options` are for the fsspec file system.
    """
    import webdataset

    function = importlib.import_module("webdataset.tariterators").tar_file_iterator
    schemes = importlib.import_module("webdataset.gopen").gopen_schemes
    version = tuple(map(int, re.findall(r"\d+", webdataset.__version__)[:3]))
    if not _OLDEST <= version < _FIRST_UNKNOWN or list(inspect.signature(function).parameters) != _PARAMETERS:
        raise ShardflowError(f"webdataset {webdataset.__version__} is not understood; versions 0.2.86 to 1.0 are")
    restore_webdataset()
    storage = Storage(storage_options)
    original = function.__code__
    fallback = schemes["__default__"]

    def open_url(url: str, mode: str = "rb", *arguments: Any, **options: Any) -> Any:
        if mode != "rb" or urls.scheme(url) not in available_protocols():
            return fallback(url, mode, *arguments, **options)
        return io.BufferedReader(ReadAhead(storage, url))

    # Swapping the code, and not the name, reaches `from webdataset.tariterators import ...` too.
    function.__code__ = _stand_in.__code__
    schemes["__default__"] = open_url
    _config()[_HEIRLOOM] = _Heirloom(storage_options)
    _undo.extend([lambda: setattr(function, "__code__", original), lambda: schemes.update(__default__=fallback)])


def restore_webdataset() -> None:
    """Undo `accelerate_webdataset`, for this process and the workers that it starts from now on."""
    while _undo:
        _undo.pop()()
    _config().pop(_HEIRLOOM, None)


def _config() -> dict[str, Any]:
    return vars(multiprocessing.current_process())["_config"]
