"""The packing of each shard's documents into rows, kept in the user's cache folder."""

import contextlib
import os
from dataclasses import dataclass

import filelock
import msgpack
import platformdirs
from xxhash import xxh3_64_digest

from shardflow.archive.index import narrow, read_array
from shardflow.catalog.tokens.documents import Documents
from shardflow.errors import StorageError
from shardflow.plan import fitting
from shardflow.plan.fitting import Fitted
from shardflow.storage.store import Storage

_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Packing:
    """One shard's, as `Recent` keeps it."""

    rows: Fitted

    def __len__(self) -> int:
        return len(self.rows.edges) - 1

    @property
    def size_in_memory(self) -> int:
        return self.rows.edges.nbytes + self.rows.starts.nbytes + self.rows.lengths.nbytes


def packing(documents: Documents, shard: int, content: str, length: int, too_long: str) -> Packing:
    """`content` names the shard. A file that is missing or damaged is made again, which only costs time."""
    folder = os.path.join(platformdirs.user_cache_dir("shardflow"), "rows")
    path = os.path.join(folder, f"{content}-{length}-{too_long}-{fitting.VERSION}")
    if found := _read(path):
        return found
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the node's other ranks wait here, and then find the result
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(filelock.FileLock(path + ".lock"))
        if found := _read(path):
            return found
        rows = fitting.fit(documents.edges(shard), length, too_long)
        data = msgpack.packb([*map(narrow, rows[:3]), rows.too_long, rows.lost_tokens])
        with contextlib.suppress(StorageError):
            Storage().write(path, xxh3_64_digest(data) + data)
    return _parse(data)


def _read(path: str) -> Packing | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        data = file.read()
        if checksum == xxh3_64_digest(data):
            return _parse(data)
    return None


def _parse(data: bytes) -> Packing:
    edges, starts, lengths, too_long, lost_tokens = msgpack.unpackb(data)
    return Packing(Fitted(read_array(edges), read_array(starts), read_array(lengths), too_long, lost_tokens))
