"""Encoding a waveform, in a sample type that keeps its peaks and its depth."""

import io
import operator
from typing import Any

import numpy as np

from shardflow.fields import base
from shardflow.fields.arrays import in_native_order, to_array

_BLOCK = 1 << 14  # frames; the Vorbis encoder puts what it is given on the stack, and a long clip overflows that
_LOSSLESS = ("wav", "flac")
_HIGHEST_PEAK = {"flac": 1, "opus": 1, "ogg": 100, "mp3": 100}  # Opus clips what it codes as speech
_EXPECTED = "expected (waveform of shape [channels, frames], sample rate)"


def encode_audio(extension: str, value: Any) -> bytes:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise TypeError(f"{_EXPECTED}, or an audio file's bytes")
    if not hasattr(value[1], "__index__") or value[1] <= 0:
        raise TypeError(f"{_EXPECTED}; the rate must be an integer above 0")
    soundfile = base.extra("soundfile", "audio", "encoding audio")
    rate = operator.index(value[1])
    frames = _frames(value[0])
    channels = frames.shape[1]
    if not len(frames) and extension not in ("wav", "ogg"):
        raise ValueError(f"{extension} cannot hold an empty waveform; use a wav field")
    subtype = _subtype(frames, extension)
    container = "ogg" if extension == "opus" else extension
    buffer = io.BytesIO()
    try:
        with soundfile.SoundFile(buffer, "w", rate, channels, subtype, format=container) as file:
            for start in range(0, len(frames), _BLOCK):
                file.write(frames[start : start + _BLOCK])
    except soundfile.SoundFileError:
        raise ValueError(
            f"{extension} cannot hold {channels} channels at {rate:,} Hz; resample or mix it down, or use a wav field"
        ) from None
    return _without_time(buffer.getvalue()) if subtype == "FLOAT" else buffer.getvalue()


def _frames(waveform: Any) -> np.ndarray:
    """[frames, channels], in a type that soundfile takes."""
    samples = in_native_order(to_array(waveform))
    if samples.dtype == np.float16:
        samples = samples.astype(np.float32)
    if samples.dtype.name not in ("float32", "float64", "int16", "int32"):
        raise TypeError(f"a waveform of {samples.dtype} has no known scale; give floats from -1 to 1, int16 or int32")
    if samples.ndim == 1:
        samples = samples[None]
    if samples.ndim != 2 or not len(samples):
        raise ValueError(f"{_EXPECTED}, not the shape {samples.shape}")
    channels, length = samples.shape
    if length and channels > max(length, 2):
        raise ValueError(f"{_EXPECTED}, and {samples.shape} looks like [frames, channels]; transpose it with .T")
    return samples.T


def _subtype(frames: np.ndarray, extension: str) -> str | None:
    """None for the format's default, which in wav and flac is 16 bits."""
    peak = float(np.abs(frames).max(initial=0)) if frames.dtype.kind == "f" else 1.0
    if not peak <= float(np.finfo(np.float32).max):
        raise ValueError("the waveform has NaN or infinite samples; replace them, or use an npy field")
    if peak > 1 and extension == "wav":
        return "FLOAT"
    if peak > _HIGHEST_PEAK.get(extension, 1):
        raise ValueError(f"{extension} would clip its peak of {peak:.8g}; scale it to at most 1, or use a wav field")
    if extension not in _LOSSLESS:
        return "OPUS" if extension == "opus" else None
    bits = _depth(frames)
    if bits == 32 and extension == "flac":
        raise ValueError("flac holds 24 bits, and this int32 waveform uses 32; use a wav field")
    return f"PCM_{bits}"


def _depth(frames: np.ndarray) -> int:
    """The bits of the recording that the samples came from. Computed floats came from none, and get 16."""
    if frames.dtype == np.int16:
        return 16
    if frames.dtype == np.int32:
        used = int(np.bitwise_or.reduce(frames, axis=None))
        if used & 0xFF:
            return 32
        return 24 if used & 0xFFFF else 16
    if not _on_grid(frames, 24).all():
        return 16
    finer = frames[~_on_grid(frames, 19)]  # the mean of up to 8 channels of 16 bits has 19
    return 24 if len(np.unique(np.abs(finer))) > 2 else 16  # a level or two may be on the grid by chance


def _on_grid(frames: np.ndarray, bits: int) -> np.ndarray:
    scaled = frames * 2.0 ** (bits - 1)
    return scaled == np.rint(scaled)


def _without_time(wav: bytes) -> bytes:
    """libsndfile notes the time of writing in a float WAV's PEAK chunk, and a rerun must give the same bytes."""
    chunk = wav.find(b"PEAK", 0, wav.index(b"data"))
    return wav if chunk < 0 else wav[: chunk + 12] + bytes(4) + wav[chunk + 16 :]
