"""How well the plan mixes. The tests and the benchmark share it."""

import statistics

import numpy as np

from shardflow.plan.order import Order, Shuffling


def classes_in_a_batch(block_bytes):
    """The mean in a batch of 256, from 1,024 shards of photos that are sorted by 1,000 classes."""
    counts, found = np.full(1024, 1250), []
    order = Order(counts, counts * 110_000, Shuffling(block_bytes, deal=True, permute=True), 0, 0, 1)
    for position in range(0, 1_280_000, 12_800):
        window = order.window_at(position)
        blocks, samples = window.samples(np.arange(window.start, window.start + 256))
        found.append(len(set(((window.shards[blocks] * 1250 + samples) // 1280).tolist())))
    return statistics.mean(found)


def classes_in_a_global_batch(lanes):
    """The same with lanes."""
    from shardflow.plan import riffle  # the benchmark also runs this file on releases that have none

    counts = np.full(1024, 1250)
    options = riffle.divided(Shuffling(deal=True, permute=True, riffle=True), lanes, 1)
    order = riffle.order_for(counts, counts * 110_000, options, 0, 0, lanes, lanes)
    in_lane = order.size // lanes
    found = []
    for turn in range(0, in_lane, in_lane // 20):
        classes = set()
        for position in (lane * in_lane + turn + later for lane in range(lanes) for later in range(256 // lanes)):
            window = order.window_at(position)
            blocks, samples = window.samples(np.array([position]))
            classes.add(int(window.shards[blocks[0]] * 1250 + samples[0]) // 1280)
        found.append(len(classes))
    return statistics.mean(found)
