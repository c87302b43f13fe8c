"""Encoding a value by its field's extension. A value that would not read back is refused."""

import collections
import contextlib
import copy
import io
import json
import numbers
import operator
import pickle
import zipfile
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import orjson

from shardflow.fields import base
from shardflow.fields.arrays import in_native_order, is_tensor, to_array
from shardflow.fields.compressed import compress, inner_field
from shardflow.fields.decode import decoder_for
from shardflow.fields.encode_audio import encode_audio
from shardflow.fields.encode_image import encode_image
from shardflow.limits import Limits

_ANY_SIZE = Limits(unpacked=2**62)


def _read_back(extension: str, data: bytes, refusal: str) -> Any:
    """What the default reader makes of `data`, for formats whose libraries write more than they read."""
    decoder = decoder_for(extension)
    assert decoder
    try:
        return decoder.one(data, 0, _ANY_SIZE)
    except Exception:
        raise ValueError(refusal) from None


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        what = "an integer past 64 bits" if isinstance(value, int) else type(value).__name__
        raise TypeError(f"{what} has no plain form; convert it to text, a list or a dict, or use a pkl field")
    return value.tolist()


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        key = collections.Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'JSON keys are text, so two keys would both be "{key}"; rename one, or use a msgpack field')


def _json(value: Any) -> bytes:
    """orjson where it is exact: it writes NaN as null, and refuses huge integers and keys that are not text."""
    try:
        if b"null" not in (data := orjson.dumps(value)):
            return data
        keys_are_text = True
    except TypeError:
        keys_are_text = False
    text = json.dumps(value, default=_plain, separators=(",", ":"))
    if not keys_are_text and "{" in text:
        json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    return text.encode()


def _text(value: Any) -> bytes:
    if not isinstance(value, (str, numbers.Number)):
        raise TypeError(f"expected text, not {type(value).__name__}")
    return str(value).encode()


def _integer(value: Any) -> bytes:
    try:
        if not isinstance(value, (str, np.bool_)):
            return b"%d" % operator.index(value)
        if "_" not in str(value):  # int() would make 12 of "1_2"
            return b"%d" % int(value)
    except (TypeError, ValueError):
        pass
    shown = repr(value[:40]) if isinstance(value, str) else type(value).__name__
    raise ValueError(f"expected an integer, not {shown}; convert it, or use a txt or json field")


def _json_lines(value: Any) -> bytes:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"expected a list, not {type(value).__name__}")
    return b"".join(_json(line) + b"\n" for line in value)


def _cbor(value: Any) -> bytes:
    cbor2 = base.extra("cbor2", "cbor", "encoding CBOR")
    refusal = "CBOR cannot hold a part of it; convert that to plain values, or use a pkl field"
    try:
        data = cbor2.dumps(value, default=lambda encoder, item: encoder.encode(_plain(item)))
    except cbor2.CBORError:
        raise ValueError(refusal) from None
    _read_back("cbor", data, refusal)
    return data


def _saved(save: Callable[[io.BytesIO], object]) -> bytes:
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def _compact(value: Any) -> Any:
    """torch saves a view's whole storage, so views are copied first."""
    if is_tensor(value):
        return value.detach().cpu().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_compact, value))
    if type(value) is dict:
        return {key: _compact(item) for key, item in value.items()}
    return value


def _without_numpy(value: Any) -> Any:
    """Arrays as tensors and scalars as Python's, since NumPy's types do not load with `weights_only`."""
    import torch

    if isinstance(value, np.ndarray):
        try:
            return torch.from_numpy(in_native_order(to_array(value)).copy())
        except TypeError:
            raise TypeError(f"torch has no tensors of {value.dtype}; use an npy or npz field") from None
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # a time would become a bare number
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) in (dict, collections.OrderedDict):
        result = copy.copy(value)  # with the attributes that a state dict has
        result.clear()
        result.update((_without_numpy(key), _without_numpy(item)) for key, item in value.items())
        return result
    return value


def _torch(value: Any) -> bytes:
    import torch

    value = _compact(_without_numpy(value))
    data = _saved(lambda file: torch.save(value, file))
    if type(value) is not torch.Tensor:
        _read_back("pth", data, "it holds an object that only unpickling can load; convert that, or use a pkl field")
    return data


