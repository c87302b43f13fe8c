"""Scripts run as `python` and torchrun would run them, but forked from processes that have torch imported.

Importing takes most of a short job's time. A test of how a process starts, or of torchrun itself, uses ranks.py.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from tests.support.minio import ROOT

_TORCH = ("torch", "torch._dynamo", "numpy.random")  # optimizers and DDP import the second on first use
_TIMEOUT = 170


class _Server:
    """Owns a process of fork_server.py."""

    def __init__(self, modules):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", str(theirs.fileno()), *modules],
                cwd=ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},  # both are read only at the start
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, kind, details):
        try:
            self._connection.send((kind, details))
            return self._connection.recv()
        except BaseException:
            self.close()  # or the next question would get this one's answer
            raise

    @property
    def closed(self):
        return self._connection.closed

    def close(self):
        self._connection.close()
        self._process.kill()
        self._process.wait()


class _Script:
    """A process that a server has forked."""

    def __init__(self, server, **details):
        self._server = server
        self._pid = server.ask("start", details)
        self._status = None

    def poll(self):
        if self._status is None:
            self._status = self._server.ask("poll", self._pid)
        return self._status

    def kill(self):
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        while not self._server.closed and self.poll() is None:
            time.sleep(0.01)


def _torchruns_variables(rank, world_size, port):
    variables = dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], rank)
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size)
    variables |= {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_USE_AGENT_STORE": True}
    return {name: str(value) for name, value in variables.items()}


class Launcher:
    """Owns the servers, which import torch and `modules`. Each script imports shardflow by itself."""

    def __init__(self, *modules):
        self._modules = (*_TORCH, *modules)
        self._servers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for server in self._servers.values():
            server.close()

    def python(self, *arguments, **options):
        return self._run([{}], arguments, **options)

    def ranks(self, world_size, *arguments, **options):
        """As under torchrun, the store is the launcher's, and the first rank that fails ends them all."""
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        _store = dist.TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        variables = [_torchruns_variables(rank, world_size, port) for rank in range(world_size)]
        return self._run(variables, arguments, **options)

    def _server_of(self, rank):
        """There are two, so that ranks hash strings differently, as fresh processes do."""
        number = rank % 2
        if number not in self._servers or self._servers[number].closed:
            self._servers[number] = _Server(self._modules)
        return self._servers[number]

    def _run(self, variables, arguments, ok=True, cwd=ROOT, env=os.environ, kill_when=lambda: False):
        """One process for each of `variables`. All get SIGKILL as soon as `kill_when()` is true."""
        arguments = list(map(str, arguments))
        servers = [self._server_of(rank) for rank in range(len(variables))]
        deadline = time.monotonic() + _TIMEOUT
        with tempfile.TemporaryDirectory() as folder:
            stdout = Path(folder, "stdout")
            stderr = Path(folder, "stderr")
            stdout.touch()
            stderr.touch()
            details = {"arguments": arguments, "cwd": cwd, "stdout": stdout, "stderr": stderr}
            scripts = []
            with contextlib.ExitStack() as ending:
                for server, own in zip(servers, variables):
                    scripts.append(_Script(server, environment=env | own, **details))
                    ending.callback(scripts[-1].kill)
                while None in (statuses := [script.poll() for script in scripts]) and not any(statuses):
                    assert time.monotonic() < deadline, f"{arguments} hangs\n{stderr.read_text()[-6000:]}"
                    if kill_when():
                        break
                    time.sleep(0.05)
            status = next(filter(None, [*statuses, *(script.poll() for script in scripts)]), 0)
            result = subprocess.CompletedProcess(arguments, status, stdout.read_text(), stderr.read_text())
        assert (status == 0) == ok, result.stdout[-3000:] + result.stderr[-6000:]
        return result
