"""Reads that are far slower than their peers, and servers that ask for fewer."""

import itertools
import threading
import time
from email.utils import formatdate

import pytest

import shardflow as sf
from shardflow.storage import pace
from shardflow.storage.pace import Pace
from shardflow.storage.store import Storage
from tests.support.data import ids, numbered
from tests.support.servers import Files, Refuse
from tests.support.storage import epoch, in_turn, is_read_of_shard, on_shards, sound_batches

LONG = 150  # seconds of retry_deadline, with which a stall alone would be noticed after 15


@pytest.fixture
def server(folder):
    with Files(folder) as files:
        yield files


def warmed_up(url, options=None):
    """A storage that has seen enough quick reads to know a slow one."""
    storage = Storage(options, retry_deadline=LONG)
    for _ in range(10):
        storage.read_range(url, 0, 100_000)
    storage.counts.clear()
    return storage


def test_a_straggler_is_overtaken(folder, cloud):
    data = (folder / "shard-000000.tar").read_bytes()
    cloud.put("a.tar", data)
    storage = warmed_up(cloud.url + "/a.tar", cloud.options)
    faults = {f"bytes={start}-99999": fault for start, fault in enumerate(["mute", "stall", "drip"], 1)}
    cloud.server.fault = lambda request: faults.pop(request.headers["Range"], None)
    for start in (1, 2, 3):
        assert storage.read_range(cloud.url + "/a.tar", start, 100_000) == data[start:100_000]
    assert storage.counts["hedges"] >= 3 and storage.counts["hedges_won"] and not storage.counts["retries"]


def test_the_loader_counts_its_hedges(folder, server, monkeypatch):
    # The muted request must be one that the epoch waits for: neither a hedge, nor a read for the next epoch.
    monkeypatch.setattr(pace, "_LEAST_FOR_ANSWER", 2.0)
    monkeypatch.setattr(pace, "_LEAST_FOR_BYTES", 2.0)
    asked = set()

    def mute_the_thirteenth(request):
        read = request.path, request.headers["Range"]
        is_new = read not in asked
        asked.add(read)
        return is_new and is_read_of_shard(request) and next(reads) == 12 and "mute"

    reads = itertools.count()
    server.fault = mute_the_thirteenth
    batches, stats = epoch(server.url, workers=0, retry_deadline=LONG)
    assert batches == sound_batches(folder)
    assert stats["hedges"] >= stats["hedges_won"] >= 1 and not stats["retries"]


def test_a_hedge_that_straggles_or_fails_gets_another(folder, server):
    url = f"{server.url}/shard-000000.tar"
    storage = warmed_up(url)
    server.fault = on_shards("mute", "mute", 500)
    assert storage.read_range(url, 5, 5000) == (folder / "shard-000000.tar").read_bytes()[5:5000]
    assert storage.counts["hedges"] >= 3 and storage.counts["hedges_won"] and not storage.counts["retries"]


def test_a_stream_goes_on_over_the_hedges_connection(tmp_path):
    numbered(tmp_path, 240, 240, bin=lambda i: bytes([i]) * 100_000)
    with Files(tmp_path) as server:
        server.fault = on_shards("stall")
        batches, stats = epoch(f"{server.url}/shard-000000.tar", index=False, retry_deadline=LONG)
    assert batches == epoch(tmp_path, index=False)[0]
    assert stats["hedges_won"] >= 1 and not stats["retries"]


def test_a_server_that_only_drips_is_given_up_on(server, no_hedges):
    pipe = ids(server.url, retry_deadline=1)
    server.fault = lambda request: "drip" if is_read_of_shard(request) else None
    with pytest.raises(sf.ShardflowError, match=r"gave up.*sent only"):
        list(pipe)


def test_hedges_are_bounded(monkeypatch):
    monkeypatch.setattr(pace, "_EARNED_A_SECOND", 0)
    server = Pace()
    granted = 0
    for _ in range(1000):
        server.note_answer(0.01)
        granted += server.take_hedge(very_late=False)
    assert 50 <= granted <= 58
    assert server.take_hedge(very_late=True)


def test_patience_follows_the_peers():
    server = Pace()
    for seconds in [0.2] * 98 + [5.0] * 2:
        server.note_answer(seconds)
        server.note_bytes(4 << 20, 5 * seconds, streamed=False)
    assert 0.3 < server.answer_patience() < 1
    assert 2 < server.bytes_patience(4 << 20) < 5


def test_no_hedge_is_sent_to_a_server_that_throttles(server):
    url = f"{server.url}/shard-000000.tar"
    storage = warmed_up(url)
    turns = itertools.count()
    server.fault = lambda request: time.sleep(0.6) if next(turns) else 429
    assert len(storage.read_range(url, 0, 10)) == 10
    assert (storage.counts["throttled"], storage.counts["hedges"], storage.counts["requests"]) == (1, 0, 2)


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "900"},
        {"Retry-After": formatdate(1900, usegmt=True), "Date": formatdate(1000, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=900'},
    ],
)
def test_a_pause_past_the_deadline_is_an_error_at_once(server, headers, no_hedges):
    server.fault = lambda request: Refuse(429, headers=headers)
    with pytest.raises(sf.ShardflowError, match=r"pause of (900|89\d) s.*retry_deadline") as refused:
        sf.shards(server.url)
    assert len(server.requests) == 1
    server.fault = lambda request: None
    assert len(sf.shards(server.url)) == 120 and refused.value  # its traceback keeps the client alive


@pytest.mark.parametrize("value", ["soon", "-5", "", "1e9", "Mon, 99 Foo 99999 25:61:61 GMT", "1 Jan 99999 0:0 GMT"])
def test_a_retry_after_that_makes_no_sense_is_left_aside(server, value):
    server.fault = in_turn(Refuse(503, headers={"Retry-After": value}), most=1)
    assert len(sf.shards(server.url)) == 120


def test_closing_ends_the_reads_that_hang_and_their_hedges(server):
    def own_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("shardflow")}

    before = own_threads()
    loader = sf.Loader(ids(server.url, retry_deadline=LONG), timeout=3)
    connections = []
    server.fault = lambda request: connections.append(request.connection) or "mute"
    with pytest.raises(sf.ShardflowError, match="stuck reading"), loader:
        list(loader)
    assert loader.stats()["hedges"]
    for thread in own_threads() - before:
        thread.join(10)
    assert own_threads() <= before
    assert [each.recv(1) for each in connections] == [b""] * len(connections)
