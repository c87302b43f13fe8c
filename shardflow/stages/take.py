"""Cutting a stream short."""

from dataclasses import dataclass

from shardflow.batches.chunk import Chunk
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.states import State, read_count
from shardflow.graph.step import Setting, Step
from shardflow.plan.split import bounds


@dataclass(frozen=True)
class Take(Step):
    """The first `count` items of each rank."""

    count: int
    counted = True
    remakes = False

    def signature(self) -> str:
        return "take"

    def describe_settings(self) -> str:
        return f"take({self.count})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        start, stop = bounds(self.count, *setting.worker)
        return _Taking(upstream, stop - start, read_count(state, "taken"), setting.counted)

    def reshard(self, resharding: Resharding) -> tuple[State, Resharding]:
        """Each new rank goes on from the furthest count. That of a rank that lags is of an earlier round."""
        current = [remainder for remainder in resharding.remainders if remainder.epoch == resharding.epoch]
        taken = max(read_count(remainder.own, "taken") for remainder in current)
        if resharding.even:  # items that were only waiting count on the rank that now has them
            handed = max(read_count(each.own, "taken") - len(each.waiting) for each in current)
            taken = max(0, handed) + len(resharding.waiting)
        return {"taken": taken}, resharding.upstream()


def worker_slice(upstream: Node, state: State | None, length: int, worker: int, workers: int) -> Node:
    """A DataLoader worker's run of a stream whose length is known."""
    start, stop = bounds(length, worker, workers)
    if state is None:
        upstream.skip(start)
    return _Taking(upstream, stop - start, read_count(state, "taken"), counted=True)


class _Taking(Node):
    """Ends once `count` items have passed, the `taken` ones included."""

    def __init__(self, upstream: Node, count: int, taken: int, counted: bool) -> None:
        self.upstream = upstream
        self._count = count
        self._taken = taken
        self._may_limit = counted

    @property
    def _wanted(self) -> int:
        return max(0, self._count - self._taken)

    def _limit_upstream(self) -> None:
        if self._may_limit:
            self._may_limit = False
            self.upstream.limit(self._wanted)

    def prepare(self) -> None:
        self._limit_upstream()
        self.upstream.prepare()

    def pull(self, allowance: Allowance) -> Chunk | None:
        self._limit_upstream()
        wanted = self._wanted
        if not wanted:
            return None
        chunk = self.upstream.pull(Allowance(min(allowance.items, wanted), allowance.size))
        if not chunk:
            return None
        self._taken += min(len(chunk), wanted)
        return chunk.select(slice(wanted)) if len(chunk) > wanted else chunk

    def save(self) -> LazyState:
        return {"taken": self._taken}

    def left(self) -> Count:
        items = self.upstream.left()
        return None if items is None else min(items, self._wanted)

    def skip(self, count: int) -> None:
        count = min(count, self._wanted)
        self._taken += count
        self.upstream.skip(count)
