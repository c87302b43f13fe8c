"""The targets that are about shardflow alone: waiting, the GIL, memory, planning, and the cost of measuring."""

import collections
import functools
import itertools
import json
import multiprocessing
import re
import resource
import statistics
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

import shardflow as sf
from tests.support.mixing import classes_in_a_batch
from tools.bench import internals, turns
from tools.bench.contenders import USERS_LAMBDA, pipeline

MODES = ("thread", "process")
_MIB = 1 << 20


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def bytes_read():
    """By the kernel's count, so with indexes, read-ahead, and any code that is loaded meanwhile."""
    process = psutil.Process()
    return sum(each.io_counters().read_chars for each in [process, *process.children(recursive=True)])


def _pass_seconds(loader):
    started = time.perf_counter()
    collections.deque(loader, 0)
    return time.perf_counter() - started


def _seconds_a_batch(loader):
    return statistics.median([_pass_seconds(loader) for _ in range(4)][1:]) / len(loader)


def _paced(batches, step):
    """Seconds spent in steps, in asking for batches, and in all."""
    batches, stepping, waited, started = iter(batches), 0.0, 0.0, time.perf_counter()
    while True:
        before = time.perf_counter()
        batch = next(batches, None)
        got = time.perf_counter()
        waited += got - before
        if batch is None:
            return stepping, waited, got - started
        step()
        stepping += time.perf_counter() - got
        del batch  # freeing it is the loop's work


def _shards(workload, root):
    turns.warm(root / workload / "shards")
    return root / workload / "shards"


def waiting(workload, root):
    """The share of the time spent asking for batches, and how much longer the sleeps take than with no loader."""
    with sf.Loader(pipeline(workload, _shards(workload, root))) as loader:
        step = functools.partial(time.sleep, _seconds_a_batch(loader) / 0.7)
        runs = [_paced(itertools.chain(loader, loader), step) for _ in range(4)][1:]
    alone = _paced(range(len(loader)), step)[0] * 2
    return (
        statistics.median(waited / total for _, waited, total in runs),
        statistics.median(stepping / alone for stepping, _, _ in runs) - 1,
    )


def slowdowns(workload, root, mapped):
    """The mode that "auto" is, and in each how much longer a loop of tiny torch calls takes, fed at 70% of the rate."""
    torch.set_num_threads(1)
    pipe, tensor = pipeline(workload, _shards(workload, root), USERS_LAMBDA if mapped else None), torch.ones(8)
    with sf.Loader(pipe) as loader:
        pause = _seconds_a_batch(loader) / 0.7
        auto = "process" if psutil.Process().children() else "thread"
    timer = timeit.Timer(lambda: tensor.add(1), "gc.enable()")
    step = functools.partial(timer.timeit, int(pause * 50_000 / statistics.median(timer.repeat(5, 50_000))))
    feeds = {mode: sf.Loader(pipe, mode=mode) for mode in MODES}
    seconds = {mode: [] for mode in (*MODES, None)}
    for _ in range(4):
        for mode, passes in seconds.items():
            _shards(workload, root)
            passes.append(_paced(feeds.get(mode, range(len(loader))), step)[2])
            time.sleep(1)  # for that loader to fill its queue and fall idle
    for feed in feeds.values():
        feed.close()
    return auto, [statistics.median(seconds[mode][1:]) / statistics.median(seconds[None][1:]) for mode in MODES]


