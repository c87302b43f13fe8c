"""The manual's recipes under torchrun, killed in mid-epoch and started again."""

import json
import os
import shutil
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import shardflow as sf
from tests.recipes import task
from tests.support.data import flat, numbered
from tests.support.docs import titled
from tests.support.lanes import global_batches
from tests.support.ranks import run_ranks, torchrun

COUNT = 47  # six steps an epoch on two ranks, with one sample of padding


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("recipes"), COUNT)


def train(recipe, folder, shards, world_size=2, losses=None, **settings):
    """Each rank's batches. Their losses are added to `losses`."""
    folder.mkdir(exist_ok=True)
    shutil.copy(task.__file__, folder)
    (folder / recipe).write_text(titled("docs/distributed.md", recipe))
    log = folder / f"log-{os.urandom(4).hex()}"
    environment = os.environ | {"SHARDS": str(shards), "LOG": str(log), "CUDA_VISIBLE_DEVICES": ""} | settings
    torchrun(world_size, recipe, cwd=folder, env=environment, ok="KILL_AT" not in settings)

    def logged(suffix):
        texts = [Path(f"{log}-{rank}{suffix}").read_text() for rank in range(world_size)]
        return [list(map(json.loads, text.splitlines())) for text in texts]

    if losses is not None:
        losses += map(statistics.mean, zip(*logged("-loss")))
    return logged("")


def test_with_lanes_a_job_killed_on_four_and_three_ranks_ends_on_one_as_the_unbroken_run(shards, tmp_path):
    expected_losses = []
    expected = global_batches(train("checkpointed.py", tmp_path / "unbroken", shards, 2, expected_losses))
    batches = []
    losses = []
    for world_size, saved in [(4, 3), (3, 6)]:
        ranks = train("checkpointed.py", tmp_path / "killed", shards, world_size, losses, KILL_AT=str(saved + 2))
        batches += global_batches(ranks)[:saved]
        del losses[len(batches) :]
    batches += global_batches(train("checkpointed.py", tmp_path / "killed", shards, 1, losses))
    assert batches == expected and len(expected) > 12
    assert losses == pytest.approx(expected_losses, rel=1e-5)


def test_ddp_ends_with_the_same_weights_or_on_three_ranks_with_the_same_samples(shards, tmp_path):
    unbroken = train("ddp.py", tmp_path / "unbroken", shards)
    before = train("ddp.py", tmp_path / "killed", shards, KILL_AT="5")
    shutil.copytree(tmp_path / "killed", tmp_path / "three")
    after = train("ddp.py", tmp_path / "killed", shards)
    assert [old[:3] + new for old, new in zip(before, after)] == unbroken
    weights = [torch.load(tmp_path / name / "last.pt")["model"] for name in ("unbroken", "killed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    after = train("ddp.py", tmp_path / "three", shards, 3)
    first = Counter(flat([[rank[:3] for rank in before], [rank[:2] for rank in after]]))
    for epoch in (first, Counter(flat([rank[2:] for rank in after]))):
        assert (sorted(epoch), epoch.total()) == (list(range(COUNT)), COUNT + 1)


@pytest.mark.parametrize(
    ("recipe", "filtered", "saved"),
    [
        ("stateful.py", False, 9),
        ("with_accelerate.py", False, 3),
        ("with_lightning.py", False, 3),
        ("with_lightning.py", False, 6),
        ("with_lightning.py", True, 9),
    ],
)
def test_no_sample_is_lost_repeated_or_split_twice(shards, tmp_path, recipe, filtered, saved):
    settings = {"FILTERED": "1"} if filtered else {}
    before = train(recipe, tmp_path, shards, KILL_AT=str(saved + 2), **settings)
    after = train(recipe, tmp_path, shards, **settings)
    for rank in range(2):
        pipe = task.make_pipeline(shards, filtered, rank=rank, world_size=2)
        unbroken = sf.Loader(pipe, workers=0, steps_per_epoch=6 if filtered else None)
        if recipe == "stateful.py":
            unbroken = DataLoader(pipe, batch_size=None, num_workers=2)
        assert before[rank][:saved] + after[rank] == [flat(batch) for _ in range(2) for batch in unbroken]


def test_a_second_split_by_accelerate_is_refused(shards):
    def job(rank):
        from accelerate.data_loader import IterableDatasetShard

        with pytest.raises(sf.ShardflowError) as caught:
            list(IterableDatasetShard(sf.shards(shards), num_processes=2, process_index=rank))
        return str(caught.value)

    assert all("a second time" in message for message in run_ranks(job, 2))
