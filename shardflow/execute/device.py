"""Which device a loader's batches go to, and handing them to one that has no streams."""

from typing import Any, NamedTuple

import numpy as np
import torch

from shardflow.batches.nested import map_tensors
from shardflow.errors import ShardflowError
from shardflow.pools.cores import local_rank

AUTO = "auto"


def check(device: Any) -> torch.device | str | None:
    """The Loader's option. It only counts the GPUs, since a process that has started CUDA cannot fork its ranks."""
    if device is None or device == AUTO:
        return device
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if not count:
        why = "no GPU or driver was found" if torch.version.cuda else "this build of torch has no CUDA"
        raise ShardflowError(f'device="{device}" needs CUDA, but {why}; device="auto" falls back to the CPU')
    if (device.index or 0) >= count:
        raise ShardflowError(f'there is no device "{device}": CUDA sees {count}')
    return device


def choose(device: torch.device | str | None) -> torch.device | None:
    """At the start of a run, and in the loop's thread, since each thread has a current device of its own."""
    if isinstance(device, str):
        return torch.device("cuda", _own_gpu()) if torch.cuda.is_available() else torch.device("cpu")
    if device is not None and device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _own_gpu() -> int:
    local = local_rank() % torch.cuda.device_count()
    if not torch.cuda.is_initialized():  # set_device would have started it
        return local
    # Nothing tells set_device(0) from no call at all, but a model that lies on the local rank's GPU does.
    current = torch.cuda.current_device()
    return local if not current and torch.cuda.memory_reserved(local) else current


class Sent(NamedTuple):
    """A batch on its way."""

    batch: Any
    size: int = 0  # the bytes that it takes on the device
    receipt: Any = None  # for `Handoff.receive`


class Handoff:
    """`send` runs ahead of the loop, and `receive` in it. This one serves devices without streams."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self.moves = self._device is not None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Memory for a batch, from which the device can copy at once. Any thread may ask."""
        return np.empty(shape, dtype)

    def send(self, batch: Any) -> Sent:
        if not self._device:
            return Sent(batch)
        copies = []

        def copy_over(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(tensor.to(self._device))
            return copies[-1]

        batch = map_tensors(copy_over, batch, self._move)
        return Sent(batch, size_of(copies))

    def _move(self, value: Any) -> Any:
        moved = value.to(self._device)
        return value if moved is None else moved

    def receive(self, receipt: Any) -> None:
        pass

    def close(self) -> None:
        """Once nothing more is sent."""


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold its memory."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        return [tensor.values(), tensor.offsets()]  # type: ignore[attr-defined]
    return [tensor.values()] if tensor.is_nested else [tensor]


def size_of(tensors: list[torch.Tensor]) -> int:
    return sum(part.nbytes for tensor in tensors for part in dense_parts(tensor))
