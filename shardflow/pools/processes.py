"""Processes forked from a fresh one. They never import the user's script, which needs no `__main__` guard."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.pools.channel import Channel, Slot, dumps, memory_file, read_slot
from shardflow.pools.pillow_settings import PillowSettings
from shardflow.pools.template import END
from shardflow.pools.threads import Handler, Task, Threads

# Two a worker, so that its next task is already waiting while the trainer holds the GIL.
_CHANNELS = 2
_WORKERS_A_TEMPLATE = 32  # their ends of the sockets are all open here while it starts
_ENDING_SECONDS = 5.0
_STATUS_SECONDS = 10.0
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


class RemoteTraceback(Exception):
    """The traceback from the worker process, shown as the cause of its exception."""


class _Worker:
    """Our ends of one worker's channels."""

    def __init__(self, handler: bytes, channels: list[Channel], template: "subprocess.Popen[bytes]") -> None:
        self._handler: bytes | None = handler
        self._starting = threading.Lock()
        self.channels = channels
        self._template = template

    def status(self) -> int | None:
        """None while it lives. A worker whose template has died is gone too."""
        status = self._template.poll()
        file = self.channels[0].file
        return read_slot(file, Slot.STATUS) if read_slot(file, Slot.ENDED) else status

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
                    if self.status() is not None:
                        raise ConnectionResetError
            succeeded, result = channel.receive()
        except ConnectionError:
            pid = read_slot(self.channels[0].file, Slot.PID) or self._template.pid
            raise ShardflowError(f"worker process {pid} {self._fate()}") from None
        if not succeeded:
            raise result[0] from RemoteTraceback("\n" + result[1])
        return result

    def _fate(self) -> str:
        deadline = time.monotonic() + _STATUS_SECONDS
        while (status := self.status()) is None:
            if time.monotonic() > deadline:
                return "closed its connection"
            time.sleep(0.01)
        if status >= 0:
            return f"exited with status {status}"
        hint = "; the usual cause is running out of memory" if -status == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"


def _start_template(count: int, modules: Sequence[str]) -> tuple["subprocess.Popen[bytes]", list[list[Channel]]]:
    """Also gives our ends of each worker's channels."""
    channels = []
    descriptors = []
    with contextlib.ExitStack() as their_ends:
        for _ in range(count):
            pairs = [socket.socketpair() for _ in range(_CHANNELS)]
            channels.append([Channel(ours, memory_file()) for ours, _ in pairs])
            sockets = [their_ends.enter_context(theirs).fileno() for _, theirs in pairs]
            descriptors.append([(number, channel.file) for number, channel in zip(sockets, channels[-1])])
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from shardflow.pools.template import main; main({os.getpid()}, {descriptors}, {list(modules)})"
        )
        template = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=[number for worker in descriptors for channel in worker for number in channel],
            env=os.environ | dict.fromkeys(_ONE_THREAD, "1"),
            start_new_session=True,  # out of Ctrl-C's reach
        )
    return template, channels


class Processes:
    """Owns the templates, and with them the workers. `handler` is sent to each once, with Pillow's settings of now."""

    def __init__(self, count: int, handler: Handler, modules: Sequence[str] = ()) -> None:
        """`modules` are imported once for all. They must start no thread and open nothing."""
        try:
            pickled = dumps((handler, PillowSettings()))
        except Exception as error:
            raise ShardflowError(
                f"a function cannot be sent to worker processes ({error}). Have it open files and connections on "
                'first use, or run it in this process with mode="thread" or workers=0'
            ) from error
        self._templates = []
        workers: list[_Worker] = []
        for first in range(0, count, _WORKERS_A_TEMPLATE):
            template, channels = _start_template(min(count - first, _WORKERS_A_TEMPLATE), modules)
            self._templates.append(template)
            workers += [_Worker(pickled, own, template) for own in channels]
        self._workers = workers

        def work(number: int, job: tuple[Any, Callable[[Any], Any] | None], task: Task) -> Any:
            message, finish = job
            worker = workers[number % count]
            result = worker.call(worker.channels[number // count], message, task)
            return finish(result) if finish else result

        self._threads = Threads(count * _CHANNELS, work, "channel")

    def submit(self, message: Any, finish: Callable[[Any], Any] | None = None) -> Task:
        """`finish` is applied to the result in this process, by the thread that has received it."""
        return self._threads.submit((message, finish))

    def is_fit(self, patience: float) -> bool:
        """Whether all workers live, and end what they are doing within so many seconds."""
        return self._threads.comes_to_rest(patience) and all(worker.status() is None for worker in self._workers)

    def close(self) -> None:
        workers = self._workers
        self._workers = []
        for template in self._templates:
            template.send_signal(END)
        for template in self._templates:
            try:
                template.wait(_ENDING_SECONDS)
            except subprocess.TimeoutExpired:  # it is stopped, say
                os.killpg(template.pid, signal.SIGKILL)
                template.wait()
        self._threads.close()
        for worker in workers:
            for channel in worker.channels:
                channel.close()
