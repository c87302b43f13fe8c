"""Decoding a field by its extension."""

import bz2
import codecs
import contextlib
import functools
import io
import itertools
import json
import lzma
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack
import numpy as np
import orjson

from shardflow import native
from shardflow.archive.slices import Slices
from shardflow.errors import ShardflowError
from shardflow.fields import audio, base
from shardflow.fields.base import Decoder, Seeds, Simple
from shardflow.fields.compressed import DEFLATE_RATIO, decompress, inner_field
from shardflow.fields.images import Decode
from shardflow.limits import Limits, check_unpacked

# For `bytes.translate`: each digit becomes 0, a point stays, and all else becomes a space.
_DIGITS = bytes(48 if 48 <= byte <= 57 else 46 if byte == 46 else 32 for byte in range(256))
_BOM = "\ufeff"
_SHORT_TEXT = 500  # characters
_SHORT_JSON = 256 << 10  # bytes of a column that is parsed in one call, which takes twelve times as many
_OPT_IN = "pass decode(allow_pickle=True) if you trust the data, or leave the field out with decode(only=...)"


class NeedsPickle(ShardflowError):
    """The field can only be decoded by unpickling, which the caller has not allowed."""


class _Text(Decoder):
    """UTF-8, without the byte order mark that some editors put first."""

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        return data.decode().removeprefix(_BOM)

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        try:
            texts = datas.texts() if isinstance(datas, Slices) else list(map(bytes.decode, datas))
        except UnicodeDecodeError:
            return super().column(datas, seeds, limits)
        # Among short texts, one search is far quicker than a call for each.
        if texts and (len(texts[0]) > _SHORT_TEXT or _BOM in "".join(texts)):
            texts = list(map(str.removeprefix, texts, itertools.repeat(_BOM)))
        return texts, {}


def _may_overflow(text: bytes) -> bool:
    """orjson silently turns an integer past 64 bits into a float. The digits after a point are no such integer."""
    if native.extension:
        return native.extension.has_long_integer(text)
    shape = text.translate(_DIGITS)
    return b" " + b"0" * 19 in shape or shape.startswith(b"0" * 19)


def load_json(data: bytes) -> Any:
    """What Python's `json` gives, faster where orjson agrees with it."""
    if not _may_overflow(data):
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    return json.loads(data)


class _Json(Decoder):
    """JSON. A column goes through orjson at once, unless it may hold an integer that orjson would round."""

    objects = True

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        return load_json(data)

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        array = datas.json_array(_SHORT_JSON) if isinstance(datas, Slices) else None
        if array and not _may_overflow(array):
            with contextlib.suppress(orjson.JSONDecodeError):
                return orjson.loads(array), {}
        if not _may_overflow(b" ".join(datas)):
            with contextlib.suppress(orjson.JSONDecodeError):
                return list(map(orjson.loads, datas)), {}
        return super().column(datas, seeds, limits)


def _json_lines(data: bytes) -> list[Any]:
    return [load_json(line) for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]


@functools.lru_cache(maxsize=4096)
def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _npy_header(data: bytes) -> bytes:
    width = 2 if data[6:7] == b"\x01" else 4
    return data[: 8 + width + min(int.from_bytes(data[8 : 8 + width], "little"), 1 << 16)]


def _bodies(datas: Sequence[bytes], header: bytes, length: int) -> bytearray | None:
    if isinstance(datas, Slices):
        return datas.bodies(header, length)
    bodies = [memoryview(data)[len(header) :] for data in datas if len(data) == length and data.startswith(header)]
    return bytearray().join(bodies) if len(bodies) == len(datas) else None


class _Npy(Decoder):
    """NumPy's .npy files. Arrays of objects are pickles, and so need `allow_pickle`."""

    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        header = _npy_header(data)
        shape, fortran, dtype = _npy_layout(header)
        if dtype.hasobject and not self._allow_pickle:
            raise NeedsPickle(f"an object array is a pickle, and unpickling can run code; {_OPT_IN}")
        if dtype.hasobject or data[6] > 2:
            return np.load(io.BytesIO(data), allow_pickle=self._allow_pickle)
        flat = np.frombuffer(data, dtype, math.prod(shape), len(header)).copy()
        return flat.reshape(shape, order="F" if fortran else "C")

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        with contextlib.suppress(Exception):
            header = _npy_header(datas.first() if isinstance(datas, Slices) else datas[0])
            shape, fortran, dtype = _npy_layout(header)
            plain = shape and not fortran and dtype.kind in "biufc" and dtype.isnative
            if plain and (bodies := _bodies(datas, header, len(header) + math.prod(shape) * dtype.itemsize)):
                return np.frombuffer(bodies, dtype).reshape(len(datas), *shape), {}
        return super().column(datas, seeds, limits)


