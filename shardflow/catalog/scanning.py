"""Indexing local shards unasked, with the results kept in the user's cache folder."""

import contextlib
import os

import filelock
import orjson
import platformdirs
from xxhash import xxh3_128_hexdigest

from shardflow.archive.index import SUFFIX, build_index, digest, without_member_checksums
from shardflow.catalog.table import Shard
from shardflow.errors import StorageError
from shardflow.limits import Limits
from shardflow.progress import Advance, progress
from shardflow.storage.store import Storage, as_storage_error


def scan(shards: list[Shard], storage: Storage, limits: Limits) -> None:
    """Fill in each shard's index. Raises NotIndexable at a compressed one."""
    folder = os.path.join(platformdirs.user_cache_dir("shardflow"), "indexes")
    with progress(f"Indexing {len(shards):,} shards", sum(shard.size or 0 for shard in shards)) as advance:
        for shard in shards:
            stem = os.path.join(folder, xxh3_128_hexdigest(os.fsencode(shard.url)))
            with contextlib.ExitStack() as stack:
                # The node's other ranks wait here and then find the result. A read-only home only costs time.
                with contextlib.suppress(OSError):
                    os.makedirs(folder, exist_ok=True)
                    stack.enter_context(filelock.FileLock(stem + ".lock"))
                _index(shard, stem, storage, limits, advance)


def _index(shard: Shard, stem: str, storage: Storage, limits: Limits, advance: Advance) -> None:
    with as_storage_error(shard.url):
        status = os.stat(shard.url)
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    shard.size = status.st_size
    shard.index = stem + SUFFIX
    with contextlib.suppress(OSError, ValueError), open(stem + ".json", "rb") as file:
        saved_stamp, shard.samples, shard.digest = orjson.loads(file.read())
        with open(shard.index, "rb") as index:
            if saved_stamp == stamp and digest(data := index.read()) == shard.digest:
                shard.content = digest(without_member_checksums(data))
                advance(shard.size)
                return
    with storage.open(shard.url, size=shard.size) as stream:
        data, shard.samples, _ = build_index(stream, shard.url, limits, advance)
    shard.digest = digest(data)
    shard.content = digest(without_member_checksums(data))
    try:
        storage.write(shard.index, data)
        storage.write(stem + ".json", orjson.dumps([stamp, shard.samples, shard.digest]))
    except StorageError:
        shard.index = data
