"""What ranks tell each other: how many batches they have, their states, and that they are done."""

import contextlib
import math
from collections.abc import Iterator

from shardflow.errors import ShardflowError
from shardflow.graph.recipe import group_layout
from shardflow.passes.board import Board, RankError
from shardflow.plan.split import Layout

_DRY = "."
_FAILED = "!"


class Agreement(Board):
    """Each rank posts how many batches of the epoch it has at least, and marks the number once it is final."""

    _sure = 0  # the answer is yes for every step below this

    def _known(self, rank: int) -> tuple[int, bool]:
        value = self.values.get(rank, "0")
        if value == _FAILED:
            self.claim()  # so that all who try again meet on the next board
            raise RankError(f"the loader of rank {rank} failed; its own error says why")
        return int(value.removesuffix(_DRY)), value.endswith(_DRY)

    def have(self, count: int) -> None:
        if count > self._known(self._layout.rank)[0]:
            self.post(str(count))

    def run_dry(self, count: int) -> None:
        self.post(f"{count}{_DRY}")

    def fail(self) -> None:
        self.claim()
        self.post(_FAILED)

    def decide(self, step: int, everyone: bool) -> bool:
        """Whether every rank has a batch number `step`, or without `everyone`, whether any rank has."""
        if step < self._sure:
            return True

        def awaited() -> list[int]:
            known = [self._known(rank) for rank in range(self._layout.world_size)]
            counts = [count for count, _ in known]
            self._sure = min(counts) if everyone else max(counts)
            if step < self._sure or (everyone and any(dry and count <= step for count, dry in known)):
                return []
            return [rank for rank, (count, dry) in enumerate(known) if count <= step and not dry]

        self.wait(awaited, f"to agree on step {step}")
        return step < self._sure


def gather(topic: str, layout: Layout, value: str, timeout: float) -> list[str]:
    """Every rank's value, in the order of the ranks."""
    if not group_layout():
        raise ShardflowError("gathering states needs torch.distributed.init_process_group to have been called")
    board = Board(f"{topic}/states", layout, timeout)
    board.post(value)
    board.finish("to gather the states")
    return [board.values[rank] for rank in range(layout.world_size)]


@contextlib.contextmanager
def meeting(topic: str, layout: Layout) -> Iterator[None]:
    """Ranks leave it together, however long that takes. If one fails in it, the others fail as they leave."""
    board = Board(topic, layout, math.inf)
    try:
        yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the store may be what failed
            board.claim()
            board.post(_FAILED)
        raise
    board.post("")
    board.finish("to end")
    if failed := [rank for rank, value in sorted(board.values.items()) if value == _FAILED]:
        raise RankError(f"rank {failed[0]} failed; its own error says why")
