"""Batches by aspect ratio."""

import numpy as np
import pytest

import shardflow as sf
from tests.support.data import jpeg, numbered, plain
from tests.support.resuming import check_every_step, run_elastic

SIZES = [(8, 8), (6, 12), (12, 6)]
SHAPES = [(40, 42), (70, 30), (33, 60), (50, 28)]  # width and height
EXPECTED = [(8, 8), (6, 12), (12, 6), (6, 12)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(
        tmp_path_factory.mktemp("aspects"), 30, jpg=lambda i: jpeg(i, SHAPES[i % 4]), json=lambda i: SHAPES[i % 4]
    )


def batches(source, **options):
    buckets = sf.image.AspectBuckets(SIZES, **options)
    return source.shuffle().decode(only="json").bucket(key=buckets, size=4).decode(jpg=buckets)


def test_each_batch_is_decoded_to_its_size(folder):
    seen = []
    with sf.Loader(batches(sf.shards(folder))) as loader:
        for batch in loader:
            assert [sample.key for sample in loader.locate()] == batch["__key__"]
            for key, image, number in zip(batch["__key__"], batch["jpg"], batch["__bucket__"]):
                i = int(key)
                assert SIZES[number] == EXPECTED[i % 4]
                assert image.equal(sf.image.CenterCrop(SIZES[number])(jpeg(i, SHAPES[i % 4])))
                seen.append(i)
    assert sorted(seen) == list(range(30))


def test_metadata_decides_where_it_is_given(folder):
    same = batches(sf.shards(folder), dimensions=lambda sample: sample["json"])
    assert plain(list(same)) == plain(list(batches(sf.shards(folder))))
    turned = batches(sf.shards(folder), dimensions=lambda sample: sample["json"][::-1])
    assert all(batch["jpg"].shape[2:] == EXPECTED[int(batch["__key__"][0]) % 4][::-1] for batch in turned)


def test_it_resumes_exactly(folder):
    check_every_step(batches(sf.shards(folder), crop="random", flip=True))

    def make(rank, world_size):
        return batches(sf.shards(folder, rank=rank, world_size=world_size, uneven="keep"))

    keys = [key for batch in run_elastic(make, [(3, 1), (2, 1)], 2) for key in batch["__key__"]]
    assert sorted(map(int, keys)) == list(range(30))


def test_a_stand_in_takes_the_size_of_its_batch(tmp_path):
    numbered(tmp_path, 24, jpg=lambda i: jpeg(i, SHAPES[i % 4])[: {0: 9, 1: -30}.get(i % 5)], json=lambda i: i)
    with sf.Loader(batches(sf.shards(tmp_path, errors="replace", max_errors=1.0))) as loader:
        assert sum(len(batch["jpg"]) for batch in loader) == 24 and len(loader.failures) == 10


def test_a_mask_follows_a_random_crop_to_its_bucket(tmp_path):
    values = [np.tile(np.arange(width, dtype=np.uint8), (height, 1)) for width, height in SHAPES * 3]
    sf.write([{"png": each, "npy": each} for each in values], tmp_path)
    buckets = sf.image.AspectBuckets(SIZES, crop="random", flip=True, interpolation="nearest")
    for batch in sf.shards(tmp_path).bucket(key=buckets, size=3).decode(png=buckets, npy=sf.image.Mask("png")):
        assert (batch["npy"].int() - batch["png"][:, :1]).abs().max() == 0


def test_a_wrong_field_is_named(folder):
    with pytest.raises(ValueError, match=r"AspectBuckets\(field"):
        list(batches(sf.shards(folder), field="image"))


def test_decode_may_have_other_sizes_but_not_other_shapes(folder):
    grouped = sf.shards(folder).bucket(key=sf.image.AspectBuckets(SIZES), size=4)
    for batch in grouped.decode(jpg=sf.image.AspectBuckets([(4, 4), (3, 6), (6, 3)])):
        assert batch["jpg"].shape[2] * 2 == SIZES[batch["__bucket__"][0]][0]
    with pytest.raises(ValueError, match="in that order"):
        grouped.decode(jpg=sf.image.AspectBuckets(SIZES[::-1]))
