"""Decoding a clip of a video."""

import bisect
import contextlib
import functools
import math
import numbers
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from shardflow.fields import base, pillow
from shardflow.fields.audio import check_seconds
from shardflow.fields.base import Media
from shardflow.fields.crops import CenterCrop, Crop, Size, other_seed
from shardflow.fields.video_frames import Convert, Surprise, Video
from shardflow.limits import Limits, check_int, check_unpacked

_SCALERS = {"bilinear": "BILINEAR", "bicubic": "BICUBIC", "nearest": "POINT"}
_ROUNDING = Fraction(1, 1000)  # seconds


def read(data: bytes, choose: Callable[[Video], list[int]], convert: Convert, limits: Limits) -> list[Any]:
    """The frames with the chosen numbers. Where the packets mislead, all frames are decoded."""
    av = base.extra("av", "video", "decoding video")
    try:
        with contextlib.closing(Video(data, limits)) as video:
            for list_frames in (video.list_by_packets, video.list_by_decoding):
                with contextlib.suppress(Surprise):
                    list_frames()
                    chosen = choose(video)
                    found = video.frames(chosen, convert)
                    return [found[number] for number in chosen]
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or no video in a common format ({error.strerror})") from None
    raise ValueError("it gives other frames each time that it is decoded")


class _Turn(NamedTuple):
    """What sets a frame upright, by its display matrix."""

    swaps: bool
    across: int  # -1 to mirror it
    down: int

    @staticmethod
    def of(frame: Any) -> "_Turn":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        across, down = (c, b) if abs(b) > abs(a) else (a, d)
        return _Turn(abs(b) > abs(a), -1 if across < 0 else 1, -1 if down < 0 else 1)

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.swaps else (width, height)

    def apply(self, planes: np.ndarray) -> np.ndarray:
        return (planes.swapaxes(1, 2) if self.swaps else planes)[:, :: self.down, :: self.across]


