"""Handing batches to a GPU: pinned, copied ahead on a side stream, and safe while the model still reads them."""

import contextlib
import ctypes
import functools
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardflow.batches.nested import map_tensors
from shardflow.execute.device import Handoff, Sent, dense_parts, size_of

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_MOST_PENDING = 4  # batches whose copies may be unfinished, and whose pinned memory is thus held
_thread = threading.local()


@functools.cache
def side_stream(gpu: torch.device) -> Any:
    """One for all loaders and their restarts, since torch's allocator keeps memory for each stream."""
    return torch.cuda.Stream(gpu)


def _leave_captures_alone() -> None:
    """While the loop captures a CUDA graph, any other thread that allocates fails it, unless it has said this."""
    if not getattr(_thread, "relaxed", False) and threading.current_thread().name.startswith("shardflow"):
        _thread.relaxed = True
        with contextlib.suppress(OSError, AttributeError):  # it is not NVIDIA's driver
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_pinned():
        return tensor
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_quantized:
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
    copy = torch.empty_like(tensor, pin_memory=True)
    if copy.stride() != tensor.stride() or tensor.is_conj() or tensor.is_neg():
        return copy.copy_(tensor)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)  # torch would wake all its threads for this
    return copy


class _Noting(TorchFunctionMode):
    """Notes each tensor that an object's own `to` makes on the device."""

    def __init__(self, made: list[torch.Tensor]) -> None:
        super().__init__()
        self._made = made

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cuda:
            self._made.append(result)
        return result


class CudaHandoff(Handoff):
    """Copies on the side stream, for which the loop's stream waits. It holds what is copied from until that is done."""

    def __init__(self, gpu: torch.device) -> None:
        super().__init__(gpu)
        self._gpu = gpu
        self._stream = side_stream(gpu)
        self._pending: deque[tuple[Any, list[torch.Tensor]]] = deque()  # each batch's event and sources

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        _leave_captures_alone()
        with torch.cuda.device(self._gpu):
            memory = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, pin_memory=True)
        return memory.numpy().view(dtype).reshape(shape)

    def send(self, batch: Any) -> Sent:
        _leave_captures_alone()
        sources: list[torch.Tensor] = []
        copies: list[torch.Tensor] = []

        def copy_over(tensor: torch.Tensor) -> torch.Tensor:
            sources.append(_pinned(tensor))
            copies.append(sources[-1].to(self._gpu, non_blocking=True))
            return copies[-1]

        def move(value: Any) -> Any:
            with _Noting(copies):
                return self._move(value)

        with torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            self._release(keep=_MOST_PENDING - 1)
            try:
                batch = map_tensors(copy_over, batch, move)
            finally:
                copied = self._stream.record_event()
                # torch's allocator guards only the tensors that it made, and not those that came by way of NumPy.
                self._pending.append((copied, sources))
        return Sent(batch, size_of(copies), (copied, copies))

    def _release(self, keep: int) -> None:
        while self._pending and (len(self._pending) > keep or self._pending[0][0].query()):
            self._pending[0][0].synchronize()
            self._pending.popleft()

    def receive(self, receipt: Any) -> None:
        copied, tensors = receipt
        stream = torch.cuda.current_stream(self._gpu)
        stream.wait_event(copied)
        for tensor in tensors:
            for part in dense_parts(tensor):
                # Or the side stream would get the memory back when the loop lets go, with its kernels still queued.
                part.record_stream(stream)

    def close(self) -> None:
        self._release(keep=0)


def handoff(device: torch.device | None) -> Handoff:
    return CudaHandoff(device) if device is not None and device.type == "cuda" else Handoff(device)
