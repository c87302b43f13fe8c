"""Which source gives which item of an exact mix, over random weights, schedules, caps and world sizes."""

import random

import numpy as np

from shardflow.plan.blend import Blend, Progress
from shardflow.plan.shares import UNIT, Phase

NEAR = 4  # items, as the manual says


def draws(capped, count=80):
    for seed in range(count):
        rng = random.Random(seed)
        sources = rng.randint(1, 7)
        choices = rng.choice([[1, 2, 3], [rng.uniform(0.05, 3) for _ in range(9)]])
        starts = [0, *sorted(rng.sample(range(1, 150), rng.randrange(4)))]
        phases = [Phase(start, rng.choices(choices, k=sources)) for start in starts]
        caps = [rng.choice([0, 1, 3, 20, 70]) if rng.random() < capped else None for _ in range(sources)]
        yield rng, phases, caps


def drawn(blend, rank, count):
    sources = []
    while len(sources) < count and (more := blend.sources(rank, len(sources), count - len(sources))):
        sources += more
    return sources


def test_each_source_stays_near_its_share_and_counts_agree_with_draws():
    for rng, phases, caps in draws(capped=0.4):
        world_size = rng.randint(1, 9)
        blend = Blend(phases, caps, world_size, rng.getrandbits(60))
        ranks = [drawn(blend, rank, 200 // world_size) for rank in range(world_size)]
        counts = np.zeros((world_size, len(caps)), np.int64)
        for rows, row in enumerate(zip(*ranks), 1):
            counts[np.arange(world_size), row] += 1
            ideal = np.array(blend.shares.after(rows * world_size)) / UNIT
            assert np.abs(counts.sum(0) - ideal).max() < NEAR
            if rows % 11 == 0:
                assert (blend.counts(np.arange(world_size), rows) == counts).all()


def test_each_source_gives_exactly_its_cap_over_restarts():
    for rng, phases, caps in draws(capped=1, count=150):
        progress = Progress([0] * len(caps), [0] * len(caps))
        for restarts_left in reversed(range(rng.randint(1, 5))):
            world_size = rng.randint(1, 9)
            blend = Blend(phases, caps, world_size, rng.getrandbits(60), sum(progress.given), progress)
            assert blend.total == sum(caps) - sum(progress.given)
            rows = rng.randrange(8) if restarts_left else 1000
            ranks = [drawn(blend, rank, rows) for rank in range(world_size)]
            assert list(map(len, ranks)) == [min(rows, blend.total_of(rank)) for rank in range(world_size)]
            counts = np.bincount(np.concatenate(ranks).astype(int), minlength=len(caps))
            progress = Progress((counts + progress.given).tolist(), blend.shares.after(int(counts.sum())))
        assert progress.given == caps