class Clip(Media):
    """`frames` frames of a video, as uint8 RGB of shape [frames, 3, H, W].

    They are every `stride`-th frame, or with `fps`, those that are on show at that rate. `start` is "random", "center",
    or seconds from the first frame. A video that is too short repeats its last frame. `size` is a side,
    (height, width), or one of sf.image's crops, which is drawn once for the clip. Frames are turned upright, as players
    turn them.
    """

    def __init__(
        self,
        frames: int,
        *,
        stride: int = 1,
        fps: float | None = None,
        size: Size | Crop | None = None,
        start: str | float = "random",
    ) -> None:
        self.frames = check_int(frames, "frames")
        self.stride = check_int(stride, "stride")
        self.fps = None if fps is None else check_seconds(fps, "fps")
        if fps and stride != 1:
            raise ValueError("give stride or fps, not both")
        if isinstance(size, Media) and not isinstance(size, Crop):
            raise TypeError("size is a side, (height, width), sf.image.RandomResizedCrop or sf.image.CenterCrop")
        self.size = size if size is None or isinstance(size, Crop) else CenterCrop(size)
        if self.size and (self.size.mode != "RGB" or self.size.background or self.size.exif):
            raise ValueError("a crop's mode, background and exif do not apply to a video")
        is_time = isinstance(start, numbers.Real) and not isinstance(start, bool) and 0 <= start < math.inf
        if not is_time and start not in ("random", "center"):
            raise ValueError(f'start is "random", "center" or seconds from 0 on, not {start!r}')
        self.start = start
        self.draws = start == "random" or bool(self.size and self.size.draws)

    def _first(self, video: Video, latest: int, seed: int) -> int:
        """`latest` is the last frame from which the whole clip fits."""
        if self.start == "random":
            return int(next(base.uniform(other_seed(seed, 1))) * (latest + 1))
        if self.start == "center":
            return latest // 2
        start = Fraction(float(self.start))
        if start and start >= video.seconds:
            raise ValueError(f"it lasts {float(video.seconds):.2f} s, and the clip starts at {self.start} s")
        return _on_show(video, video.times[0] + start / video.unit)

    def _choose(self, seed: int, video: Video) -> list[int]:
        times = video.times
        last = len(times) - 1
        if not self.fps:
            first = self._first(video, max(0, last - (self.frames - 1) * self.stride), seed)
            return [min(last, first + place * self.stride) for place in range(self.frames)]
        step = 1 / Fraction(self.fps) / video.unit
        first = self._first(video, _on_show(video, times[-1] - (self.frames - 1) * step), seed)
        return [_on_show(video, times[first] + place * step) for place in range(self.frames)]

    def _convert(self, scaler: Any, seed: int, limits: Limits, frame: Any) -> np.ndarray:
        """The whole frame is scaled so that the crop has its size, and the rest is then cut off."""
        turn = _Turn.of(frame)
        width, height = turn.size(frame.width, frame.height)
        if not self.size:
            check_unpacked(3 * self.frames * width * height, limits)
            return turn.apply(scaler.reformat(frame, format="rgb24", threads=1).to_ndarray().transpose(2, 0, 1))
        (((left, top, right, bottom), flip, (rows, columns), interpolation),) = self.size.cuts(width, height, seed)
        across = max(columns, round(width * columns / (right - left)))
        down = max(rows, round(height * rows / (bottom - top)))
        pillow.check_pixels(across, down, limits)
        stored = turn.size(across, down)
        scaled = scaler.reformat(frame, *stored, format="gbrp", interpolation=_SCALERS[interpolation], threads=1)
        x = min(across - columns, round(left * across / width))
        y = min(down - rows, round(top * down / height))
        pixels = turn.apply(_planes(scaled))[:, y : y + rows, x : x + columns]
        return np.array(pixels[..., ::-1] if flip else pixels)

    def one(self, data: bytes, seed: int, limits: Limits) -> np.ndarray:
        if self.size:
            check_unpacked(3 * self.frames * math.prod(self.size.size), limits)
        scaler = base.extra("av", "video", "decoding video").video.reformatter.VideoReformatter()
        convert = functools.partial(self._convert, scaler, seed, limits)
        frames = read(data, functools.partial(self._choose, seed), convert, limits)
        if len({frame.shape for frame in frames}) > 1:
            raise ValueError("its frames change their size within the clip; give Clip a size")
        return np.stack(frames, out=np.empty((self.frames, *frames[0].shape), np.uint8))


def _on_show(video: Video, time: Fraction) -> int:
    """Stored times are rounded, in Matroska to a millisecond, so a frame that is that late still counts."""
    times = video.times
    leeway = min(_ROUNDING / video.unit, Fraction(times[-1] - times[0], 2 * len(times)))
    return max(0, bisect.bisect_right(times, time + leeway) - 1)


def _planes(frame: Any) -> np.ndarray:
    """Of a frame in planar RGB, as CHW."""
    green, blue, red = (
        np.frombuffer(plane, np.uint8, frame.height * plane.line_size).reshape(frame.height, -1)[:, : frame.width]
        for plane in frame.planes
    )
    return np.stack([red, green, blue])


def overview(data: bytes, count: int, side: int, limits: Limits) -> tuple[list[np.ndarray], str]:
    """Small frames from all through a video, as HWC, and a description."""
    facts = {}

    def choose(video: Video) -> list[int]:
        total = len(video.times)
        facts["length"] = f"{float(video.seconds):.2f} s, {total:,} frames"
        return [(2 * place + 1) * total // (2 * count) for place in range(count)]

    def convert(frame: Any) -> np.ndarray:
        size = frame.width, frame.height
        facts["size"] = "{} x {}".format(*_Turn.of(frame).size(*size))
        width, height = (max(1, length * side // max(size)) for length in size)
        return _Turn.of(frame).apply(_planes(frame.reformat(width, height, "gbrp"))).transpose(1, 2, 0)

    return read(data, choose, convert, limits), f"video, {facts['length']}, {facts['size']}"
