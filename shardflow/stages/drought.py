"""Telling an endless stream that will never give an item from one whose items are rare."""

import logging
from collections.abc import Sequence

from shardflow.batches.chunk import Address
from shardflow.errors import ShardflowError
from shardflow.graph.addresses import source_and_epoch
from shardflow.graph.step import Setting

log = logging.getLogger("shardflow")

FRUITLESS = 256  # items that may always vanish in a row
_FRUITLESS_IN_A_MIX = 2**17  # the same while some source has not been drawn, since it may be a light one
_EPOCHS_FOR_EACH_READER = 20
_BUFFER_TURNS = 20


class NothingPasses(ShardflowError):
    """An endless stream would never give an item."""


def patience(setting: Setting) -> int:
    """The empty epochs after which a reader has seen all of the data.

    One of n readers gets any given sample in one epoch of n, so it misses it for this long once in 500 million times.
    """
    return 1 if setting.readers == 1 else _EPOCHS_FOR_EACH_READER * setting.readers


def warn_of_empty_epoch(cause: str) -> None:
    log.warning(
        "this rank's share of a whole epoch gave nothing (%s), so it reads on into the next; "
        "if the wanted samples are rare, write them to shards of their own",
        cause,
    )


class Drought:
    """Stops an endless stream once one node has dropped everything for `patience` epochs of every source."""

    def __init__(self, name: str, setting: Setting) -> None:
        self._name = name
        self._setting = setting
        self._dropped = 0
        self._epochs: dict[tuple[str, ...], set[int]] = {}
        self._warned = False

    def end(self) -> None:
        """An item has passed."""
        if self._dropped:
            self._dropped = 0
            self._epochs.clear()

    def dropped(self, addresses: Sequence[Address]) -> None:
        if not self._setting.endless:
            return
        self._dropped += len(addresses)
        for source, epoch in map(source_and_epoch, addresses):
            self._epochs.setdefault(source, set()).add(epoch)
        # A buffer mixes epochs, so those of the dropped items say nothing until it has turned over many times.
        if self._dropped < FRUITLESS + _BUFFER_TURNS * self._setting.held_back:
            return
        whole_epochs = min(map(len, self._epochs.values())) - 2  # the first and the last are only parts
        seen_all = len(self._epochs) == self._setting.sources or self._dropped >= _FRUITLESS_IN_A_MIX
        if seen_all and whole_epochs >= patience(self._setting):
            raise NothingPasses(f"a whole pass over the data gave nothing: {self._name} dropped every item")
        if whole_epochs >= 1 and not self._warned:
            self._warned = True
            warn_of_empty_epoch(f"{self._name} dropped every item")
