"""How a program is run. Nothing here may change a batch, except which DataLoader worker runs it."""

from dataclasses import dataclass

import torch

from shardflow.limits import GiB

MEMORY = GiB


@dataclass(frozen=True)
class Settings:
    """The defaults run everything in line."""

    workers: int = 0
    shares_cores: bool = False  # `workers` is this rank's share of the cores, and is worked out anew at the start
    mode: str = "thread"
    device: torch.device | str | None = None  # or "auto"
    memory: int = MEMORY
    prefetch: int | None = None
    io_threads: int | None = None
    timeout: float | None = None
    steps_per_epoch: int | None = None
    worker: tuple[int, int] = (0, 1)  # which of how many DataLoader workers this process is
    seed_globals: bool = False  # this process is such a worker, so its global generators are ours to set
    snapshots: bool = False  # each chunk's state is noted, since arithmetic cannot give it
    reads_next_epoch: bool = False  # another epoch is likely to follow, so its start is read ahead
    dry: bool = False  # nothing is read or run, and chunks have only their addresses
