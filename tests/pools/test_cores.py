"""A node with 128 cores and 8 ranks, under each launcher."""

import multiprocessing
import os

import pytest
import torch

import shardflow as sf
from shardflow.pools.cores import cores_per_rank, local_rank
from tests.support.ranks import run_ranks

SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),8", "SLURM_NODEID": 2, "SLURM_LOCALID": 5}


@pytest.fixture
def cores(monkeypatch, tmp_path):
    def cores(environment, own=128, launchers=128, gpus=8, quota=None):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
        monkeypatch.setattr(os, "cpu_count", lambda: 128)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(own)), raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        (tmp_path / "cpu.max").write_text(f"{quota * 1000 if quota else 'max'} 1000\n")
        (tmp_path / "status").write_text(f"Cpus_allowed:\t{2**launchers - 1:x}\n")
        return cores_per_rank(tmp_path, tmp_path / "status")

    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    return cores


@pytest.mark.parametrize(
    ("environment", "node", "expected"),
    [
        ({}, {}, 128),
        ({"LOCAL_WORLD_SIZE": 8}, {}, 16),
        ({"LOCAL_WORLD_SIZE": 8}, {"own": 64}, 16),  # --numa-binding=node
        ({"LOCAL_WORLD_SIZE": 8}, {"own": 16}, 16),  # --numa-binding=exclusive
        ({"LOCAL_WORLD_SIZE": 8}, {"own": 64, "launchers": 64}, 8),  # taskset, or a container's cpuset
        ({"LOCAL_WORLD_SIZE": 8}, {"quota": 25}, 3),
        ({"LOCAL_SIZE": 8, "LOCAL_RANK": 1, "WORLD_SIZE": 64}, {}, 16),  # DeepSpeed
        ({"LOCAL_RANK": 1, "WORLD_SIZE": 8}, {}, 16),  # Lightning
        ({"LOCAL_RANK": 1, "WORLD_SIZE": 64}, {}, 16),
        ({"LOCAL_RANK": 1, "WORLD_SIZE": 8}, {"gpus": 0}, 16),
        ({"LOCAL_RANK": 1, "WORLD_SIZE": 8, "SLURM_NTASKS_PER_NODE": 1}, {}, 16),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 8, "MASTER_ADDR": "localhost"}, {"gpus": 1}, 16),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 64}, {"gpus": 1}, 128),  # a pod for each rank
        ({"RANK": 9, "WORLD_SIZE": 64}, {}, 128),
        ({"MPI_LOCALNRANKS": 8}, {}, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, {"own": 64}, 16),
        (SRUN, {}, 16),
        (SRUN | {"SLURM_NODEID": 1}, {}, 32),
        (SRUN, {"own": 16, "launchers": 16}, 16),  # bound, and started through a script
        (SRUN, {"own": 64, "launchers": 64}, 8),
    ],
)
def test_a_ranks_share(cores, environment, node, expected):
    assert cores(environment, **node) == expected


@pytest.mark.parametrize("environment", [{"LOCAL_RANK": 5, "RANK": 13}, {"MPI_LOCALRANKID": 5}, SRUN, {"RANK": 5}])
def test_the_local_rank(cores, environment):
    cores(environment)
    assert local_rank() == 5


def test_spawned_ranks_divide_the_cores_of_a_loader_that_was_made_before_them(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    loader = sf.Loader(sf.from_dataset(range(6)), mode="thread")

    def job(rank):
        os.sched_getaffinity = lambda pid: set(range(12))
        os.cpu_count = lambda: 12
        list(loader)
        return loader._cursor._workers.count

    assert run_ranks(job, 3) == [4] * 3
