"""Options that take one value and are given several, of which the parser silently keeps the last."""

import logging
from collections import Counter
from typing import Any

from typer.core import TyperCommand

log = logging.getLogger("shardflow")


class NotesRepeats(TyperCommand):
    """A command that goes on, since scripts repeat an option to override it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                self.repeated(f"{option.opts[0]} takes one value, and was given {count}")
        return super().parse_args(ctx, args)

    def repeated(self, message: str) -> None:
        log.warning("%s; the last counts", message)


class RefusesRepeats(NotesRepeats):
    """For `select`, where whoever gives two conditions or lists expects both to hold."""

    def repeated(self, message: str) -> None:
        raise ValueError(f"{message}. Join conditions with AND, and lists of keys in one file")
