import multiprocessing
import os
import resource
import shutil
import signal

import pytest

import shardflow as sf
from shardflow.storage.cache import DiskCache
from tests.support.data import flat, flip_bit, ids, numbered, plain
from tests.support.ranks import run_ranks
from tests.support.servers import Files

both_ways = pytest.mark.parametrize("index", ["auto", False])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("cached"), 80, 20, bin=lambda i: bytes([i]) * 10_000)


def entries(cache):
    return [path for path in (cache / "shardflow-cache").iterdir() if len(path.name) >= 32]


@both_ways
def test_a_second_epoch_fetches_no_payload_on_any_rank(folder, minio, relay, tmp_path, index, no_hedges):
    options = {"storage_options": relay.options, "cache_dir": tmp_path, "index": index, "block_size": "64KiB"}
    url = minio.upload(folder)
    loaders = [sf.Loader(ids(url, rank=rank, world_size=2, uneven="keep", **options), workers=0) for rank in range(2)]
    first = flat([list(loader) for loader in loaders])
    assert relay.bytes_sent(r"\.tar$") < 1.01 * sum(path.stat().st_size for path in folder.glob("*.tar"))
    relay.sent.clear()
    second = flat([list(loader) for loader in loaders])
    assert first != second and sorted(first) == sorted(second) == list(range(80))
    assert relay.bytes_sent() <= 8 and loaders[0].stats()["cache_hits"]  # a stream asks for one byte, for its version


def test_ranks_share_a_bounded_cache_that_deletes_only_its_own(folder, tmp_path):
    (tmp_path / "shardflow-cache").mkdir()
    strangers = [tmp_path / "notes.txt", tmp_path / "shardflow-cache" / "notes.txt"]
    for path in strangers:
        path.write_text("mine")

    def job(rank):
        loader = sf.Loader(ids(folder, cache_dir=tmp_path, cache_size=200_000, block_size="32KiB").batch(4))
        return [flat(list(loader)) for _ in range(3)]

    for epoch in zip(*run_ranks(job, 4)):
        assert sorted(flat(epoch)) == list(range(80))
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= 200_000
    assert all(path.read_text() == "mine" for path in strangers)


def test_the_least_recently_used_goes_first(tmp_path):
    cache = DiskCache(tmp_path, 3100)
    for name in "abc":
        cache.put((name,), bytes(1000))
    cache.get(("a",))
    cache.put(("d",), bytes(1000))
    assert [name for name in "abcd" if cache.get((name,))] == ["a", "c", "d"]


@both_ways
def test_never_serves_stale_or_damaged_data(tmp_path, index):
    for prefix in "ab":
        numbered(tmp_path / "served" / prefix, 10, txt=lambda i, prefix=prefix: prefix)
    with Files(tmp_path / "served") as server:

        def texts(prefix):
            return {s["txt"] for s in sf.shards(f"{server.url}/{prefix}", index=index, cache_dir=tmp_path / "cache")}

        assert (texts("a"), texts("b")) == ({b"a"}, {b"b"})
        shutil.rmtree(tmp_path / "served/a")
        numbered(tmp_path / "served/a", 10, txt=lambda i: "c")
        assert texts("a") == {b"c"}
        for number, path in enumerate(entries(tmp_path / "cache")):
            flip_bit(path, path.stat().st_size // 2) if number % 2 else os.truncate(path, 100)
        assert (texts("a"), texts("b")) == ({b"c"}, {b"b"})


def test_a_disk_that_takes_no_more_costs_only_speed(folder, tmp_path):
    def job(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        return flat(list(sf.Loader(ids(folder, cache_dir=tmp_path))))

    assert run_ranks(job, 1) == [flat(list(ids(folder)))]
    assert not [path for path in entries(tmp_path) if path.suffix == ".partial"]


def fill_for_ever(folder, started):
    cache = DiskCache(folder, 1 << 20)
    for number in range(100_000):
        cache.put((number,), bytes(300_000))
        if number == 20:
            started.touch()


def test_a_killed_writer_leaves_a_usable_cache(folder, tmp_path):
    writer = multiprocessing.get_context("forkserver").Process(
        target=fill_for_ever, args=(tmp_path, tmp_path / "started")
    )
    writer.start()
    while not (tmp_path / "started").exists():
        writer.join(0.01)
    writer.kill()
    writer.join()
    assert plain(list(sf.shards(folder, cache_dir=tmp_path, cache_size=1 << 20))) == plain(list(sf.shards(folder)))
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= 1 << 20
