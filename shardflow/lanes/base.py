"""What both kinds of lanes have in common: the description, a rank's place in the deal, and the way to the front."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from shardflow.batches.chunk import Address, Chunk
from shardflow.deferred import cached
from shardflow.errors import Failure, StateError
from shardflow.execute.chain import Chain
from shardflow.graph.addresses import unwrapped
from shardflow.graph.node import Located, Node, SourceNode
from shardflow.graph.program import Program
from shardflow.graph.recipe import MOST_RANKS
from shardflow.graph.source import Opener, Seat, Source, SourceSetting
from shardflow.graph.states import State, States, is_count, read_count, read_list
from shardflow.plan.dealing import Deal, Ending, Given, ending
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout

log = logging.getLogger("shardflow")


class Batching(NamedTuple):
    """The last `batch`, and a `take` after it. Without one, each item is handed out by itself."""

    size: int = 1
    drop_last: bool = False
    most: int | None = None


class Place(NamedTuple):
    """Where a rank stands. Its state has a `turn`, and a `history` of `[world size, items given]` since then."""

    turn: int
    earlier: list[Any]  # the history before this world size
    deal: Deal
    given: int

    @staticmethod
    def read(state: State | None, lanes: int, layout: Layout) -> "Place":
        turn = read_count(state, "turn")
        history = read_list(state, "history")
        if not all(map(_is_sound, history)) or not is_count(turn * lanes):
            raise ValueError("its history is impossible")
        given: Given = 0
        if history and history[-1][0] == layout.world_size:
            given = history[-1][1]
            history = history[:-1]
        deal = Deal.replayed(lanes, layout.world_size, turn, history)
        return Place(turn, history, deal, given[layout.rank] if isinstance(given, list) else given)

    def state(self, given: Given) -> State:
        last = [[self.deal.world_size, given]] if given else []
        return {"turn": self.turn, "history": [*self.earlier, *last]}

    def steps_left(self, batching: Batching, given: int) -> int | float:
        """Those that a `take` after the batch still allows."""
        if batching.most is None:
            return math.inf
        deal = self.deal
        items = deal.turn * deal.lanes - len(deal.owed) + given * deal.world_size
        return max(0, batching.most + items // -(deal.world_size * batching.size))


def _is_sound(entry: Any) -> bool:
    world_size, given = entry
    if not is_count(world_size) or not 0 < world_size <= MOST_RANKS:
        return False
    return len(given) == world_size and all(map(is_count, given)) if isinstance(given, list) else is_count(given)


class LanesSource(Source):
    """Its items are those of the program's `front`, from this rank's lanes in turn."""

    def __init__(self, front: Program, batching: Batching) -> None:
        assert front.lanes
        self.lanes = front.lanes
        self.batching = batching
        self.items_in_step = batching.size
        self.endless = front.endless[-1] and batching.most is None
        self.limits = front.source.limits
        self._data = front.source
        self._warned = False
        # Items that a neighbour handed out are passed over by counting.
        self.settings = xxh3_64_hexdigest(front.describe_settings().encode())

    def describe_data(self) -> str:
        return self._data.describe_data()

    def describe_order(self, shuffling: Shuffling) -> list[str]:
        return [f"{self.lanes} lanes", *(["same_shards"] if shuffling.same_shards else [])]

    def explain(self, failure: Failure) -> str:
        return self._data.explain(failure)

    def warn_of_accumulation(self, world_size: int, accumulation: int) -> None:
        """Only a trainer knows the `accumulation`; without one it is taken to be 1."""
        items = world_size * self.batching.size
        if items * accumulation % self.lanes and not self._warned:
            self._warned = True
            log.warning(
                "lanes=%d does not divide the %d items that %d ranks take at a step. The global batches are the same "
                "at other world sizes only if you accumulate gradients over a multiple of %d steps",
                self.lanes,
                items,
                world_size,
                self.lanes // math.gcd(self.lanes, items),
            )

    def start(self) -> Opener:
        return _Opener(self)

    def node(self, setting: SourceSetting, state: State | None, front: Chain) -> Node:
        raise NotImplementedError


class _Opener:
    """Keeps the front's chain, which all lanes share, from epoch to epoch."""

    def __init__(self, source: LanesSource) -> None:
        self._source = source
        self._front: Chain | None = None

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        assert setting.program.front
        self._front = self._front or Chain(setting.program.front, setting.resources)
        return self._source.node(setting, state, self._front)


class LanesNode(SourceNode):
    """Any lane's node can make any lane's items again, so all addresses are left to one that is idle."""

    def __init__(self, source: LanesSource, setting: SourceSetting, state: State | None, front: Chain) -> None:
        self.source = source
        self.setting = setting
        self.resources = setting.resources
        self.uneven = setting.program.options.uneven
        self.rank = setting.seat.layout.rank
        self.place = Place.read(state, source.lanes, setting.seat.layout)
        self.deal = self.place.deal
        self.given = self.place.given
        self._front = front
        self._warned = False

    def open_lane(self, lane: int, states: States | None, padding: bool = False) -> Node:
        seat = Seat(Layout(lane, self.source.lanes), lane, padding=padding)
        return self._front.open(self.setting.epoch, states, seat)

    def open_idle(self) -> Node:
        raise NotImplementedError

    @cached
    def _idle(self) -> Node:
        return self.open_idle()

    def require_same_settings(self, state: State | None, between_turns: bool) -> None:
        """`between_turns` says that all lanes go on from the same turn, with nothing to pass over."""
        if state is not None and state["settings"] != self.source.settings and not between_turns:
            raise StateError(
                "a mix's weights or sources, or a size before the last batch, have changed since the state was saved. "
                "With lanes that takes a state from the end of a global batch, and where each rank has its own, the "
                "list from loader.gather_states()"
            )

    def ending_at(self, end: int) -> Ending:
        """The rest of this rank's batches, where the epoch has the items with a number below `end`."""
        size, drop_last, _ = self.source.batching
        found = ending(self.deal, self.rank, self.given, end, size, drop_last, self.uneven)
        steps = self.place.steps_left(self.source.batching, self.given)
        return found if steps == math.inf else found.cut_to(int(steps))

    def warn_of_owed_items(self) -> None:
        if len(self.deal.owed) and not self._warned:
            self._warned = True
            self.resources.warn_once(
                "the state was saved in the middle of a global batch, at another world size. No item is lost or "
                "repeated, but the global batches are no longer those of an unbroken run; save after a whole one"
            )

    def warn_of_forced_end(self) -> None:
        self.resources.warn_once(
            "the epoch's last global batch has too few items for %d ranks to take equal steps, so %s than at other "
            "world sizes; drop_last=True or steps_per_epoch avoids that",
            self.deal.world_size,
            "more of them are left out" if self.uneven == "drop" else "it has more padding",
        )

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        return self._idle.derive(addresses, trial)

    def knows(self, address: Address) -> bool:
        return self._idle.knows(unwrapped(address))

    def stand_in(self, address: Address, attempt: int) -> Address:
        return self._idle.stand_in(address, attempt)

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        return self._idle.locate(list(map(unwrapped, addresses)))
