"""A stored token set opens in every later release, and states of its rows and of packing go on in the same order.

Never edit the fixture. It was made with: python -m tests.test_released_tokens FOLDER
"""

import json
import sys
from pathlib import Path

import pytest

import shardflow as sf
from tests.support.resuming import advance
from tests.support.tokens import counting, pieces, token_set

FIXTURE = Path(__file__).parent / "fixtures/tokens"
DOCUMENTS = [
    document | {"loss_mask": [token % 2 for token in document["input_ids"]]}
    for document in counting([1 + number * number % 13 for number in range(60)])
]


def rows(folder, layout, **options):
    pipe = sf.tokens(folder / "set", 10, seed=3, block_size=1500, window_size=6000, **layout, **options)
    return pipe.shuffle().map(lambda row: [piece[0] for piece in pieces(row)])


def numbers(layout):
    return sf.from_dataset(range(200), seed=3, **layout).shuffle()


def cost(number):
    return 1 + number * 7 % 10


RUNS = {
    "split": lambda folder, layout: rows(folder, layout, overlap=1),
    "fit": lambda folder, layout: rows(folder, layout, overflow="fit"),
    "blend": lambda folder, layout: sf.mix(
        {"a": rows(folder, layout), "b": rows(folder, layout, overflow="fit", too_long="drop")}, exact=True
    ),
    "pack_samples": lambda folder, layout: numbers(layout).repeat().pack_samples(cost, 20, buffer=7),
    "synced": lambda folder, layout: numbers(layout).repeat().bucket(cost, 20, buffer=25, sync=True, collate=list),
}


def run(folder, name, world_size, steps, states=None):
    """Each rank's items, and its state after them."""
    results = []
    for rank in range(world_size):
        with sf.Loader(RUNS[name](folder, {"rank": rank, "world_size": world_size}), workers=0) as loader:
            if states:
                loader.load_state_dict(states)
            results.append(advance(loader, steps))
    return [items for items, _ in results], [state for _, state in results]


def test_the_set_has_its_documents():
    found = list(sf.tokens(FIXTURE / "set", 1000))
    for field in ("input_ids", "loss_mask"):
        assert [piece for row in found for piece in pieces(row, field)] == [each[field] for each in DOCUMENTS]
    located = sf.Loader(sf.tokens(FIXTURE / "set", 1000).batch(9)).locate(0)
    assert [each.key for each in located] == [each["__key__"] for each in DOCUMENTS]


@pytest.mark.parametrize("name", RUNS)
def test_states_go_on_in_the_same_order(name):
    saved = json.loads((FIXTURE / "states.json").read_text())[name]
    assert run(FIXTURE, name, 2, 3)[0] == saved["first"]
    assert run(FIXTURE, name, 3, 20, saved["states"])[0] == saved["going_on"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    token_set(folder / "set", DOCUMENTS, 128, max_samples=35)
    content = {}
    for name in RUNS:
        first, states = run(folder, name, 2, 3)
        content[name] = {"first": first, "states": states, "going_on": run(folder, name, 3, 20, states)[0]}
    (folder / "states.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")
