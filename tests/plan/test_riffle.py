"""The order of lanes and of an exact mix's sources, over random shards and options."""

import random
from dataclasses import replace

import numpy as np

from shardflow.plan.order import Shuffling
from shardflow.plan.riffle import RiffledWindow, order_for
from shardflow.plan.split import bounds


def draws(count=60):
    for seed in range(count):
        rng = random.Random(seed)
        counts = np.array([rng.randint(1, 40), *rng.choices([0, 1, 5, 17, 60], k=rng.randrange(7))])
        block = rng.choice([100, 700, 10_000])
        options = Shuffling(block, block * rng.choice([1, 4, 64]), deal=True, permute=True, riffle=True)
        yield rng, counts, replace(options, group_samples=rng.choice([8, 50, 10_000])), rng.randint(1, 6)


def samples(order, start, stop):
    """As (shard, number)."""
    found = []
    while start < stop:
        window = order.window_at(start)
        blocks, numbers = window.samples(np.arange(start, min(stop, window.stop)))
        found += zip(window.shards[blocks].tolist(), numbers.tolist())
        start = window.stop
    return found


def test_an_epoch_has_each_sample_once():
    for rng, counts, options, lanes in draws():
        options = replace(options, same_shards=rng.random() < 0.5, rotates=rng.random() < 0.5)
        order = order_for(counts, counts * 100, options, 0, rng.randrange(9), lanes)
        everything = [(shard, number) for shard, count in enumerate(counts) for number in range(count)]
        assert sorted(samples(order, 0, order.size)) == everything


def test_with_same_shards_a_lane_keeps_its_samples():
    for rng, counts, options, lanes in draws():
        lane = bounds(int(counts.sum()), rng.randrange(lanes), lanes)
        orders = [order_for(counts, counts * 100, replace(options, same_shards=True), 0, e, lanes) for e in (0, 5)]
        assert sorted(samples(orders[0], *lane)) == sorted(samples(orders[1], *lane))


def test_a_windows_order_does_not_depend_on_how_it_is_read():
    for seed in range(150):
        rng = random.Random(seed)
        lengths = np.array(rng.choices([1, 2, 3, 10, 100, 1000], k=rng.randint(1, 12)))
        size = int(lengths.sum())
        window = RiffledWindow(7, 7 + size, np.arange(len(lengths)), np.zeros_like(lengths), lengths, seed)
        whole = np.stack(window.samples(np.arange(7, 7 + size)))
        assert np.unique(whole, axis=1).shape == whole.shape
        for start in [0, size - 1, *rng.choices(range(size), k=6)]:
            part = np.arange(start, min(size, start + rng.choice([1, 2, 30])))
            assert (np.stack(window.samples(7 + part)) == whole[:, part]).all()
