"""S3's credentials, options and uploads."""

import base64
import datetime
import gc
import json
import os
import re
import weakref
from collections import Counter

import aiobotocore.session
import pytest
import s3fs

import shardflow as sf
from shardflow.limits import MiB
from shardflow.storage.services import s3_client
from shardflow.storage.store import Storage
from tests.support.data import flat, ids
from tests.support.minio import KEY, SECRET
from tests.support.servers import Files, Refuse, Relay
from tests.support.storage import on_shards

ALL = list(range(120))


def numbers(source, options, **more):
    return sorted(flat(list(ids(source, storage_options=options, retry_deadline=10, **more))))


@pytest.fixture
def bucket(folder, tmp_path):
    """A server that checks no signature, and whose bucket "b" holds the shards. It cannot list."""
    (tmp_path / "served").mkdir()
    (tmp_path / "served/b").symlink_to(folder)
    with Files(tmp_path / "served") as server:
        server.options = {"endpoint_url": server.url}
        yield server


def guarded(check):
    """Listing is denied, as is whatever `check` refuses."""
    return lambda request: check(request) or ((403, "AccessDenied") if "list-type" in request.path else None)


def test_sources_with_equal_options_share_a_client(folder, s3, monkeypatch):
    made = []
    make = s3fs.S3FileSystem.__init__
    monkeypatch.setattr(
        s3fs.S3FileSystem, "__init__", lambda fs, **given: made.append(weakref.ref(fs)) or make(fs, **given)
    )
    s3.fill(folder)
    pipes = {name: sf.shards(s3.url, storage_options=dict(s3.options)) for name in "abcde"}
    assert len(list(sf.mix(pipes, dict.fromkeys(pipes, 1)).take(50))) == 50 and len(made) == 1
    with pytest.raises(sf.ShardflowError, match="access denied"):
        sf.shards(s3.url, storage_options=s3.options | {"secret": "wrong"})
    del pipes
    gc.collect()
    assert made[0]() is None


def test_a_new_source_sees_new_keys(folder, s3, tmp_path, monkeypatch):
    s3.fill(folder)
    options = {"endpoint_url": s3.server.url, "profile": "team"}
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    (tmp_path / "keys").write_text(f"[team]\naws_access_key_id={KEY}\naws_secret_access_key=wrong\n")
    with pytest.raises(sf.ShardflowError, match="access denied") as kept:
        sf.shards(s3.url, storage_options=options)
    (tmp_path / "keys").write_text(f"[team]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    assert len(sf.shards(s3.url, storage_options=options)) == 120
    assert "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE" in str(kept.value)


@pytest.mark.parametrize("renewal", ["ahead of time", "after a refusal"])
def test_credentials_are_refreshed(bucket, tmp_path, monkeypatch, renewal):
    def issue(token):
        credentials = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "SessionToken": token}
        if renewal == "ahead of time":
            soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=5)
            credentials["Expiration"] = soon.isoformat()
        (tmp_path / "issued").write_text(json.dumps(credentials))
        bucket.fault = guarded(
            lambda request: request.headers["X-Amz-Security-Token"] != token and (400, "ExpiredToken")
        )

    (tmp_path / "config").write_text(f"[profile team]\ncredential_process = cat {tmp_path / 'issued'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if renewal == "ahead of time":
        monkeypatch.setattr(s3_client, "_SIGNATURE_SECONDS", 0)
    issue("first")
    loader = sf.Loader(ids("s3://b", storage_options=bucket.options | {"profile": "team"}), workers=0)
    assert len(list(loader)) == 120
    issue("second")
    assert len(list(loader)) == 120
    assert bool(loader.stats()["retries"]) == (renewal == "after a refusal")


def test_a_signature_that_has_grown_old_is_made_anew(folder, s3, no_hedges):
    pipe = ids(s3.fill(folder).url, storage_options=s3.options)
    assert len(list(pipe)) == 120
    s3.server.fault = on_shards((403, "RequestTimeTooSkewed"))
    assert len(list(pipe)) == 120


def test_a_bucket_in_another_region(bucket, no_hedges):
    def in_ireland(request):
        if "/eu-west-1/" not in request.headers["Authorization"]:
            wrong.append(request.path)
            return Refuse(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})

    wrong = []
    bucket.fault = guarded(in_ireland)
    assert numbers("s3://b", bucket.options) == ALL and len(wrong) == 2


def test_every_option_reaches_the_reads(bucket):
    key = base64.b64encode(b"k" * 32).decode()
    wanted = {"x-amz-request-payer": "requester", "x-amz-server-side-encryption-customer-key": key, "X-Hook": "ours"}

    def check(request):
        signed = re.search("SignedHeaders=([^,]*)", request.headers["Authorization"])[1].split(";")
        is_sound = all(request.headers[name] == value and name.lower() in signed for name, value in wanted.items())
        return None if is_sound and "team/1" in request.headers["User-Agent"] else (403, "AccessDenied")

    session = aiobotocore.session.AioSession()
    session.register("before-sign.s3", lambda request, **_: request.headers.add_header("X-Hook", "ours"))
    options = {
        "requester_pays": True,
        "s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"},
        "config_kwargs": {"user_agent_extra": "team/1"},
        "session": session,
    }
    bucket.fault = guarded(check)
    assert numbers("s3://b", bucket.options | options) == ALL


