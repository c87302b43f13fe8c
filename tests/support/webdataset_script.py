"""Ordinary webdataset code, run with and without the plug-in. Usage: LOCAL_PATTERN S3_PATTERN ENDPOINT CUT_SHARD."""

import random
import sys
import tarfile

import webdataset as wds
from torch.utils.data import DataLoader
from webdataset.tariterators import base_plus_ext, tar_file_expander, tar_file_iterator, url_opener


def own_grouper(source):
    sample = None
    for member in tar_file_expander(
        url_opener(source), select_files=lambda name: "txt" in name, rename_files=str.lower
    ):
        if member:
            key, field = base_plus_ext(member["fname"])
            if sample and sample["__key__"] != key:
                yield sample
            sample = {"__key__": key, field: member["data"]}
    yield sample


def without_tarfile(worker=None):
    tarfile.open = None


def fluent(urls):
    dataset = wds.WebDataset(urls, shardshuffle=False).shuffle(10, rng=random.Random(0))
    return list(dataset.decode().to_tuple("__key__", "txt", "cls"))


def custom(urls, **options):
    pipeline = wds.DataPipeline(wds.SimpleShardList(urls), own_grouper)
    return list(DataLoader(pipeline, batch_size=None, **options))


def handled(path):
    errors = []
    stage = wds.tarfile_to_samples(handler=lambda error: errors.append(error) or True)
    return len(list(wds.DataPipeline(wds.SimpleShardList(path), stage))), errors


if __name__ == "__main__":
    from shardflow import compat

    local, remote, endpoint, cut = sys.argv[1:]
    before, original = (fluent(local), custom(local)), tarfile.open
    assert len(before[0]) == len(before[1]) == 30 and handled(cut) == (2, [])

    compat.accelerate_webdataset({"endpoint_url": endpoint})
    without_tarfile()
    assert (fluent(local), custom(local)) == (fluent(remote), custom(remote)) == before
    for context in ("fork", "spawn"):
        assert (
            custom(remote, num_workers=1, multiprocessing_context=context, worker_init_fn=without_tarfile) == before[1]
        )
    count, (error,) = handled(cut)
    assert count == 2 and isinstance(error, tarfile.ReadError) and "end marker" in str(error)
    with open(cut, "rb") as file:
        assert next(tar_file_iterator(file))["fname"] == "0.txt"

    compat.restore_webdataset()
    tarfile.open = original
    assert handled(cut) == (2, [])
    print(wds.__version__)
