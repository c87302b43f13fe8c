"""A loader's real resident memory, as Linux counts it, measured in a fresh process. The benchmark uses this too."""

import ctypes
import gc
import itertools
import multiprocessing
import pickle
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

import shardflow as sf
import tests.support.ranks  # noqa: F401 (it has the fork server import torch and shardflow, once for all processes)

MiB = 1 << 20
_M_MMAP_THRESHOLD = -3  # from malloc.h


class TooLarge(Exception):
    """A process was stopped because it grew past its limit."""


@dataclass(frozen=True)
class Peak:
    """The most bytes that a loader held: by the kernel's count, and by its own `stats()`."""

    resident: int
    reported: int


def _status(pid, name):
    """A size from /proc, in bytes. A process that has ended has none."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{name}:")), 0)


def _answer(function, connection):
    connection.send(_status("self", "RssAnon"))
    try:
        connection.send((True, pickle.loads(function)()))
    except BaseException:
        connection.send((False, traceback.format_exc()))


def in_fresh_process(function, limit):
    """What `function()` returns in a new process. Raises TooLarge as soon as that has grown by `limit` bytes."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(cloudpickle.dumps(function), theirs))
    process.start()
    theirs.close()
    try:
        start = ours.recv()
        while not ours.poll(0.01):
            # Not VmRSS, which also grows as a forked process touches the code of its libraries.
            if _status(process.pid, "RssAnon") + _status(process.pid, "RssShmem") - start > limit:
                raise TooLarge(f"stopped after growing by more than {limit // MiB} MiB")
        succeeded, result = ours.recv()
    finally:
        process.kill()
        process.join()
        ours.close()
    assert succeeded, result
    return result


def _others_are_busy():
    for task in Path("/proc/self/task").iterdir():
        try:
            state = (task / "stat").read_text().rpartition(") ")[2][:1]
        except OSError:  # the thread has ended
            continue
        if state in ("R", "D") and int(task.name) != threading.get_native_id():
            return True
    return False


def wait_until_idle():
    """Let a loader run as far ahead as it will. A fixed sleep would be too short on a busy machine."""
    quiet_looks = 0
    while quiet_looks < 3:
        time.sleep(0.001)
        quiet_looks = 0 if _others_are_busy() else quiet_looks + 1


def return_freed_blocks():
    """Have glibc give back freed blocks from 1 MiB up. It always does past 32 MiB, so small samples act as large."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, MiB)


def reset_peak():
    """Start the kernel's high-water mark anew, and give the resident bytes that it starts from."""
    gc.freeze()  # the imports' garbage stays: freeing it later would hide as much growth
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)  # or the loader would fill freed pages that are still resident, unseen
    Path("/proc/self/clear_refs").write_text("5")
    return _status("self", "VmRSS")


def peak_since(baseline):
    return _status("self", "VmHWM") - baseline


def threaded_loader(pipe, **options):
    """In threads, so that all it holds is in this process, and with the same number of them on any machine."""
    return sf.Loader(pipe, mode="thread", workers=2, **options)


def measure_peak(pipe, rehearsal, budget, steps):
    """The peak over `steps` batches taken slowly, so that every queue fills, and as many again taken at full speed.

    `rehearsal` is the same chain over tiny samples. It runs first, so that the code it loads is in the baseline.
    """
    with threaded_loader(rehearsal, memory=budget) as loader:
        next(iter(loader))
    baseline = reset_peak()
    taken = 0
    with threaded_loader(pipe, memory=budget) as loader:
        for _batch in itertools.islice(loader, 2 * steps):
            taken += 1
            if taken <= steps:
                wait_until_idle()
        assert taken == 2 * steps, f"the pipeline ended after {taken} batches"
        return Peak(peak_since(baseline), int(loader.stats()["peak_memory_bytes"]))
