import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from shardflow import native
from shardflow.storage.pace import Pace
from tests.support import clouds
from tests.support.minio import ENVIRONMENT, Minio, find_minio
from tests.support.servers import Relay

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_THE_USERS = ("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN")
for name in [name for name in os.environ if name.upper().startswith(_THE_USERS) or name in ("RANK", "WORLD_SIZE")]:
    del os.environ[name]
os.environ.update(clouds.ENVIRONMENT)
os.environ.update(ENVIRONMENT, AWS_ENDPOINT_URL="http://127.0.0.1:9", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many child processes would compile the package again
sys.dont_write_bytecode = False  # and so would each run, with every test file
# A shell starts a background job with SIGINT ignored, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs. Other tests start more ranks than there may be GPUs."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """What has outlived a test file is mostly imported modules, which each full collection would walk through."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    require(find_minio(), "MinIO is not installed; `make test` fetches it with micromamba, mamba or conda")
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def launcher():
    from tests.support.launcher import Launcher  # torch must not be imported before the environment is set

    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def relay(minio):
    with Relay(minio.port) as server:
        server.options = minio.options | {"endpoint_url": server.url}
        yield server


@pytest.fixture
def no_hedges(monkeypatch):
    """For tests that count requests or bytes, which a busy machine would otherwise add to."""
    monkeypatch.setattr(Pace, "take_hedge", lambda self, very_late: False)


@pytest.fixture
def extension():
    require(native.extension, "the C extension is not built")
    return native.extension


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Makes a new folder at each call, for property tests."""
    return lambda: tmp_path_factory.mktemp("example")
