"""The credentials and errors that are particular to Google Cloud Storage, Azure and the Hugging Face Hub."""

import datetime
import pickle
import time

import pytest

import shardflow as sf
from shardflow.storage import urls
from shardflow.storage.clients import options_for
from shardflow.storage.store import Storage
from tests.support import clouds
from tests.support.data import flat, ids, numbered
from tests.support.ranks import cli
from tests.support.servers import Files, Refuse
from tests.support.storage import epoch, on_shards, sound_batches

ALL = list(range(120))
HOUR = datetime.timedelta(hours=1)


def numbers(source, options, **more):
    return sorted(flat(list(ids(source, storage_options=options, retry_deadline=10, **more))))


def test_options_under_a_schemes_name_stay_with_it():
    options = {"gs": {"token": "anon"}, "az": {"anon": True}, "s3": {"profile": "p"}, "hf": {}, "all": 1}
    assert options_for(options, "gcs://b/a") == {"all": 1, "token": "anon"}
    assert options_for(options, "abfss://c@a/b") == {"all": 1, "anon": True}
    assert options_for(options, "s3a://b/a") == {"all": 1, "profile": "p"}


class TestGcs:
    def test_tokens_are_sent_and_refreshed(self, folder, gs):
        from google.auth.credentials import Credentials
        from google.auth.exceptions import RefreshError

        class Issued(Credentials):
            current = "first"
            outages = ()

            def refresh(self, request):
                if self.outages:
                    raise self.outages.pop()
                self.token = self.current

        credentials = Issued()
        gs.fill(folder).server.fault = lambda request: (
            request.headers["Authorization"] != f"Bearer {Issued.current}" and 401
        )
        pipe = ids(gs.url, storage_options=gs.options | {"token": credentials}, retry_deadline=0.3)
        assert len(list(pipe)) == 120
        Issued.current = "second"
        with pytest.raises(sf.ShardflowError, match=r"gave up.*no longer accepted"):
            list(pipe)
        credentials.expiry = datetime.datetime(2000, 1, 1)
        Issued.outages = [RefreshError("the token service is down", retryable=True)]
        assert len(list(pipe)) == 120

    def test_the_reader_pays(self, folder, gs):
        gs.fill(folder)
        unpaid = (400, "Bucket is a requester pays bucket but no user project provided.")
        gs.server.fault = lambda request: "userProject=ours" not in request.path and unpaid
        with pytest.raises(sf.ShardflowError, match="requester_pays"):
            sf.shards(gs.url, storage_options=gs.options)
        assert numbers(gs.url, gs.options | {"requester_pays": "ours"}) == ALL

    def test_gcsfs_takes_over_where_only_it_can(self, folder, gs, no_hedges):
        gs.fill(folder).server.fault = on_shards(400)
        assert numbers(gs.url, gs.options) == ALL
        gs.server.fault = lambda request: request.headers["X-Team"] != "ours" and 403
        assert numbers(gs.url, gs.options | {"session_kwargs": {"headers": {"X-Team": "ours"}}}) == ALL
        with pytest.raises(sf.ShardflowError, match="access denied"):
            sf.shards(gs.url, storage_options=gs.options | {"session_kwargs": {"headers": {}}})

    def test_a_denied_write_and_a_missing_bucket(self, gs):
        with pytest.raises(sf.ShardflowError, match="no such bucket"):
            sf.shards("gs://no-such-bucket/data", storage_options=gs.options)
        gs.server.fault = lambda request: 403
        with pytest.raises(sf.ShardflowError, match="access denied"):
            Storage(gs.options).write(gs.url + "/a", b"1")

    def test_the_cli_reads_anonymously(self, folder, gs, monkeypatch):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gs.fill(folder).server.url)
        assert "120 samples" in cli("info", gs.url, "--anonymous").stdout


