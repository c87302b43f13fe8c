"""The targets for lanes and exact mixes: their speed, what they read, how well they mix, and seeking in them."""

import collections
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import shardflow as sf
from tests.support.mixing import classes_in_a_global_batch
from tools.bench import behaviour, contenders, data, turns
from tools.bench.lane_contenders import CASES, LANES, WITH, WITHOUT
from tools.bench.report import marked, show_ratio

_PARTS = ("rates", "bytes", "mixing", "seeking")
_RATE_TARGETS = {"photos": 0.9, "records": 0.6, "tokens": 0.6}
_SOURCES = 200
_PARTS_OF_A_SOURCE = 100
_IN_A_PART = 60
_FAR_STEP = 10_000_000
_BUDGET = 1 << 30
_MIB = 1 << 20


def _chosen_parts(pattern):
    return [part for part in _PARTS if re.search(pattern, part)]


def workloads(pattern):
    """Those that the chosen parts read."""
    parts = _chosen_parts(pattern)
    return set(_RATE_TARGETS) if "rates" in parts else {"photos"} if "bytes" in parts else set()


def _peak_memory(workload, root):
    with sf.Loader(contenders.pipeline(workload, root / "shards"), lanes=LANES) as loader:
        for _ in range(2):
            collections.deque(loader, 0)
        return loader.stats()["peak_memory_bytes"]


def _share_read(photos, world_size):
    """By all ranks in one epoch, with their indexes, as a share of the TARs. In line, so the next is not read ahead."""
    before = behaviour.bytes_read()
    keys = set()
    for rank in range(world_size):
        pipe = sf.shards(photos / "shards", rank=rank, world_size=world_size).shuffle().batch(192 // world_size)
        with sf.Loader(pipe, lanes=LANES, workers=0) as loader:
            keys.update(key for batch in loader for key in batch["__key__"])
    assert len(keys) == data.COUNTS["photos"]
    return (behaviour.bytes_read() - before) / sum(Path(path).stat().st_size for path in data.shard_paths(photos))


def _write_source(folder):
    with sf.ShardWriter(folder, max_samples=_IN_A_PART) as out:
        for i in range(_PARTS_OF_A_SOURCE * _IN_A_PART):
            out.write({"__key__": data.key(i), "txt": "word " * 400})


def _blend(folder, scheduled, **layout):
    """Each source opens the shards for itself, and shuffles them in its own way."""
    sources = {f"source {i}": sf.shards(folder, seed=i, **layout).shuffle() for i in range(_SOURCES)}
    if not scheduled:
        return sf.mix(sources, exact=True)
    weights = [{name: 1 + (i * step) % 97 / 10 for i, name in enumerate(sources)} for step in (3, 5, 7, 11)]
    return sf.mix(sources, weights[0], schedule=dict(zip((10**6, 10**8, 10**9), weights[1:])))


def _parts_seen(folder):
    """The mean over the sources, for the first 400 documents of each, and the loader's peak memory."""
    seen = collections.defaultdict(set)
    with sf.Loader(_blend(folder, scheduled=False).batch(8000).take(10)) as loader:
        for _ in loader:
            for sample in loader.locate():
                seen[sample.source].add(sample.url)
        return statistics.mean(map(len, seen.values())), loader.stats()["peak_memory_bytes"]


def _seeking_seconds(folder, what, lanes):
    """On rank 5 of 8, in a new loader. Skipping is only noted, so the time includes making the state."""
    loader = sf.Loader(_blend(folder, scheduled=True, rank=5, world_size=8).batch(32), lanes=lanes)
    started = time.perf_counter()
    if what == "skip":
        loader.skip(_FAR_STEP)
        loader.state_dict()
    else:
        assert len(loader.locate(_FAR_STEP)) == 32
    return time.perf_counter() - started


class _Parts:
    """Each gives rows of what, a figure, and the target."""

    def __init__(self, options, interpreter, has_photos, source):
        self._root = options.folder
        self._passes = options.passes
        self._interpreter = interpreter
        self._has_photos = has_photos
        self._source = source

    def _fresh(self, function, *arguments):
        return self._interpreter.call(behaviour.fresh, function, *arguments)

    def rates(self):
        package = self._interpreter.package
        for case, (workload, names) in CASES.items():
            if workload != "photos" or self._has_photos:
                results = turns.run_case(case, workload, [(name, package) for name in names], self._root, self._passes)
                target = _RATE_TARGETS[workload]
                ratio = show_ratio(results[package.name], WITH, [WITHOUT], target)
                yield f"{WITH} on one rank, against none: {workload}", ratio, f"{target}x"
                peak = self._fresh(_peak_memory, workload, self._root / workload)
                yield "its peak in stats()", marked(f"{peak / _MIB:,.0f} MiB", peak <= _BUDGET), "under 1 GiB"

    def bytes(self):
        for world_size, target in ((8, 1.05), (64, 1.05), (24, 1.4)) if self._has_photos else ():
            share = self._fresh(_share_read, self._root / "photos", world_size)
            yield (
                f"bytes read by {world_size} ranks with {WITH}",
                marked(f"{share:.2f}x", share <= target),
                f"{target}x",
            )

    def mixing(self):
        classes = self._interpreter.call(classes_in_a_global_batch, LANES)
        yield f"classes in a global batch of 256 with {WITH}", marked(f"{classes:.0f}", classes >= 150), "150"
        parts, peak = self._fresh(_parts_seen, self._source)
        what = f"of a source's {_PARTS_OF_A_SOURCE} parts, those in its first 400 documents, with {_SOURCES} sources"
        yield what, marked(f"{parts:.0f}, in {peak / _MIB:,.0f} MiB", peak <= _BUDGET), "under 1 GiB"

    def seeking(self):
        for what in ("skip", "locate"):
            for lanes in (None, LANES):
                runs = [self._fresh(_seeking_seconds, self._source, what, lanes) for _ in range(self._passes)]
                seconds = statistics.median(runs)
                name = f"{what} at step {_FAR_STEP:,} of {_SOURCES} scheduled sources, {WITH if lanes else WITHOUT}"
                yield name, marked(f"{seconds:.2f} s", seconds < 1), "under 1 s"


def measure(options, interpreters, has_photos):
    """Rows of what, a figure for each interpreter, and the target. Only the working tree, the first, is measured."""
    tree, *others = interpreters
    if not has_photos:
        print("lanes: leaving out what needs --photos", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        tree.call(_write_source, Path(scratch))
        parts = _Parts(options, tree, has_photos, Path(scratch))
        for part in _chosen_parts(options.only):
            for what, cell, target in getattr(parts, part)():
                yield [what, cell, *["not run"] * len(others), target]
