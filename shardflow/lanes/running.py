"""Lanes whose lengths depend on the data. Each has a state of its own, and an epoch's end is found by reading."""

import functools
import logging
import math
from collections import Counter

import numpy as np

from shardflow.batches.chunk import Chunk
from shardflow.errors import annotate
from shardflow.execute.chain import Chain
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Count, LaneEnds, Node
from shardflow.graph.program import Program
from shardflow.graph.resharding import Resharding
from shardflow.graph.snapshots import LazyState
from shardflow.graph.source import SourceSetting
from shardflow.graph.states import State, States, read_count, read_list
from shardflow.lanes.base import LanesNode, LanesSource
from shardflow.lanes.joining import joined_state
from shardflow.lanes.reader import LaneReader, Mark
from shardflow.passes.end_policy import WARN_SHARE
from shardflow.plan.dealing import MOST_OWED, Deal, Ending, own_lanes
from shardflow.plan.split import Layout
from shardflow.stages.drought import NothingPasses

log = logging.getLogger("shardflow")


class RunningLanes(LanesSource):
    """Besides a rank's place, its state has the rank's `lanes`, and once it is known, the turn at the epoch's `end`."""

    def node(self, setting: SourceSetting, state: State | None, front: Chain) -> Node:
        return _Dealing(self, setting, state, front)

    def horizon(self, deal: Deal, given: int) -> int:
        """If the epoch has this many turns, the batch after `given` items is whole on all ranks, and not the last."""
        size, drop_last, _ = self.batching
        return deal.turns_for(given + size + (size if drop_last else 1))

    def saved_lanes(self, state: State) -> list[States]:
        return [lane["nodes"] for lane in state["lanes"] if lane["nodes"]]

    def reshard(self, program: Program, resharding: Resharding) -> State:
        return joined_state(self, resharding, program.options.uneven)

    def stats(self, program: Program, state: State | None, layout: Layout, counts: Counter[str]) -> dict[str, float]:
        """The mean over the rank's lanes."""
        front = program.front
        assert front
        states: list[State | None] = [nodes[0] for nodes in self.saved_lanes(state)] if state else []
        every = [front.source.stats(front, own, Layout(0, self.lanes), counts) for own in states or [None]]
        return {name: sum(values[name] for values in every) / len(every) for name in every[0]}


