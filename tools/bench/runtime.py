"""What the runtime itself costs: CPU for a batch as buffers and mixes grow, and resident memory for each chain."""

import functools
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import shardflow as sf
from tests.support import memory
from tests.support.memory import MiB
from tools.bench import chains

SAMPLE = 50 * MiB
BUDGET = 512 * MiB
LIMIT = 4096 * MiB
PACKED_SOURCES = 200
PACKED_BUDGET = 1024 * MiB  # the default, in which the sources' default windows fit
PACKED_BATCHES = 500
_SMALL_BATCH = 32
_WARM_BATCHES = 100
_TIMED_SECONDS = 1.5
_MISSED = ", **missed**"


def _write(folder):
    chains.write_samples(folder / "large", [SAMPLE] * 4)
    chains.write_samples(folder / "tiny", [16] * 2000)
    chains.write_documents(folder / "documents", 20_000)


def _buffered(folder, size):
    """After flat_map, since a shuffle straight after the source reorders the reads and holds no buffer.

    The items are plain numbers, so that no other work hides the buffer's.
    """
    pipe = sf.from_dataset(range(10**7)).flat_map(lambda number: [number] * 8)
    return pipe.shuffle(size).batch(_SMALL_BATCH)


def _mixed(folder, count):
    sources = {f"{seed:03d}": sf.shards(folder / "tiny", seed=seed).shuffle() for seed in range(count)}
    return sf.mix(sources).batch(_SMALL_BATCH)


def _take(batches, count):
    assert sum(1 for _ in itertools.islice(batches, count)) == count


def _cpu_for_a_batch(build, folder, size):
    """Seconds over all threads, from one full queue to another, once buffers are filled and sources are open."""
    with memory.threaded_loader(build(folder, size)) as loader:
        batches = iter(loader)
        _take(batches, _WARM_BATCHES)
        memory.wait_until_idle()
        started = time.process_time()
        deadline = time.perf_counter() + _TIMED_SECONDS
        count = 0
        while time.perf_counter() < deadline:
            _take(batches, 50)
            count += 50
        watching_since = time.thread_time()
        memory.wait_until_idle()
        watching = time.thread_time() - watching_since  # the benchmark's work, and not the loader's
        return (time.process_time() - started - watching) / count


def _large_sources(folder):
    return chains.Sources(folder / "large", SAMPLE, BUDGET)


def _chain_peak(name, folder):
    build = chains.CHAINS[name].build
    rehearsal = build(chains.Sources(folder / "tiny", 16, BUDGET))
    return memory.measure_peak(build(_large_sources(folder)), rehearsal, BUDGET, steps=6)


def _packing(build, folder):
    """The peak, and rows a second. The clock includes the start, or rows that were packed ahead would be free."""
    with memory.threaded_loader(build(folder / "documents", 1)) as loader:
        _take(loader, 1)  # so that the code it loads is in the baseline
    pipe = build(folder / "documents", PACKED_SOURCES)
    baseline = memory.reset_peak()
    started = time.perf_counter()
    with memory.threaded_loader(pipe, memory=PACKED_BUDGET) as loader:
        batches = iter(loader)
        _take(batches, PACKED_BATCHES)
        rate = PACKED_BATCHES * chains.ROWS_IN_A_BATCH / (time.perf_counter() - started)
        memory.wait_until_idle()
        return memory.Peak(memory.peak_since(baseline), loader.stats()["peak_memory_bytes"]), rate


def _within_limit(function, *arguments):
    """The result from a fresh process, or None if that had to be stopped."""
    try:
        return memory.in_fresh_process(functools.partial(function, *arguments), LIMIT)
    except memory.TooLarge:
        return None


def _show_peak(peak, bound):
    if peak is None:
        return f"over {LIMIT // MiB:,} MiB, and stopped{_MISSED}"
    text = f"{peak.resident / MiB:,.0f} MiB (stats: {peak.reported / MiB:,.0f})"
    return text if peak.resident <= bound else text + _MISSED


def _show_growth(small, large):
    if None in small + large:
        return _show_peak(None, 0)
    before = statistics.median(small)
    after = statistics.median(large)
    text = f"{after / before:.1f}x ({after * 1e3:.2f} against {before * 1e3:.2f} ms)"
    return text if after <= 2 * before else text + _MISSED


def _cpu_row(what, build, sizes, folders, passes):
    seconds = {(interpreter, size): [] for size in sizes for interpreter in folders}
    for _ in range(passes):
        for (interpreter, size), found in seconds.items():
            found.append(interpreter.call(_within_limit, _cpu_for_a_batch, build, folders[interpreter], size))
    cells = [_show_growth(*(seconds[interpreter, size] for size in sizes)) for interpreter in folders]
    return [f"CPU for a batch of {_SMALL_BATCH}: {what}", *cells, "at most 2x"]


def _chain_row(name, folders):
    cells = []
    for interpreter, folder in folders.items():
        bound = chains.CHAINS[name].bound(_large_sources(folder))
        cells.append(_show_peak(interpreter.call(_within_limit, _chain_peak, name, folder), bound))
    return [f"memory, samples of {SAMPLE // MiB} MiB: {name}", *cells, f"at most {bound // MiB} MiB"]


def _packing_rows(folders):
    bound = PACKED_BUDGET + 2 * chains.PACKED_BATCH_BYTES
    orders = {"each packed, then mixed": chains.packed_then_mixed, "mixed, then packed": chains.mixed_then_packed}
    rates = []
    for order, build in orders.items():
        runs = [
            interpreter.call(_within_limit, _packing, build, folder) or (None, None)
            for interpreter, folder in folders.items()
        ]
        rates.append([rate for _, rate in runs])
        cells = [_show_peak(peak, bound) for peak, _ in runs]
        yield [f"memory, {PACKED_SOURCES} sources: {order}", *cells, f"at most {bound // MiB} MiB"]
    cells = [
        f"{before / after:.2f}x ({before:,.0f} against {after:,.0f})" if before and after else "stopped"
        for before, after in zip(*rates)
    ]
    yield [f"rows a second over the first {PACKED_BATCHES:,} batches: packing before the mix against after", *cells, ""]


def measure(root, interpreters, passes):
    """Rows of what, a figure for each interpreter, and the target."""
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        # Each version writes its own shards, since an older one may not read a newer one's.
        folders = {interpreter: Path(scratch, str(number)) for number, interpreter in enumerate(interpreters)}
        for interpreter, folder in folders.items():
            print(f"building the runtime case's shards for {interpreter.name}", file=sys.stderr)
            interpreter.call(_write, folder)
        yield _cpu_row("a shuffle buffer of 50,000 against 500", _buffered, (500, 50_000), folders, passes)
        yield _cpu_row("500 mixed sources against 5", _mixed, (5, 500), folders, passes)
        for name in chains.CHAINS:
            yield _chain_row(name, folders)
        yield from _packing_rows(folders)
