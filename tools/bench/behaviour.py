"""The targets that are about shardflow alone: waiting, the GIL, memory, planning, and the cost of measuring."""

import itertools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import shardflow as sf
from shardflow.runtime import chain
from shardflow.runtime.meter import Meter
from shardflow.runtime.runner import Runner
from tests.support.mixing import classes_in_a_batch
from tools.bench.contenders import pipeline


def _fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _seconds_a_batch(loader):
    for _ in range(2):  # the first pass is the warm one
        started = time.perf_counter()
        count = sum(1 for _ in loader)
    return (time.perf_counter() - started) / count


def _paced(loader, step, epochs):
    """Seconds spent in steps and in asking for batches, after a warm epoch and across the epochs' boundaries."""
    for _ in loader:
        step()
    batches, waited, started = itertools.chain.from_iterable([loader] * epochs), 0.0, time.perf_counter()
    while True:
        before = time.perf_counter()
        batch = next(batches, None)
        waited += time.perf_counter() - before
        if batch is None:
            return time.perf_counter() - started - waited, waited
        step()
        del batch  # freeing it is the step's work


def waiting(workload, root):
    with sf.Loader(pipeline(workload, root / workload / "shards")) as loader:
        pause = _seconds_a_batch(loader) / 0.7
        stepping, waited = _paced(loader, lambda: time.sleep(pause), 3)
    return waited / (stepping + waited)


def slowdown(root, mode):
    """How much longer a loop of tiny torch calls takes when it is fed photos at 70% of the default loader's rate."""
    torch.set_num_threads(1)
    pipe, tensor = pipeline("photos", root / "photos/shards"), torch.ones(8)
    with sf.Loader(pipe) as loader:
        pause = _seconds_a_batch(loader) / 0.7
    each = min(timeit.repeat(lambda: tensor.add(1), number=50_000, repeat=5)) / 50_000
    calls = int(pause / each)
    with sf.Loader(pipe, mode=mode) as loader:
        return sum(_paced(loader, lambda: timeit.timeit(lambda: tensor.add(1), "gc.enable()", number=calls), 1)) / (
            len(loader) * pause
        )


def _rss():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory(workload, root, copies):
    """Peak bytes above the imports. The data is multiplied by naming its shards several times."""
    before, peak = _rss(), 0
    loader = sf.Loader(pipeline(workload, [root / workload / "shards"] * copies))
    for _ in range(1 if copies > 1 else 4):
        for _ in loader:
            peak = max(peak, _rss())
    return peak - before


def _manifest(folder, count):
    shards = [{"name": f"{i:07d}.tar", "samples": 10_000, "size": 10**9, "index": f"{i:032x}"} for i in range(count)]
    Path(folder, "shardflow.json").write_text(
        json.dumps({"format": "shardflow-manifest", "version": 1, "shards": shards})
    )


def opening():
    with tempfile.TemporaryDirectory() as folder:
        _manifest(folder, 100_000)
        return statistics.median(timeit.repeat(lambda: len(sf.shards(folder)), "gc.enable()", number=1, repeat=5))


def planning():
    """Seconds and bytes to load a state from another world size and plan the first window, given the table."""
    with tempfile.TemporaryDirectory() as folder:
        _manifest(folder, 1_000_000)
        earlier, pipe = (sf.shards(folder, rank=w - 1, world_size=w).shuffle().batch(256) for w in (4000, 4096))
    (loader := sf.Loader(earlier)).skip(5000)
    state = loader.state_dict()

    def plan():
        (loader := sf.Loader(pipe)).load_state_dict(state)
        node = chain.open_chain(
            loader._program, Runner(loader._program, loader._layout), 0, loader._cursor.position.nodes
        )
        while hasattr(node, "upstream"):
            node = node.upstream
        window = node._window(node.ranges[0][0])
        window.samples(np.arange(window.start, window.stop))

    seconds = timeit.timeit(plan, "gc.enable()", number=1)
    tracemalloc.start()
    plan()
    return seconds, tracemalloc.get_traced_memory()[1]


def cost_of_stats(root):
    """They cannot be switched off, so this times their bookkeeping by itself, as a share of a pass over records."""
    meter = Meter()

    def one_batch():
        """Somewhat more than the loader does for each batch: 4 stages, 3 holders, 3 waits and 8 counts."""
        for name in "abcd":
            started = time.perf_counter()
            meter.add_stage(name, 256, time.perf_counter() - started)
        for name in "abc":
            meter.hold(name, 1)
            meter.seconds[name] += time.perf_counter() - time.perf_counter()
        for name in "abcdefgh":
            meter.counts[name] += 1

    with sf.Loader(pipeline("records", root / "records/shards")) as loader:
        return timeit.timeit(one_batch, number=10_000) / 10_000 / _seconds_a_batch(loader)


def measure(root, workloads):
    """Rows of (what, figure, target)."""
    mib = 1 << 20
    for workload in workloads:
        yield f"{workload}: waiting, in a loop at 70% of the rate", f"{_fresh(waiting, workload, root):.1%}", "under 2%"
        sizes = [_fresh(memory, workload, root, copies) / mib for copies in (1, 10)]
        yield (
            f"{workload}: memory above the imports, at 1x and 10x the data",
            "{:.0f} and {:.0f} MiB".format(*sizes),
            "under 1 GiB, and flat",
        )
    if "photos" in workloads:
        figures = [_fresh(slowdown, root, mode) for mode in ("auto", "thread", "process")]
        yield (
            "photos: slowdown of a loop of tiny torch calls",
            "auto {:.2f}x, thread {:.2f}x, process {:.2f}x".format(*figures),
            "auto within 10% of the better",
        )
    if "records" in workloads:
        yield "records: cost of the statistics", f"{_fresh(cost_of_stats, root):.1%}", "under 2%"
    seconds, size = _fresh(planning)
    yield (
        "loading a state and planning: 1,000,000 shards, rank 4,095 of 4,096",
        f"{seconds:.2f} s, {size / 1e6:.0f} MB",
        "under 1 s and 200 MB",
    )
    yield "opening a manifest of 100,000 shards", f"{_fresh(opening):.2f} s", "under 0.5 s"
    yield "classes in a batch of 256, from data sorted by 1,000 classes", f"{classes_in_a_batch(4 * mib):.0f}", "55"
    yield "the same with per-sample blocks", f"{classes_in_a_batch(1):.0f}", "200"
