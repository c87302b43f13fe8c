import pytest
import torch
from torch.utils import data

import shardflow as sf
from tests.support.data import damage, flat, jpeg, numbered


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("samples"), 25, jpg=jpeg)


def label(sample):
    return sample["cls"]


def test_by_position_and_by_key(folder):
    samples = sf.Samples(folder)
    assert len(samples) == 25 and list(samples) == list(sf.shards(folder))
    assert samples[-1] == samples["000024"] == samples[torch.tensor(24)] and samples[24]["jpg"] == jpeg(24)
    assert [sample["cls"] for sample in samples.__getitems__([11, "000003", 11])] == [b"11", b"3", b"11"]
    assert "000003" in samples and "nope" not in samples
    for absent, error in ((25, IndexError), ("nope", KeyError)):
        with pytest.raises(error):
            samples[absent]
    with pytest.raises(sf.ShardflowError, match="2 samples have the key"):
        sf.Samples([folder, folder])["000003"]


def test_crops_follow_torchs_seed(folder):
    samples, crops = sf.Samples(folder, decode={"jpg": sf.image.RandomResizedCrop(8)}), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        crops.append(samples[0]["jpg"].tolist())
    assert crops[0] == crops[1] != crops[2]


def test_a_bad_sample_is_an_error(tmp_path):
    damage(numbered(tmp_path, 3, json=lambda i: b"{ %d" % i), b"{ 1")
    for position, message in ((1, "checksum"), (2, 'sample "000002", field "json"')):
        with pytest.raises(sf.ShardflowError, match=message):
            sf.Samples(tmp_path, decode=True)[position]


def test_with_torchs_samplers(folder):
    samples = sf.Samples(folder, decode=True, transform=label, fields="cls")

    def drawn(sampler):
        return sorted(flat(list(data.DataLoader(samples, batch_size=4, sampler=sampler))))

    assert drawn(data.RandomSampler(samples)) == list(range(25))
    assert drawn(data.SubsetRandomSampler([3, 20])) == [3, 20]
    assert drawn(data.WeightedRandomSampler([0] * 24 + [1], 3)) == [24] * 3
    assert drawn(data.DistributedSampler(samples, 5, 1, shuffle=False)) == [1, 6, 11, 16, 21]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_remote_samples_in_workers(folder, minio, context):
    samples = sf.Samples(minio.upload(folder), decode=True, transform=label, storage_options=minio.options)
    assert samples["000007"] == 7
    loader = data.DataLoader(samples, batch_size=8, shuffle=True, num_workers=2, multiprocessing_context=context)
    assert sorted(flat(list(loader))) == list(range(25))
