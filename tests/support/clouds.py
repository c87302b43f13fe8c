"""Emulators of Azure and Google Cloud Storage on loopback."""

import base64
import contextlib
import functools
import os
import re
import socket
import subprocess
import threading
import time
from urllib.parse import unquote

from tests.support.minio import ROOT, free_port
from tests.support.servers import Quiet, Relay

# No client may look for a metadata server, send telemetry, or find its way to the real service.
ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_XET": "1",
}
AZURITE = ROOT / ".cache/azurite/node_modules/.bin/azurite-blob"
ACCOUNT = "dummy"
ACCOUNT_KEY = base64.b64encode(b"dummy-key").decode()


def new_name():
    return f"bucket-{os.urandom(6).hex()}"


def connection_string(server_url, credential=f"AccountKey={ACCOUNT_KEY}"):
    return f"AccountName={ACCOUNT};{credential};BlobEndpoint={server_url}/{ACCOUNT}"


class Azurite:
    """Owns the emulator's process."""

    def __enter__(self):
        from azure.storage.blob import BlobServiceClient

        self.port = free_port()
        flags = ["--inMemoryPersistence", "--silent", "--disableTelemetry", "--skipApiVersionCheck"]
        self._process = subprocess.Popen(
            [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(self.port), *flags],
            env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"},
            stdout=subprocess.DEVNULL,
        )
        self.client = BlobServiceClient.from_connection_string(connection_string(f"http://127.0.0.1:{self.port}"))
        for _ in range(900):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError("Azurite did not start")

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


class GcsEmulator:
    """gcp-storage-emulator's handlers, on a server that takes many requests at once."""

    def __enter__(self):
        from gcp_storage_emulator.server import RequestHandler
        from gcp_storage_emulator.storage import Storage

        self.storage = Storage(use_memory_fs=True)
        self._server = Quiet(("127.0.0.1", 0), functools.partial(RequestHandler, self.storage))
        self.port = self._server.server_port
        self.options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{self.port}"}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class GcsRelay(Relay):
    """Adds the header with a download's generation, which the service sends and the emulator does not."""

    def __init__(self, emulator):
        super().__init__(emulator.port)
        self._storage = emulator.storage

    @contextlib.contextmanager
    def respond(self, request, body):
        with super().respond(request, body) as (status, headers, parts):
            if status < 300 and (found := re.match(r"/download/storage/v1/b/([^/]+)/o/([^?]+)", request.path)):
                headers["x-goog-generation"] = self._storage.get_file_obj(found[1], unquote(found[2]))["generation"]
            yield status, headers, parts
