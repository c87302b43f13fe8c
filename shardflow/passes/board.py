"""Boards on which each rank posts one value, in torch.distributed's Store.

Never a collective: those must be entered by every process in the same order, and a loader may exist on only some.
Keys are by data rank, so tensor-parallel peers simply write the same facts twice.
"""

import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from shardflow.errors import ShardflowError
from shardflow.graph.recipe import group_layout
from shardflow.limits import KiB
from shardflow.plan.split import Layout

_TICKETS = "shardflow/tickets"
_KEPT_BOARDS = 2
# Peers share keys, and nobody knows of one that has yet to arrive. So each rank leaves this much in the store for them,
# which is the boards of about a thousand passes.
_KEPT_FOR_PEERS = 128 * KiB


class RankError(ShardflowError):
    """Another rank is at fault."""


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


@dataclass
class _Topic:
    """Ranks use a topic's boards in the same order, so counting them names each without a word between ranks."""

    number: int = 0
    users: list[object] = field(default_factory=list)  # the loaders that have a board of that number
    done_keys: dict[str, int] = field(default_factory=dict)  # oldest first, with the bytes of key and value


class _Member:
    """This process in one process group.

    torchrun keeps its store when it restarts the workers, and the nodes share no count of the restarts. So each
    process draws a ticket and signs its values with it. It also notes the latest ticket under its rank: whoever takes
    that rank after a restart then ignores the values signed with that ticket or an earlier one.
    """

    def __init__(self) -> None:
        store = _store()
        self._note = f"shardflow/seen/{dist.get_rank()}"
        self.stale_up_to = int(store.get(self._note)) if store.check([self._note]) else 0
        self.ticket: int = store.add(_TICKETS, 1)
        store.set(self._note, str(self.ticket))
        self.topics: dict[tuple[str, Layout], _Topic] = defaultdict(_Topic)
        self.met_all = False

    def note_tickets(self) -> None:
        store = _store()
        store.set(self._note, str(store.add(_TICKETS, 0)))


_members: "weakref.WeakKeyDictionary[Any, _Member]" = weakref.WeakKeyDictionary()


def _member() -> _Member:
    group = dist.group.WORLD
    if group not in _members:
        _members[group] = _Member()
    return _members[group]


def join_group(layout: Layout, after_first_step: bool) -> None:
    """Draw a ticket at the first batch and note the others' at the second, in case this job dies before any board."""
    if layout.world_size > 1 and group_layout():
        with contextlib.suppress(RuntimeError):  # a loader that needs no store must not fail for want of one
            member = _member()
            if after_first_step and not member.met_all:
                member.met_all = True
                member.note_tickets()


class Board:
    """One key for each rank."""

    def __init__(self, topic: str, layout: Layout, timeout: float, user: object = None, epoch: int = 0) -> None:
        """`user` and `epoch` tell apart boards that get the same number because the first was not yet claimed."""
        self._member = _member()
        self._store = _store()
        self._layout = layout
        self._timeout = timeout
        self._topic = self._member.topics[topic, layout]
        self._number = self._topic.number
        if user not in self._topic.users:
            self._topic.users.append(user)
        name = f"{self._number}.{self._topic.users.index(user)}.{epoch}"
        self._prefix = f"shardflow/{topic}/{layout.world_size}/{name}/"
        self._claimed = False
        self.values: dict[int, str] = {}

    def claim(self) -> None:
        """Until this is called, its user's next board on this topic is this one again."""
        self._claimed = True
        if self._topic.number == self._number:
            self._topic.number += 1
            self._topic.users = []

    def close(self) -> None:
        """Its key may go once all ranks have met on a later board."""
        if self._claimed:
            self._claimed = False
            key = self._prefix + str(self._layout.rank)
            self._topic.done_keys[key] = len(key) + len(self.values.get(self._layout.rank, ""))

    def post(self, value: str) -> None:
        self.values[self._layout.rank] = value
        self._store.set(self._prefix + str(self._layout.rank), f"{self._member.ticket} {value}")

    def _read(self, ranks: list[int]) -> None:
        there = [rank for rank in ranks if rank in self.values or self._store.check([self._prefix + str(rank)])]
        texts = self._store.multi_get([self._prefix + str(rank) for rank in there]) if there else []
        for rank, text in zip(there, texts):
            ticket, _, value = text.decode().partition(" ")
            if int(ticket) > self._member.stale_up_to:
                self.values[rank] = value

    def wait(self, awaited: Callable[[], list[int]], what: str) -> None:
        """Poll the ranks that `awaited` names until it names none."""
        started = time.monotonic()
        pause = 0.0
        while ranks := awaited():
            if time.monotonic() - started > self._timeout:
                states = [f"rank {r}" + ("" if r in self.values else " (never arrived)") for r in ranks[:20]]
                raise RankError(
                    f"rank {self._layout.rank} waited {self._timeout:g} s {what}, with no word from "
                    f"{', '.join(states)}. It may have died or left the loop; if it is only slow, raise rank_timeout="
                )
            time.sleep(pause)
            pause = min(0.02, 2 * pause + 0.0002)
            try:
                self._read(ranks)
            except RuntimeError as error:
                raise RankError(
                    f"the store went away while rank {self._layout.rank} waited for rank "
                    f"{', '.join(map(str, ranks[:20]))}; its host, usually rank 0, has ended "
                    f"({str(error).splitlines()[0]})"
                ) from None

    def finish(self, what: str) -> None:
        """Wait until every rank has posted, and close."""
        self.claim()
        self.wait(lambda: [rank for rank in range(self._layout.world_size) if rank not in self.values], what)
        self.close()
        with contextlib.suppress(RuntimeError):  # the store's host may be done, and gone
            self._member.note_tickets()
            self._delete_old_keys()

    def _delete_old_keys(self) -> None:
        done = self._topic.done_keys
        may_have_peers = dist.get_world_size() > self._layout.world_size
        kept_bytes = _KEPT_FOR_PEERS if may_have_peers else 0
        while len(done) > _KEPT_BOARDS and sum(done.values()) > kept_bytes:
            oldest = next(iter(done))
            del done[oldest]
            self._store.delete_key(oldest)
