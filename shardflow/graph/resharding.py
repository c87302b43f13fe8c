"""What a step or source is given to turn the states of all ranks into one rank's state at another world size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardflow.batches.chunk import Address
from shardflow.graph.states import State, States, read_count, read_list
from shardflow.plan.split import Layout, bounds


@dataclass(frozen=True)
class Remainder:
    """What one earlier rank had left of one epoch of a node. A rank that lags in a `repeat` has several."""

    layout: Layout
    epoch: int
    states: States | None  # up to and including this node's; None if it had not begun that epoch
    waiting: Sequence[Address] = ()  # this node's outputs that were only waiting to be handed out

    @property
    def own(self) -> State | None:
        return None if self.states is None else self.states[-1]

    def upstream(self, waiting: Sequence[Address] = ()) -> "Remainder":
        """The same for the node before."""
        return replace(self, states=None if self.states is None else self.states[:-1], waiting=waiting)


@dataclass(frozen=True)
class Resharding:
    """All that is left of one node's outputs, to be dealt to a new layout. It passes from the last step upstream."""

    remainders: list[Remainder]
    layout: Layout  # the new rank
    epoch: int  # at which it opens the node; earlier epochs' remainders are served within that one
    finished: bool = False  # some rank had used up all of that epoch, and so has no remainder
    waiting: Sequence[Address] = ()  # this node's outputs that the new rank was dealt by the nodes after it
    even: bool = False  # the ranks must be left with equal counts, which dealing what they held did not give

    def largest(self, counter: str) -> int:
        """The furthest that any rank had got with a counter."""
        return max(read_count(remainder.own, counter) for remainder in self.remainders)

    def dealt(self, name: str) -> list[Any]:
        """The new rank's share of a list that each rank had."""
        entries = [entry for remainder in self.remainders for entry in read_list(remainder.own, name)]
        return entries[slice(*bounds(len(entries), *self.layout))]

    def upstream(self) -> "Resharding":
        """The same for the node before."""
        return replace(self, remainders=[remainder.upstream() for remainder in self.remainders], waiting=())
