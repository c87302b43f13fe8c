"""Builds the workloads and runs the cases, in the environment that `python -m tools.bench` has chosen."""

import contextlib
import json
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from tests.support.minio import ENVIRONMENT
from tools.bench import (
    behaviour,
    data,
    decoders,
    lanes,
    language,
    node,
    packages,
    report,
    runtime,
    slow_s3,
    storage,
    turns,
    views,
)
from tools.bench.contenders import CASES, OWN, chosen
from tools.bench.interpreter import Interpreter


def _build(options, contests, workloads):
    needed = {CASES[case][0] for case in contests}
    if "views" in options.cases and views.needs_photos(options.only):
        needed.add("photos")
    if {"decoders", "storage", "node"} & set(options.cases):
        needed.add("photos")
    if "lanes" in options.cases:
        needed |= lanes.workloads(options.only)
    for workload in workloads:
        if "behaviour" in options.cases or workload in needed:
            has_peers = not OWN.issuperset(contests.get(workload, ()))
            data.build(options.folder / workload, workload, options.photos, None if has_peers else ["shards"])
    os.sync()  # or the kernel would be writing them out during the first passes


def _run_contests(options, contests, tree, commit):
    root = options.folder
    results = {}
    commit_results = {}
    for case, names in contests.items():
        entries = []
        for name in names:
            entries.append((name, tree))
            if commit and name in OWN:
                entries.append((name, commit))
        with slow_s3.serving(root) if case == "remote" else contextlib.nullcontext():
            by_package = turns.run_case(case, CASES[case][0], entries, root, options.passes)
        results[case] = by_package[tree.name]
        if commit and commit.name in by_package:
            commit_results[case] = by_package[commit.name]
        print(report.case_table(case, results[case]), flush=True)
        (root / f"{case}.json").write_text(json.dumps(results[case], indent=2))
    if targets := report.targets_table(results):
        print(targets, flush=True)
    if commit_results:
        print(report.against_table(results, commit_results, commit.name), flush=True)
    if any(not OWN.issuperset(results.get(workload, ())) for workload in data.COUNTS):
        report.chart(results, root / "chart.png")


def _run_alone(case, measure, versions):
    """A case without peers, in a table with a column for each version of shardflow."""
    rows = []
    with contextlib.ExitStack() as stack:
        interpreters = [stack.enter_context(contextlib.closing(Interpreter(package))) for package in versions]
        for row in measure(interpreters):
            print(row[0], " | ".join(row[1:-1]), sep=": ", file=sys.stderr)
            rows.append(row)
    print(report.table([case, *(package.name for package in versions), "target"], rows), flush=True)


def run(options):
    os.environ.update(ENVIRONMENT, LITDATA_DISABLE_VERSION_CHECK="1")
    root = options.folder
    root.mkdir(parents=True, exist_ok=True)
    has_photos = options.photos or (root / "photos/shards.done").exists()
    workloads = [workload for workload in data.COUNTS if has_photos or workload != "photos"]
    contests = {
        case: names
        for case in options.cases
        if case in CASES and CASES[case][0] in workloads and (names := chosen(case, options.only))
    }
    with tempfile.TemporaryDirectory() as scratch:
        commit = packages.of_commit(options.against, root, Path(scratch)) if options.against else None
        tree = packages.working_tree(Path(scratch))
        versions = [tree, commit] if commit else [tree]
        _build(options, contests, workloads)
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        print(f"{cpu[1] if cpu else platform.machine()}, {data.CORES} cores, Python {platform.python_version()}\n")
        _run_contests(options, contests, tree, commit)
        if "behaviour" in options.cases:
            _run_alone("behaviour", lambda interpreters: behaviour.measure(root, interpreters, workloads), versions)
        if "runtime" in options.cases:
            _run_alone("runtime", lambda interpreters: runtime.measure(root, interpreters, options.passes), versions)
        if "views" in options.cases:
            _run_alone("views", lambda interpreters: views.measure(options, interpreters, has_photos), versions)
        if "lanes" in options.cases:
            _run_alone("lanes", lambda interpreters: lanes.measure(options, interpreters, has_photos), versions)
        if "language" in options.cases:
            _run_alone("language", lambda interpreters: language.measure(options, interpreters), versions)
        if "decoders" in options.cases and has_photos:
            _run_alone("decoders", lambda interpreters: decoders.measure(options, interpreters), versions)
        if "storage" in options.cases and has_photos:
            _run_alone("storage", lambda interpreters: storage.measure(options, interpreters), versions)
        if "node" in options.cases:
            _run_alone("node", lambda interpreters: node.measure(options, interpreters, has_photos), versions)
