"""Nodes that only decide how long a stream is: take, repeat, a DataLoader worker's slice, and the chain's end."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shardflow.errors import ShardflowError
from shardflow.plan.split import bounds
from shardflow.stages.addresses import Address
from shardflow.stages.chunk import Chunk
from shardflow.stages.node import FRUITLESS, Count, Node, Setting, State, Step

# An endless stream's epochs are numbered from its pass times this, so that passes never share one.
ROUNDS = 2**32


@dataclass(frozen=True)
class Take(Step):
    count: int
    counted = True

    def signature(self) -> str:
        return "take"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        start, stop = bounds(self.count, *setting.worker)
        return Taking(upstream, stop - start, state["taken"] if state else 0, setting.counted)


class Taking(Node):
    def __init__(self, upstream: Node, count: int, taken: int, counted: bool) -> None:
        self.upstream, self._count, self._taken, self._counted = upstream, count, taken, counted
        self._started = False

    def pull(self, most: int) -> Chunk | None:
        wanted = self._count - self._taken
        if self._counted and not self._started:
            self._started = True
            self.upstream.limit(max(0, wanted))
        if wanted <= 0 or not (chunk := self.upstream.pull(min(most, wanted))):
            return None
        self._taken += min(len(chunk), wanted)
        return chunk.select(slice(wanted)) if len(chunk) > wanted else chunk

    def state(self) -> list[State]:
        return [*self.upstream.state(), {"taken": self._taken}]

    def left(self) -> Count:
        items = self.upstream.left()
        return None if items is None else max(0, min(items, self._count - self._taken))

    def skip(self, count: int) -> None:
        count = max(0, min(count, self._count - self._taken))
        self._taken += count
        self.upstream.skip(count)


def worker_slice(upstream: Node, state: State | None, length: int, worker: int, workers: int) -> Node:
    """A DataLoader worker's run of a stream whose length is known."""
    start, stop = bounds(length, worker, workers)
    if not state:
        upstream.skip(start)
    return Taking(upstream, stop - start, state["taken"] if state else 0, True)


@dataclass(frozen=True)
class Repeat(Step):
    times: int | None
    counted = True

    def signature(self) -> str:
        return f"repeat({self.times or ''})"


class Repeating(Node):
    """Opens its upstream again for each round, at the next epoch."""

    def __init__(
        self,
        times: int | None,
        reopen: Callable[[int, list[State] | None], Node],
        epoch: int,
        states: list[State] | None,
        counts: Counter[str],
        sharers: int,
    ) -> None:
        self._times, self._reopen, self._first = times or math.inf, reopen, epoch * (times or ROUNDS)
        self._counts, self._sharers = counts, sharers
        self._round: int = states[-1]["round"] if states else 0
        self.upstream = reopen(self._first + self._round, states[:-1] if states else None)
        self._whole: Count = None

    def _go_to(self, number: int) -> None:
        self.upstream.close()
        self._round, self.upstream = number, self._reopen(self._first + number, None)

    def pull(self, most: int) -> Chunk | None:
        rounds, read = 0, self._counts["samples_read"]
        while not (chunk := self.upstream.pull(most)) and self._round + 1 < self._times:
            if not rounds:  # the round that just ended may have had output earlier
                read = self._counts["samples_read"]
            # A tiny source leaves a rank empty-handed in many rounds, and that is no fault.
            fruitless = self._counts["samples_read"] - read >= FRUITLESS or rounds > 16 * self._sharers + FRUITLESS
            if fruitless and self._times == math.inf:
                raise ShardflowError("a whole pass over the data gave nothing, so repeating it never would")
            rounds += 1
            self._go_to(self._round + 1)
        return chunk

    def state(self) -> list[State]:
        return [*self.upstream.state(), {"round": self._round}]

    def _round_length(self) -> Count:
        if self._whole is None:
            self._whole = self._reopen(self._first, None).left()
        return self._whole

    def left(self) -> Count:
        if self._times == math.inf:
            return math.inf
        items = self.upstream.left()
        if items is None or items == math.inf:
            return items
        return items + (self._times - self._round - 1) * (self._round_length() or 0)

    def skip(self, count: int) -> None:
        beyond = count - int(self.upstream.left() or 0) if self.upstream.left() != math.inf else 0
        if beyond > 0 and self._round + 1 < self._times and (whole := int(self._round_length() or 0)):
            rounds = int(min(-(-beyond // whole), self._times - self._round - 1))
            self._go_to(self._round + rounds)
            count = beyond - (rounds - 1) * whole
        self.upstream.skip(count)

    def limit(self, count: int) -> None:
        self.upstream.limit(count)


class Tail(Node):
    """The end of every chain. Whoever hands out part of its last chunk notes the rest in its state."""

    def __init__(self, upstream: Node, state: State | None) -> None:
        self.upstream = upstream
        self._saved: list[Address] = state["held"] if state else []

    def pull(self, most: int) -> Chunk | None:
        saved, self._saved = self._saved, []
        return self.upstream.derive(saved) if saved else self.upstream.pull(most)

    def state(self) -> list[State]:
        return [*self.upstream.state(), {"held": self._saved}]

    def left(self) -> Count:
        items = self.upstream.left()
        return None if items is None else items + len(self._saved)
