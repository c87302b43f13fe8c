"""A running pipeline is a chain of nodes, each pulling chunks from the one before. This is their contract."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardflow.batches.chunk import Address, Chunk
from shardflow.errors import StateError
from shardflow.graph.memory import Allowance
from shardflow.graph.snapshots import LazyState, Snapshot

Count = int | float | None  # math.inf if endless, None if it depends on the data


class Located(NamedTuple):
    """A sample, and where it is from."""

    key: str
    url: str | None  # of its shard; None for a dataset's
    source: str | None  # its name in a mix, or "outer/inner" in nested ones


class LaneEnds(NamedTuple):
    """What a rank knows of the number of turns in an epoch, from its own lanes."""

    turns: int  # at least
    final: bool


class Lost(StateError):
    """An address no longer gives an item."""

    @staticmethod
    def because(cause: str) -> "Lost":
        return Lost(f"an item in the state cannot be made again ({cause}); the stages before it must be deterministic")


class Node:
    """One link of a chain, for one epoch. By default it gives the upstream's items, so those derive them.

    Making a node does no I/O, and raises ValueError if its saved state is not sound. After an exception the chain is
    closed, so a node need not survive one.
    """

    upstream: "Node"

    def pull(self, allowance: Allowance) -> Chunk | None:
        """The next items, within the allowance as far as their sizes are known, and never none.

        None at the end, and from then on.
        """
        raise NotImplementedError

    def save(self) -> LazyState:
        """This node's own state after the chunks pulled so far. It is asked for at each chunk, so keep it cheap."""
        raise NotImplementedError

    def snapshot(self) -> Snapshot:
        """What the chain up to here needs to go on."""
        return Snapshot(self.upstream.snapshot(), self.save())

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        """Make this node's outputs again, or raise Lost. Only a `trial`, whose items are new, must pass filters."""
        return self.upstream.derive(addresses, trial)

    def knows(self, address: Address) -> bool:
        """Whether an address from a saved state has the form of this node's outputs."""
        return self.upstream.knows(address)

    def stand_in(self, address: Address, attempt: int) -> Address:
        """Another output to try in the place of one that failed."""
        return self.upstream.stand_in(address, attempt)

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        """The samples in each of these outputs, from the indexes alone where there are any."""
        return self.upstream.locate(addresses)

    def prepare(self) -> None:
        """Start the first reads, and do not wait. For one that is about to pull from many chains in turn."""
        self.upstream.prepare()

    def lane_ends(self) -> LaneEnds | None:
        """Only where the ranks must agree on the end of their lanes."""
        return self.upstream.lane_ends()

    def left(self) -> Count:
        """How many outputs are still to come. By default that depends on the data."""
        return math.inf if self.upstream.left() == math.inf else None

    def skip(self, count: int) -> None:
        """Pass over outputs by arithmetic alone. Only before the first pull, and only where the count is fixed."""
        self.upstream.skip(count)

    def limit(self, count: int) -> None:
        """No more than `count` outputs will be pulled, so no more need be read. Under the same conditions."""
        self.upstream.limit(count)

    def close(self) -> None:
        self.upstream.close()


class SourceNode(Node):
    """The first link of a chain. It needs its own `derive`, `knows`, `stand_in`, `locate` and `left`."""

    def prepare(self) -> None:
        pass

    def lane_ends(self) -> LaneEnds | None:
        return None

    def snapshot(self) -> Snapshot:
        return Snapshot(None, self.save())

    def close(self) -> None:
        pass
