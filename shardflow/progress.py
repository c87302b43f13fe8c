"""Progress of long jobs: a bar on a terminal, and a line every half minute in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]

_LOG_EVERY = 30.0


@contextlib.contextmanager
def progress(label: str, total: int | None, show: bool = True) -> Iterator[Advance]:
    """Gives a function to call with each amount done. Nothing appears in the first second."""
    done = 0
    due = time.monotonic() + (1.0 if sys.stderr.isatty() else _LOG_EVERY)
    update: list[Advance] = []

    def advance(amount: int) -> None:
        nonlocal done, due
        done += amount
        if not show or time.monotonic() < due:
            return
        if not sys.stderr.isatty():
            due = time.monotonic() + _LOG_EVERY
            print(f"{label}: {done / total:.0%}" if total else f"{label}: {done:,}", file=sys.stderr, flush=True)
            return
        due = time.monotonic() + 0.1
        if not update:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            task = bar.add_task(label, total=total)
            update.append(
                lambda now: bar.update(task, completed=now, description=label if total else f"{label}: {now:,}")
            )
        update[0](done)

    with contextlib.ExitStack() as stack:
        yield advance
