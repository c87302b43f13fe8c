"""What holds on every kind of object storage."""

import pickle
import threading
import time

import pytest
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.storage import urls
from shardflow.storage.store import Storage
from tests.support.data import flat, ids, numbered
from tests.support.servers import Refuse
from tests.support.storage import epoch, in_turn, is_read_of_shard, on_shards, sound_batches

both_ways = pytest.mark.parametrize("index", ["auto", False])
listing_clouds = pytest.mark.parametrize("cloud", ["s3", "gs", "az", "hf"], indirect=True)
SHARDS = "/shard-00000{0..3}.tar"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


def test_one_request_for_each_block_or_streamed_shard_and_no_byte_twice(folder, cloud, no_hedges):
    cloud.fill(folder)
    for index in ("auto", False):
        local = sf.Loader(sf.shards(folder, index=index, block_size="256KiB"), workers=0)
        assert len(list(local)) == 120
        pipe = sf.shards(cloud.url + SHARDS, index=index, storage_options=cloud.options, block_size="256KiB")
        cloud.server.requests.clear()
        cloud.server.sent.clear()
        assert sorted(int(sample["cls"]) for sample in pipe) == list(range(120))
        indexes = 4 if index else 0
        assert len(cloud.shard_requests()) == (local.stats()["requests"] - indexes if index else 4)
        assert len(cloud.server.requests) <= len(cloud.shard_requests()) + indexes
        assert cloud.server.bytes_sent(r"\.tar(\?|$)") <= stored_bytes(folder)


@both_ways
def test_faults_change_no_batch(folder, cloud, index):
    cloud.fill(folder)
    faults = ["cut", 500, "cut", (503, "SlowDown"), 502, "stall", 429, None, "cut", "drip"]
    cloud.server.fault = on_shards(*faults)
    batches, stats = epoch(cloud.url + SHARDS, index=index, storage_options=cloud.options, retry_deadline=10)
    assert batches == sound_batches(folder, index)
    assert stats["retries"] + stats["hedges"] >= 4


@pytest.mark.parametrize("cloud", ["s3", "s3_by_botocore", "https", "http_by_aiohttp"], indirect=True)
def test_a_link_that_always_breaks_early_gets_there(cloud):
    cloud.put("a", bytes(range(256)) * 64)
    cloud.server.fault = lambda request: int(request.headers["Range"][6:].partition("-")[0]) < 15_000 and "cut"
    assert Storage(cloud.options, retry_deadline=5).read(cloud.url + "/a", sf.Limits()) == bytes(range(256)) * 64


def test_faults_in_opening_change_no_batch(folder, cloud):
    cloud.fill(folder).server.fault = in_turn(503, "cut", None, most=9)
    assert epoch(cloud.url, storage_options=cloud.options)[0] == sound_batches(folder)


def test_an_outage_is_not_a_missing_manifest_and_is_never_skipped(folder, cloud):
    cloud.fill(folder)
    pipe = ids(cloud.url, storage_options=cloud.options, retry_deadline=0.2, errors="skip")
    first = cloud.front or cloud.server
    first.fault = lambda request: 503 if "shardflow.json" in request.path else None
    with pytest.raises(sf.ShardflowError, match=r"shardflow\.json: gave up.*503"):
        sf.shards(cloud.url + "/shard-000000.tar", storage_options=cloud.options, retry_deadline=0.2)
    cloud.server.fault = lambda request: 500
    with pytest.raises(sf.ShardflowError, match="gave up"):
        list(pipe)


@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_is_not_retried(folder, cloud, status, no_hedges):
    cloud.fill(folder)
    first = cloud.front or cloud.server
    first.fault = lambda request: (status, "AccessDenied")
    for source in (cloud.url, cloud.url + SHARDS):
        first.requests.clear()
        with pytest.raises(sf.ShardflowError, match="access denied") as caught:
            sf.shards(source, storage_options=cloud.options, retry_deadline=20)
        assert cloud.url in str(caught.value) and "***" not in str(caught.value)
        assert len(first.requests) <= 10  # the manifest, the listing and each shard are asked for once


def test_missing_things_are_named(folder, cloud):
    cloud.fill(folder)
    with pytest.raises(sf.ShardflowError, match=r"nope\.tar: not found"):
        sf.shards(cloud.url + "/nope.tar", storage_options=cloud.options)
    with pytest.raises(sf.ShardflowError, match=r"no shards here|shardflow\.json: not found"):
        sf.shards(cloud.url + "-nope", storage_options=cloud.options)
    assert len(sf.shards(cloud.url + "/shard-00000{0..5}.tar", storage_options=cloud.options, missing="skip")) == 120


def test_ranges_at_and_past_the_end(cloud):
    cloud.put("empty", b"")
    cloud.put("some name+%20#é", b"12345")
    storage = Storage(cloud.options, retry_deadline=2)
    assert storage.info(cloud.url + "/empty").size == 0
    assert storage.read(cloud.url + "/empty", sf.Limits()) == b""
    url = urls.join(cloud.url, "some name+%20#é")
    assert storage.read_range(url, 1, 5) == b"2345"
    with storage.open(url, 9) as download:
        assert (download.read(1), download.size) == (b"", 5)


