"""What users stored with a release opens in every later one, and goes on in the same order.

Never edit a fixture. For a new format version, add a folder: python -m tests.test_released_formats FOLDER
"""

import json
import sys
from pathlib import Path

import pytest

import shardflow as sf
from tests.support.data import flat, numbered, plain
from tests.support.resuming import advance

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("v[0-9]*"))


def numbers(shards, layout, **options):
    return (
        sf.shards(shards, seed=7, block_size=3000, window_size=7000, **layout, **options)
        .shuffle()
        .decode()
        .to_tuple("cls")
    )


def tokens(sample):
    return [[sample[0]] * length for length in range(1, sample[0] % 4 + 1)]


def mixed(shards, layout):
    sources = {"a": numbers(shards, layout), "b": sf.from_dataset([(i,) for i in range(2000)], **layout).shuffle()}
    return sf.mix(sources, {"a": 2, "b": 1}).flat_map(tokens).shuffle(4).pack(5).to_tuple("tokens").batch(2)


# name -> the pipeline, and the Loader's options
CASES = {
    "fixed": (lambda shards, layout: numbers(shards, layout).batch(2), {}),
    "endless": (lambda shards, layout: numbers(shards, layout).batch(2), {"steps_per_epoch": 9}),
    "streamed": (lambda shards, layout: numbers(shards, layout, index=False).batch(2), {"steps_per_epoch": 9}),
    "bucket": (
        lambda shards, layout: numbers(shards, layout).split(0.8, 0.2)[0].bucket(lambda s: s[0] % 5, 6),
        {"steps_per_epoch": 9},
    ),
    "mixed": (mixed, {"steps_per_epoch": 9}),
}


def loader(shards, name, rank, world_size):
    make, options = CASES[name]
    return sf.Loader(make(shards, {"rank": rank, "world_size": world_size}), workers=0, **options)


def going_on(shards, name, states):
    """The rest of the epoch and the next one, on the last rank of each world size that the states can serve."""
    results = []
    for world_size in (2,) if name == "streamed" else (2, 3):
        resumed = loader(shards, name, world_size - 1, world_size)
        resumed.load_state_dict(states)
        results.append(flat([list(resumed), list(resumed)]))
    return results


def crops():
    return plain([sf.image.RandomResizedCrop(8, flip=True)._choose(500, 375, seed) for seed in range(3)])


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_shards_manifests_and_indexes_open_whole(fixture):
    samples = sf.Samples(fixture / "shards/shardflow.json", decode=True)
    assert [(sample["__key__"], sample["cls"]) for sample in samples] == [(f"{i:06d}", i) for i in range(24)]
    assert crops() == json.loads((fixture / "crops.json").read_text())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_states_go_on_in_the_same_order(fixture, name):
    saved = json.loads((fixture / f"{name}.json").read_text())
    assert going_on(fixture / "shards", name, saved["states"]) == saved["going_on"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shards = numbered(folder / "shards", 24, 9)
    (folder / "crops.json").write_text(json.dumps(crops()) + "\n")
    for name in CASES:
        states = [advance(loader(shards, name, rank, 2), 3)[1] for rank in range(2)]
        (folder / f"{name}.json").write_text(
            json.dumps({"states": states, "going_on": going_on(shards, name, states)}) + "\n"
        )
