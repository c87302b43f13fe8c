"""Keeping two writers from filling one folder at once."""

import contextlib
import os
from collections.abc import Iterator

from shardflow.errors import Denied, NotFound, ShardflowError
from shardflow.limits import DEFAULT_LIMITS
from shardflow.storage import urls
from shardflow.storage.store import Storage

PREFIX = ".shardflow.unfinished-owner"


class Claim:
    """A file with a random token, which says who may write a folder's shards, or those of one part.

    Storage cannot tell a killed writer from a slow one, and object stores have no locks. So the latest writer always
    takes the claim, and the one before it stops when it next has something to store.
    """

    def __init__(self, storage: Storage, folder: str, part: int | None) -> None:
        self.name = PREFIX if part is None else f"{PREFIX}-{part}"
        self._storage = storage
        self._folder = folder
        self._url = urls.join(folder, self.name)
        self._token = os.urandom(16).hex().encode()

    def take(self) -> None:
        self._storage.write(self._url, self._token)

    def is_held(self) -> bool:
        try:
            return self._storage.read(self._url, DEFAULT_LIMITS) == self._token
        except NotFound:
            return False
        except Denied:  # a writer that may not read cannot see a rival, but may still write
            return True

    def check(self) -> None:
        if not self.is_held():
            raise self.lost()

    def lost(self) -> ShardflowError:
        return ShardflowError(
            f"{urls.redact(self._folder)}: another writer is using this folder, so this one stops unfinished. "
            "Write from one process, give each its own folder, or share one job with part= (--part)"
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Around a change to the folder."""
        self.check()
        try:
            yield
        except NotFound:
            self.check()  # a later writer removes our half-made files, and that is the cause to report
            raise

    def release(self) -> None:
        if self.is_held():
            self.remove()

    def remove(self) -> None:
        with contextlib.suppress(Denied):  # a part needs no right to delete, and a claim left behind stops nobody
            self._storage.delete(self._url)
