"""The contract of a stage that holds items or changes their number."""

import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shardflow.fields.base import Empty
from shardflow.graph.memory import Ledger
from shardflow.graph.node import Node
from shardflow.graph.resharding import Resharding
from shardflow.graph.states import State, States

OpenUpstream = Callable[[int, States | None], Node]  # takes an epoch


class Form(enum.IntEnum):
    """What a stream's items are. A mix has the highest form of its sources."""

    SAMPLES = 0  # each comes from one sample, whose key is known
    UNGROUPED = 1  # taken out of batches or rows, so only their own `__key__` says which sample they are
    ROWS = 2  # each is made of several samples
    BATCHES = 3


@dataclass(frozen=True)
class Setting:
    """What a node knows of the chain that it is part of."""

    epoch: int
    key: int  # a hash of the seed, epoch, rank and stage, from which it draws
    common_key: int  # the same without the rank
    counted: bool  # `skip` and `limit` may be used upstream
    endless: bool  # the upstream never ends
    worker: tuple[int, int]  # which of how many DataLoader workers, where the stream has been split among them
    readers: int  # the ranks and DataLoader workers that divide the data
    period: int  # the epochs after which the lengths of this rank's shares repeat
    periodic_from: int  # the upstream's first epoch for which that holds; earlier ones are from before the data grew
    sources: int  # more than 1 after a mix
    held_back: int  # the items that all of the program's buffers may hold
    ledger: Ledger
    pull_bytes: int  # how much it may pull beyond what it needs
    counts: Counter[str]  # for `stats()`
    padding: bool  # the items have been read before, so their failures have been counted
    empty: Empty  # makes the memory of batches


class Step:
    """The frozen description of such a stage. It runs in the loader's own thread, as a `Node` with a state."""

    counted = False  # its output count follows from its input count, and its node has `left` and `skip`
    remakes = True  # it makes, drops or reorders items, so a `shuffle(n)` after it is a buffer and not the plan's

    @property
    def capacity(self) -> int:
        """How many items the user has asked it to hold."""
        return 1

    @property
    def rounds(self) -> int:
        """The epochs of its upstream that are set aside for each of its own."""
        return 1

    def read_round(self, state: State | None) -> int:
        """Which of those a state of its node is in."""
        return 0

    def signature(self) -> str:
        """What must be the same for a state to load."""
        raise NotImplementedError

    def describe_settings(self) -> str:
        """Whatever else decides its outputs. That may change at a restart, unless items are found again by counting."""
        return ""

    def form_after(self, form: Form) -> Form:
        """What its outputs are, given what its inputs are. `split` refuses items of several samples."""
        return form

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        """Its node, fresh or going on from what that node's `save` gave."""
        raise NotImplementedError

    def reshard(self, resharding: Resharding) -> tuple[State, Resharding]:
        """Its state on the new rank, and what is left to deal upstream."""
        raise NotImplementedError

    def build(self, open_upstream: OpenUpstream, states: States | None, setting: Setting) -> Node:
        """The chain up to its node. Only a step that opens its upstream more than once overrides this."""
        if states is None:
            return self.open(open_upstream(setting.epoch, None), None, setting)
        return self.open(open_upstream(setting.epoch, states[:-1]), states[-1], setting)
