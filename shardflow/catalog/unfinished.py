"""Telling that a write to a folder has not finished, so that part of a data set is never read as all of it."""

import re

from shardflow.catalog.manifest import UNFINISHED
from shardflow.errors import Denied, NotFound, ShardError
from shardflow.storage import urls
from shardflow.storage.store import Storage

_WRITTEN_NAME = re.compile(r"shard-(\d{5,}-)?\d{6,}\.tar")


def is_written_name(name: str) -> bool:
    """Whether the writer names its shards like this. Other shards cost no look for its mark."""
    return bool(_WRITTEN_NAME.fullmatch(name))


def is_marked(storage: Storage, folder: str) -> bool:
    """Whether the folder holds the record of a write. That of a part is found only where files can be listed."""
    try:
        listed = storage.files(folder, UNFINISHED)
    except Denied:
        listed = None
    if listed is not None:
        return bool(listed)
    try:
        storage.info(urls.join(folder, UNFINISHED))
    except (NotFound, Denied):
        return False
    return True


def refusal(folder: str) -> ShardError:
    return ShardError(
        f"{urls.redact(folder)}: the write to this folder did not finish, so shards are missing; run it again, or "
        f"after --part jobs run `shardflow merge`. To use the shards as they are, delete {UNFINISHED}*"
    )
