"""How many cores this rank may use."""

import contextlib
import math
import os
from pathlib import Path


def _quota(root: Path) -> float:
    """A container's CPU limit, from cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def cores_per_rank(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    ranks = next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 1)
    # srun binds each task to cores of its own, which are not to be divided again.
    if "LOCAL_WORLD_SIZE" not in os.environ and allowed * ranks <= total:
        return max(1, int(min(allowed, _quota(cgroup) / max(1, ranks))))
    return max(1, int(min(allowed, _quota(cgroup)) / max(1, ranks)))
