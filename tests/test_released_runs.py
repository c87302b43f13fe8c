"""States of lanes and of exact mixes go on in the same order in every later release.

Never edit the fixture. It was made with: python -m tests.test_released_runs FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import shardflow as sf
from shardflow.plan import riffle
from shardflow.plan.blend import Blend
from shardflow.plan.order import Shuffling
from shardflow.plan.shares import Phase
from tests.support.resuming import advance

FIXTURES = Path(__file__).parent / "fixtures"


def shards(**layout):
    source = sf.shards(FIXTURES / "v1/shards", seed=3, block_size=5000, window_size=20_000, **layout)
    return source.shuffle().to_tuple("__key__")


def blend(**layout):
    sources = {"shards": shards(**layout), "numbers": sf.from_dataset([(f"n{i}",) for i in range(31)], **layout)}
    schedule = {50: {"shards": 1, "numbers": 2**0.5}}
    return sf.mix(
        sources, {"shards": 3, "numbers": 1}, seed=5, schedule=schedule, max_epochs={"numbers": 1.5}
    ).shuffle()


def filtered(make):
    return lambda **layout: make(**layout).filter(lambda item: item[0][-1] != "3").repeat()


RUNS = {
    "lanes": (lambda **layout: shards(**layout).repeat(), {"lanes": 4}),
    "same shards": (filtered(shards), {"lanes": 4, "same_shards": True}),
    "exact mix": (blend, {}),
    "exact mix in lanes": (blend, {"lanes": 4}),
    "filtered exact mix": (filtered(blend), {}),
    "filtered exact mix in lanes": (filtered(blend), {"lanes": 4}),
}


def run(name, world_size, steps, states=None):
    """Each rank's batches, and its state after them."""
    make, options = RUNS[name]
    results = []
    for rank in range(world_size):
        with sf.Loader(make(rank=rank, world_size=world_size).batch(12 // world_size), workers=0, **options) as loader:
            if states:
                loader.load_state_dict(states)
            results.append(advance(loader, steps))
    return [batches for batches, _ in results], [state for _, state in results]


def large_plans():
    """Some of a plan with many groups and windows, and of a blend far from its start."""
    counts = 5000 + np.arange(3000) * 7 % 4000
    found = []
    for same_shards in (False, True):
        whole = Shuffling(deal=True, permute=True, riffle=True, same_shards=same_shards, rotates=True)
        order = riffle.order_for(counts, counts * 50_000, riffle.divided(whole, 48, 2), 1, 2, 48)
        for position in range(0, order.size, order.size // 7):
            window = order.window_at(position)
            blocks, samples = window.samples(np.array([position]))
            found.append([int(window.shards[blocks[0]]), int(samples[0])])
    phases = [Phase(0, [0.5, 0.3, 0.2]), Phase(10**7 + 1, [2**0.5, 1, 0.001])]
    mixed = Blend(phases, [None, 10**9, None], 48, 7)
    return found + [mixed.sources(5, start, 30) for start in (0, 10**6, 10**9)]


def test_large_plans_are_the_same():
    assert large_plans() == json.loads((FIXTURES / "runs.json").read_text())["large plans"]


@pytest.mark.parametrize("name", RUNS)
def test_states_go_on_in_the_same_order(name):
    saved = json.loads((FIXTURES / "runs.json").read_text())[name]
    assert run(name, 2, 2)[0] == saved["first"]
    assert run(name, 3, 12, saved["states"])[0] == saved["going_on"]


if __name__ == "__main__":
    content = {"large plans": large_plans()}
    for name in RUNS:
        first, states = run(name, 2, 2)
        content[name] = {"first": first, "states": states, "going_on": run(name, 3, 12, states)[0]}
    Path(sys.argv[1]).write_text(json.dumps(content, separators=(",", ":")) + "\n")
