"""Running through several epochs in one pass. Each is a round."""

import math
from dataclasses import dataclass, replace

from shardflow.batches.chunk import Chunk
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Node
from shardflow.graph.resharding import Remainder, Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.states import State, States, read_count
from shardflow.graph.step import OpenUpstream, Setting, Step
from shardflow.stages import drought

_ENDLESS_ROUNDS = 2**32  # set aside for each epoch of an endless repeat, so that no two epochs share a round
_MOST_REMAINDERS = 2**21


@dataclass(frozen=True)
class Repeat(Step):
    """`times` is None for no end."""

    times: int | None
    counted = True
    remakes = False

    def signature(self) -> str:
        return f"repeat({self.times or ''})"

    @property
    def rounds(self) -> int:
        return self.times or _ENDLESS_ROUNDS

    def upstream_epoch(self, epoch: int, round_number: int) -> int:
        return epoch * self.rounds + round_number

    def read_round(self, state: State | None) -> int:
        number = read_count(state, "round")
        if number >= (self.times or math.inf):
            raise ValueError("its round is past the last")
        return number

    def build(self, open_upstream: OpenUpstream, states: States | None, setting: Setting) -> Node:
        return _Repeating(self, open_upstream, states, setting)

    def reshard(self, resharding: Resharding) -> tuple[State, Resharding]:
        """The new ranks start in the furthest round that any rank had reached, with all that the others lag behind."""
        finished = resharding.finished and self.times is not None
        last = (self.times or 0) - 1
        current = [remainder for remainder in resharding.remainders if remainder.epoch == resharding.epoch]
        furthest = last if finished else max(self.read_round(remainder.own) for remainder in current)
        remainders: list[Remainder] = []
        for remainder in resharding.remainders:
            if self.times is None and remainder.epoch != resharding.epoch and remainder.states is None:
                continue  # a `take` further on would have cut it short at a place that nobody knows
            begun = self.read_round(remainder.own)
            later = range(begun + 1, (furthest if remainder.epoch == resharding.epoch else last) + 1)
            if len(remainders) + len(later) > _MOST_REMAINDERS:
                raise ValueError(f"its ranks are over {_MOST_REMAINDERS:,} rounds apart in all")
            first = self.upstream_epoch(remainder.epoch, 0)
            remainders.append(replace(remainder.upstream(), epoch=first + begun))
            remainders += [Remainder(remainder.layout, first + number, None) for number in later]
        epoch = self.upstream_epoch(resharding.epoch, furthest)
        return {"round": furthest}, replace(
            resharding, remainders=remainders, epoch=epoch, finished=finished, waiting=()
        )


class _Repeating(Node):
    """Opens its upstream again for each round."""

    def __init__(self, step: Repeat, open_upstream: OpenUpstream, states: States | None, setting: Setting) -> None:
        self._times = step.times or math.inf
        self._open_upstream = open_upstream
        self._setting = setting
        self._first_epoch = step.upstream_epoch(setting.epoch, 0)
        self._round = step.read_round(None if states is None else states[-1])
        self.upstream = open_upstream(self._first_epoch + self._round, None if states is None else states[:-1])
        self._periodic_from = max(0, setting.periodic_from - self._first_epoch)  # as a round
        self._lengths: dict[int, int] = {}
        self._later: int | None = None  # the items in the rounds after this one
        self._warned = False

    def _go_to(self, number: int) -> None:
        self.upstream.close()
        self.upstream = self._open_upstream(self._first_epoch + number, None)
        self._round = number
        self._later = None

    def pull(self, allowance: Allowance) -> Chunk | None:
        chunk = self.upstream.pull(allowance)
        read_before = self._setting.counts["samples_read"]
        empty_rounds = 0
        while not chunk and self._round + 1 < self._times:
            if self._times == math.inf:
                self._refuse_drought(empty_rounds, self._setting.counts["samples_read"] - read_before)
            self._go_to(self._round + 1)
            chunk = self.upstream.pull(allowance)
            empty_rounds += 1
        return chunk

    def _refuse_drought(self, rounds: int, samples: int) -> None:
        """A tiny source leaves a rank empty-handed in many rounds, and that is no fault."""
        patience = drought.patience(self._setting)
        if rounds >= patience + drought.FRUITLESS or (rounds >= patience and samples >= drought.FRUITLESS):
            raise drought.NothingPasses("a whole pass over the data gave nothing, so repeating it never would")
        if samples >= drought.FRUITLESS and not self._warned:
            self._warned = True
            drought.warn_of_empty_epoch("its stages dropped every item")

    def save(self) -> LazyState:
        return {"round": self._round}

    def _length(self, number: int) -> int:
        """The items in a whole round. Rounds differ where the ranks take turns with the odd samples."""
        if number >= self._periodic_from:
            number = self._periodic_from + (number - self._periodic_from) % self._setting.period
        if number not in self._lengths:
            self._lengths[number] = int(self._open_upstream(self._first_epoch + number, None).left() or 0)
        return self._lengths[number]

    def _length_of_rounds(self, first: int, count: int) -> int:
        period = self._setting.period
        periods = max(0, first + count - max(first, self._periodic_from)) // period
        length = sum(map(self._length, range(first, first + count - periods * period)))
        if periods:
            length += periods * sum(map(self._length, range(self._periodic_from, self._periodic_from + period)))
        return length

    def left(self) -> Count:
        if self._times == math.inf:
            return math.inf
        items = self.upstream.left()
        if items is None:
            return None
        if self._later is None:
            self._later = self._length_of_rounds(self._round + 1, int(self._times) - self._round - 1)
        return items + self._later

    def skip(self, count: int) -> None:
        while self._round + 1 < min(self._periodic_from, self._times) and count > (left := self.upstream.left() or 0):
            count -= int(left)
            self._go_to(self._round + 1)
        beyond = count - int(self.upstream.left() or 0)
        number = self._round + 1
        period = self._setting.period
        if beyond > 0 and number < self._times and (period_length := self._length_of_rounds(number, period)):
            periods = (beyond - 1) // period_length
            if self._times < math.inf:
                periods = min(periods, (int(self._times) - number - 1) // period)
            number += periods * period
            count = beyond - periods * period_length
            while count > self._length(number) and number + 1 < self._times:
                count -= self._length(number)
                number += 1
            self._go_to(number)
        self.upstream.skip(count)