def test_certificates_are_trusted_as_botocore_does(folder, minio, tls, tmp_path, monkeypatch):
    url = minio.upload(folder)
    with Relay(minio.port, tls=tls) as relay:
        options = minio.options | {"endpoint_url": relay.url}
        with pytest.raises(sf.ShardflowError, match="AWS_CA_BUNDLE"):
            sf.shards(url, storage_options=options)
        assert numbers(url, options | {"client_kwargs": {"verify": False}}) == ALL
        assert numbers(url, options | {"client_kwargs": {"verify": str(tmp_path / "ca.pem")}}) == ALL
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert numbers(url, options) == ALL


def test_a_proxy_from_the_options_or_the_environment(bucket, monkeypatch):
    bucket.fault = guarded(lambda request: not request.path.startswith("http://127.0.0.1:9/") and 400)
    assert numbers("s3://b", {"config_kwargs": {"proxies": {"http": bucket.url}}}) == ALL
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", bucket.url)
    assert numbers("s3://b", {}) == ALL


def test_s3_express_is_listed_by_whole_folders(folder, minio, relay, monkeypatch):
    monkeypatch.setattr("shardflow.storage.services.s3._DIRECTORY_BUCKET", "")  # MinIO has no sessions to give
    url = minio.upload(folder)
    relay.fault = lambda request: re.search(r"prefix=[^&]*(?<!%2F)&", request.path) and (400, "InvalidRequest")
    assert numbers(url + "/shard-00000{0..3}.tar", relay.options) == ALL
    assert numbers(url + "/shard-000000*", relay.options) == ALL[:30]


class TestUploads:
    @pytest.fixture(autouse=True)
    def _small_parts(self, monkeypatch):
        monkeypatch.setattr("shardflow.storage.parts.PART_BYTES", 5 * MiB)
        self.data = os.urandom(16 * MiB)

    def test_only_the_part_that_failed_is_sent_again(self, minio, s3):
        turns = Counter()

        def fail_once(request):
            step = re.sub(r"uploadId=[^&]*", "", request.path.partition("?")[2]).strip("&")
            turns[step] += 1
            return (503, "SlowDown") if step in ("partNumber=2", "") and turns[step] == 1 else None

        s3.server.fault = fail_once
        Storage(s3.options).write(s3.url + "/a.tar", self.data)
        assert minio.fs.cat_file(s3.url + "/a.tar") == self.data
        assert [turns[f"partNumber={number}"] for number in (1, 2, 3, 4)] == [1, 2, 1, 1]

    def test_one_that_outlasts_the_deadline_is_retried(self, minio, s3):
        s3.server.latency = 0.3
        s3.server.fault = lambda request: 500 if len(s3.server.requests) == 1 else None
        Storage(s3.options, retry_deadline=0.1).write(s3.url + "/a", b"small")
        assert minio.fs.cat_file(s3.url + "/a") == b"small"

    def test_one_that_fails_is_aborted(self, minio, s3):
        s3.server.fault = lambda request: (403, "AccessDenied") if "partNumber=3" in request.path else None
        with pytest.raises(sf.ShardflowError, match=r"a\.tar: access denied"):
            Storage(s3.options).write(s3.url + "/a.tar", self.data)
        assert not minio.fs.exists(s3.url + "/a.tar") and not minio.fs.list_multipart_uploads(s3.url.split("/")[2])

    def test_one_that_the_server_lost_starts_again(self, minio, s3):
        losses = iter([(404, "NoSuchUpload")])
        s3.server.fault = lambda request: (
            request.command == "POST" and "uploadId" in request.path and next(losses, None)
        )
        Storage(s3.options).write(s3.url + "/a.tar", self.data)
        assert minio.fs.cat_file(s3.url + "/a.tar") == self.data

    def test_the_payer_and_extra_arguments_are_sent(self, minio, s3):
        s3.server.fault = lambda request: (
            request.headers["x-amz-request-payer"] != "requester" and (403, "AccessDenied")
        )
        storage = Storage(s3.options | {"requester_pays": True, "s3_additional_kwargs": {"Metadata": {"team": "ours"}}})
        for name, data in {"small": b"1", "large": self.data}.items():
            storage.write(f"{s3.url}/{name}", data)
            assert minio.fs.metadata(f"{s3.url}/{name}") == {"team": "ours"}
        storage.delete(f"{s3.url}/small")
        assert list(storage.files(s3.url)) == ["large"]
