"""A rank's place in the epochs of a source whose size is known, and the two forms in which it is saved.

Where ranks move in step, the state is a history of (world size, samples consumed), the same on every rank.
Otherwise it is the rank's own remaining ranges. Ranges are of addresses: epoch, then lanes, then position.
"""

from shardflow.plan import hashing, split
from shardflow.plan.order import epoch_size
from shardflow.plan.split import Layout, Ranges
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import Dataset, Shards
from shardflow.runtime.runner import Runner
from shardflow.stages.addresses import EPOCH_SHIFT, STAND_IN, Address, Addresses
from shardflow.stages.flow import ROUNDS
from shardflow.stages.node import Count, Node, State

_POSITION_BITS = 44


def tape(epoch: int, lanes: int) -> int:
    """The address of position 0 in an epoch whose order was planned for `lanes` ranks."""
    return epoch << EPOCH_SHIFT | lanes << _POSITION_BITS


def locate(address: int) -> tuple[int, int, int]:
    """The epoch, lanes and position."""
    epoch, rest = divmod(address, 1 << EPOCH_SHIFT)
    return epoch, *divmod(rest, 1 << _POSITION_BITS)


def total_of(program: Program) -> int:
    if isinstance(program.source, Dataset):
        return program.source.size
    assert isinstance(program.source, Shards)
    return program.source.shards.table.total


def _whole_epoch(program: Program, epoch: int, lanes: int) -> Ranges:
    return [(tape(epoch, lanes), tape(epoch, lanes) + epoch_size(total_of(program), lanes, program.shuffling.head))]


def _own_lane(program: Program, epoch: int, layout: Layout) -> Ranges:
    ranges, (rank, world_size) = _whole_epoch(program, epoch, layout.world_size), layout
    if program.name or not program.counted[-1]:  # nothing is padded, so the ranks take turns with the odd samples
        rank = (rank - epoch * split.length(ranges)) % world_size
    return split.share(ranges, rank, world_size)


def merge(program: Program, states: list[State | None], layout: Layout) -> State:
    """Join what all ranks of an earlier layout had left, up to the latest epoch among them, and take a share."""
    last = max(state["epoch"] for state in states if state)
    ranges: Ranges = []
    for rank, state in enumerate(states):
        if state:
            ranges += map(tuple, state["ranges"])
            for epoch in range(state["epoch"] + 1, last + 1) if last - state["epoch"] < ROUNDS // 2 else ():
                ranges += _own_lane(program, epoch, Layout(rank, len(states)))
    return {"epoch": last, "ranges": split.share(sorted(ranges), *layout)}


def mix_progress(program: Program, nodes: list[State] | None, layout: Layout | None) -> dict[str, float]:
    """Each source's share of a mix's items, and how many epochs of it have been read."""
    sources = nodes[0]["sources"] if nodes and program.children else {}
    given = max(1, sum(source["given"] for source in sources.values()))
    values: dict[str, float] = {}
    for name, child in program.children.items():
        source = sources.get(name) or {"given": 0, "nodes": [{}]}
        epochs = max(node.get("round", 0) for node in source["nodes"])
        if layout and "ranges" in source["nodes"][0]:
            lane = -(-total_of(child) // layout.world_size)
            epochs += max(0.0, 1 - (split.length(source["nodes"][0]["ranges"]) + len(source["held"])) / max(1, lane))
        values |= {f"mix/{name}/share": source["given"] / given, f"mix/{name}/epochs": float(epochs)}
    return values


class Lane(Node):
    """The arithmetic of a source. Subclasses turn its addresses into items."""

    def __init__(self, program: Program, runner: Runner, epoch: int, state: State | None) -> None:
        self._program, self._runner, self._layout, self.epoch = program, runner, runner.layout, epoch
        self._history: list[list[int]] = []
        self._consumed = 0
        self._padded = False  # the last of `ranges` is a repeat
        if program.shared:
            self.ranges = self._from_history(state["history"] if state else [])
        else:
            self.ranges = [(a, b) for a, b in state["ranges"]] if state else _own_lane(program, epoch, self._layout)
        self._allowed = self._left = split.length(self.ranges)

    def _from_history(self, history: list[list[int]]) -> Ranges:
        rank, world_size = self._layout
        if history and history[-1][0] == world_size:
            history, self._consumed = history[:-1], history[-1][1]
        self._history = history
        rest = split.remaining(
            _whole_epoch(self._program, self.epoch, history[0][0] if history else world_size), history
        )
        total, lane = split.length(rest), split.share(rest, rank, world_size)
        if self._program.options.uneven == "drop":
            lane = split.section(lane, 0, total // world_size)
        elif self._program.options.uneven != "keep" and split.length(lane) * world_size < total:
            self._padded = True
            lane += split.section(lane, 0, 1) or split.section(rest, rank % total, rank % total + 1)
        return split.section(lane, self._consumed)

    def state(self) -> list[State]:
        if self._program.shared:
            return [{"history": self._history + [[self._layout.world_size, self._consumed]] * bool(self._consumed)}]
        return [{"epoch": self.epoch, "ranges": self.ranges}]

    def left(self) -> Count:
        return self._left

    def skip(self, count: int) -> None:
        count = min(count, self._left)
        self.ranges = split.section(self.ranges, count)
        self._consumed, self._left, self._allowed = self._consumed + count, self._left - count, self._allowed - count

    def limit(self, count: int) -> None:
        self._allowed = min(self._allowed, count)

    def advance(self, most: int) -> Addresses:
        """Consume the next addresses, all from one range."""
        if self._allowed <= 0:
            return []
        start, stop = self.ranges[0]
        addresses = range(start, min(stop, start + min(most, self._allowed)))
        self.skip(len(addresses))
        if self._padded and not self._left:
            return [*addresses[:-1], [STAND_IN, addresses[-1]]]
        return list(addresses) if self._runner.snapshots else addresses  # a state is JSON

    def size_of(self, address: int) -> int:
        return epoch_size(total_of(self._program), locate(address)[1], self._program.shuffling.head)

    def stand_in(self, address: Address, attempt: int) -> Address:
        draw = hashing.key("stand-in", self._program.options.seed, address, attempt)
        return address - locate(address)[2] + draw % self.size_of(address)

    def close(self) -> None:
        pass
