"""One pass of a Loader, from its first batch to whatever ends it."""

import logging
import math
from collections.abc import Callable, Generator
from typing import Any

from shardflow.passes.board import RankError
from shardflow.passes.cursor import Cursor
from shardflow.passes.end_policy import EndPolicy

log = logging.getLogger("shardflow")


def run_pass(
    cursor: Cursor,
    policy: EndPolicy,
    steps_per_epoch: int | None,
    finish: Callable[[Any], Any] | None,
    pause_after: int | None = None,
) -> Generator[Any, None, None]:
    """The batches of the pass that the cursor has just begun. `finish` is applied to each.

    If there are more than `pause_after`, the next pass goes on with those.
    """
    position = cursor.position
    this = cursor.running
    most = steps_per_epoch - position.step if steps_per_epoch else math.inf
    handed = 0
    finished = False
    cursor.meter.start()
    try:
        while not finished:
            if cursor.running is not this:
                raise RuntimeError("this pass is over: the loader has since been closed, moved, or iterated again")
            if handed >= most or not policy.more(handed):
                _finish(cursor)
                return
            if handed == pause_after:
                cursor.move(cursor.position.paused())
                cursor.meter.stop()
                return
            *item, last = cursor.take(finish)
            handed += 1
            cursor.meter.batches += 1
            finished = handed == most or (last and policy.ends_with_chain)
            if finished:  # now, since some trainers never ask for more
                _finish(cursor)
            yield item.pop()  # kept here, it would live on while the loop waits for the next
    except GeneratorExit:
        if cursor.running is this:
            _drop(cursor)
        raise
    except BaseException as error:
        if cursor.running is this:
            cursor.move(cursor.position.failed())
            if not isinstance(error, RankError):
                policy.fail()
            cursor.meter.stop()
            cursor.close()
        raise
    finally:
        policy.close()


def _finish(cursor: Cursor) -> None:
    cursor.move(cursor.position.finished())
    cursor.meter.stop()


def _drop(cursor: Cursor) -> None:
    cursor.move(cursor.position.dropped())
    latest = cursor.position.latest
    if latest and latest.handed == 1 and not (latest.is_peek or latest.finished):
        log.warning(
            "a loop was left after one batch, at step %d of epoch %d. That is a break, so the next pass is the next "
            "epoch; to look at a batch and go on from here, write next(iter(loader))",
            latest.before.step + 1,
            latest.before.epoch,
        )
    if not latest or latest.is_peek or not latest.finished:
        cursor.meter.stop()
        cursor.rest()
