"""How ranks agree on the number of turns in an epoch, where the lengths of their lanes depend on the data."""

import bisect
from collections.abc import Callable

from shardflow.graph.program import Program
from shardflow.graph.snapshots import Snapshot
from shardflow.lanes.base import Place
from shardflow.lanes.running import RunningLanes
from shardflow.passes import saving
from shardflow.passes.agreement import Agreement
from shardflow.passes.caller import Asked
from shardflow.passes.cursor import Cursor
from shardflow.passes.end_policy import AgreedEnd, EndPolicy
from shardflow.plan.split import Layout


class AgreedLanes(AgreedEnd):
    """The epoch ends with the shortest lane ("drop") or with the longest. Each rank posts what its own lanes show."""

    ends_with_chain = True

    def __init__(
        self, program: Program, cursor: Cursor, layout: Layout, asked: Asked, agree: Callable[[], Agreement]
    ) -> None:
        super().__init__(program, cursor, layout, asked, agree)
        assert isinstance(program.source, RunningLanes)
        self._source = program.source
        nodes = cursor.position.point.nodes
        state = nodes.source_state() if nodes else None
        self._place = Place.read(state, self._source.lanes, layout)
        self._end_is_known = bool(state and "end" in state)
        self._posted_end = False

    def more(self, handed: int) -> bool:
        given = self._place.given + handed * self._source.batching.size
        may_go_on = not self._end_is_known and self._place.steps_left(self._source.batching, given)
        if may_go_on and (handed or not self._only_looks):  # at a peek, the others may not be there to ask
            self._look_for_end(handed, self._source.horizon(self._place.deal, given))
        return EndPolicy.more(self, handed)

    def _look_for_end(self, handed: int, horizon: int) -> None:
        cursor = self._cursor
        agreement = self._agreement
        cursor.look(self._layout)
        ends = cursor.lane_ends()
        assert ends
        if handed:  # a pass that is left after one batch starts again, so it must not use up its board
            agreement.claim()
        if not ends.final:
            agreement.have(ends.turns)
        elif not self._posted_end:
            self._posted_end = True
            agreement.run_dry(ends.turns)
        if agreement.decide(horizon - 1, everyone=self._drop):
            return
        end = bisect.bisect(range(horizon), False, key=lambda turn: not agreement.decide(turn, everyone=self._drop))
        agreement.finish("for the pass to end")
        self._end_is_known = True
        point = cursor.position.point
        own, *later = (point.nodes or saving.open_at(point, self._program, self._layout).snapshot()).states()
        nodes = Snapshot.of([own | {"end": end}, *later])
        assert nodes
        cursor.move(cursor.position.told(nodes))
