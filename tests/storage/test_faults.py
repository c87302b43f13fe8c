"""MinIO and HTTP servers behind faults."""

import gzip
import itertools
import threading

import fsspec
import pytest
from torch.utils.data import DataLoader

import shardflow as sf
from tests.support.data import flat, ids, numbered, plain
from tests.support.minio import Minio
from tests.support.ranks import cli
from tests.support.servers import Files, Relay

both_ways = pytest.mark.parametrize("index", ["auto", False])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("faults"), 120, 30, bin=lambda i: bytes([i]) * 20_000)


@pytest.fixture(scope="module")
def remote(folder, minio):
    return minio.upload(folder)


def epoch(source, **options):
    with sf.Loader(
        sf.shards(source, block_size="128KiB", window_size="512KiB", **options).shuffle().batch(16)
    ) as loader:
        return plain(list(loader)), loader.stats()


def in_turn(*faults, most=10**9):
    turns = itertools.islice(itertools.cycle(faults), most)
    return lambda request: next(turns, None) if request.command == "GET" else None


FAULTS = {
    "cuts": lambda: in_turn("cut", "cut", None),
    "stalls": lambda: in_turn(None, "stall", most=8),
    "bursts": lambda: in_turn(None, 500, 500, (503, "SlowDown"), None, None, 502, 429, None, None, most=50),
    "expired tokens": lambda: in_turn(None, None, (400, "ExpiredToken"), most=9),
}


@both_ways
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_change_no_batch(folder, remote, relay, fault, index):
    relay.fault = FAULTS[fault]()
    batches, _ = epoch(remote, index=index, storage_options=relay.options, retry_deadline=10)
    assert batches == epoch(folder, index=index)[0]


@both_ways
def test_a_cut_read_goes_on_at_its_offset(folder, remote, relay, index):
    pipe = sf.shards(remote, index=index, storage_options=relay.options)
    relay.fault = in_turn("cut", most=12)
    loader = sf.Loader(pipe, workers=0)
    assert len(list(loader)) == 120 and loader.stats()["retries"] >= 12
    assert relay.bytes_sent(r"\.tar$") <= sum(path.stat().st_size for path in folder.glob("*.tar"))


@both_ways
def test_the_server_may_restart(folder, minio, tmp_path, index):
    with Minio(tmp_path) as server, Relay(server.port) as relay:
        url, requests = server.upload(folder), itertools.count()
        restart = threading.Thread(target=server.start)

        def fault(request):
            if request.path.endswith(".tar") and next(requests) == 2:
                server.stop()
                restart.start()

        relay.fault = fault
        batches, stats = epoch(url, index=index, storage_options=server.options | {"endpoint_url": relay.url})
        restart.join()
    assert stats["retries"] and batches == epoch(folder, index=index)[0]


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_an_epoch_fetches_each_byte_once(folder, remote, relay, world_size):
    for rank in range(world_size):
        list(sf.Loader(ids(remote, storage_options=relay.options, rank=rank, world_size=world_size), workers=0))
    assert relay.bytes_sent() < 1.05 * sum(path.stat().st_size for path in folder.glob("*.tar"))


def test_an_outage_is_never_taken_for_no_manifest(folder, remote, relay):
    with Files(folder) as files:
        for server, url, options in ((relay, remote, relay.options), (files, files.url, None)):
            server.fault = lambda request: 503 if "shardflow.json" in request.path else None
            with pytest.raises(sf.ShardflowError, match=r"shardflow\.json: gave up.*503"):
                sf.shards(url + "/shard-000000.tar", storage_options=options, retry_deadline=0.5)


def test_an_outage_is_never_skipped(remote, relay):
    pipe = ids(remote, storage_options=relay.options, retry_deadline=0.5, errors="skip")
    relay.fault = lambda request: 500
    with pytest.raises(sf.ShardflowError, match="gave up"):
        list(pipe)


