"""From the states of all ranks, whose lanes have states of their own, to that of one rank at any world size."""

from collections import defaultdict

from shardflow.errors import StateError
from shardflow.graph.resharding import Resharding
from shardflow.graph.states import State, read_count, read_list
from shardflow.lanes.base import LanesSource, Place
from shardflow.plan.dealing import Given, own_lanes
from shardflow.plan.split import Layout


def joined_state(source: LanesSource, resharding: Resharding, uneven: str) -> State:
    state = _joined_place(source, resharding, uneven)
    saved = [remainder.own for remainder in resharding.remainders if remainder.own]
    if len({own["settings"] for own in saved}) > 1:
        raise StateError("the states come from runs with different weights or sizes")
    state["settings"] = saved[0]["settings"] if saved else source.settings
    if ends := [own["end"] for own in saved if "end" in own]:
        state["end"] = ends[0]
    place = Place.read(state, source.lanes, resharding.layout)
    first_open = int(place.deal.owed.min(initial=place.deal.turn * source.lanes)) // source.lanes
    copies = _copies(source.lanes, resharding, first_open)
    state["lanes"] = []
    for lane, turn in place.deal.first_turns(resharding.layout.rank, place.given).items():
        # Neighbours that share a lane each have a copy, just past the last item that they took from it.
        usable = [copy for copy in copies[lane] if read_count(copy, "turn") <= turn]
        state["lanes"].append(max(usable, key=lambda copy: copy["turn"]))
    return state


def _joined_place(source: LanesSource, resharding: Resharding, uneven: str) -> State:
    places = {each.layout.rank: Place.read(each.own, source.lanes, each.layout) for each in resharding.remainders}
    first, *others = places.values()
    world_size = first.deal.world_size
    if any(other[:2] != first[:2] for other in others):
        raise StateError("the states come from different runs")
    # A rank that has finished saves no lanes. That is enough only if it had none in common with another.
    if resharding.finished and (uneven != "keep" or source.lanes % world_size or len(first.deal.owed)):
        raise StateError(
            "some ranks had finished the epoch when the states were saved, and others had not. Their lanes cannot be "
            'dealt anew; resume at the same world size with uneven="keep", or save all ranks at the same step'
        )
    most = max(place.given for place in places.values())
    each = [places[rank].given if rank in places else most for rank in range(world_size)]
    given: Given = most if min(each) == most else each
    turn, owed = first.deal.after(given)
    return first.state(given) if len(owed) else {"turn": turn, "history": []}


def _copies(lanes: int, resharding: Resharding, turn_at_end: int) -> dict[int, list[State]]:
    copies = defaultdict(list)
    world_size = resharding.remainders[0].layout.world_size
    by_rank = {remainder.layout.rank: remainder.own for remainder in resharding.remainders}
    for rank in range(world_size):
        for copy in read_list(by_rank.get(rank), "lanes"):
            copies[copy["lane"]].append(copy)
        if by_rank.get(rank) is None:
            length = None if rank in by_rank else 0  # it had not begun, or had finished
            turn = 0 if rank in by_rank else turn_at_end
            for lane in own_lanes(lanes, Layout(rank, world_size)):
                copies[lane].append(
                    {"lane": lane, "turn": turn, "length": length, "lap": None, "nodes": None, "held": []}
                )
    return copies
