"""Encoding a value by its field's extension."""

import io
import json
import numbers
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import orjson
from PIL import Image

from shardflow.fields import base
from shardflow.fields.compressed import compress, inner_field

_AUDIO_BLOCK = 1 << 14  # frames; the Vorbis encoder puts what it is given on the stack, and a long clip overflows that


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _array(value: Any) -> np.ndarray:
    if _is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:
        raise TypeError("NumPy has no bfloat16; convert it with .float() or .half(), or store it in a pth field")
    return value.numpy(force=True) if _is_tensor(value) else np.asarray(value)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} has no plain form")
    return value.tolist()


def _json(value: Any) -> bytes:
    """orjson where it is exact: it writes NaN as null, and refuses huge integers."""
    try:
        if b"null" not in (data := orjson.dumps(value)):
            return data
    except TypeError:
        pass
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def _text(value: Any) -> bytes:
    if not isinstance(value, (str, numbers.Number)):
        raise TypeError(f"expected text, not {type(value).__name__}")
    return str(value).encode()


def _integer(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, (str, np.bool_)) else operator.index(value))


def _json_lines(value: Any) -> bytes:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"expected a list, not {type(value).__name__}")
    return b"".join(_json(line) + b"\n" for line in value)


def _saved(save: Callable[[io.BytesIO], object]) -> bytes:
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def _compact(value: Any) -> Any:
    """torch saves a view's whole storage, so views are copied first."""
    if _is_tensor(value):
        return value.detach().cpu().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_compact, value))
    if type(value) is dict:
        return {key: _compact(item) for key, item in value.items()}
    return value


def _torch(value: Any) -> bytes:
    import torch

    if isinstance(value, np.ndarray):  # an array would not load with weights_only
        value = torch.from_numpy(value.copy())
    return _saved(lambda file: torch.save(_compact(value), file))


def _npz(value: Any) -> bytes:
    arrays: dict[str, Any] = {name: _array(item) for name, item in value.items()}
    if any(array.dtype.hasobject for array in arrays.values()):
        raise TypeError("object arrays would need pickle")
    return _saved(lambda file: np.savez_compressed(file, **arrays))


def _tenbin(value: Any) -> bytes:
    from webdataset import tenbin

    arrays = value if isinstance(value, (list, tuple)) else [value]
    return bytes(tenbin.encode_buffer([np.ascontiguousarray(_array(array)) for array in arrays]))


def encode_image(value: Any, image_format: str, quality: int = 95) -> bytes:
    """A Pillow image, an HWC array or a CHW tensor. Floats run from 0 to 1."""
    if not isinstance(value, Image.Image):
        pixels = _array(value)
        if _is_tensor(value) and pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)
        if pixels.dtype.kind == "f":
            if not ((pixels > -0.001) & (pixels < 1.001)).all():
                raise ValueError("a float image must lie between 0 and 1")
            pixels = (pixels * 255).round().astype(np.uint8)
        value = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if image_format == "JPEG" and value.mode in ("P", "1", "RGBA", "LA"):
        value = value.convert("RGBA").convert("RGB")
    options = {"quality": quality} if image_format in ("JPEG", "WEBP", "AVIF") else {}
    return _saved(lambda file: value.save(file, image_format, **options))


def _audio(value: Any, extension: str) -> bytes:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise TypeError("expected (waveform of shape [channels, frames], sample rate)")
    soundfile = base.extra("soundfile", "audio", "encoding audio")
    kind = {"format": "OGG", "subtype": "OPUS"} if extension == "opus" else {"format": extension}
    frames = _array(value[0]).T
    channels = 1 if frames.ndim == 1 else frames.shape[1]
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", value[1], channels, **kind) as file:
        for start in range(0, len(frames), _AUDIO_BLOCK):
            file.write(frames[start : start + _AUDIO_BLOCK])
    return buffer.getvalue()


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys((*base.TEXT, "html", "htm"), _text),
    **dict.fromkeys((*base.INTEGER, "class", "count"), _integer),
    **dict.fromkeys(base.JSON, _json),
    **dict.fromkeys(base.MSGPACK, lambda value: msgpack.packb(value, default=_plain)),
    **dict.fromkeys(base.TENBIN, _tenbin),
    **dict.fromkeys(base.PICKLE, lambda value: pickle.dumps(_compact(value), protocol=4)),
    "jsonl": _json_lines,
    "cbor": lambda value: base.extra("cbor2", "cbor", "encoding CBOR").dumps(value),
    "npy": lambda value: _saved(lambda file: np.save(file, _array(value), allow_pickle=False)),
    "npz": _npz,
    "pth": _torch,
}


def encode(field: str, value: Any) -> bytes:
    """Bytes are stored as they are. Raises TypeError or ValueError for a value that does not fit the field."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if encoder := _ENCODERS.get(field) or _ENCODERS.get(base.extension(field)):
        return encoder(value)
    extension = base.extension(field)
    if extension in base.COMPRESSED:
        return compress(field, encode(inner_field(field), value))
    if extension in base.AUDIO:
        return _audio(value, extension)
    if extension in base.IMAGE:
        if isinstance(value, str):
            raise TypeError("expected an image or its bytes, not text")
        return encode_image(value, base.IMAGE[extension])
    if isinstance(value, str):
        return value.encode()
    raise TypeError(f"no encoder for {type(value).__name__}; give bytes, or use an extension such as json, npy or cls")
