"""Lanes whose count is fixed. They move in step, so one state of the front, at one turn, serves all lanes and ranks."""

import bisect
import contextlib
import functools
import math
from collections import Counter
from dataclasses import dataclass

from shardflow.batches.chunk import Chunk
from shardflow.execute.chain import Chain
from shardflow.graph.addresses import STAND_IN
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.snapshots import LazyState
from shardflow.graph.source import SourceSetting
from shardflow.graph.states import State, States, read_list
from shardflow.graph.step import Setting
from shardflow.lanes.base import LanesNode, LanesSource
from shardflow.lanes.sweeps import Sweeps
from shardflow.plan.dealing import Ending
from shardflow.plan.split import Layout
from shardflow.stages.batch import Batch, Batching


class CountedLanes(LanesSource):
    """Besides a rank's place, its state has the front's `nodes` at that `turn`.

    In the middle of a global batch it also has those at the `furthest` turn that any rank has begun.
    """

    @property
    def counted(self) -> bool:
        return True

    def node(self, setting: SourceSetting, state: State | None, front: Chain) -> Node:
        return _Dealing(self, setting, state, front)

    def saved_lanes(self, state: State) -> list[States]:
        return [state[name] for name in ("nodes", "furthest") if name in state]

    def stats(self, program: Program, state: State | None, layout: Layout, counts: Counter[str]) -> dict[str, float]:
        assert program.front
        own = state["nodes"][0] if state else None
        return program.front.source.stats(program.front, own, Layout(0, self.lanes), counts)


class _Dealing(LanesNode):
    """Gives items, which `LastBatch` cuts as `ending` says. That is None where they never end."""

    def __init__(self, source: CountedLanes, setting: SourceSetting, state: State | None, front: Chain) -> None:
        super().__init__(source, setting, state, front)
        self._nodes = None if state is None else read_list(state, "nodes")
        self.require_same_settings(state, between_turns=not read_list(state, "history"))
        self._sweeps: Sweeps | None = None
        self._own: int | float = math.inf  # the rank's items, without what only its last batch needs
        self.ending: Ending | None = None
        size = source.batching.size
        if (end := self._end()) is not None:
            self._own = int(self.deal.counts(end)[self.rank])
            self.ending = self.ending_at(end)
        elif not source.endless:
            self.ending = Ending(size, int(self.place.steps_left(source.batching, self.given)))
        self._stop = self.given + self.ending.items_in(self.ending.steps) if self.ending else math.inf

    def _end(self) -> int | None:
        """The number of items in the epoch. Lanes differ by one at most, and the longer ones come first."""
        lanes = self.source.lanes
        longest = self.open_idle().left()
        assert longest is not None
        if longest == math.inf:
            return None
        long_lanes = lanes
        if self.uneven == "keep":
            long_lanes = bisect.bisect(
                range(lanes), False, key=lambda n: self.open_lane(n, self._nodes).left() != longest
            )
        return (self.place.turn + int(longest) - 1) * lanes + long_lanes

    def open_idle(self) -> Node:
        return self.open_lane(0, self._nodes)

    def _open_at(self, lane: int, turn: int) -> Node:
        node = self.open_lane(lane, self._nodes)
        node.skip(turn - self.place.turn)
        return node

    def _begun(self) -> Sweeps:
        if self._sweeps is None:
            resources = self.resources
            room = resources.settings.memory // 16
            self._sweeps = Sweeps(self.source.lanes, resources.lanes_held, self._open_at, resources.ledger, room)
            self._sweeps.open(self.deal.first_turns(self.rank, self.given))
            self.warn_of_owed_items()
        return self._sweeps

    def pull(self, allowance: Allowance) -> Chunk | None:
        if self.given >= self._stop:
            self.note_end()
            return None
        if self.given >= self._own:
            chunk = self._padding(allowance.size)
        else:
            sweeps = self._begun()
            if not len(sweeps):
                stop = int(min(self.given + sweeps.wanted, self._own, self._stop))
                sweeps.sweep(self.deal.items(self.rank, self.given, stop))
            chunk = sweeps.take(allowance)
        self.given += len(chunk)
        if self.given == self._stop:
            self.note_end()
        return chunk

    def note_end(self) -> None:
        if self.ending and self.ending.forced:
            self.warn_of_forced_end()

    def _padding(self, room: int) -> Chunk:
        lane = self.rank * self.source.lanes // self.deal.world_size
        with contextlib.closing(self.open_lane(lane, None, padding=True)) as node:
            node.limit(1)
            chunk = node.pull(Allowance(1, room))
        assert chunk
        chunk = chunk.select(slice(1))
        chunk.addresses = [[STAND_IN, chunk.addresses[0]]]
        return chunk

    def save(self) -> LazyState:
        return functools.partial(self._state, self.given)

    def _state(self, given: int) -> State:
        deal = self.deal
        state = self.place.state(given)
        each, odd = divmod(len(deal.owed), deal.world_size)
        if not odd and given >= each:
            periods, rest = divmod(given - each, deal.in_period)
            state = {"turn": deal.turn + periods * deal.period, "history": [[deal.world_size, rest]] if rest else []}
        state["settings"] = self.source.settings
        state["nodes"] = self._open_at(0, state["turn"]).snapshot().states()
        if state["history"]:
            state["furthest"] = self._open_at(0, deal.turns_for(given) + 1).snapshot().states()
        return state

    def left(self) -> Count:
        return self._stop - self.given

    def skip(self, count: int) -> None:
        self.given = int(min(self.given + count, self._stop))

    def close(self) -> None:
        if self._sweeps is not None:
            self._sweeps.close()


@dataclass(frozen=True)
class LastBatch(Batch):
    """The batch that draws on all of a rank's lanes."""

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        source = upstream
        while not isinstance(source, SourceNode):
            source = source.upstream
        assert isinstance(source, _Dealing)
        if not source.ending:
            return super().open(upstream, state, setting)
        return _EndingBatches(self, upstream, state, setting, source)


class _EndingBatches(Batching):
    """Cuts the last batches so that all ranks take equal steps."""

    def __init__(self, step: Batch, upstream: Node, state: State | None, setting: Setting, source: _Dealing) -> None:
        super().__init__(step, upstream, state, setting)
        assert source.ending
        self._source = source
        self._ending = source.ending
        self._step = 0

    def pull(self, allowance: Allowance) -> Chunk | None:
        if not self.left():
            self._source.note_end()
            return None
        self.size = self._ending.size_of(self._step)
        self._step += 1
        return super().pull(allowance)

    def left(self) -> Count:
        return self._ending.steps - self._step

    def skip(self, count: int) -> None:
        before = self._ending.items_in(self._step)
        self._step = min(self._step + count, self._ending.steps)
        self.upstream.skip(self._ending.items_in(self._step) - before)
