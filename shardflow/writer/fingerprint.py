"""Recognizing the input of a write, so that a rerun goes on and other data is refused."""

import contextlib
import copyreg
import os
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shardflow.limits import KiB, MiB
from shardflow.storage.store import as_storage_error

# The first bytes are hashed in full, and the rest is sampled, so that a rerun starts quickly.
_WHOLE = 256 * MiB
_EVERY = 64 * MiB
_PROBE = 64 * KiB
CONSTANTS = (str, bytes, int, float, complex, type(None))

# By id: each object met, held so that its id is not used again, and its digest. That is "" while it is being made.
_Seen = dict[int, tuple[Any, str]]


class Fingerprint:
    """A hash of values and files. It holds no path or time of its own, so a copy of the input matches.

    The outline takes plain values, arrays and a function's own code, and only the type's name of anything else. It is
    what manifests of version 0.1 hold, so it must not change. The detail takes the rest. Where there is no detail,
    the digest is the outline's.
    """

    def __init__(self) -> None:
        self._hash = xxh3_128()
        self._detail: Any = None
        self._file_bytes = 0
        self.opaque: set[str] = set()  # names of the types whose values could not be looked into
        self.outline_misses_values = False  # and not only code

    def outline(self) -> str:
        return self._hash.hexdigest()

    def hexdigest(self) -> str:
        if self._detail is None:
            return self.outline()
        return xxh3_128(self._hash.digest() + self._detail.digest()).hexdigest()

    def add(self, value: Any, seen: _Seen | None = None) -> None:
        if isinstance(value, bytes):
            self._hash.update(b"%d:" % len(value))
            self._hash.update(value)
        elif isinstance(value, CONSTANTS):
            self.add(repr(value).encode(errors="surrogatepass"))
        elif isinstance(value, (list, tuple, Mapping)):
            seen = {} if seen is None else seen
            self.add(len(value))
            for item in value.items() if isinstance(value, Mapping) else value:
                self.add(item, seen)
        elif "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            self.add(value.detach().cpu().real.double().numpy())
            if value.is_complex():
                self.add_detail(value.imag)
        elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
            self.add((array.shape, array.tobytes()))
            if getattr(value, "mode", None) == "P":  # a Pillow image, whose array has only the colours' numbers
                self.add_detail(value.getpalette())
        else:
            self.add(type(value).__qualname__)
            self.add_detail(self._object_digest(value, {} if seen is None else seen))

    def _digest(self, value: Any, seen: _Seen | None = None) -> str:
        inner = Fingerprint()
        inner.opaque = self.opaque
        inner.add(value, seen)
        return inner.hexdigest()

    def add_detail(self, value: Any) -> None:
        if self._detail is None:
            self._detail = xxh3_128()
        self._detail.update(self._digest(value).encode())
        self.outline_misses_values |= not isinstance(value, types.CodeType)

    def _object_digest(self, value: Any, seen: _Seen) -> str:
        if id(value) not in seen:
            seen[id(value)] = value, ""
            try:
                seen[id(value)] = value, self._digest(self._contents(value, seen), seen)
            except Exception:  # whatever the object's own pickling raises
                self.opaque.add(type(value).__qualname__)
        return seen[id(value)][1]

    def _contents(self, value: Any, seen: _Seen) -> Any:
        """What pickle would store. Its bytes will not do: they vary with the order of sets and with shared objects."""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, (bytearray, memoryview)):
            return bytes(value)
        if isinstance(value, (set, frozenset)):
            return sorted(self._digest(item, seen) for item in value)
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, types.FunctionType):
            return value.__code__, value.__defaults__, value.__kwdefaults__, closure(value)
        if isinstance(value, type):
            return value.__qualname__
        if isinstance(value, types.ModuleType):
            return value.__name__
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        maker, *rest = reduced
        # The items of a list or dict come third and fourth, as iterators.
        return getattr(maker, "__qualname__", ""), rest[:2], [list(items or ()) for items in rest[2:4]]

    def add_file(self, path: str, size: int) -> None:
        start = self._file_bytes
        self._file_bytes += size
        reads = [(at, MiB) for at in range(0, min(size, _WHOLE - start), MiB)]
        reads += [(at, _PROBE) for at in range(-start % _EVERY, size, _EVERY)]
        self.add(size)
        if reads:
            with as_storage_error(path), open(path, "rb") as file:
                for at, count in reads:
                    file.seek(at)
                    self._hash.update(file.read(count))


def closure(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values[name] = cell.cell_contents
    return values
