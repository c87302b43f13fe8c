"""Passing objects between two processes that take turns.

The bytes go through a memory file, and only their lengths through a socket. The file has no name, so it cannot
outlive its processes, and on Linux it does not count against /dev/shm.
"""

import enum
import functools
import importlib
import io
import marshal
import operator
import os
import pickle
import socket
import sys
import tempfile
import threading
import types
import weakref
from array import array
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

_OUT_OF_BAND = 1 << 14
_DEEP_RECURSION = 4096  # pickle takes two levels for each of a value's, and JSON and msgpack decode to 1,024
_GLOBAL_GENERATORS = {"random": "seed.__self__", "numpy.random": "rand.__self__", "torch": "default_generator"}

_recursion_limit_lock = threading.Lock()
# Classes that travel by value, as those of `__main__` do, and that this process has in full.
_complete_classes: "weakref.WeakSet[type]" = weakref.WeakSet()


def _fill_class_once(fill: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """cloudpickle finds the class that a copy came from, but would then overwrite its attributes with the copy's."""
    if kind not in _complete_classes:
        fill(kind, state)
        _complete_classes.add(kind)


def forget_classes() -> None:
    """For a worker that outlives a job: the next copy of each class brings it up to date."""
    _complete_classes.clear()


def _global_generator(module: str, names: str) -> Any:
    return operator.attrgetter(names)(importlib.import_module(module))


def _as_bfloat16(bits: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(bits).view(torch.bfloat16)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, with cheap tensors, and with classes that come back as they were."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if type(value).__name__ in ("Random", "RandomState", "Generator"):
            # As `from random import uniform` has it. A copy would escape the seeding of each sample.
            for module, names in _GLOBAL_GENERATORS.items():
                if module in sys.modules and value is _global_generator(module, names):
                    return _global_generator, (module, names)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:  # torch's own pickling is slow, and sends a view's whole storage
                if value.dtype == torch.bfloat16 and not value.requires_grad:
                    return _as_bfloat16, (np.require(value.view(torch.int16).numpy(), requirements=["C", "W"]),)
                return torch.from_numpy, (np.require(value.numpy(), requirements=["C", "W"]),)
            except (TypeError, RuntimeError):
                pass
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:  # it goes by value
            _complete_classes.add(value)
            return *reduced[:5], functools.partial(_fill_class_once, reduced[5])
        return reduced


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def _parts(message: Any) -> list[memoryview]:
    """The message's large buffers, and then its pickle."""
    stream = io.BytesIO()
    parts = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _OUT_OF_BAND:
            return True
        parts.append(buffer.raw())
        return False

    _Pickler(stream, protocol=5, buffer_callback=in_band).dump(message)
    # Not getbuffer: from Python 3.15, a stream that is collected together with its view prints an error.
    return [*parts, memoryview(stream.getvalue())]


def _parts_of_deep(message: Any) -> list[memoryview]:
    """What a decoder can make in a thread must also pass between processes."""
    with _recursion_limit_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEP_RECURSION))
        try:
            return _parts(message)
        finally:
            sys.setrecursionlimit(limit)


class Slot(enum.IntEnum):
    """The numbers at the start of a memory file. Each is 0 until it is written."""

    STEP = 0  # the worker's progress
    PID = 1
    STATUS = 2  # as subprocess gives it
    ENDED = 3


_SLOT_BYTES = 8
_HEADER_BYTES = len(Slot) * _SLOT_BYTES


def write_slot(file: int, slot: Slot, value: int) -> None:
    os.pwrite(file, value.to_bytes(_SLOT_BYTES, "little", signed=True), slot * _SLOT_BYTES)


def read_slot(file: int, slot: Slot) -> int:
    return int.from_bytes(os.pread(file, _SLOT_BYTES, slot * _SLOT_BYTES), "little", signed=True)


def memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardflow")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """One end. It owns its socket and its descriptor of the file."""

    def __init__(self, connection: socket.socket, file: int) -> None:
        self.connection = connection
        self.file = file
        connection.setblocking(True)

    def send(self, message: Any) -> None:
        try:
            parts = _parts(message)
        except (RecursionError, pickle.PicklingError):  # cloudpickle turns the first into the second
            parts = _parts_of_deep(message)
        at = _HEADER_BYTES
        for rest in parts:
            while rest:
                written = os.pwrite(self.file, rest, at)
                rest = rest[written:]
                at += written
        self.connection.sendall(array("q", [len(parts), *map(len, parts)]))

    def _numbers(self, count: int) -> "array[int]":
        data = b""
        while len(data) < 8 * count:
            if not (more := self.connection.recv(8 * count - len(data))):
                raise ConnectionResetError
            data += more
        return array("q", data)

    def receive(self) -> Any:
        """Raises ConnectionError once the other side is gone."""
        parts = []
        at = _HEADER_BYTES
        for length in self._numbers(self._numbers(1)[0]):
            parts.append(rest := np.empty(length, np.uint8).data)
            while rest:
                read = os.preadv(self.file, [rest], at)
                rest = rest[read:]
                at += read
        return pickle.loads(parts[-1], buffers=parts[:-1])

    def report(self, step: int) -> None:
        write_slot(self.file, Slot.STEP, step)

    def step(self) -> int:
        return read_slot(self.file, Slot.STEP)

    def close(self) -> None:
        self.connection.close()
        os.close(self.file)
