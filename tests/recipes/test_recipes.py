"""The manual's recipes on real ranks, killed in mid-epoch and started again."""

import json
import os
import shutil
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import shardflow as sf
from tests.conftest import require
from tests.recipes import task
from tests.support.data import flat, numbered
from tests.support.docs import titled
from tests.support.lanes import global_batches
from tests.support.launcher import Launcher
from tests.support.minio import ROOT
from tests.support.ranks import python, run_ranks, torchrun

COUNT = 47  # six steps an epoch on two ranks, with one sample of padding
RAY = ROOT / ".cache/ray"
RAY_ALONE = {"address": "local", "_node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
RAY_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("recipes"), COUNT)


@pytest.fixture(scope="module")
def lightning_launcher():
    with Launcher("lightning") as launcher:
        yield launcher


def train(launch, recipe, folder, shards, world_size=2, losses=None, **settings):
    """Each rank's batches. Their losses are added to `losses`."""
    folder.mkdir(exist_ok=True)
    shutil.copy(task.__file__, folder)
    (folder / recipe).write_text(titled("docs/trainers.md", recipe))
    log = folder / f"log-{os.urandom(4).hex()}"
    environment = os.environ | {"SHARDS": str(shards), "LOG": str(log), "CUDA_VISIBLE_DEVICES": ""} | settings
    launch(world_size, recipe, cwd=folder, env=environment, ok="KILL_AT" not in settings)

    def logged(suffix):
        texts = [Path(f"{log}-{rank}{suffix}").read_text() for rank in range(world_size)]
        return [list(map(json.loads, text.splitlines())) for text in texts]

    if losses is not None:
        losses += map(statistics.mean, zip(*logged("-loss")))
    return logged("")


def test_with_lanes_a_job_killed_on_four_and_three_ranks_ends_on_one_as_the_unbroken_run(shards, tmp_path, launcher):
    expected_losses = []
    expected = global_batches(
        train(launcher.ranks, "checkpointed.py", tmp_path / "unbroken", shards, 2, expected_losses)
    )
    batches = []
    losses = []
    for world_size, saved in [(4, 3), (3, 6)]:
        ranks = train(
            launcher.ranks, "checkpointed.py", tmp_path / "killed", shards, world_size, losses, KILL_AT=str(saved + 2)
        )
        batches += global_batches(ranks)[:saved]
        del losses[len(batches) :]
    batches += global_batches(train(launcher.ranks, "checkpointed.py", tmp_path / "killed", shards, 1, losses))
    assert batches == expected and len(expected) > 12
    assert losses == pytest.approx(expected_losses, rel=1e-5)


def test_fsdp_killed_on_two_ranks_ends_on_three_as_one_process_would(shards, tmp_path, launcher, monkeypatch):
    losses = []
    batches = global_batches(train(launcher.ranks, "fsdp.py", tmp_path, shards, 2, losses, KILL_AT="5"))[:3]
    del losses[3:]
    batches += global_batches(train(launcher.ranks, "fsdp.py", tmp_path, shards, 3, losses))

    for name, value in {"SHARDS": str(shards), "LOG": str(tmp_path / "alone")}.items():
        monkeypatch.setenv(name, value)
    alone = list(sf.Loader(task.make_rows().batch(task.GLOBAL_BATCH), lanes=4, workers=0))
    assert batches == global_batches([[batch[0].tolist() for batch in alone]])
    monkeypatch.setenv("RANK", "0")
    model = task.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    expected = []
    for batch in alone:
        optimizer.zero_grad()
        (loss := task.compute_loss(model, batch)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses[:-1] == pytest.approx(expected[:-1], rel=1e-4)  # the last batch is not split evenly


def test_ray_starts_the_ranks_again_and_they_go_on(shards, tmp_path):
    require(RAY.exists(), "Ray is not installed; `make test` fetches it")
    shutil.copy(task.__file__, tmp_path)
    with tempfile.TemporaryDirectory() as short:  # its sockets' paths must be
        start = f"import ray; ray.init(num_cpus=3, include_dashboard=False, _temp_dir={short!r}, **{RAY_ALONE})\n"
        (tmp_path / "with_ray.py").write_text(start + titled("docs/trainers.md", "with_ray.py"))
        path = os.pathsep.join([str(tmp_path), str(RAY), *filter(None, [os.environ.get("PYTHONPATH")])])
        settings = {"SHARDS": str(shards), "LOG": str(tmp_path / "log"), "KILL_AT": "11", "PYTHONPATH": path}
        # Without this file it asks the clouds' metadata servers where it is, even with its usage statistics off.
        (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        python("with_ray.py", cwd=tmp_path, env=os.environ | RAY_ON_LOOPBACK | settings | {"HOME": str(tmp_path)})
    for rank in range(2):
        loader = sf.Loader(task.make_pipeline(shards, rank=rank, world_size=2), workers=0)
        unbroken = [flat(batch) for _ in range(2) for batch in loader]
        logged = list(map(json.loads, (tmp_path / f"log-{rank}").read_text().splitlines()))
        # Rank 0 may have begun the fatal step, and Ray may not have taken in the latest checkpoints.
        assert logged in [unbroken[:begun] + unbroken[saved:] for begun in (10, 11) for saved in (3, 6, 9)]


def test_ddp_ends_with_the_same_weights_or_on_three_ranks_with_the_same_samples(shards, tmp_path, launcher):
    """The killed job runs under torchrun itself, so this also shows that the launcher can stand in for it."""
    unbroken = train(launcher.ranks, "ddp.py", tmp_path / "unbroken", shards)
    before = train(torchrun, "ddp.py", tmp_path / "killed", shards, KILL_AT="5")
    shutil.copytree(tmp_path / "killed", tmp_path / "three")
    after = train(torchrun, "ddp.py", tmp_path / "killed", shards)
    assert [old[:3] + new for old, new in zip(before, after)] == unbroken
    weights = [torch.load(tmp_path / name / "last.pt")["model"] for name in ("unbroken", "killed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    after = train(launcher.ranks, "ddp.py", tmp_path / "three", shards, 3)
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
def test_no_sample_is_lost_repeated_or_split_twice(
    shards, tmp_path, launcher, lightning_launcher, recipe, filtered, saved
):
    settings = {"FILTERED": "1"} if filtered else {}
    launch = (lightning_launcher if recipe == "with_lightning.py" else launcher).ranks
    before = train(launch, recipe, tmp_path, shards, KILL_AT=str(saved + 2), **settings)
    after = train(launch, recipe, tmp_path, shards, **settings)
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
