"""The targets for a node with many cores that can be measured on few: serial work, and starting workers."""

import os
import re
import resource
import statistics
import subprocess
import sys
import threading
import time

import psutil

import shardflow as sf
from tools.bench import behaviour, contenders
from tools.bench.report import marked

_MANY_WORKERS = 96
_PROCESSES = 8


def _thread_seconds():
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def _busiest_share(shards):
    """The share of all CPU that the busiest thread takes, and that of the loader's own, over three warm epochs."""
    with sf.Loader(contenders.pipeline("photos", shards), workers=_MANY_WORKERS) as loader:
        for epoch in range(4):
            if epoch == 1:
                before = _thread_seconds()
            for _ in loader:
                pass
        spent = {thread: seconds - before.get(thread, 0) for thread, seconds in _thread_seconds().items()}
        own = next(thread.native_id for thread in threading.enumerate() if "prefetch" in thread.name)
    return max(spent.values()) / sum(spent.values()), spent[own] / sum(spent.values())


def _childrens_seconds():
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = psutil.Process().children(recursive=True)
    return ended.ru_utime + ended.ru_stime + sum(sum(child.cpu_times()[:2]) for child in running)


def _until_all_have_worked(loader):
    """The CPU of other processes for a loop that is left by `break`."""
    before = _childrens_seconds()
    seen = set()
    for pid in loader:
        seen.add(pid)
        if len(seen) == _PROCESSES:
            break
    return _childrens_seconds() - before


def _starting_cost():
    """In units of one `import torch`: to start the workers, and to go on after a break."""
    before = _childrens_seconds()
    subprocess.run([sys.executable, "-c", "import torch, os; os._exit(0)"], check=True)  # without the slow exit
    unit = _childrens_seconds() - before
    pipe = sf.from_dataset(range(10**6)).map(lambda _: time.sleep(0.05) or os.getpid())
    with sf.Loader(pipe, workers=_PROCESSES) as loader:
        return _until_all_have_worked(loader) / unit, _until_all_have_worked(loader) / unit


def _medians(interpreters, passes, function, *arguments):
    """For each figure, each interpreter's median. They take turns."""
    runs = [[each.call(behaviour.fresh, function, *arguments) for each in interpreters] for _ in range(passes)]
    return zip(*([statistics.median(figure) for figure in zip(*own)] for own in zip(*runs)))


def measure(options, interpreters, has_photos):
    """Rows of what, a figure for each interpreter, and the target."""
    if has_photos and re.search(options.only, "serial"):
        busiest, own = _medians(interpreters, options.passes, _busiest_share, options.folder / "photos/shards")
        cells = [marked(f"{share:.1%}", share <= 0.025) for share in busiest]
        yield [f"the busiest thread's share of all CPU on photos, with {_MANY_WORKERS} workers", *cells, "2.5%"]
        yield ["that of the thread which makes the batches", *(f"{share:.1%}" for share in own), ""]
    if re.search(options.only, "starting"):
        first, again = _medians(interpreters, options.passes, _starting_cost)
        cells = [marked(f"{units:.2f}", units <= 2) for units in first]
        yield [f"CPU to start {_PROCESSES} worker processes, in units of one import torch", *cells, "2"]
        yield ["to go on after a break", *(marked(f"{units:.2f}", units < 0.05) for units in again), "none"]
