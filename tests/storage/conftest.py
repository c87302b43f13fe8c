"""Each kind of object storage, behind a server that can be told to misbehave."""

import contextlib
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import trustme

from tests.conftest import require
from tests.support import clouds
from tests.support.data import numbered
from tests.support.hub import Cdn, Hub
from tests.support.servers import Files, Relay


class Cloud(NamedTuple):
    """An empty folder in some storage."""

    url: str
    options: dict
    server: Any  # that which sends the shards' bytes
    put: Callable[[str, bytes], object]  # not through the server
    front: Any = None  # that which is asked first, if it is another

    def fill(self, folder):
        for path in Path(folder).iterdir():
            self.put(path.name, path.read_bytes())
        return self

    def shard_requests(self):
        return [path for method, path in self.server.requests if is_shard(path) and method in ("GET", "HEAD")]


def is_shard(path):
    return path.partition("?")[0].endswith(".tar")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("faults"), 120, 30, bin=lambda i: bytes([i]) * 20_000)


@pytest.fixture(scope="session")
def azurite():
    require(clouds.AZURITE.exists(), "Azurite is not installed; `make test` fetches it with npm")
    with clouds.Azurite() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_emulator():
    with clouds.GcsEmulator() as server:
        yield server


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority, tmp_path, monkeypatch):
    """A server's context, whose certificate the environment trusts."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def _putter(folder):
    def put(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    return put


@pytest.fixture
def s3(minio, relay):
    url = f"{minio.bucket()}/data"
    return Cloud(url, relay.options, relay, lambda name, data: minio.fs.pipe_file(f"{url}/{name}", data))


@pytest.fixture
def s3_by_botocore(s3):
    return s3._replace(options=s3.options | {"config_kwargs": {"connector_args": {"keepalive_timeout": 10}}})


@pytest.fixture
def https(tmp_path, tls):
    with Files(tmp_path / "served", tls=tls) as server:
        yield Cloud(f"{server.url}/data", {}, server, _putter(tmp_path / "served/data"))


@pytest.fixture
def http_by_aiohttp(tmp_path):
    with Files(tmp_path / "served") as server:
        yield Cloud(f"{server.url}/data", {"cookies": {"a": "b"}}, server, _putter(tmp_path / "served/data"))


@pytest.fixture
def gs(gcs_emulator):
    import gcsfs

    fs = gcsfs.GCSFileSystem(**gcs_emulator.options, project="dummy")
    bucket = clouds.new_name()
    fs.mkdir(bucket)
    with clouds.GcsRelay(gcs_emulator) as server:
        options = gcs_emulator.options | {"endpoint_url": server.url}
        yield Cloud(f"gs://{bucket}/data", options, server, lambda name, data: fs.pipe(f"{bucket}/data/{name}", data))


@pytest.fixture
def az(azurite):
    container = azurite.client.create_container(clouds.new_name())

    def put(name, data):
        container.upload_blob(f"data/{name}", data, overwrite=True)

    with Relay(azurite.port) as server:
        options = {"connection_string": clouds.connection_string(server.url)}
        yield Cloud(f"az://{container.container_name}/data", options, server, put)


@pytest.fixture
def hf(tmp_path):
    root = tmp_path / "served"
    with contextlib.ExitStack() as stack:
        cdn = stack.enter_context(Cdn(root))
        hub = stack.enter_context(Hub(root, cdn))
        yield Cloud("hf://datasets/user/set/data", {"endpoint": hub.url}, cdn, _putter(root / "data"), hub)


@pytest.fixture(params=["s3", "s3_by_botocore", "https", "http_by_aiohttp", "gs", "az", "hf"])
def cloud(request):
    return request.getfixturevalue(request.param)