class TestAzure:
    def test_a_sas_token_a_wrong_key_and_the_environment(self, folder, az, monkeypatch):
        from azure.storage.blob import generate_container_sas

        container = az.fill(folder).url.split("/")[2]
        expiry = datetime.datetime.now(datetime.timezone.utc) + HOUR
        token = generate_container_sas(clouds.ACCOUNT, container, clouds.ACCOUNT_KEY, permission="r", expiry=expiry)
        read_only = clouds.connection_string(az.server.url, f"SharedAccessSignature={token}")
        assert numbers(az.url, {"connection_string": read_only}) == ALL
        with pytest.raises(sf.ShardflowError, match="access denied"):
            Storage({"connection_string": read_only}).write(az.url + "/a", b"1")
        with pytest.raises(sf.ShardflowError, match="access denied"):
            numbers(az.url, {"connection_string": clouds.connection_string(az.server.url, "AccountKey=d3Jvbmc=")})
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", az.options["connection_string"])
        assert numbers(az.url, {}) == ALL

    def test_tokens_are_sent_and_refreshed(self, folder, tls):
        from azure.core.credentials import AccessToken

        class Issued:
            current = "first"

            async def get_token(self, scope):
                return AccessToken(self.current, int(time.time()) + 3600)

            async def close(self):
                pass

        with Files(folder.parent, tls=tls) as server:
            server.fault = lambda request: request.headers["Authorization"] != f"Bearer {Issued.current}" and 401
            options = {"account_name": "dummy", "account_host": f"127.0.0.1:{server.port}", "credential": Issued()}
            storage = Storage(options)
            url = f"az://{folder.name}/shard-000000.tar"
            assert len(storage.read_range(url, 0, 100)) == 100
            Issued.current = "second"
            assert len(storage.read_range(url, 0, 100)) == 100 and storage.counts["retries"] == 1

    def test_the_container_stays_in_a_url(self, folder, az):
        container = az.fill(folder).url.split("/")[2]
        url = f"abfss://{container}@dummy.dfs.core.windows.net/data"  # the connection string decides the server
        assert next(iter(sf.shards(url, storage_options=az.options)))["__url__"].startswith(url)
        assert urls.scrub(f"{url} http://user:hunter2@host/a") == f"{url} http://host/a"

    def test_only_the_block_that_failed_is_sent_again(self, az, monkeypatch):
        monkeypatch.setattr("shardflow.storage.parts.PART_BYTES", 1000)
        az.server.fault = lambda request: len(az.server.requests) == 2 and 503
        storage = Storage(az.options | {"max_concurrency": 1})
        storage.write(az.url + "/a", bytes(range(250)) * 14)
        assert len(az.server.requests) == 4 + 1 + 1
        assert storage.read(az.url + "/a", sf.Limits()) == bytes(range(250)) * 14
        az.server.fault = lambda request: 503
        with pytest.raises(sf.ShardflowError, match="gave up"):
            Storage(az.options, retry_deadline=0.01).write(az.url + "/b", b"1")

    def test_a_write_makes_its_container(self, az):
        url = f"az://{clouds.new_name()}/a#b"
        Storage(az.options).write(url, b"123")
        assert Storage(az.options).list(url.rpartition("/")[0]) == {"a#b": 3}


class TestHub:
    @pytest.mark.parametrize("index", ["auto", False])
    @pytest.mark.parametrize("spelling", ["hf", "a revision", "https"])
    def test_an_address_is_resolved_once_for_each_shard(self, folder, hf, spelling, index, no_hedges):
        hf.fill(folder)
        url, options = {
            "hf": (hf.url, hf.options),
            "a revision": ("hf://datasets/user/set@refs%2Fpr%2F1/data/*.tar", hf.options),
            "https": (f"{hf.front.url}/datasets/user/set/resolve/main/data/shard-00000{{0..3}}.tar", {}),
        }[spelling]
        assert epoch(url, index=index, storage_options=options)[0] == sound_batches(folder, index)
        assert len(hf.front.resolved()) == 4
        assert sum(path.startswith("/api/datasets") for _, path in hf.front.requests) <= 3

    def test_and_once_more_when_it_expires(self, folder, hf, no_hedges):
        pipe = ids(hf.fill(folder).url, storage_options=hf.options, block_size="64KiB")
        assert len(list(pipe)) == len(list(pipe)) == 120 and len(hf.front.resolved()) == 4
        hf.server.expire()
        assert len(list(pipe)) == 120 and len(hf.front.resolved()) == 8

    def test_all_proxy(self, folder, hf, monkeypatch):
        pipe = sf.shards(hf.fill(folder).url, storage_options=hf.options)
        with Files(folder) as proxy:
            monkeypatch.setenv("no_proxy", f"127.0.0.1:{hf.front.port}")
            monkeypatch.setenv("all_proxy", proxy.url)
            with pytest.raises(sf.ShardflowError, match="not found"):
                list(pickle.loads(pickle.dumps(pipe)))
        assert proxy.requests[0][1].startswith(hf.server.url)

    def test_a_new_source_sees_a_new_commit(self, hf, tmp_path):
        first = sf.shards(hf.fill(numbered(tmp_path / "a", 5)).url, storage_options=hf.options)
        hf.fill(numbered(tmp_path / "b", 25))
        assert (len(first), len(sf.shards(hf.url, storage_options=hf.options))) == (5, 25)

    @pytest.mark.parametrize(("gated", "advice"), [(False, "private: set HF_TOKEN"), (True, "accept the repository's")])
    def test_private_and_gated_data(self, folder, hf, gated, advice):
        hf.fill(folder)
        hf.front.token = "hf_dummy"
        hf.front.gated = gated
        with pytest.raises(sf.ShardflowError, match=f"access denied.*{advice}") as refused:
            sf.shards(hf.url, storage_options=hf.options)
        assert numbers(hf.url, hf.options | {"token": "hf_dummy"}) == ALL and not hf.server.saw_token
        hf.front.token = None
        assert len(sf.shards(hf.url, storage_options=hf.options)) == 120  # on the client that was refused
        assert hf.url in str(refused.value)

    def test_the_rate_limit_is_waited_out(self, folder, hf, no_hedges):
        limit = iter([Refuse(429, headers={"RateLimit": '"resolvers";r=0;t=1'})])
        hf.fill(folder).front.fault = lambda request: request.path.endswith(".tar") and next(limit, None)
        batches, stats = epoch(hf.url, storage_options=hf.options)
        assert batches == sound_batches(folder) and stats["throttled"] == 1
