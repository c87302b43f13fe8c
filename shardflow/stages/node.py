"""A running pipeline is a chain of nodes, each pulling chunks from the one before. This is their contract."""

import math
from collections import Counter
from typing import Any, NamedTuple

from shardflow.errors import ShardflowError, StateError
from shardflow.stages.addresses import Address, source_and_epoch
from shardflow.stages.chunk import Chunk, Item

# A node's own part of a state. The list under "held" is dealt anew at another world size; all else is a counter.
State = dict[str, Any]
Count = int | float | None  # math.inf if endless, None if it depends on the data

CHUNK = 256  # the most items in a chunk, unless a batch asks for more
FRUITLESS = 256  # items that may vanish in a row before an endless stream is given up


class Lost(StateError):
    """An address no longer gives an item."""

    @staticmethod
    def because(cause: str) -> "Lost":
        return Lost(f"an item in the state cannot be made again ({cause}); the stages before it must be deterministic")


class Node:
    """Opening a node does no I/O. By default each method is the upstream's."""

    upstream: "Node"

    def pull(self, most: int) -> Chunk | None:
        """The next items, about `most` at most and never none. None at the end, and from then on."""
        raise NotImplementedError

    def state(self) -> list[State]:
        """What is needed to go on after the chunks pulled so far: one entry for each stateful node, source first."""
        return self.upstream.state()

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        """Make this node's outputs again, or raise Lost. Only a `trial`, whose items are new, must pass filters."""
        return self.upstream.derive(addresses, trial)

    def stand_in(self, address: Address, attempt: int) -> Address:
        """Another output to try in the place of one that failed."""
        return self.upstream.stand_in(address, attempt)

    def left(self) -> Count:
        return self.upstream.left()

    def skip(self, count: int) -> None:
        """Pass over outputs by arithmetic alone. Only before the first pull, and only where the count is fixed."""
        self.upstream.skip(count)

    def limit(self, count: int) -> None:
        """No more than `count` outputs will be pulled, so no more need be read. Under the same conditions."""
        self.upstream.limit(count)

    def close(self) -> None:
        self.upstream.close()


class Setting(NamedTuple):
    """What a node knows of the pass that it is part of."""

    key: int  # a hash of the seed, epoch, rank and stage
    counted: bool  # `skip` and `limit` may be used upstream
    worker: tuple[int, int]  # which of how many DataLoader workers, where the stream has been split among them
    counts: Counter[str]


class Step:
    """The description of a node that holds items or changes their number."""

    counted = False  # its output count follows from its input count

    def signature(self) -> str:
        """What must be the same for a state to load."""
        return repr(self)

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        raise NotImplementedError


class Reshaping(Node):
    """A node whose output count depends on the data."""

    def left(self) -> Count:
        return math.inf if self.upstream.left() == math.inf else None


def restore(upstream: Node, addresses: list[Address]) -> list[Item]:
    return upstream.derive(addresses).split() if addresses else []


class Watch:
    """Stops an endless stream once a node has dropped a whole epoch of every source."""

    def __init__(self, upstream: Node, name: str) -> None:
        self._upstream, self._name = upstream, name
        self.passed()

    def passed(self) -> None:
        self._dropped = 0
        self._epochs: dict[tuple[str, ...], tuple[int, int]] = {}

    def dropped(self, addresses: list[Address]) -> None:
        if self._upstream.left() != math.inf:
            return
        self._dropped += len(addresses)
        for source, epoch in map(source_and_epoch, addresses):
            self._epochs[source] = self._epochs.get(source, (epoch,))[0], epoch
        if self._dropped >= FRUITLESS and all(last >= first + 2 for first, last in self._epochs.values()):
            raise ShardflowError(f"a whole pass over the data gave nothing: {self._name} dropped every item")
