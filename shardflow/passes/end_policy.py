"""Where a pass ends: at the end of the rank's data, or where the ranks agree."""

import contextlib
import logging
from collections.abc import Callable

from shardflow.deferred import cached
from shardflow.errors import ShardflowError
from shardflow.execute import chain
from shardflow.graph.addresses import count_samples
from shardflow.graph.program import Program
from shardflow.passes.agreement import Agreement
from shardflow.passes.board import join_group
from shardflow.passes.caller import Asked
from shardflow.passes.cursor import Cursor
from shardflow.plan.split import Layout

log = logging.getLogger("shardflow")

WARN_SHARE = 0.05
WAYS_OUT = 'pass steps_per_epoch=N to sf.Loader, or uneven="keep" to give up equal steps'


def needs_agreement(program: Program, layout: Layout) -> bool:
    return layout.world_size > 1 and program.options.uneven != "keep" and chain.length(program, layout) is None


def empty_pass(program: Program, layout: Layout) -> ShardflowError:
    where = f" on rank {layout.rank} of {layout.world_size}" if layout.world_size > 1 else ""
    causes = "too few samples for the ranks or for drop_last" + ("" if program.counted[-1] else ", or all were dropped")
    return ShardflowError(
        f"the pass is empty{where}: there is no batch at all in {program.source.describe_data()} ({causes})"
    )


class EndPolicy:
    """For one pass that has just begun. Each rank ends by itself."""

    ends_with_chain = True  # the chain's last item is the last of the pass

    def __init__(self, program: Program, cursor: Cursor, layout: Layout) -> None:
        self._program = program
        self._cursor = cursor
        self._layout = layout
        self._first_step = cursor.position.step

    def more(self, handed: int) -> bool:
        """Whether this pass, which has handed out that many items, has another. The cursor then has it."""
        if handed <= 1:
            join_group(self._layout, after_first_step=handed == 1)
        if self._cursor.look(self._layout):
            return True
        if not self._first_step and not handed:
            raise empty_pass(self._program, self._layout)
        return False

    def fail(self) -> None:
        """The pass has ended in an error of this rank's own."""

    def close(self) -> None:
        """The pass has ended in any way."""


class AgreedEnd(EndPolicy):
    """All ranks end together: with the first that runs dry ("drop"), or with the last, the others padding."""

    ends_with_chain = False

    def __init__(
        self, program: Program, cursor: Cursor, layout: Layout, asked: Asked, agree: Callable[[], Agreement]
    ) -> None:
        super().__init__(program, cursor, layout)
        self._agree = agree
        self._only_looks = asked.only_looks
        self._drop = program.options.uneven == "drop"
        self._dry_at: int | None = None
        self._padding = cursor.position.point.padding
        self._agreed = False

    @cached
    def _agreement(self) -> Agreement:
        """Made only when it is needed, so that a peek leaves no trace."""
        self._agreed = True
        return self._agree()

    def more(self, handed: int) -> bool:
        step = self._first_step + handed
        if not step:
            return super().more(handed)  # every rank has a first batch, or fails
        has_own = not self._padding and self._cursor.look(self._layout)
        if self._only_looks and not handed:  # the others may not be there to ask
            return has_own or (not self._drop and self._pad())
        if handed:  # a pass that is left after one batch starts again, so it must not use up its board
            self._agreement.claim()
        if self._with_own_batch(step) if has_own else self._without_own_batch(step):
            return True
        self._agreement.finish("for the pass to end")
        return False

    def _with_own_batch(self, step: int) -> bool:
        self._agreement.have(step + self._cursor.ready())
        if not self._drop or self._agreement.decide(step, everyone=True):
            return True
        unread, share = self._unread()
        self._cursor.counts["dropped_samples"] += unread
        self._warn(f"about {unread:,} of its samples were left out, because another rank ran out", share)
        return False

    def _without_own_batch(self, step: int) -> bool:
        if self._dry_at is None:
            self._dry_at = step
            self._agreement.run_dry(step)
        if not self._drop and self._agreement.decide(step, everyone=False):
            return self._pad()
        padded = step - self._dry_at
        self._warn(f"{padded:,} of its {step:,} batches were padding", padded / step)
        return False

    def _pad(self) -> bool:
        cursor = self._cursor
        if not self._padding:
            self._padding = True
            cursor.move(cursor.position.padding())
        if not cursor.look(self._layout) and not cursor.look(self._layout):  # the first may only be a lap's end
            raise empty_pass(self._program, self._layout)
        cursor.counts["padded_batches"] += 1
        return True

    def _unread(self) -> tuple[int, float]:
        """Samples of this rank's share that reached no batch, and their share of it. For streams, an estimate."""
        nodes = self._cursor.position.point.nodes
        if not nodes:
            return 0, 0.0
        source, *others = nodes.states()
        progress = self._program.source.progress(self._program, source, self._layout, self._cursor.counts)
        if not progress:
            return 0, 0.0
        unread = progress.left + sum(count_samples(address) for node in others for address in node.get("held", []))
        return unread, min(1.0, unread / max(1, progress.share))

    def _warn(self, what: str, share: float) -> None:
        if share > WARN_SHARE:
            log.warning(
                "rank %d: %s (%.0f%%); steps_per_epoch would waste nothing", self._layout.rank, what, 100 * share
            )

    def fail(self) -> None:
        if self._agreed or not self._only_looks:
            with contextlib.suppress(RuntimeError):  # the store may be what failed
                self._agreement.fail()

    def close(self) -> None:
        if self._agreed:
            self._agreement.close()
