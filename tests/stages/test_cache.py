"""The memory cache of what was decoded."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardflow as sf
from shardflow.fields.crops import CenterCrop
from shardflow.pools.shared_store import SharedStore
from tests.support.data import jpeg, numbered, plain
from tests.support.media import sound, video

CROP = sf.image.CenterCrop(16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("cache"), 20, jpg=lambda i: jpeg(i)[: 300 if i == 7 else None], jpeg=jpeg)


def epochs(pipe, **options):
    with sf.Loader(pipe, **options) as loader:
        return [plain(list(loader)) for _ in range(3)], loader.stats()


def spoil(sample):
    sample["jpg"] += 1
    return sample


@pytest.mark.parametrize("size", ["1MiB", 5000])
def test_no_batch_changes_and_it_keeps_its_size(folder, size):
    source = sf.shards(folder, errors="replace").shuffle()
    decoded = source.decode(jpg=CROP, jpeg=sf.image.RandomResizedCrop(8))
    expected, _ = epochs(decoded.map(spoil).batch(4), workers=0)
    found, stats = epochs(decoded.cache(size).map(spoil).batch(4), workers=2, mode="thread")
    assert found == expected
    assert 4000 < stats["decoded_cache_bytes"] <= (size if size == 5000 else 19 * 1000)


def test_what_worker_processes_decode_serves_all(folder, monkeypatch):
    pipe = sf.shards(folder, fields="jpeg").decode(jpeg=CROP).batch(4).cache("1MiB")
    expected, _ = epochs(pipe, workers=1, mode="process")
    monkeypatch.setattr(CenterCrop, "column", None)
    assert epochs(pipe, workers=0)[0] == expected
    assert plain(list(torch.utils.data.DataLoader(pipe, batch_size=None, num_workers=1))) == expected[0]


def test_sound_and_clips_are_kept_unless_they_are_random(tmp_path):
    source = sf.shards(numbered(tmp_path, 1, wav=lambda i: sound(seconds=0.1), mp4=lambda i: video()))
    pipe = source.decode(wav=sf.audio.Decode(8000), mp4=sf.video.Clip(2, size=8, start="center"))
    found, stats = epochs(pipe.cache("1MiB"))
    assert found == epochs(pipe)[0] and stats["decoded_cache_bytes"] > 6400 + 384


def test_what_would_keep_nothing_or_freeze_a_draw_is_refused(folder):
    source = sf.shards(folder)
    for pipe in (source, source.decode().map(spoil), source.decode(jpg=sf.image.RandomResizedCrop(8))):
        with pytest.raises(ValueError, match="random"):
            pipe.cache("1MiB")


def test_copies_of_a_store_do_not_write_over_each_other():
    first = SharedStore(1 << 26)
    keys = [b"%016d" % number for number in range(6000)]

    def fill(store, some):
        for key in some:
            store.add(key, key * 20)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fill, [first, copy.deepcopy(first), copy.deepcopy(first)], [keys[i::3] for i in range(3)]))
    assert all(first.get(key) == key * 20 for key in keys)
