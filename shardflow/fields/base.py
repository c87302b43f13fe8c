"""The shape of a built-in decoder, and the extensions that webdataset gave a meaning."""

import importlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS, Limits

Seeds = Sequence[int] | np.ndarray
Empty = Callable[[tuple[int, ...], np.dtype], np.ndarray]  # as `np.empty`, and contiguous

TEXT = ("txt", "text", "transcript")
INTEGER = ("cls", "cls2", "index", "inx", "id")
JSON = ("json", "jsn")
MSGPACK = ("mp", "msg", "msgpack")
TENBIN = ("ten", "tb", "tenbin")
PICKLE = ("pkl", "pickle", "pyd")
AUDIO = ("wav", "flac", "ogg", "mp3", "opus")
VIDEO = ("mp4", "m4v", "mov", "mkv", "webm", "avi")
COMPRESSED = ("gz", "zst")
IMAGE = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif", "img", "image"), "JPEG"),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("jp2", "j2k"), "JPEG2000"),
    **{name: name.upper() for name in ("png", "webp", "bmp", "gif", "avif")},
}


def extension(field: str) -> str:
    return field.rpartition(".")[2].lower()


def inner_extension(field: str) -> str:
    """The extension of what a field holds once it is unpacked: "json" for both "a.json" and "a.json.gz"."""
    if extension(field) in COMPRESSED:
        field = field.rpartition(".")[0]
    return extension(field)


def extra(module: str, name: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ShardflowError(f"{purpose} needs {module}: install shardflow with its [{name}] extra") from None


def cause(error: Exception) -> str:
    """Why a field is bad. Raises errors about the set-up, which no data could have avoided."""
    if isinstance(error, ShardflowError):
        raise error
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def uniform(seed: int) -> Iterator[float]:
    """Draws from 0 up to 1. Saved states pin them."""
    return ((xxh3_64_intdigest(b"%d" % count, seed) >> 11) / 2**53 for count in itertools.count())


def as_tensors(value: Any) -> Any:
    """What a decoder with `tensors` has made, as it is handed out."""
    import torch

    if isinstance(value, (list, tuple)):
        return type(value)(map(as_tensors, value))
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


class Decoder:
    """Turns a field's bytes into a value. Whatever it raises, other than a ShardflowError, means bad data."""

    tensors = False  # its arrays are to be handed out as tensors
    draws = False  # it uses its seeds
    objects = False  # its values stay a list in a batch
    costly = False  # its values are worth keeping in a cache

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        raise NotImplementedError

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        """A list of values, or one array with a row for each, and the causes of those that failed."""
        values = []
        failed = {}
        for i, data in enumerate(datas):
            try:
                values.append(self.one(data, int(seeds[i]), limits))
            except Exception as error:
                values.append(None)
                failed[i] = cause(error)
        return values, failed


class Media(Decoder):
    """A decoder that users make and name themselves."""

    tensors = True
    costly = True

    def __call__(self, data: bytes) -> Any:
        """Decode outside of `Pipeline.decode`. Randomness then comes from Python's global generator."""
        return as_tensors(self.one(data, random.getrandbits(64), DEFAULT_LIMITS))

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if name != "draws")
        return f"{type(self).__name__}({', '.join(settings)})"


class Simple(Decoder):
    """A decoder that is a plain function of the bytes."""

    def __init__(self, function: Callable[[bytes], Any], objects: bool = False) -> None:
        self._function = function
        self.objects = objects

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        return self._function(data)

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        try:
            return list(map(self._function, datas)), {}
        except Exception:
            return super().column(datas, seeds, limits)