@both_ways
def test_an_object_that_changes_is_noticed(cloud, tmp_path, index):
    cloud.fill(numbered(tmp_path / "a", 10, txt=lambda i: "old"))
    source = cloud.url + "/shard-00000{0..0}.tar"
    used = sf.shards(source, index=index, storage_options=cloud.options, errors="skip", verify=False)
    assert len(list(used)) == 10
    unused = sf.shards(source, index=False, storage_options=cloud.options)
    cloud.put("shard-000000.tar", (numbered(tmp_path / "b", 10, txt=lambda i: "new") / "shard-000000.tar").read_bytes())
    if cloud.front:
        cloud.server.expire()  # until then, its address stands for the old bytes
    for pipe in (used, unused):
        with pytest.raises(sf.ShardflowError, match="changed while"):
            list(pipe)
    assert next(iter(sf.shards(source, index=False, storage_options=cloud.options)))["txt"] == b"new"


def test_clients_work_after_a_fork_and_a_pickle(folder, cloud):
    pipe = ids(cloud.fill(folder).url, storage_options=cloud.options)
    assert len(list(pipe)) == 120
    forked = DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert sorted(flat(list(forked))) == list(range(120))
    assert len(list(pipe)) == len(list(pickle.loads(pickle.dumps(pipe)))) == 120


def test_retry_after_holds_back_all_requests(folder, cloud, no_hedges):
    pipe = sf.shards(cloud.fill(folder).url, storage_options=cloud.options)
    times = []

    def throttle_once(request):
        if is_read_of_shard(request):
            times.append(time.monotonic())
            return Refuse(429, "SlowDown", {"Retry-After": "1"}) if len(times) == 1 else None

    cloud.server.fault = throttle_once
    loader = sf.Loader(pipe, io_threads=1)
    reading = threading.Thread(target=list, args=[loader])
    reading.start()
    while not loader.stats()["retries"]:
        time.sleep(0.01)
    assert len(list(sf.shards(cloud.url, storage_options=cloud.options))) == 120  # another source
    reading.join()
    assert times[1] - times[0] >= 1 and (loader.stats()["throttled"], loader.stats()["batches"]) == (1, 120)


@listing_clouds
def test_globs_and_folders_without_a_manifest(folder, cloud):
    for number, name in enumerate(["a.tar", "b.tar", "deep/er/c.tar"]):
        cloud.put(name, (folder / f"shard-00000{number}.tar").read_bytes())
    for suffix, count in {"": 60, "/": 60, "/a*": 30, "/[ab].tar": 60, "/**": 90, "/deep/*/?.tar": 30}.items():
        assert sorted(flat(list(ids(cloud.url + suffix, storage_options=cloud.options)))) == list(
            range(60, 90) if "deep" in suffix else range(count)
        )


@listing_clouds
def test_without_the_right_to_list(folder, cloud):
    """The services then deny what is missing too."""
    cloud.fill(folder)

    def may_only_read(request):
        lists = any(word in request.path for word in ("list-type", "/o?", "comp=list", "/tree/"))
        absent = any(word in request.path for word in ("00004.tar", "unfinished"))
        return (403, "AccessDenied") if lists or absent else None

    (cloud.front or cloud.server).fault = may_only_read
    assert len(sf.shards(cloud.url, storage_options=cloud.options)) == 120
    assert len(sf.shards(cloud.url + SHARDS, storage_options=cloud.options)) == 120
    five = cloud.url + "/shard-00000{0..4}.tar"
    assert len(sf.shards(five, storage_options=cloud.options, missing="skip")) == 120
    with pytest.raises(sf.ShardflowError, match=r"000004\.tar: access denied"):
        sf.shards(five, storage_options=cloud.options)
    apart = [cloud.url + "/shard-000000.tar", cloud.url + "/other/shard-000004.tar"]
    assert len(sf.shards(apart, storage_options=cloud.options, missing="skip")) == 30
    with pytest.raises(sf.ShardflowError, match="access denied"):
        sf.shards([*apart, cloud.url + "/other/00004.tar"], storage_options=cloud.options, missing="skip")


@listing_clouds
@pytest.mark.parametrize("name", ["set[v2]", "what?"])
def test_what_is_written_is_read_back(cloud, name):
    for dest, first in ((name, 0), ("set2", 100), ("whatx", 200)):  # the others would match it as a pattern
        with sf.ShardWriter(f"{cloud.url}/{dest}", max_samples=2, storage_options=cloud.options) as out:
            for i in range(first, first + 3):
                out.write({"__key__": str(i), "cls": i})
    for suffix in ("", "/shardflow.json", "/*.tar", "/shard-00000?.tar", "/shard-00000{0..1}.tar"):
        assert sorted(flat(list(ids(f"{cloud.url}/{name}{suffix}", storage_options=cloud.options)))) == [0, 1, 2]
    assert not [each for each in Storage(cloud.options).files(f"{cloud.url}/{name}") if "partial" in each]


def test_tables_are_read_through_faults(cloud, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [f"{i} " * 3000 for i in range(400)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "t.parquet", compression=None, row_group_size=150)
    cloud.put("t.parquet", (tmp_path / "t.parquet").read_bytes())
    cloud.put("t.jsonl", "".join(f'{{"text": "{text}"}}\n' for text in texts).encode())
    for name in ("t.parquet", "t.jsonl"):
        cloud.server.fault = in_turn(None, "cut", None, 503, most=12)
        dest = tmp_path / name.replace(".", "-")
        sf.write(f"{cloud.url}/{name}", dest, storage_options=cloud.options, fields={"txt": "text"})
        assert [sample["txt"].decode() for sample in sf.shards(dest)] == texts
