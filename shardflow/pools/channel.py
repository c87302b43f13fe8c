"""Passing objects between two processes that take turns.

The bytes go through a memory file, and only their lengths through a socket. The file has no name, so it cannot
outlive its processes, and on Linux it does not count against /dev/shm.
"""

import io
import marshal
import os
import pickle
import socket
import sys
import tempfile
import types
from array import array
from typing import Any

import cloudpickle
import numpy as np

_STEP_BYTES = 8  # the file starts with the worker's progress
_OUT_OF_BAND = 1 << 14


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:  # torch's own pickling is slow, and sends a view's whole storage
                return torch.from_numpy, (np.require(value.numpy(), requirements=["C", "W"]),)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardflow")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, connection: socket.socket, file: int) -> None:
        self.connection, self.file = connection, file
        connection.setblocking(True)

    def send(self, message: Any) -> None:
        stream, parts = io.BytesIO(), []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _OUT_OF_BAND:
                return True
            parts.append(buffer.raw())
            return False

        _Pickler(stream, protocol=5, buffer_callback=in_band).dump(message)
        parts.append(stream.getbuffer())
        at = _STEP_BYTES
        for rest in parts:
            while rest:
                written = os.pwrite(self.file, rest, at)
                rest, at = rest[written:], at + written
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
        parts, at = [], _STEP_BYTES
        for length in self._numbers(self._numbers(1)[0]):
            parts.append(rest := np.empty(length, np.uint8).data)
            while rest:
                read = os.preadv(self.file, [rest], at)
                rest, at = rest[read:], at + read
        return pickle.loads(parts[-1], buffers=parts[:-1])

    def report(self, step: int) -> None:
        os.pwrite(self.file, step.to_bytes(_STEP_BYTES, "little", signed=True), 0)

    def step(self) -> int:
        return int.from_bytes(os.pread(self.file, _STEP_BYTES, 0), "little", signed=True)

    def close(self) -> None:
        self.connection.close()
        os.close(self.file)
