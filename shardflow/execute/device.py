"""Handing batches to a device: pinned, copied ahead on a side stream, and safe while the model still reads them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardflow.errors import ShardflowError

_LEAVES = frozenset((str, bytes, int, float, bool, type(None)))
_DEEPEST = 100  # only decoded JSON is nested deeper, and that holds no tensor


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, depth: int = 0) -> Any:
    """Apply `function` to each tensor in a nested batch. Containers that hold none are returned as they are."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in _LEAVES or depth > _DEEPEST:
        return value
    if isinstance(value, Mapping):
        names = list(value)
        old = list(value.values())
    elif isinstance(value, (list, tuple)):
        names = []
        old = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        old = [getattr(value, name) for name in names]
    else:
        return value
    if _LEAVES.issuperset(map(type, old)):  # a batch of strings or of JSON has thousands
        return value
    new = [map_tensors(function, item, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, (list, tuple)):
        return value._make(new) if hasattr(value, "_make") else type(value)(new)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return dict(zip(names, new))
    result: Any = copy.copy(value)
    for name, item in zip(names, new):
        if isinstance(value, Mapping):
            result[name] = item
        else:
            object.__setattr__(result, name, item)
    return result


def resolve(device: Any) -> torch.device | None:
    if device is None:
        return None
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        why = "no GPU or driver was found" if torch.version.cuda else "this build of torch has no CUDA"
        raise ShardflowError(f'device="{device}" needs CUDA, but {why}; device="auto" falls back to the CPU')
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ShardflowError(f'there is no device "{device}": CUDA sees {torch.cuda.device_count()}')
    return device


class Handoff:
    """`send` runs ahead of the loop, and `receive` in it. This one serves devices without streams."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self.moves = self._device is not None

    def send(self, batch: Any) -> tuple[Any, Any]:
        """The batch on its way, and a receipt for `receive`."""
        return map_tensors(lambda tensor: tensor.to(self._device), batch) if self._device else batch, None

    def receive(self, receipt: Any) -> None:
        pass


class CudaHandoff(Handoff):
    """Copies on a stream of its own, for which the loop's stream waits."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Made in the loop's thread, since "cuda" means that thread's current device.
        self._gpu = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = torch.cuda.Stream(self._gpu)

    def send(self, batch: Any) -> tuple[Any, Any]:
        copies = []

        def copy_over(tensor: torch.Tensor) -> torch.Tensor:
            # Pinned afresh for each batch: torch's allocator reuses the block only once the copy has run.
            source = tensor.pin_memory() if tensor.device.type == "cpu" and not tensor.is_sparse else tensor
            copies.append(source.to(self._gpu, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            batch = map_tensors(copy_over, batch)
            return batch, (self._stream.record_event(), copies)

    def receive(self, receipt: Any) -> None:
        copied, tensors = receipt
        stream = torch.cuda.current_stream(self._gpu)
        stream.wait_event(copied)
        for tensor in tensors:
            # Or the side stream would get the memory back when the loop lets go, with the model's kernels still queued.
            tensor.record_stream(stream)


def handoff(device: torch.device | None) -> Handoff:
    return CudaHandoff(device) if device is not None and device.type == "cuda" else Handoff(device)
