"""Faults that are particular to S3, and those of commands and other file systems."""

import contextlib
import gzip
import itertools
import threading

import fsspec
import pytest

import shardflow as sf
from tests.support.data import flat, ids, numbered
from tests.support.minio import Minio
from tests.support.ranks import cli
from tests.support.servers import Files, Relay
from tests.support.storage import epoch, in_turn

both_ways = pytest.mark.parametrize("index", ["auto", False])


@pytest.fixture(scope="module")
def remote(folder, minio):
    return minio.upload(folder)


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
def test_a_cut_read_goes_on_at_its_offset(folder, remote, relay, index, no_hedges):
    pipe = sf.shards(remote, index=index, storage_options=relay.options)
    relay.fault = in_turn("cut", most=12)
    loader = sf.Loader(pipe, workers=0)
    assert len(list(loader)) == 120 and loader.stats()["retries"] >= 12
    assert relay.bytes_sent(r"\.tar$") <= sum(path.stat().st_size for path in folder.glob("*.tar"))


class WithoutRetryAfter(Relay):
    """A request that meets MinIO as it starts is told to come back in 60 s, and the loader would obey."""

    @contextlib.contextmanager
    def respond(self, request, body):
        with super().respond(request, body) as (status, headers, parts):
            headers.pop("Retry-After", None)
            yield status, headers, parts


@both_ways
def test_the_server_may_restart(folder, minio, tmp_path, index):
    with Minio(tmp_path) as server, WithoutRetryAfter(server.port) as relay:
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
def test_an_epoch_fetches_each_byte_once(folder, remote, relay, world_size, no_hedges):
    for rank in range(world_size):
        list(sf.Loader(ids(remote, storage_options=relay.options, rank=rank, world_size=world_size), workers=0))
    assert relay.bytes_sent() < 1.05 * sum(path.stat().st_size for path in folder.glob("*.tar"))


def test_permanent_errors_are_not_retried_and_name_the_fix(remote, relay, monkeypatch, no_hedges):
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
    assert len(sf.shards(numbered(url + "[v2]", 12))) == 12


def test_a_missing_package_names_its_extra(monkeypatch):
    def missing(scheme):
        raise ImportError("Please install gcsfs")

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(sf.ShardflowError, match=r"\[gcs\] extra"):
        sf.shards("gs://bucket/a.tar")


def test_a_local_folder_with_brackets_takes_a_pattern(tmp_path):
    numbered(tmp_path / "set[v2]", 3)
    numbered(tmp_path / "set2", 5)
    assert len(sf.shards(tmp_path / "set[v2]/*.tar")) == 3
    assert len(sf.shards(tmp_path / "set[12]/*.tar")) == 5
    numbered(tmp_path / "set[v2]/part1", 7)
    numbered(tmp_path / "set2/part1", 9)
    assert len(sf.shards(tmp_path / "set[v2]/part?/*.tar")) == len(sf.shards(tmp_path / "set[v2]/part[0-9]/*")) == 7
