"""Every error takes a lone message, because torch's DataLoader rebuilds errors from one string."""

from typing import NamedTuple


class ShardflowError(Exception):
    """The base of every error about data, storage or state."""


class StorageError(ShardflowError):
    """Something could not be read or written."""


class NotFound(StorageError):
    """Storage answered, and said that the object does not exist."""


class Denied(StorageError):
    """Storage answered, and refused access."""


class ShardError(ShardflowError):
    """A shard, index or manifest is damaged, stale or past a limit. Never skipped."""


class SampleError(ShardflowError):
    """One sample is bad. `errors="skip"` and `"replace"` act on these."""


class StateError(ShardflowError):
    """A saved state does not fit the loader."""


class Cancelled(BaseException):
    """Unwinds background work whose owner has closed. Never reaches the user."""


class Failure(NamedTuple):
    """A bad sample. `field` and `offset` are None where they are not known."""

    shard: str
    key: str
    field: str | None
    cause: str
    offset: int | None = None

    def __str__(self) -> str:
        field = f', field "{self.field}"' if self.field else ""
        offset = f", at byte {self.offset:,}" if self.offset is not None else ""
        return f'{self.shard}: sample "{self.key}"{field}{offset}: {self.cause}'


def annotate(error: BaseException, note: str) -> None:
    """Say where a user's exception came from, keeping its type and traceback."""
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        error.args = (*error.args, note)
