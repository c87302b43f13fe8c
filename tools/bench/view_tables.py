"""`select` and `attach` by a shuffled table of many keys: the data, one measured run, and the check of its output."""

import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import shardflow as sf
from tools.bench import data, view_job

_PER_SHARD = 10_000
_ROW_GROUP = 1 << 20  # pyarrow's default
_CHECKED = 50


@dataclass(frozen=True)
class Inputs:
    """The folders of a source with `count` samples, and a table with a row for each."""

    count: int
    source: list[Path]
    table: Path


def _score(i):
    """From 0 to 999, with no runs. Takes a number or an array."""
    return i * 2654435761 % 1_000_003 % 1000


def _write_shards(folder, numbers):
    with sf.ShardWriter(folder, max_samples=_PER_SHARD) as out:
        for i in numbers:
            out.write({"__key__": data.key(i), "cls": i % 1000})


def _write_table(folder, count):
    import pyarrow
    import pyarrow.parquet

    folder.mkdir()
    schema = pyarrow.schema({"key": pyarrow.string(), "score": pyarrow.int64(), "caption": pyarrow.string()})
    order = np.random.default_rng(0).permutation(count)
    with pyarrow.parquet.ParquetWriter(folder / "table.parquet", schema) as out:
        for start in range(0, count, _ROW_GROUP):
            numbers = order[start : start + _ROW_GROUP]
            keys = list(map(data.key, numbers.tolist()))
            captions = list(map(data.caption, numbers.tolist()))
            out.write_table(pyarrow.table([keys, _score(numbers), captions], schema=schema))


def _build_once(write, folder, argument):
    done = folder.with_suffix(".done")
    if not done.exists():
        print(f"building {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        write(folder, argument)
        done.touch()


def build(root, keys):
    """The inputs for a tenth of the keys and for all. Each tenth is a folder, so that the cores can share the work."""
    tenth = keys // 10
    home = root / f"keys-{keys}"
    home.mkdir(exist_ok=True)
    folders = [home / f"shards-{number}" for number in range(10)]
    small = Inputs(tenth, folders[:1], home / "small-table/table.parquet")
    large = Inputs(10 * tenth, folders, home / "large-table/table.parquet")
    tasks = [(_write_table, inputs.table.parent, inputs.count) for inputs in (large, small)]
    tasks += [(_write_shards, folder, range(at * tenth, (at + 1) * tenth)) for at, folder in enumerate(folders)]
    with ProcessPoolExecutor(data.CORES, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_build_once, *task) for task in tasks]:
            future.result()
    return small, large


def _check(job, inputs, output, reported):
    """The count, and the values of the first, the last and some samples between."""
    numbers = np.arange(inputs.count)
    if job == "select":
        numbers = numbers[_score(numbers) >= view_job.LOWEST_SCORE]
        samples = sf.Samples(inputs.source, view=output, decode=True)
    else:
        samples = sf.Samples(inputs.source, join=output, decode=True)
    assert reported == len(samples) == len(numbers), f"{job} gave {len(samples):,} samples, and reported {reported:,}"
    for position in np.linspace(0, len(numbers) - 1, _CHECKED, dtype=int).tolist():
        i = int(numbers[position])
        sample = samples[position]
        assert (sample["__key__"], sample["cls"]) == (data.key(i), i % 1000), f"{job} gave other samples"
        assert job == "select" or sample["txt"] == data.caption(i), "a sample has another's caption"


def _wait_and_watch(process):
    """The sum of the high-water marks of its children, as if they had all peaked at once."""
    peaks = {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in process.children(recursive=True):
                peaks[child.pid] = max(peaks.get(child.pid, 0), view_job.high_water_mark(child.pid))
        time.sleep(0.1)
    return sum(peaks.values())


def run(job, inputs, package, root):
    """The seconds that the call takes, and the peak bytes of its process tree. The output is checked and deleted."""
    os.sync()  # or the kernel would still be busy with the run before
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        process = package.start(view_job.__name__, job, scratch, inputs.table, *inputs.source)
        children = _wait_and_watch(process)
        if process.returncode:
            sys.exit(f"{job} failed on {package.name}")
        package.check([process])
        report = json.loads(Path(scratch, "report.json").read_text())
        _check(job, inputs, Path(scratch, "output"), report["samples"])
    return report["seconds"], report["peak"] + max(children, report["largest_child"])
