"""`shardflow locate`."""

import json
import os

import pytest
from PIL import Image

import shardflow as sf
from tests.support.data import jpeg, numbered
from tests.support.minio import ROOT
from tests.support.ranks import python

JOB = """
import os
import shardflow as sf

pipe = sf.shards("shards").shuffle().batch(12 // int(os.environ["WORLD_SIZE"]))
loader = sf.Loader(pipe, lanes=4)
filtered = sf.shards("shards").shuffle().filter(lambda sample: sample["cls"] != b"3").batch(4)

def blend():
    return sf.Loader(sf.mix({"kept": filtered.unbatch()}).batch(4), steps_per_epoch=3, workers=0)
"""


@pytest.fixture(scope="module")
def locate(tmp_path_factory, launcher):
    root = tmp_path_factory.mktemp("locate")
    numbered(root / "shards", 48, jpg=jpeg)
    (root / "job.py").write_text(JOB)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def run(*arguments, start=launcher.python, **options):
        return start("-m", "shardflow", "locate", *arguments, cwd=root, env=environment, **options)

    run.root = root
    return run


def test_it_lists_each_ranks_samples_at_a_step_of_the_whole_run(locate):
    found = json.loads(locate("job:loader", "--step", 6, "--world-size", 3, "--json").stdout)
    assert [(batch["rank"], batch["epoch"], batch["step"]) for batch in found] == [(0, 1, 2), (1, 1, 2), (2, 1, 2)]
    loader = sf.Loader(sf.shards(locate.root / "shards").shuffle().batch(12), lanes=4, workers=0)
    loader.set_epoch(1)
    expected = list(loader)[2]["__key__"]
    assert sorted(sample["key"] for batch in found for sample in batch["samples"]) == sorted(expected)
    # In a fresh interpreter, where nothing has imported torch before the command.
    lines = locate("job:pipe", "--lanes", 4, "--epoch", 1, "--step", 2, start=python).stdout.splitlines()
    assert lines[0] == "rank 0, epoch 1, step 2:" and [line.split()[0] for line in lines[1:]] == expected


def test_it_runs_up_to_the_step_and_draws_a_sheet(locate):
    assert "drew 8 images" in locate("job:blend", "--step", 4, "--world-size", 2, "--sheet", "step.png").stdout
    assert Image.open(locate.root / "step.png").width > 400


def test_an_epoch_of_an_endless_stream_goes_on_from_the_one_before(locate):
    by_epoch = locate("job:blend", "--epoch", 1, "--step", 1).stdout
    assert by_epoch == locate("job:blend", "--step", 4).stdout and "epoch 1, step 1" in by_epoch


def test_ranks_that_must_agree_are_refused(locate):
    assert "only the ranks together" in locate("job:filtered", "--step", 1, "--world-size", 2, ok=False).stderr
