"""This rank's place on its node, whatever has launched it, and so how many cores it may use."""

import contextlib
import math
import multiprocessing
import os
import re
import sys
from pathlib import Path

# Launchers that start a node's ranks as their own children: torchrun and Ray, and DeepSpeed.
_LAUNCHERS_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
# Open MPI, MPICH and Intel MPI, MVAPICH, and Cray's. They and Slurm may bind each rank to cores of its own.
_MPI_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE")
_MPI_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PMI_LOCAL_RANK")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_USUAL_RANKS = 8  # on a node, where nothing else tells


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def _slurm_tasks() -> int | None:
    """Slurm lists the nodes' counts as in "8(x2),4"."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    node = _number("SLURM_NODEID") or 0
    tasks = None
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        tasks = int(count)
        node -= int(nodes or 1)
        if node < 0:
            break
    return tasks


def _scheduled_ranks() -> int:
    return _number(*_MPI_SIZES) or _slurm_tasks() or 1


def process_group() -> tuple[int, int] | None:
    """The rank and size in torch's process group. The CLI and the writer run without torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _spawned_ranks() -> int:
    """Lightning's launcher and `mp.spawn` do not say how many they have started. It is one for each GPU, as a rule."""
    local_rank = _number("LOCAL_RANK")
    if local_rank is None and not multiprocessing.parent_process():
        return 1
    group = process_group()
    world_size = group[1] if group else _number("WORLD_SIZE") or 1
    if world_size == 1 or os.environ.get("MASTER_ADDR") in _LOOPBACK:
        return world_size
    torch = sys.modules.get("torch")
    gpus = torch.cuda.device_count() if torch else 0
    return max(min(world_size, gpus or _USUAL_RANKS), (local_rank or 0) + 1)


def local_rank() -> int:
    """Where no launcher tells, the rank itself: its remainder by the number of GPUs is then the best guess."""
    told = _number("LOCAL_RANK", *_MPI_RANKS)
    if told is None and _scheduled_ranks() > 1:
        told = _number("SLURM_LOCALID")
    if told is not None:
        return told
    group = process_group()
    return group[0] if group else _number("RANK") or 0


def _quota(root: Path) -> float:
    """A container's CPU limit, from cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def _launchers_cores(status: Path) -> set[int]:
    """Those on which the parent process may run. Empty where that cannot be told."""
    with contextlib.suppress(OSError):
        if found := re.search(r"Cpus_allowed:\s*([0-9a-f,]+)", status.read_text()):
            mask = int(found[1].replace(",", ""), 16)
            return {core for core in range(mask.bit_length()) if mask >> core & 1}
    return set()


def cores_per_rank(cgroup: Path = Path("/sys/fs/cgroup"), parent_status: Path | None = None) -> int:
    total = os.cpu_count() or 1
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(total))
    launched = _number(*_LAUNCHERS_SIZES)
    scheduled = _scheduled_ranks()
    ranks = launched or (scheduled if scheduled > 1 else _spawned_ranks())
    # A launcher that binds its ranks has divided its own cores already. So has a scheduler, through any script.
    launchers = _launchers_cores(parent_status or Path(f"/proc/{os.getppid()}/status"))
    node = len(launchers) if launchers >= own else max(total, len(own))
    if not launched and scheduled > 1 and len(own) * ranks <= total:
        node = total
    return max(1, int(min(len(own), min(node, _quota(cgroup)) / ranks)))
