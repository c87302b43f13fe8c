"""The shape of a built-in decoder, and the extensions that webdataset gave a meaning."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from shardflow.errors import ShardflowError
from shardflow.limits import Limits

Seeds = Sequence[int] | np.ndarray

TEXT = ("txt", "text", "transcript")
INTEGER = ("cls", "cls2", "index", "inx", "id")
JSON = ("json", "jsn")
MSGPACK = ("mp", "msg", "msgpack")
TENBIN = ("ten", "tb", "tenbin")
PICKLE = ("pkl", "pickle", "pyd")
AUDIO = ("wav", "flac", "ogg", "mp3", "opus")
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


class Decoder:
    """Turns a field's bytes into a value. Whatever it raises, other than a ShardflowError, means bad data."""

    tensors = False  # its arrays are to be handed out as tensors
    draws = False  # it uses its seeds
    objects = False  # its values stay a list in a batch

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        raise NotImplementedError

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        """A list of values, or one array with a row for each, and the causes of those that failed."""
        values, failed = [], {}
        for i, data in enumerate(datas):
            try:
                values.append(self.one(data, int(seeds[i]), limits))
            except Exception as error:
                values.append(None)
                failed[i] = cause(error)
        return values, failed


class Simple(Decoder):
    """A decoder that is a plain function of the bytes."""

    def __init__(self, function: Callable[[bytes], Any], objects: bool = False) -> None:
        self._function, self.objects = function, objects

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        return self._function(data)

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        try:
            return list(map(self._function, datas)), {}
        except Exception:
            return super().column(datas, seeds, limits)
