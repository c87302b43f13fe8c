"""The remote workload: the photo shards on MinIO, behind a relay that slows it down."""

import contextlib
import os
import tempfile

from tests.support.minio import Minio
from tests.support.servers import Relay


def relay_to(server):
    return Relay(server.port, latency=0.03, rate=50e6)


@contextlib.contextmanager
def serving(root, **folders):
    """Tells the contenders the URLs through the environment. `folders` are more to upload, by their variables."""
    with (
        tempfile.TemporaryDirectory(dir=root) as scratch,
        Minio(scratch) as server,
        relay_to(server) as relay,
    ):
        os.environ.update(BENCH_URL=server.upload(root / "photos/shards"), BENCH_ENDPOINT=relay.url)
        os.environ.update({variable: server.upload(folder) for variable, folder in folders.items()})
        os.sync()
        yield server
