"""Every chain gives the batches that the first release gave, and goes on from that release's states as it did.

The fixture holds states, and the count and hash of the batches. Never edit it. To record another one, run this
module with a release's package first on the path: python -m tests.test_released_orders FILE
"""

import gzip
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from tests.support.chains import CHAINS, documents, numbers, tokens
from tests.support.data import numbered, plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")

FIXTURE = Path(__file__).parent / "fixtures/v1/orders.json.gz"
KINDS = ["indexed", "streamed", "dataset"]
COUNTS = [23, 701]  # the second gives each of two ranks more than a chunk
MIXES = {
    "mix": lambda p: sf.mix({"a": numbers(p), "b": numbers(p.flat_map(documents))}, {"a": 2, "b": 1}).batch(7).take(9),
    "nested mix": lambda p: sf.mix({"in": sf.mix({"a": p, "b": p}), "c": p}).shuffle(5).batch(7).take(9),
    "mix of rows": lambda p: sf.mix({"a": p.map(tokens).pack(8), "b": p.map(tokens).pack(8, eos=0)}).batch(3).take(9),
}
# name -> the world size, `uneven`, and `steps_per_epoch`
JOBS = {"one rank": (1, "pad", None), "two ranks": (2, "keep", None), "two ranks, endless": (2, "pad", 8)}


def write_data(folder):
    return {count: numbered(Path(folder, str(count)), count, count // 4) for count in COUNTS}


def build(data, name, kind, count, **options):
    options["max_errors"] = 0.5
    if kind == "dataset":
        source = sf.from_dataset([{"cls": i} for i in range(count)], **options).shuffle()
    else:
        sizes = {"block_size": 150 * count, "window_size": 450 * count}
        source = sf.shards(data[count], index=kind == "indexed", **sizes, **options).shuffle().decode()
    return (CHAINS | MIXES)[name](source)


def summary(batches):
    return [len(batches), hashlib.sha256(json.dumps(plain(batches)).encode()).hexdigest()[:16]]


def two_passes(loader):
    return summary([*loader, *loader])


def run_job(data, name, kind, count, job, states=None):
    """What a job gives, fresh and from its ranks' states after two steps. Without `states`, it saves its own."""
    world_size, uneven, steps = JOBS[job]

    def loader(rank, world_size, workers=0):
        pipe = build(data, name, kind, count, rank=rank, world_size=world_size, uneven=uneven)
        return sf.Loader(pipe, workers=workers, mode="thread", steps_per_epoch=steps)

    def resumed(rank, world_size):
        with loader(rank, world_size) as fresh:
            fresh.load_state_dict(states)
            return two_passes(fresh)

    if states is None:
        states = []
        for rank in range(world_size):
            with loader(rank, world_size, workers=2) as running:
                batches = iter(running)
                next(batches)
                next(batches)
                states.append(running.state_dict())
    result = {
        "states": states,
        "fresh": [two_passes(loader(rank, world_size)) for rank in range(world_size)],
        "resumed": [resumed(rank, world_size) for rank in range(world_size)],
    }
    if kind != "streamed" and world_size == 2:
        result["on three ranks"] = [resumed(rank, 3) for rank in range(3)]
    return result


def run_stateful(data, name, kind, state=None):
    def loader():
        # As lists, since torch opens a connection and a block of shared memory for each tensor that a worker sends.
        return StatefulDataLoader(build(data, name, kind, COUNTS[1]), batch_size=None, num_workers=2, collate_fn=plain)

    running = loader()
    batches = []
    for batch in running:
        batches.append(batch)
        if len(batches) == 3 and state is None:
            state = json.loads(json.dumps(running.state_dict()))
    resumed = loader()
    resumed.load_state_dict(json.loads(json.dumps(state)))
    return {"state": state, "fresh": summary(batches), "resumed": summary(list(resumed))}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("orders"))


RECORDED = json.loads(gzip.decompress(FIXTURE.read_bytes())) if FIXTURE.exists() else {}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", RECORDED)
def test_batches_and_states_under_the_loader(data, name, kind):
    for count in COUNTS:
        for job in JOBS:
            recorded = RECORDED[name][kind][f"{count}, {job}"]
            assert run_job(data, name, kind, count, job, recorded["states"]) == recorded, f"{count} samples, {job}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", RECORDED)
def test_batches_and_states_under_stateful_dataloader(data, name, kind):
    recorded = RECORDED[name][kind]["StatefulDataLoader"]
    assert run_stateful(data, name, kind, recorded["state"]) == recorded


def test_the_fixture_is_there():
    assert len(RECORDED) == 33


def record(data, name, kind):
    jobs = {f"{count}, {job}": run_job(data, name, kind, count, job) for count in COUNTS for job in JOBS}
    return jobs | {"StatefulDataLoader": run_stateful(data, name, kind)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        written = write_data(folder)
        everything = {name: {kind: record(written, name, kind) for kind in KINDS} for name in CHAINS | MIXES}
    Path(sys.argv[1]).write_bytes(gzip.compress(json.dumps(everything).encode(), mtime=0))