def _safetensors(value: Any) -> bytes:
    import safetensors.torch
    import torch

    if not hasattr(value, "items"):
        raise TypeError(f'expected a dict of tensors, as in {{"latent": tensor}}, not {type(value).__name__}')
    tensors = {}
    for name, item in value.items():
        tensor = _without_numpy(item if is_tensor(item) else to_array(item))
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"{name!r} cannot name a tensor in a safetensors file; rename it")
        if tensor.layout != torch.strided:
            raise TypeError(f'"{name}" is a sparse tensor; use .to_dense(), or a pth field')
        tensors[name] = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    try:
        return safetensors.torch.save(tensors)
    except (KeyError, safetensors.SafetensorError) as error:
        raise TypeError(f"safetensors has no such type ({error}); use a pth field") from None


def _npy(value: Any) -> bytes:
    if isinstance(value, str):
        raise TypeError("expected an array or an npy file's bytes, not text; use a txt field for that")
    array = to_array(value)
    if array.dtype.hasobject:
        raise TypeError("an array of objects would need pickle; convert it to numbers, or use a json or pkl field")
    data = _saved(lambda file: np.save(file, array, allow_pickle=False))
    if array.dtype.names:
        _read_back("npy", data, "NumPy does not load an array with so many named columns; use a plain array")
    return data


def _npz(value: Any) -> bytes:
    if not hasattr(value, "items"):
        raise TypeError(f"expected a dict of arrays, not {type(value).__name__}")
    arrays: dict[str, Any] = {name: to_array(item) for name, item in value.items()}
    for name, array in arrays.items():
        # NumPy takes these two for its own arguments, and a ZIP file changes some names.
        if not isinstance(name, str) or name in ("file", "allow_pickle") or zipfile.ZipInfo(name).filename != name:
            raise ValueError(f"{name!r} cannot name an array in an npz file; rename it")
        if array.dtype.hasobject:
            raise TypeError(f'"{name}" is an array of objects, which would need pickle; use a json or pkl field')
        if array.dtype.names:
            _npy(array)  # for its check of the columns
    return _saved(lambda file: np.savez_compressed(file, **arrays))


def _tenbin(value: Any) -> bytes:
    from webdataset import tenbin

    items = value if isinstance(value, (list, tuple)) else [value]
    arrays = [in_native_order(to_array(item)) for item in items]
    if all(array.ndim for array in arrays):
        with contextlib.suppress(ValueError, TypeError):
            return bytes(tenbin.encode_buffer([np.ascontiguousarray(array) for array in arrays]))
    raise ValueError(
        "it holds only arrays of 1 to 9 dimensions, of floats or of integers other than uint32; use an npy or npz field"
    )


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys((*base.TEXT, "html", "htm"), _text),
    **dict.fromkeys((*base.INTEGER, "class", "count"), _integer),
    **dict.fromkeys(base.JSON, _json),
    **dict.fromkeys(base.MSGPACK, lambda value: msgpack.packb(value, default=_plain)),
    **dict.fromkeys(base.TENBIN, _tenbin),
    **dict.fromkeys(base.PICKLE, lambda value: pickle.dumps(_compact(value), protocol=4)),
    "jsonl": _json_lines,
    "cbor": _cbor,
    "npy": _npy,
    "npz": _npz,
    "pth": _torch,
    "safetensors": _safetensors,
}


def encode(field: str, value: Any) -> bytes:
    """Bytes are stored as they are. Raises TypeError or ValueError for a value that does not fit the field."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    try:
        if encoder := _ENCODERS.get(field) or _ENCODERS.get(base.extension(field)):
            return encoder(value)
        return _encode_other(field, value)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text has the lone surrogate {error.object[error.start]!a}, which UTF-8 cannot hold; "
            "decode its source with the right encoding, or give bytes"
        ) from None


def _encode_other(field: str, value: Any) -> bytes:
    extension = base.extension(field)
    if extension in base.COMPRESSED:
        return compress(field, encode(inner_field(field), value))
    if extension in base.AUDIO:
        return encode_audio(extension, value)
    if extension in base.IMAGE:
        if isinstance(value, str):
            raise TypeError("expected an image or its bytes, not text")
        return encode_image(field, value)
    if isinstance(value, str):
        return value.encode()
    raise TypeError(f"no encoder for {type(value).__name__}; give bytes, or use an extension such as json, npy or cls")