class _Dealing(LanesNode):
    """Each chunk that it gives is one batch, still to be collated, so that no later node holds items of a lane.

    With several ranks it cannot know where the epoch ends. It goes on as if that were far off, and `lane_ends` lets
    the ranks find out before they hand out a batch that would differ. They then open it again, with the `end`.
    """

    source: RunningLanes

    def __init__(self, source: RunningLanes, setting: SourceSetting, state: State | None, front: Chain) -> None:
        super().__init__(source, setting, state, front)
        assert setting.program.front
        self._front_program = setting.program.front
        self._finite = not self._front_program.endless[-1]
        self._pads = self.uneven in ("pad", "mask")
        self._state = state
        saved = {read_count(lane, "lane"): lane for lane in read_list(state, "lanes")}
        self._readers: dict[int, LaneReader] = {}
        for lane, turn in self.deal.first_turns(self.rank, self.given).items():
            self._readers[lane] = LaneReader(lane, source.lanes, state and saved[lane], self.open_lane, self.resources)
            if not 0 <= turn - self._readers[lane].turn <= 2 * MOST_OWED:
                raise ValueError("a lane is far from its next item")
        self._may_own = functools.partial(self.deal.may_own, self.rank)
        self._own = [self._readers[lane] for lane in own_lanes(source.lanes, setting.seat.layout)]
        next_turn = self.deal.after(self.given)[0] if self.deal.ends_turn(self.given) else None
        self.require_same_settings(state, all(reader.turn == next_turn for reader in self._readers.values()))
        self._end = read_count(state, "end") if state and "end" in state and self.uneven != "keep" else None
        self._ending = None if self._end is None else self.ending_at(self._end * source.lanes)
        self._step = 0  # within that
        self._begun = False

    def open_idle(self) -> Node:
        saved = self.source.saved_lanes(self._state) if self._state else []
        return self.open_lane(0, saved[0] if saved else None)

    def lane_ends(self) -> LaneEnds:
        if self._pads:
            return LaneEnds(
                max(lane.known_turns for lane in self._own), all(lane.length is not None for lane in self._own)
            )
        turns = min(lane.known_turns for lane in self._own)
        return LaneEnds(turns, any(lane.length == turns for lane in self._own))

    def _next_size(self) -> int:
        """The next batch's places, of which under "keep" some may be empty. 0 at the end."""
        size = self.source.batching.size
        if not self.place.steps_left(self.source.batching, self.given):
            return 0
        if not self._finite:
            return size
        if self.uneven == "keep":
            return 0 if self._all_gone() else size
        horizon = self.source.horizon(self.deal, self.given)
        for lane in self._own:
            lane.look_ahead(horizon, self._may_own)
            if self._pads and lane.known_turns >= horizon:  # the longest decides, so the others need hold nothing
                break
        if self._ending is None:
            turns, _ = self.lane_ends()
            if turns >= horizon:
                return size
            if self.deal.world_size > 1:  # only a peek gets this batch, since the ranks agree on the end first
                return size if self._pads or not self._all_gone() else 0
            self._end = turns
            self._ending = self.ending_at(turns * self.source.lanes)
        return self._size_in_ending(self._ending)

    def _all_gone(self) -> bool:
        dry = all(lane.length is not None and lane.turn >= lane.length for lane in self._own)
        return dry and self.given >= len(self.deal.owed_to(self.rank))

    def _size_in_ending(self, ending: Ending) -> int:
        if self._step + 1 == ending.steps or not (self._step or ending.steps):
            self._report_waste(ending)
        self._step += 1
        return ending.size_of(self._step - 1) if self._step <= ending.steps else 0

    def pull(self, allowance: Allowance) -> Chunk | None:
        if not self._begun:
            self._begun = True
            self.warn_of_owed_items()
            for reader in self._readers.values():
                reader.node.prepare()
        try:
            return self._next_batch()
        except NothingPasses as error:
            if self._front_program.shuffling.same_shards:
                annotate(error, "in one lane, which same_shards keeps on its shards; choose the samples with a view")
            raise

    def _next_batch(self) -> Chunk | None:
        left_out = False
        while size := self._next_size():
            turns, lanes = np.divmod(self.deal.items(self.rank, self.given, self.given + size), self.source.lanes)
            items = [self._readers[lane].take(turn, self._pads) for turn, lane in zip(turns.tolist(), lanes.tolist())]
            self.given += size
            if found := list(filter(None, items)):
                if left_out and self.uneven == "keep":
                    self.resources.warn_once(
                        'with uneven="keep", a step whose lanes have all run out is left out, so the rest of this '
                        'epoch has other global batches at each world size; with "mask" they stay the same'
                    )
                return Chunk.of(found)
            left_out = True
        return None

    def _report_waste(self, ending: Ending) -> None:
        """This rank's part of it. A shared lane counts in full, so the sum is scaled."""
        assert self._end is not None
        if ending.forced:
            self.warn_of_forced_end()
        scale = self.source.lanes / self.deal.world_size / len(self._own)
        counts = self.resources.meter.counts
        if self._pads:
            padding = sum(max(0, self._end - lane.known_turns) for lane in self._own)
            counts["padded_batches"] += math.ceil(padding * scale / ending.size)
            share = padding / max(1, self._end * len(self._own))
            what = "of its items were padding, because its lanes ran out before others"
        else:
            front = self._front_program
            layout = Layout(0, self.source.lanes)
            states = [lane.mark().state() for lane in self._own]
            progress = [front.source.progress(front, state["nodes"][0], layout, counts) for state in states]
            held = sum(max(0, state["turn"] + len(state["held"]) - self._end) for state in states)
            unread = held + sum(each.left for each in progress if each)
            counts["dropped_samples"] += round(unread * scale)
            share = unread / max(1, unread + self._end * len(self._own))
            what = "of its data was left out, because a lane ran out"
        if share > WARN_SHARE:
            log.warning("rank %d: about %.0f%% %s; steps_per_epoch would waste nothing", self.rank, 100 * share, what)

    def save(self) -> LazyState:
        own = self.place.state(self.given) | {"settings": self.source.settings}
        if self._end is not None:
            own["end"] = self._end
        return functools.partial(_state, own, [reader.mark() for reader in self._readers.values()])

    def left(self) -> Count:
        steps = self.place.steps_left(self.source.batching, self.given)
        if self._ending:
            return max(0, self._ending.steps - self._step)
        return None if self._finite and steps else steps

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _state(own: State, marks: list[Mark]) -> State:
    return own | {"lanes": [mark.state() for mark in marks]}
