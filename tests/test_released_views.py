"""Stored views, side sets, indexes with members' checksums and grown states open in every later release.

Never edit the fixture. It was made with: python -m tests.test_released_views FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import shardflow as sf
from tests.support.data import plain
from tests.support.resuming import advance
from tests.support.views import captions, described, grow, payload, read_all

FIXTURE = Path(__file__).parent / "fixtures/views"


def make(folder, rank, world_size):
    through = {"view": folder / "view", "join": folder / "side", "fields": ["cls", "txt"], "growing": True}
    pipe = sf.shards(
        folder / "shards", seed=7, block_size=25_000, window_size=60_000, rank=rank, world_size=world_size, **through
    )
    pipe = (
        pipe.shuffle()
        .decode()
        .to_tuple("cls", "txt")
        .map(lambda item, rng: (*item, rng.bit_generator.random_raw() % 1000), rng=True)
    )
    return sf.Loader(pipe.batch(2), workers=0)


def going_on(folder, state):
    results = []
    for world_size in (2, 3):
        loader = make(folder, world_size - 1, world_size)
        loader.load_state_dict(state)
        results.append(plain([list(loader), list(loader)]))
    return results


def test_states_go_on_in_the_same_order():
    saved = json.loads((FIXTURE / "states.json").read_text())
    assert [json.loads(state["shardflow"])["version"] for state in saved["states"]] == [1, 2]
    for state in saved["states"]:
        assert going_on(FIXTURE, state) == saved["going_on"]


def test_members_are_read_singly_or_whole():
    assert [sample["bin"] for sample in sf.shards(FIXTURE / "shards")] == [payload(i, 8192) for i in range(9)]
    samples, stats = read_all(sf.shards(FIXTURE / "shards", fields="txt"))
    assert [sample["txt"] for sample in samples] == [b"old %d" % i for i in range(9)]
    assert stats["bytes_read"] < 2 * 8192


def derive(folder, scratch):
    sf.select(folder / "shards", folder / "view", where="score != 2", weight="0.7 + score % 4")
    sf.attach(folder / "shards", folder / "side", captions(scratch / "t.csv", range(1, 9, 2)), missing="keep")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        described(folder / "shards", 6, 3, size=8192)
        derive(folder, Path(scratch))
        _, first = advance(make(folder, 0, 2), 1)
        shutil.rmtree(folder / "view")
        grow(folder / "shards", 6, 3, size=8192)
        derive(folder, Path(scratch))
    grown = make(folder, 0, 2)
    grown.load_state_dict(first)
    content = {"states": [first, grown.state_dict()], "going_on": going_on(folder, first)}
    (folder / "states.json").write_text(json.dumps(content) + "\n")