def _rss():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory(workload, root, copies):
    """Peak bytes above the imports. The data is multiplied by naming its shards several times."""
    before, loader = _rss(), sf.Loader(pipeline(workload, [_shards(workload, root)] * copies))
    return max(_rss() for _ in range(max(1, 10 // copies)) for _ in loader) - before


def fake_manifest(folder, count):
    shards = [{"name": f"{i:07d}.tar", "samples": 10_000, "size": 10**9, "index": f"{i:032x}"} for i in range(count)]
    Path(folder, "shardflow.json").write_text(
        json.dumps({"format": "shardflow-manifest", "version": 1, "shards": shards})
    )


def opening():
    with tempfile.TemporaryDirectory() as folder:
        fake_manifest(folder, 100_000)
        return statistics.median(timeit.repeat(lambda: len(sf.shards(folder)), "gc.enable()", number=1, repeat=5))


def planning():
    """Seconds and bytes to load a state from another world size and plan the first window, given the table.

    Only the manifest exists. So a loader plans up to its first read, and stops there with an error that names a shard.
    """
    with tempfile.TemporaryDirectory() as folder:
        fake_manifest(folder, 1_000_000)
        earlier, pipe = (sf.shards(folder, rank=w - 1, world_size=w).shuffle().batch(256) for w in (4000, 4096))
        with sf.Loader(earlier) as loader:
            loader.skip(5000)
            state = loader.state_dict()

        def plan():
            with sf.Loader(pipe) as loader:
                loader.load_state_dict(state)
                try:
                    next(iter(loader))
                except sf.ShardflowError as error:
                    if re.search(r"\d{7}\.tar", str(error)):
                        return
                    raise
            raise AssertionError("a batch came from shards that do not exist")

        seconds = timeit.timeit(plan, "gc.enable()", number=1)
        tracemalloc.start()
        plan()
        return seconds, tracemalloc.get_traced_memory()[1]


def cost_of_stats(root):
    """They cannot be switched off, so this times their bookkeeping by itself, as a share of a pass over records."""
    try:
        one_batch = internals.bookkeeping_for_a_batch()
    except ImportError:
        return None
    with sf.Loader(pipeline("records", _shards("records", root))) as loader:
        return timeit.timeit(one_batch, number=10_000) / 10_000 / _seconds_a_batch(loader)


def _show_waiting(workload, root):
    return "{:.1%} (its sleeps take {:+.0%})".format(*fresh(waiting, workload, root))


def _show_slowdowns(workload, root, mapped):
    auto, figures = fresh(slowdowns, workload, root, mapped)
    return ", ".join(f"{mode}{' (auto)' * (mode == auto)} {figure:.2f}x" for mode, figure in zip(MODES, figures))


def _show_memory(workload, root):
    sizes = [fresh(memory, workload, root, copies) / _MIB for copies in (1, 10)]
    return "{:.0f} and {:.0f} MiB".format(*sizes)


def _show_cost_of_stats(root):
    share = fresh(cost_of_stats, root)
    return "not measured: tools/bench/internals.py does not fit this version" if share is None else f"{share:.1%}"


def _show_planning():
    seconds, size = fresh(planning)
    return f"{seconds:.2f} s, {size / 1e6:.0f} MB"


def _show_opening():
    return f"{fresh(opening):.2f} s"


def _show_classes(block_bytes):
    return f"{classes_in_a_batch(block_bytes):.0f}"


def measure(root, interpreters, workloads):
    """Rows of what, a figure for each interpreter, and the target."""

    def row(what, target, show, *arguments):
        return [what, *(interpreter.call(show, *arguments) for interpreter in interpreters), target]

    for workload in workloads:
        yield row(f"{workload}: waiting, in a loop at 70% of the rate", "under 2%", _show_waiting, workload, root)
    for workload, mapped in [*((workload, False) for workload in workloads), ("records", True)]:
        what = f"{workload}{' with a map' if mapped else ''}: slowdown of a loop of tiny torch calls"
        yield row(what, "auto within 10% of the better", _show_slowdowns, workload, root, mapped)
    for workload in workloads:
        what = f"{workload}: memory above the imports, at 1x and 10x the data"
        yield row(what, "under 1 GiB, and the same", _show_memory, workload, root)
    yield row("records: cost of the statistics", "under 2%", _show_cost_of_stats, root)
    what = "loading a state and planning: 1,000,000 shards, rank 4,095 of 4,096"
    yield row(what, "under 1 s and 200 MB", _show_planning)
    yield row("opening a manifest of 100,000 shards", "under 0.5 s", _show_opening)
    yield row("classes in a batch of 256, from data sorted by 1,000 classes", "55", _show_classes, 4 * _MIB)
    yield row("the same with per-sample blocks", "200", _show_classes, 1)
