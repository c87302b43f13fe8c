"""Recognizing the input of a write, so that a rerun goes on and other data is refused."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shardflow.limits import KiB, MiB
from shardflow.storage.store import as_storage_error

# The first bytes are hashed in full, and the rest is sampled, so that a rerun starts quickly.
_WHOLE, _EVERY, _PROBE = 256 * MiB, 64 * MiB, 64 * KiB
_CONSTANTS = (str, bytes, int, float, complex, type(None))


class Fingerprint:
    """Free of paths and times, so that a copy of the input gives the same manifest."""

    def __init__(self) -> None:
        self._hash = xxh3_128()
        self._file_bytes = 0

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        if isinstance(value, bytes):
            self._hash.update(b"%d:" % len(value))
            self._hash.update(value)
        elif isinstance(value, _CONSTANTS):
            self.add(repr(value).encode(errors="surrogatepass"))
        elif isinstance(value, (list, tuple, Mapping)):
            self.add(len(value))
            for item in value.items() if isinstance(value, Mapping) else value:
                self.add(item)
        elif hasattr(value, "detach"):
            self.add(value.detach().cpu().double().numpy())
        elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
            self.add((array.shape, array.tobytes()))
        else:
            self.add(type(value).__qualname__)

    def add_file(self, path: str, size: int) -> None:
        start, self._file_bytes = self._file_bytes, self._file_bytes + size
        reads = [(at, MiB) for at in range(0, min(size, _WHOLE - start), MiB)]
        reads += [(at, _PROBE) for at in range(-start % _EVERY, size, _EVERY)]
        self.add(size)
        if reads:
            with as_storage_error(path), open(path, "rb") as file:
                for at, count in reads:
                    file.seek(at)
                    self._hash.update(file.read(count))

    def add_function(self, function: Any) -> None:
        """Its code, and the constants bound to it. What it calls, and any mutable state, go unseen."""
        bound: list[Any] = []
        if isinstance(function, functools.partial):
            self.add_function(function.func)
            bound = [*function.args, *function.keywords.items()]
        elif isinstance(function, types.FunctionType):
            code = function.__code__
            self.add((code.co_code, code.co_names))
            bound = [
                *code.co_consts,
                *(function.__defaults__ or ()),
                *(c.cell_contents for c in function.__closure__ or ()),
            ]
        elif function is not None:
            self.add(getattr(function, "__qualname__", type(function).__qualname__))
            bound = list(getattr(function, "__dict__", {}).items())
        self.add([value for value in bound if _is_constant(value)])


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)
