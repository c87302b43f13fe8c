"""Which items of a mix's source each rank gives, over random lengths, paces and restarts."""

import itertools
import math
import random
from collections import Counter

import numpy as np

from shardflow.sources.lane import spot_of
from shardflow.sources.mixes.stock import Stock, Unread


class EqualEpochs:
    """Stands in for the `Epochs` of a source of this size."""

    def __init__(self, size):
        self.size = size

    def length(self, epoch, world_size):
        return self.size

    def runs(self, first, world_size):
        yield first, math.inf, self.size


def items(ranges, count=None):
    """As (epoch, position)."""
    addresses = itertools.islice((address for start, stop in ranges for address in range(start, stop)), count)
    return [(epoch, position) for epoch, _, position in map(spot_of, addresses)]


def everything(epochs, size):
    return Counter(itertools.product(range(epochs), range(size)))


def test_what_is_given_and_what_is_unread_make_whole_epochs():
    for seed in range(200):
        rng = random.Random(seed)
        size = rng.choice([1, 2, 5, 12, 31])
        unread = Unread([], 0)
        found = []
        for world_size in rng.choices(range(1, 9), k=4):
            stock = Stock(EqualEpochs(size), unread, world_size, None)
            given = rng.choices(range(rng.choice([2, 15])), k=world_size)
            for rank, count in enumerate(given):
                own = items(stock.ranges(rank, 0), count + 3)
                assert items(stock.ranges(rank, count), 3) == own[count:]
                found += own[:count]
            unread = stock.after(np.array(given))
            assert Counter(found + items(unread.begun)) == everything(unread.epoch, size)


def test_a_source_that_retires_gives_each_item_once_whoever_is_to_give_it():
    for seed in range(500):
        rng = random.Random(seed)
        epochs = EqualEpochs(rng.choice([1, 2, 5, 12, 31]))
        cap = rng.randint(1, 3)
        share = rng.choice([0, 0, 0.2, 0.5])  # of one more epoch
        total = cap * epochs.size + round(share * epochs.size)
        unread = Unread([], 0)
        found = []
        for restarts_left in reversed(range(rng.randint(1, 4))):
            world_size = rng.randint(1, 8)
            left = unread.count_until(epochs, world_size, cap, share)
            assert left == total - len(found)
            totals = np.bincount(np.array(rng.choices(range(world_size), k=left), int), minlength=world_size)
            stock = Stock(epochs, unread, world_size, totals)
            given = [rng.randint(0, most) if restarts_left else most for most in totals.tolist()]
            for rank, count in enumerate(given):
                own = items(stock.ranges(rank, 0))
                assert len(own) == totals[rank]
                assert items(stock.ranges(rank, count)) == own[count:]
                found += own[:count]
            unread = stock.after(np.array(given))
        assert len(set(found)) == len(found) == total
        assert everything(cap, epochs.size) <= Counter(found) <= everything(cap + 1, epochs.size)
