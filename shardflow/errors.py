"""Every error takes a lone message, because torch's DataLoader rebuilds errors from one string."""

import logging
from typing import NamedTuple


def printable(text: str) -> str:
    """One line, with nothing that a terminal would take for a command."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if not message.isprintable():
        record.msg = printable(message)
        record.args = ()
    return True


# Keys, field names and file names come from the data. Escaping them here means that no message can forget to.
logging.getLogger("shardflow").addFilter(_escape_record)


class ShardflowError(Exception):
    """The base of every error about data, storage or state. A wrong argument raises ValueError or TypeError."""

    def __init__(self, *args: object) -> None:
        if args and isinstance(args[0], str):
            # Lines are kept, since the message of a rebuilt error is a whole traceback.
            args = ("\n".join(map(printable, args[0].split("\n"))), *args[1:])
        super().__init__(*args)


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
        return printable(f'{self.shard}: sample "{self.key}"{field}{offset}: {self.cause}')


def annotate(error: BaseException, note: str) -> None:
    """Say where a user's exception came from, keeping its type and traceback."""
    note = printable(note)
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        error.args = (*error.args, note)
