"""Ranks whose counts depend on the data agree on where a pass ends, through torch.distributed's Store.

Never through a collective: those must be entered by every process in the same order, and a loader may exist on
only some. Keys are by data rank, so tensor-parallel peers simply write the same facts twice.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardflow.errors import ShardflowError
from shardflow.plan.split import Layout

# Ranks run a pipeline's passes in the same order, so counting them names each pass without a word between ranks.
_sequence: Counter[tuple[str, int]] = Counter()
_old_keys: dict[tuple[str, int], list[str]] = defaultdict(list)
_DRY, _FAILED = ".", "!"


class RankError(ShardflowError):
    """Another rank is at fault."""


def find_store(purpose: str) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ShardflowError(f"{purpose} needs torch.distributed.init_process_group to have been called")
    return dist.distributed_c10d._get_default_store()


class _Board:
    """One key for each rank."""

    def __init__(self, store: Any, topic: str, layout: Layout, timeout: float, start: str = "") -> None:
        """`start` tells apart boards that get the same number because the first was never claimed."""
        self._store, self._layout, self._timeout = store, layout, timeout
        self._counter = f"{topic}/{layout.world_size}", layout.rank
        self._number = _sequence[self._counter]
        # torchrun keeps its store when it restarts the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"shardflow/{attempt}/{self._counter[0]}/{self._number}/{start}/"
        self.values: dict[int, str] = {}

    def claim(self) -> None:
        """Until this is called, the next board on this topic is this one again."""
        if _sequence[self._counter] == self._number:
            _sequence[self._counter] += 1
            _old_keys[self._counter].append(self._prefix + str(self._layout.rank))

    def post(self, value: str) -> None:
        self.values[self._layout.rank] = value
        self._store.set(self._prefix + str(self._layout.rank), value)

    def wait(self, awaited: Callable[[], list[int]], what: str) -> None:
        """Poll the ranks that `awaited` names until it names none."""
        started, pause = time.monotonic(), 0.0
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
                there = [rank for rank in ranks if rank in self.values or self._store.check([self._prefix + str(rank)])]
                values = self._store.multi_get([self._prefix + str(rank) for rank in there]) if there else []
            except RuntimeError as error:
                raise RankError(
                    f"the store went away while rank {self._layout.rank} waited for rank "
                    f"{', '.join(map(str, ranks[:20]))}; its host, usually rank 0, has ended "
                    f"({str(error).splitlines()[0]})"
                ) from None
            self.values |= {rank: value.decode() for rank, value in zip(there, values)}

    def wait_for_all(self, what: str) -> None:
        self.wait(lambda: [rank for rank in range(self._layout.world_size) if rank not in self.values], what)
        # All have reached this board, so none needs the older ones. One more is kept for peers that lag.
        old = _old_keys[self._counter]
        while len(old) > 2:
            self._store.delete_key(old.pop(0))


class Agreement(_Board):
    """Each rank posts how many batches it has at least, and marks the number once it is final."""

    _sure = 0  # the answer is yes for every step below this

    def _known(self, rank: int) -> tuple[int, bool]:
        value = self.values.get(rank, "0")
        if value == _FAILED:
            raise RankError(f"the loader of rank {rank} failed; its own error says why")
        return int(value.removesuffix(_DRY)), value.endswith(_DRY)

    def have(self, count: int, dry: bool = False) -> None:
        if dry or count > self._known(self._layout.rank)[0]:
            self.post(f"{count}{_DRY * dry}")

    def fail(self) -> None:
        self.post(_FAILED)

    def decide(self, step: int, everyone: bool) -> bool:
        """Whether every rank has a batch number `step`, or without `everyone`, whether any rank has."""
        if step < self._sure:
            return True

        def awaited() -> list[int]:
            known = [self._known(rank) for rank in range(self._layout.world_size)]
            self._sure = (min if everyone else max)(count for count, _ in known)
            if step < self._sure or (everyone and any(dry and count <= step for count, dry in known)):
                return []
            return [rank for rank, (count, dry) in enumerate(known) if count <= step and not dry]

        self.wait(awaited, f"to agree on step {step}")
        return step < self._sure


def gather(topic: str, layout: Layout, value: str, timeout: float) -> list[str]:
    board = _Board(find_store("gathering states"), f"{topic}/states", layout, timeout)
    board.claim()
    board.post(value)
    board.wait_for_all("to gather the states")
    return [board.values[rank] for rank in range(layout.world_size)]