def _unzip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than the size that the member states. `ZipFile.read` unpacks all there is, and cuts it afterwards."""
    if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with archive.open(member) as file:
            return file.read(member.file_size)
    # zipfile cannot bound these two, so it is asked for their bytes as they are stored.
    stored = zipfile.ZipInfo(member.orig_filename)
    stored.header_offset = member.header_offset
    stored.compress_size = member.compress_size
    stored.file_size = member.compress_size
    packed = archive.read(stored)
    if member.compress_type == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(packed, member.file_size)
    else:
        # As an .lzma file starts: the coder's settings, a dictionary no larger than the data, and an unknown size.
        dictionary = min(int.from_bytes(packed[5:9], "little"), member.file_size)
        header = packed[4:5] + dictionary.to_bytes(4, "little") + b"\xff" * 8
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(header + packed[9:], member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise ValueError(f'the checksum of "{member.filename}" is wrong')
    return data


class _Npz(Decoder):
    """A dict of arrays."""

    def __init__(self, allow_pickle: bool) -> None:
        self._npy = _Npy(allow_pickle)

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            check_unpacked(sum(member.file_size for member in members), limits)
            return {
                member.filename.removesuffix(".npy"): self._npy.one(_unzip(archive, member), seed, limits)
                for member in members
            }


class _Compressed(Decoder):
    """A `.gz` or `.zst` field: unpacked, and then decoded as the rest of its name says."""

    def __init__(self, field: str, inner: Decoder | None) -> None:
        self._field = field
        self._inner = inner or Simple(bytes)
        self.tensors = self._inner.tensors
        self.objects = self._inner.objects

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        return self._inner.one(decompress(self._field, data, limits), seed, limits)


class _Torch(Decoder):
    """What `torch.save` wrote. That is a ZIP file, which torch never compresses but does unpack."""

    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        import torch

        # Listing the members is slow beside loading a small tensor, which cannot deflate past the limit anyway.
        if len(data) * DEFLATE_RATIO > limits.unpacked and data.startswith(b"PK\3\4"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > len(data):
                check_unpacked(size, limits)
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not self._allow_pickle)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _with_tuple_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_hashable(key): value for key, value in pairs}


def _msgpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except TypeError:  # a tuple is stored as a list, which cannot be a key
        return msgpack.unpackb(data, strict_map_key=False, object_pairs_hook=_with_tuple_keys)


def _tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return [array.copy() for array in tenbin.decode_buffer(data)]


def _cbor(data: bytes) -> Any:
    return base.extra("cbor2", "cbor", "decoding CBOR").loads(data)


def _safetensors(data: bytes) -> Any:
    import safetensors.torch

    return dict(sorted(safetensors.torch.load(data).items()))


def _refuse_pickle(data: bytes) -> Any:
    raise NeedsPickle(f"it is a pickle, and unpickling can run code; {_OPT_IN}")


@functools.lru_cache(maxsize=1024)
def decoder_for(field: str, allow_pickle: bool = False) -> Decoder | None:
    """None where the extension is unknown, and the field stays bytes."""
    extension = base.extension(field)
    if extension in base.COMPRESSED:
        return _Compressed(field, decoder_for(inner_field(field), allow_pickle))
    decoders: dict[str, Decoder] = {
        **dict.fromkeys(base.TEXT, _Text()),
        **dict.fromkeys(base.INTEGER, Simple(int)),
        **dict.fromkeys(base.JSON, _Json()),
        **dict.fromkeys(base.MSGPACK, Simple(_msgpack, objects=True)),
        **dict.fromkeys(base.TENBIN, Simple(_tenbin)),
        **dict.fromkeys(base.PICKLE, Simple(pickle.loads if allow_pickle else _refuse_pickle)),
        **dict.fromkeys(base.AUDIO, audio.Decode()),
        **dict.fromkeys(base.IMAGE, Decode()),
        "jsonl": Simple(_json_lines, objects=True),
        "safetensors": Simple(_safetensors),
        "cbor": Simple(_cbor, objects=True),
        "npy": _Npy(allow_pickle),
        "npz": _Npz(allow_pickle),
        "pth": _Torch(allow_pickle),
    }
    return decoders.get(extension)
