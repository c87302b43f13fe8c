"""safetensors fields, and bfloat16 all the way to a batch."""

import numpy as np
import pytest
import safetensors.torch
import torch

import shardflow as sf
from shardflow.pools.channel import dumps
from tests.support.data import numbered

LATENTS = torch.linspace(-3e20, 3e20, 6 * 20).reshape(6, 4, 5).bfloat16()


def test_bfloat16_is_written_read_and_passed_between_processes(tmp_path):
    fields = ({"latent": latent.T, "same": latent.T, "ids": np.arange(2)} for latent in LATENTS)
    sf.write([{"x.safetensors": each} for each in fields], tmp_path, workers=1)
    assert safetensors.torch.load(sf.Samples(tmp_path)[1]["x.safetensors"])["same"].equal(LATENTS[1].T)
    (batch,) = sf.Loader(sf.shards(tmp_path).decode().batch(6), mode="process", workers=1)
    found = batch["x.safetensors"]
    assert found["latent"].dtype == torch.bfloat16 and found["latent"].equal(LATENTS.mT)
    assert found["ids"].tolist() == [[0, 1]] * 6


def test_a_slice_of_bfloat16_travels_without_the_rest():
    assert len(dumps(torch.zeros(100_000, dtype=torch.bfloat16)[:3])) < 1000


def test_bfloat16_is_padded():
    batch, lengths = sf.pad_collate()([LATENTS[0, 0, :2], LATENTS[0, 0]])
    assert batch.dtype == torch.bfloat16 and batch[1].equal(LATENTS[0, 0]) and lengths.tolist() == [2, 5]


def test_a_model_annotates_in_bfloat16(tmp_path):
    source = numbered(tmp_path / "source", 6)
    pipe = sf.shards(source).decode().batch(4)
    sf.annotate(pipe, tmp_path / "side", lambda batch: {"safetensors": {"latent": LATENTS[batch["cls"]]}})
    (batch,) = sf.shards(source, join=tmp_path / "side").decode().batch(6)
    assert batch["safetensors"]["latent"].equal(LATENTS)


@pytest.mark.parametrize("value", [LATENTS, {"a": "text"}, {1: LATENTS}, {"a": torch.zeros(1, dtype=torch.complex128)}])
def test_what_the_format_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(sf.ShardflowError, match='"safetensors"'):
        sf.write([{"safetensors": value}], tmp_path)


def test_a_cut_file_is_a_bad_sample(tmp_path):
    numbered(tmp_path, 1, safetensors=lambda i: safetensors.torch.save({"a": LATENTS})[:-2])
    with pytest.raises(sf.ShardflowError, match='field "safetensors"'):
        list(sf.shards(tmp_path).decode())
