"""A real S3 server on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from shardflow.deferred import cached

ROOT = Path(__file__).parents[2]
KEY, SECRET = "dummy-key", "dummy-secret"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def find_minio():
    return shutil.which("minio", path=f"{ROOT / '.cache/tools/bin'}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Minio:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        self.process = None

    def start(self):
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        settings |= {"CALLHOME_ENABLE": "off", "CI_CD": "on"}
        command = [find_minio(), "server", self.folder / "data", "--address", f"127.0.0.1:{self.port}", "--quiet"]
        self.process = subprocess.Popen(
            [*command, "--certs-dir", self.folder / "certs"],
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for _ in range(600):
            try:
                urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster", timeout=1).close()
                return self
            except OSError:
                time.sleep(0.1)
        self.stop()
        raise RuntimeError("MinIO did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()

    @cached
    def fs(self):
        import s3fs

        # A forked child empties fsspec's cache, and closing a client there leaves the parent's connections deaf.
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False, skip_instance_cache=True)

    def bucket(self):
        name = f"bucket-{os.urandom(6).hex()}"
        self.fs.mkdir(name)
        return f"s3://{name}"

    def upload(self, folder):
        url = f"{self.bucket()}/data"
        for path in Path(folder).iterdir():
            self.fs.put_file(str(path), f"{url}/{path.name}")
        return url
