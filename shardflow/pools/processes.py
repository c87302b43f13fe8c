"""A pool of fresh Python processes. They never import the user's script, so it needs no `__main__` guard."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.pools.channel import Channel, dumps, memory_file
from shardflow.pools.pillow_settings import PillowSettings
from shardflow.pools.threads import Handler, Task, Threads

# Two a worker, so that its next task is already waiting while the trainer holds the GIL.
_CHANNELS = 2
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


class RemoteTraceback(Exception):
    """The traceback from the worker process, shown as the cause of its exception."""


class _Worker:
    def __init__(self, handler: bytes) -> None:
        self._handler: bytes | None = handler
        self._starting = threading.Lock()
        pairs = [socket.socketpair() for _ in range(_CHANNELS)]
        self.channels = [Channel(ours, memory_file()) for ours, _ in pairs]
        descriptors = [(theirs.fileno(), channel.file) for (_, theirs), channel in zip(pairs, self.channels)]
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from shardflow.pools.worker import main; main({os.getpid()}, {descriptors})"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=sum(descriptors, ()),
            env=os.environ | dict.fromkeys(_ONE_THREAD, "1"),
            start_new_session=True,  # out of Ctrl-C's reach
        )
        for _, theirs in pairs:
            theirs.close()

    def call(self, channel: Channel, message: Any, task: Task) -> Any:
        channel.report(-1)
        # The task may be waiting behind the other channel's, which is then the one that is stuck.
        task.step = lambda: max(each.step() for each in self.channels)
        with self._starting:
            if self._handler is not None:
                self._exchange(channel, self._handler)
                self._handler = None
        try:
            return self._exchange(channel, message)
        finally:
            channel.report(-1)

    def _exchange(self, channel: Channel, message: Any) -> Any:
        try:
            channel.send(message)
            with selectors.PollSelector() as selector:
                selector.register(channel.connection, selectors.EVENT_READ)
                while not selector.select(0.5):  # a child of the worker may be holding the socket open
                    if self.process.poll() is not None:
                        raise ConnectionResetError
            succeeded, result = channel.receive()
        except ConnectionError:
            raise ShardflowError(f"worker process {self.process.pid} {self._fate()}") from None
        if not succeeded:
            raise result[0] from RemoteTraceback("\n" + result[1])
        return result

    def _fate(self) -> str:
        status = self.process.wait()
        if status >= 0:
            return f"exited with status {status}"
        hint = "; the usual cause is running out of memory" if -status == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"


class Processes:
    """`handler` is sent to each worker once, with Pillow's settings as they are now."""

    def __init__(self, count: int, handler: Handler) -> None:
        try:
            pickled = dumps((handler, PillowSettings()))
        except Exception as error:
            raise ShardflowError(
                f"a function cannot be sent to worker processes ({error}). Have it open files and connections on "
                'first use, or run it in this process with mode="thread" or workers=0'
            ) from error
        workers = self._workers = [_Worker(pickled) for _ in range(count)]

        def work(number: int, message: Any, task: Task) -> Any:
            worker = workers[number % count]
            return worker.call(worker.channels[number // count], message, task)

        self._threads = Threads(count * _CHANNELS, work, "channel")

    def submit(self, message: Any) -> Task:
        return self._threads.submit(message)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            if worker.process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.process.pid, signal.SIGKILL)
        self._threads.close()
        for worker in workers:
            worker.process.wait()
            for channel in worker.channels:
                channel.close()
