"""Options that take one value and are given several, of which the parser silently keeps the last."""

import logging
from collections import Counter
from typing import Any

from typer.core import TyperCommand

log = logging.getLogger("shardflow")

# Whoever gives two of these expects both to hold. Scripts repeat other options to override them.
_WAYS_TO_COMBINE = {
    "--where": "join the conditions with AND",
    "--keys": "put the keys in one file",
    "--exclude": "put the keys in one file",
}


class NoticesRepeats(TyperCommand):
    """A command that refuses such an option, or says which value counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                name = option.opts[0]
                message = f"{name} takes one value, and was given {count}"
                if name in _WAYS_TO_COMBINE:
                    raise ValueError(f"{message}; {_WAYS_TO_COMBINE[name]}")
                log.warning("%s; the last counts", message)
        return rest
