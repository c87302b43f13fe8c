"""Builds the workloads and runs the cases. It needs the peers' environment, which `python -m tools.bench` makes."""

import contextlib
import json
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from tests.support.minio import ENVIRONMENT, Minio
from tests.support.servers import Relay
from tools.bench import behaviour, data, report, turns
from tools.bench.contenders import CASES


@contextlib.contextmanager
def _slow_s3(root):
    with (
        tempfile.TemporaryDirectory(dir=root) as folder,
        Minio(folder) as server,
        Relay(server.port, latency=0.03, rate=50e6) as relay,
    ):
        os.environ.update(BENCH_URL=server.upload(root / "photos/shards"), BENCH_ENDPOINT=relay.url)
        os.sync()
        yield


def run(options):
    os.environ.update(ENVIRONMENT, LITDATA_DISABLE_VERSION_CHECK="1")
    root, results = options.folder, {}
    cases = [case for case in options.cases if case in CASES and (options.photos or CASES[case][0] != "photos")]
    workloads = [workload for workload in data.COUNTS if options.photos or workload != "photos"]
    for workload in workloads:
        data.build(root / workload, workload, options.photos, None if workload in cases else ["shards"])
    os.sync()  # or the kernel would be writing them out during the first passes
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, {data.CORES} cores, Python {platform.python_version()}\n")
    for case in cases:
        names = [name for name in CASES[case][1] if re.search(options.only, name)]
        with _slow_s3(root) if case == "remote" else contextlib.nullcontext():
            results[case] = turns.run_case(case, CASES[case][0], names, root, options.passes)
        print(report.case_table(case, results[case]), flush=True)
        (root / f"{case}.json").write_text(json.dumps(results[case], indent=2))
    if results:
        print(report.targets_table(results), flush=True)
    if "behaviour" in options.cases:
        rows = []
        for row in behaviour.measure(root, workloads):
            print(*row[:2], sep=": ", file=sys.stderr)
            rows.append(row)
        print(report.table(["what", "measured", "target"], rows))
    if results.keys() & data.COUNTS.keys():
        report.chart(results, root / "chart.png")
