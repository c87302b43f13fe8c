"""The process from which a pool's workers are forked, so that they import torch once and share its pages.

It is a fresh interpreter with one thread, which has run none of the user's code and has not started CUDA.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable

from shardflow.pools import worker
from shardflow.pools.channel import Slot, write_slot

END = signal.SIGALRM  # asks it to end its workers. Until it has any, it just dies of it
Descriptors = list[tuple[int, int]]  # the socket and the memory file of each of a worker's channels


def _end_with(parent: int) -> None:
    """A worker that is stuck in user code would not see its socket close."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _fork(own: Descriptors, others: list[int]) -> int:
    template = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [END])
        for descriptor in others:
            os.close(descriptor)
        threading.Thread(target=_end_with, args=(template,), daemon=True).start()
        worker.serve(own)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _kill(workers: Iterable[int]) -> None:
    """The template outlives them, since in a container nobody else may be there to reap them."""
    for pid in list(workers):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def main(parent: int, workers: list[Descriptors], modules: list[str]) -> None:
    # Schedulers signal a whole job. The trainer may want more batches before it saves, and ends us itself.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(END, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the workers' statuses would be thrown away
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # a worker that needs it meets the same error, and reports it
            importlib.import_module(module)
    gc.freeze()  # a collection would write to each object, and so copy its page
    gc.enable()
    sys.stdout.flush()
    still_open = {descriptor for channels in workers for channel in channels for descriptor in channel}
    files: dict[int, int] = {}
    signal.pthread_sigmask(signal.SIG_BLOCK, [END])
    for channels in workers:
        pid = _fork(channels, list(still_open.difference(*channels)))
        files[pid] = channels[0][1]
        write_slot(files[pid], Slot.PID, pid)
        for connection, _ in channels:
            os.close(connection)
            still_open.remove(connection)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    signal.signal(END, lambda *_: _kill(files))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [END])
    while files:
        pid, status = os.wait()
        if file := files.pop(pid, None):
            write_slot(file, Slot.STATUS, os.waitstatus_to_exitcode(status))
            write_slot(file, Slot.ENDED, 1)
    os.killpg(0, signal.SIGKILL)  # whatever the workers have left behind
