"""The targets for object storage: the CPU that reading takes, and the rate when some requests straggle."""

import itertools
import os
import re
import time
from pathlib import Path

from tools.bench import data, slow_s3, turns
from tools.bench.report import marked, show_ratio
from tools.bench.storage_contenders import BARE, OURS, STRAGGLERS, endpoint_variable

_ONE_IN = 50
_DELAY = 5.0


def _cpu(options, interpreters, server):
    os.environ["BENCH_MINIO"] = server.endpoint
    entries = [(name, interpreter.package) for name in (OURS, BARE) for interpreter in interpreters]
    results = turns.run_case("storage cpu", "photos", entries, options.folder, options.passes)
    size = sum(Path(path).stat().st_size for path in data.shard_paths(options.folder / "photos"))
    photos_in_a_gib = data.COUNTS["photos"] * 2**30 / size
    cells = []
    for each in results.values():
        ours, bare = (each[name]["cpu"] * photos_in_a_gib for name in (OURS, BARE))
        cells.append(marked(f"{ours / bare:.2f}x ({ours:.2f} against {bare:.2f} s a GiB)", ours <= 0.8 * bare))
    yield ["CPU for a raw pass from MinIO, against bare s3fs.cat_file ranges", *cells, "at most 0.8x"]


def _straggle():
    requests = itertools.count(1)
    return lambda request: time.sleep(_DELAY) if next(requests) % _ONE_IN == 0 else None


def _stragglers(options, interpreters, server):
    rates = []
    requests = []
    for interpreter in interpreters:
        with slow_s3.relay_to(server) as even, slow_s3.relay_to(server) as straggling:
            straggling.fault = _straggle()
            os.environ[endpoint_variable(OURS)] = even.url
            os.environ[endpoint_variable(STRAGGLERS)] = straggling.url
            entries = [(name, interpreter.package) for name in (OURS, STRAGGLERS)]
            (results,) = turns.run_case(
                "storage stragglers", "photos", entries, options.folder, options.passes
            ).values()
        rates.append(show_ratio(results, STRAGGLERS, [OURS], 0.85))
        more = len(straggling.requests) / len(even.requests) - 1
        requests.append(
            marked(f"{more:+.1%} ({len(straggling.requests):,} against {len(even.requests):,})", more < 0.1)
        )
    yield [f"rate on remote, with one request in {_ONE_IN} delayed by {_DELAY:g} s, against none", *rates, "0.85x"]
    yield ["its requests", *requests, "under +10%"]


def measure(options, interpreters):
    """Rows of what, a figure for each interpreter, and the target."""
    with slow_s3.serving(options.folder) as server:
        for name, part in {"cpu": _cpu, "stragglers": _stragglers}.items():
            if re.search(options.only, name):
                yield from part(options, interpreters, server)
