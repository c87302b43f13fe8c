"""The unbroken run of one layout, which other runs must equal. It is made only as far as it is needed."""

import itertools
import math

from tests.model.data import read
from tests.model.drivers import length_of
from tests.model.oracle import require


class UnbrokenEpochs:
    """The unbroken run of a finite pipeline. `run_epochs(count)` gives the first passes of each rank."""

    def __init__(self, world_size, first_epoch, run_epochs, count):
        self.world_size = world_size
        self._first_epoch = first_epoch
        self._run_epochs = run_epochs
        self._passes = run_epochs(count)

    def _pass(self, rank, epoch):
        number = epoch - self._first_epoch
        if number >= len(self._passes[rank]):
            self._passes = self._run_epochs(number + 1)
        return self._passes[rank][number]

    def length(self, rank, epoch):
        return len(self._pass(rank, epoch))

    def batches(self, rank, epoch, start, stop):
        return self._pass(rank, epoch)[start:stop]


class UnbrokenStream:
    """The unbroken run of an endless pipeline, which is read as far as it is asked for."""

    def __init__(self, scenario, loaders, first_epoch):
        self.world_size = len(loaders)
        self._steps = scenario.steps_per_epoch
        self._masked = scenario.uneven == "mask"
        self._loaders = loaders
        self._first_epoch = first_epoch
        self._read = [[] for _ in loaders]
        self._items = [self._go_on(loader) for loader in loaders]
        for loader, batches in zip(loaders, self._read) if self._steps else ():
            require(length_of(loader) == self._steps, "length: len() is not steps_per_epoch")
            if loader.epoch == first_epoch:
                batches += [read(item, self._masked) for item in loader]
        self.first_lengths = [len(batches) for batches in self._read]

    def _go_on(self, loader):
        while True:
            count = 0
            for item in loader:
                count += 1
                yield read(item, self._masked)
            require(count == self._steps, f"length: a pass of the endless stream ended after {count} batches")

    def length(self, rank, epoch):
        if not self._steps:
            return math.inf
        return self.first_lengths[rank] if epoch == self._first_epoch else self._steps

    def batches(self, rank, epoch, start, stop):
        self._read[rank] += itertools.islice(self._items[rank], max(0, stop - len(self._read[rank])))
        return self._read[rank][start:stop]

    def follow(self, rank):
        """All of a rank's batches, from the first."""
        return (self.batches(rank, None, step, step + 1)[0] for step in itertools.count())


def take_leaves(batches, goal):
    """The first of an endless stream's batches, until they hold this many leaves."""
    taken = []
    while goal > 0:
        taken.append(next(batches))
        goal -= max(1, len(taken[-1].leaves))
    return taken


def compare(batches, expected, what, ignore_marks=False):
    if ignore_marks:
        batches, expected = ([(b.leaves + b.fillers, b.noise) for b in each] for each in (batches, expected))
    for number, (batch, wanted) in enumerate(zip(batches, expected)):
        require(batch == wanted, f"differs: batch {number} of {what} is {batch}, and in the unbroken run {wanted}")
    require(len(batches) == len(expected), f"differs: {what} gave {len(batches)} batches, and not {len(expected)}")
