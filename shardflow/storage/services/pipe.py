"""The output of a `pipe:` command. Commands are never retried, since they may not be safe to repeat."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile

from shardflow.errors import StorageError
from shardflow.storage import urls
from shardflow.storage.backend import Backend, Body
from shardflow.storage.waiting import TICK, Watch


class _Output(Body):
    """Owns a running command."""

    ranged = False

    def __init__(self, command: str) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, so that closing can end the whole shell pipeline.
        self._process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self._process.stdout
        self._output = self._process.stdout
        self._selector = selectors.PollSelector()
        self._selector.register(self._output, selectors.EVENT_READ)

    def read(self, count: int, watch: Watch) -> bytes:
        while not self._selector.select(TICK):
            watch.check()
        data = os.read(self._output.fileno(), min(count, 1 << 16))
        if not data and self._process.wait():
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 300))
            said = urls.scrub(" ".join(self._errors.read().decode(errors="replace").split()))
            raise StorageError(f"the command failed with status {self._process.returncode}: {said or 'no message'}")
        return data

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()
        self._errors.close()


class Pipe(Backend):
    """Each read starts the command anew."""

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        return _Output(url.removeprefix("pipe:"))
