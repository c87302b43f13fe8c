"""Opening the files of a source, with messages that name the cause."""

import contextlib
import gzip
import io
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import fsspec

from shardflow.archive.compression import DAMAGE
from shardflow.archive.impostors import LFS_CAUSE, LFS_POINTER, other_content
from shardflow.archive.zstandard import zstd
from shardflow.errors import SampleError, ShardflowError
from shardflow.limits import Limits, MiB, refusal
from shardflow.storage import urls
from shardflow.storage.seekable import SeekableFile
from shardflow.storage.store import Info, Storage, as_storage_error

ENCODING_ADVICE = "save it as UTF-8, or name a table's encoding, such as --encoding cp1252 or --encoding utf-16"

_LONG_WINDOW = 31  # corpora are packed with `zstd --long=31`, which the decompressor refuses by default


def not_text(encoding: str) -> str:
    return f"not {encoding.removesuffix('-sig')} text; {ENCODING_ADVICE}"


def read_file(path: str, limits: Limits) -> bytes:
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limits.member:
                raise SampleError(f"{path}: " + refusal(limits, "member", f"it has {size:,} bytes"))
            data = file.read()
    except (OSError, ValueError) as error:
        raise SampleError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if data.startswith(LFS_POINTER):
        raise SampleError(f"{path}: {LFS_CAUSE}")
    return data


def unreadable(storage: Storage, url: str, kind: str, error: Exception) -> ShardflowError:
    """For a file that its library has refused."""
    with storage.open(url) as file:
        head = file.read(512)
    cause = other_content(head) if head else "it is empty"
    return ShardflowError(f"{urls.redact(url)}: cannot be read as {kind}: {cause or error}")


def _unpacked(file: Any, name: str, is_encoded: bool) -> Any:
    if is_encoded and not name.lower().endswith(".gz"):  # servers say that of a .gz file too
        file = gzip.GzipFile(fileobj=file)
    if name.lower().endswith((".zst", ".zstd")):
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: _LONG_WINDOW})
    compression = fsspec.utils.infer_compression(name)
    if compression == "zip" and len(zipfile.ZipFile(file).namelist()) != 1:
        raise ShardflowError(f"{name}: this ZIP file does not hold just one table; unpack it first")
    return fsspec.compression.compr[compression](file, mode="r") if compression else file


def _open_stored(storage: Storage, url: str, info: Info) -> Any:
    if urls.scheme(url) == "file":
        return fsspec.filesystem("file").open(url, "rb")
    return io.BufferedReader(SeekableFile(storage, url, info), MiB)


@contextlib.contextmanager
def open_file(storage: Storage, url: str, mode: str = "rb", **text: Any) -> Iterator[Any]:
    """Unpacked, if its name says that it is compressed."""
    name = urls.redact(url)
    info, is_encoded = storage.probe(url)  # also for its plain words about a file that is missing or denied
    if info.size and info.size < 1024 and storage.read_range(url, 0, info.size).startswith(LFS_POINTER):
        raise ShardflowError(f"{name}: {LFS_CAUSE}")
    with as_storage_error(name), _open_stored(storage, url, info) as stored:
        file = None
        try:
            file = _unpacked(stored, name, is_encoded)
            yield io.TextIOWrapper(file, **text) if mode == "rt" else file
        except EOFError:
            raise ShardflowError(f"{name}: the compressed data is cut short") from None
        except (*DAMAGE, zipfile.BadZipFile) as error:
            if file is stored or getattr(error, "errno", None):
                raise
            raise ShardflowError(f"{name}: the data is damaged, or not compressed as its name says ({error})") from None
        except UnicodeError:
            raise ShardflowError(f"{name}: this is {not_text(text['encoding'])}") from None
