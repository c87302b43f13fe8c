"""One `select` or `attach`, in a process that imports nothing else, so that all its memory is the job's."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import shardflow as sf

LOWEST_SCORE = 500
_OPTIONS = {
    "select": lambda table: {"table": table, "where": f"score >= {LOWEST_SCORE}"},
    "attach": lambda table: {"side": table, "fields": {"txt": "caption"}},
}


def high_water_mark(pid):
    """In bytes. A process that has ended has none."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def main(job, scratch, table, *source):
    os.environ["TMPDIR"] = scratch  # on a disk, since files in a tmpfs would be memory that is not counted
    function = getattr(sf, job)
    started = time.perf_counter()
    result = function(list(source), Path(scratch, "output"), **_OPTIONS[job](table))
    report = {
        "seconds": time.perf_counter() - started,
        "samples": result.samples,
        "peak": high_water_mark("self"),
        "largest_child": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024,
    }
    Path(scratch, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
