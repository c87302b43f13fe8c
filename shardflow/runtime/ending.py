"""Where a pass ends: at the end of the rank's data, or where the ranks agree."""

import contextlib
import logging

from shardflow.errors import ShardflowError
from shardflow.plan import split
from shardflow.plan.split import Layout
from shardflow.runtime.agreement import Agreement, find_store
from shardflow.runtime.cursor import Cursor
from shardflow.runtime.lane import total_of
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import group_layout
from shardflow.stages.addresses import count_samples

log = logging.getLogger("shardflow")

_WARN_SHARE = 0.05
WAYS_OUT = 'pass steps_per_epoch=N to sf.Loader, or uneven="keep" to give up equal steps'


def empty_pass(program: Program, layout: Layout) -> ShardflowError:
    where = f" on rank {layout.rank} of {layout.world_size}" if layout.world_size > 1 else ""
    causes = "too few samples for the ranks or for drop_last" + ("" if program.counted[-1] else ", or all were dropped")
    return ShardflowError(
        f"the pass is empty{where}: there is no batch at all in {program.signature()['data']} ({causes})"
    )


def require_store() -> None:
    if not group_layout():
        raise ShardflowError(
            "this pipeline's length depends on the data, so the ranks must agree on where a pass ends. "
            f"Call torch.distributed.init_process_group first, or {WAYS_OUT}"
        )


class Ending:
    """Each rank ends by itself."""

    feed_follows = True  # after the end, the feed's next output is the next epoch's first

    def __init__(self, program: Program, cursor: Cursor, layout: Layout) -> None:
        self._program, self._cursor, self._layout = program, cursor, layout
        self._fresh = cursor.position.step == 0

    def more(self, step: int) -> bool:
        """Whether this pass, which has handed out `step` items since it was started or resumed, has another."""
        if self._cursor.peek(self._layout):
            return True
        if self._fresh and not step:
            raise empty_pass(self._program, self._layout)
        return False

    def fail(self) -> None:
        pass


class AgreedEnding(Ending):
    """All ranks end together: with the first that runs dry ("drop"), or with the last, the others padding."""

    def __init__(self, program: Program, cursor: Cursor, layout: Layout, topic: str, timeout: float) -> None:
        super().__init__(program, cursor, layout)
        start = f"{cursor.position.epoch}.{cursor.position.step}"
        self._agreement = Agreement(find_store("agreeing on a pass's end"), topic, layout, timeout, start)
        self._drop = program.options.uneven == "drop"
        self._dry_at: int | None = 0 if cursor.padding else None

    def more(self, step: int) -> bool:
        agreement, cursor = self._agreement, self._cursor
        if step:  # a pass that is left after one batch starts again, so it must not use up its keys
            agreement.claim()
        elif self._fresh:
            return super().more(step)  # every rank has a first batch, or fails
        if self._dry_at is None and cursor.peek(self._layout):
            agreement.have(step + cursor.ready())
            if not self._drop or agreement.decide(step, everyone=True):
                return True
            self.feed_follows = False
            self._report_dropped()
        else:
            if self._dry_at is None or not step:
                self._dry_at = step
                agreement.have(step, dry=True)
            if not self._drop and agreement.decide(step, everyone=False):
                return self._pad()
            self.feed_follows = not cursor.padding
            self._warn(
                f"{step - self._dry_at:,} of its {step:,} batches were padding", (step - self._dry_at) / max(1, step)
            )
        agreement.claim()
        agreement.wait_for_all("for the pass to end")
        return False

    def _pad(self) -> bool:
        cursor = self._cursor
        if not cursor.padding:
            cursor.start_padding()
        if not cursor.peek(self._layout) and not cursor.peek(self._layout):  # the first may only be a lap's end
            raise empty_pass(self._program, self._layout)
        cursor.meter.counts["padded_batches"] += 1
        return True

    def _report_dropped(self) -> None:
        unread, share = _unread(self._program, self._cursor, self._layout)
        self._cursor.meter.counts["dropped_samples"] += unread
        self._warn(f"about {unread:,} of its samples were left out, because another rank ran dry", share)

    def _warn(self, what: str, share: float) -> None:
        if share > _WARN_SHARE:
            log.warning(
                "rank %d: %s (%.0f%%); steps_per_epoch would waste nothing", self._layout.rank, what, 100 * share
            )

    def fail(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store may be what failed
            self._agreement.claim()
            self._agreement.fail()


def _unread(program: Program, cursor: Cursor, layout: Layout) -> tuple[int, float]:
    """Samples of this rank's share that reached no batch, and their share of it. For streamed shards, an estimate."""
    source, *others = cursor.position.nodes or [{}]
    left = sum(count_samples(address) for node in others for address in node.get("held", []))
    if "ranges" in source:
        left, total = left + split.length(source["ranges"]), total_of(program) // layout.world_size
    else:
        total = cursor.meter.counts["streamed_share"]
        left += max(0, total - source.get("before", total) - source.get("used", 0))
    return left, min(1.0, left / max(1, total))