def test_permanent_errors_are_not_retried_and_name_the_fix(remote, relay, monkeypatch):
    endpoint = {"endpoint_url": relay.url}
    cases = [
        (remote, relay.options | {"secret": "wrong"}, "access denied.*AWS_PROFILE"),
        (remote, endpoint | {"anon": True}, "access denied"),
        (remote + "/nope.tar", relay.options, "nope.tar: not found"),
        (remote + "-nope", relay.options, "no shards here"),
        ("s3://no-such-bucket/x", relay.options, "no such bucket"),
        (remote, endpoint | {"profile": "nope"}, "nope"),
        (remote, endpoint, "no credentials.*AWS_ACCESS_KEY_ID"),
    ]
    for url, options, message in cases:
        if options == endpoint:
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        relay.requests.clear()
        with pytest.raises(sf.ShardflowError, match=message) as caught:
            sf.shards(url, storage_options=options)
        assert url in str(caught.value) and len(relay.requests) <= 3


def test_aws_variables_and_profiles_work(remote, minio, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    assert len(sf.shards(remote)) == 120
    (tmp_path / "keys").write_text(
        "[team]\naws_access_key_id={key}\naws_secret_access_key={secret}\n".format(**minio.options)
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "120 samples" in cli("info", remote, "--profile", "team", "--endpoint-url", minio.endpoint).stdout
    assert "access denied" in cli("info", remote, "--anonymous", ok=False).stderr


@both_ways
def test_an_object_that_changes_is_noticed(minio, tmp_path, index):
    url = minio.upload(numbered(tmp_path / "a", 10, txt=lambda i: "old"))
    pipe = sf.shards(url, index=index, storage_options=minio.options, errors="skip", verify=False)
    assert len(list(pipe)) == 10
    minio.fs.put_file(
        str(numbered(tmp_path / "b", 10, txt=lambda i: "new") / "shard-000000.tar"), url + "/shard-000000.tar"
    )
    with pytest.raises(sf.ShardflowError, match="changed while"):
        list(pipe)


def test_clients_work_after_a_fork(remote, minio):
    pipe = ids(remote, storage_options=minio.options)
    assert len(list(pipe)) == 120
    assert sorted(flat(list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")))) == list(
        range(120)
    )


@both_ways
def test_http_through_cuts(folder, index):
    with Files(folder) as server:
        server.fault = in_turn("cut", 503, None)
        assert epoch(server.url, index=index)[0] == epoch(folder, index=index)[0]


def test_a_server_that_ignores_range_is_streamed(folder, caplog):
    with Files(folder, ranges=False) as server:
        server.fault = in_turn(None, None, "cut")
        assert epoch(server.url + "/shard-00000{0..3}.tar")[0] == epoch(folder, index=False)[0]
        assert "ignores Range" in caplog.text
        with pytest.raises(sf.ShardflowError, match="ignores Range"):
            sf.shards(server.url, index=True)


def test_secrets_in_urls_stay_out_of_messages_samples_and_states(folder, remote, minio, caplog):
    signed = [minio.fs.sign(f"{remote}/shard-00000{i}.tar") for i in range(2)]
    loader = sf.Loader(pipe := sf.shards(signed).batch(60))
    text = f"{next(iter(loader))['__url__']} {loader.state_dict()} {pipe!r}"
    with Files(folder) as server:
        login = server.url.replace("//", "//user:hunter2@")
        for source in (
            f"{login}/nope.tar?Signature=hunter2",
            f"pipe:false '{login}/a?x=hunter2' -H 'Authorization: Bearer hunter2'",
        ):
            with pytest.raises(sf.ShardflowError) as caught:
                list(sf.shards(source))
            text += str(caught.value)
    assert "shard-000001.tar" in text and not any(secret in text + caplog.text for secret in ("Signature", "hunter2"))


@pytest.mark.parametrize(
    ("command", "message"),
    [("true", "empty"), ("echo oops >&2; exit 3", "status 3: oops"), ("cat {}; exit 1", "status 1")],
)
def test_a_pipe_that_fails_or_prints_nothing(folder, command, message):
    with pytest.raises(sf.ShardflowError, match=message):
        list(sf.shards("pipe:" + command.format(folder / "shard-000000.tar"), errors="skip"))


def test_any_fsspec_file_system(tmp_path):
    url = f"memory://{tmp_path.name}/data"
    assert sorted(flat(list(ids(numbered(url, 25))))) == list(range(25))
    fs = fsspec.filesystem("memory")
    fs.pipe_file(url + "-gz/a.tgz", gzip.compress(fs.cat_file(url + "/shard-000001.tar")))
    assert sorted(flat(list(ids(url + "-gz/*.tgz")))) == list(range(10, 20))
    with pytest.raises(sf.ShardflowError, match="nope"):
        sf.shards("nope://bucket/a.tar")
