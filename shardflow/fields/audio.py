"""Decoding sound, or just a stretch of it."""

import io
import math
import numbers
from typing import Any

import numpy as np

from shardflow.fields import base, containers
from shardflow.fields.base import Media
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, check_unpacked, one_of

_RECORDING_RATIO = 512  # as float32, Opus at its lowest bit rate grows this much; silent FLAC grows far more
_UNSET = 1 << 62  # libsndfile gives more frames than this for a FLAC that was written to a pipe
_BLOCK = 1 << 16
_CONTEXT_SECONDS = 0.05  # on each side of a stretch, for the resampler's filter
_RUN_UP_SECONDS = 0.5  # a lossy decoder needs some sound before the first sample that counts
_SHORTFALL_SECONDS = 0.1  # by which the length that a sound file states may be off
_LOSSY = ("MP3", "OGG")


def check_seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def _check_size(values: int, data: bytes, limits: Limits) -> None:
    """Hours of real sound pass the default limit, so only a lowered one refuses them."""
    is_recording = 4 * values <= _RECORDING_RATIO * len(data) and limits.unpacked >= DEFAULT_LIMITS.unpacked
    if values > len(data) and not is_recording:  # the member's limit bounds what is hardly compressed
        check_unpacked(4 * values, limits)


def _read_unset(file: Any, data: bytes, limits: Limits) -> np.ndarray:
    """All frames of a file that does not say how many it has."""
    file.seekable = lambda: False  # or soundfile would seek after each read, which fails in such a file
    blocks = [file.read(_BLOCK, dtype="float32", always_2d=True)]
    while len(blocks[-1]) == _BLOCK:
        _check_size(len(blocks) * _BLOCK * file.channels, data, limits)
        blocks.append(file.read(_BLOCK, dtype="float32", always_2d=True))
    return np.concatenate(blocks)


class Decode(Media):
    """A float32 waveform of shape [channels, frames], and its sample rate. What `decode()` uses for sound.

    `rate` resamples it, `mono` takes the mean of its channels, and `seconds` keeps a random stretch of that length. A
    shorter recording comes whole.
    """

    def __init__(self, rate: int | None = None, mono: bool = False, seconds: float | None = None) -> None:
        self.rate = None if rate is None else check_int(rate, "rate")
        self.mono = one_of(mono, "mono", (False, True))
        self.seconds = None if seconds is None else check_seconds(seconds, "seconds")
        self.draws = seconds is not None

    def _stretch(self, frames: int, rate: int, seed: int) -> tuple[int, int]:
        wanted = frames if self.seconds is None else min(frames, max(1, math.ceil(self.seconds * rate)))
        start = int(next(base.uniform(seed)) * (frames - wanted + 1))
        return start, start + wanted

    def _read(self, file: Any, data: bytes, seed: int, limits: Limits) -> tuple[np.ndarray, int, int]:
        """Frames, and where the stretch starts and stops in them."""
        rate = file.samplerate
        if file.frames > _UNSET:
            frames = _read_unset(file, data, limits)
            return frames, *self._stretch(len(frames), rate, seed)
        start, stop = self._stretch(file.frames, rate, seed)
        context = math.ceil(_CONTEXT_SECONDS * rate) if self.rate not in (None, rate) else 0
        run_up = math.ceil(_RUN_UP_SECONDS * rate) if file.format in _LOSSY else context
        first = max(0, start - run_up) if file.seekable() else 0
        if first and file.subtype == "VORBIS":  # libsndfile misses its aim in the last page
            first = max(0, min(first, containers.samples_before_last_ogg_page(data) - run_up))
        last = min(file.frames, stop + context)
        _check_size((last - first) * file.channels, data, limits)
        if file.format == "FLAC" and last < file.frames:
            file.seek(file.frames - 1)  # which fails if it is cut
        if file.seekable():
            file.seek(first)
        frames = file.read(last - first, dtype="float32", always_2d=True)
        missing = last - first - len(frames)
        if missing > _SHORTFALL_SECONDS * rate and file.format != "MP3":  # whose length may be a guess
            raise ValueError(f"it is damaged: {missing / rate:.2f} s of the sound that it states are missing")
        if missing and first:
            _check_size(file.frames * file.channels, data, limits)
            file.seek(0)
            frames = file.read(file.frames, dtype="float32", always_2d=True)
        return (frames, *self._stretch(len(frames), rate, seed)) if missing else (frames, start - first, stop - first)

    def _resampled(self, frames: np.ndarray, start: int, stop: int, rate: int, limits: Limits) -> np.ndarray:
        assert self.rate
        ratio = self.rate / rate
        if ratio > 1:
            check_unpacked(math.ceil(frames.nbytes * ratio), limits)
        frames = base.extra("soxr", "audio", "resampling audio").resample(frames, rate, self.rate)
        count = round((stop - start) * ratio)
        if self.seconds and stop - start >= self.seconds * rate:
            count = max(1, round(self.seconds * self.rate))
        first = max(0, min(round(start * ratio), len(frames) - count))
        return frames[first : first + count]

    def one(self, data: bytes, seed: int, limits: Limits) -> tuple[np.ndarray, int]:
        soundfile = base.extra("soundfile", "audio", "decoding audio")
        try:
            file = soundfile.SoundFile(io.BytesIO(containers.for_libsndfile(data)))
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged, or not WAV, FLAC, Vorbis, Opus or MP3 ({error.error_string})") from None
        with file:
            rate = file.samplerate
            frames, start, stop = self._read(file, data, seed, limits)
        if self.mono and frames.shape[1] > 1:
            frames = frames.mean(axis=1, keepdims=True)
        if self.rate not in (None, rate):
            frames = self._resampled(frames, start, stop, rate, limits)
        else:
            most = max(1, round(self.seconds * rate)) if self.seconds else None
            frames = frames[start:stop][:most]
        return np.array(frames.T, order="C"), self.rate or rate
