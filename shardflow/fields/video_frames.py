"""Getting single frames out of a video file, with as little decoding as gives the same pixels as decoding all."""

import bisect
import contextlib
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

from shardflow.fields import base, containers, pillow
from shardflow.limits import Limits, MiB

# Not playlists and the like, which would open other files.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng,h264,hevc,mxf,yuv4mpegpipe"
_OPENING = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# In these, each packet is one frame that is shown, with its time.
_ONE_TO_ONE = ("h264", "hevc", "vp9", "libdav1d", "mjpeg", "prores")
# In others, a frame that counts as no reference may still be one for another layer.
_MAY_SKIP = ("h264",)
_KEPT_PACKETS = 16 * MiB  # those of a larger file are read a second time

Convert = Callable[[Any], Any]


class Surprise(Exception):
    """The packets did not tell which frames there are."""


class Video:
    """`times` has each frame's time, in `unit` seconds and in the order of showing. Raises ValueError if it is bad."""

    def __init__(self, data: bytes, limits: Limits) -> None:
        self._av = base.extra("av", "video", "decoding video")
        self._data = data
        self._limits = limits
        self._stack = contextlib.ExitStack()
        self._kept: list[Any] | None = None
        self._packet_times: list[int] = []  # in the order of decoding; empty where all frames must be decoded
        self._keyframes: list[int] = []
        self.times: list[int] = []
        containers.refuse_cut(data)
        self._stream = self._open()
        self.unit = Fraction(self._stream.time_base or 1)

    @property
    def seconds(self) -> Fraction:
        """The last frame is taken to last as long as the others do on average."""
        count = len(self.times)
        return (self.times[-1] - self.times[0]) * self.unit * count / max(1, count - 1)

    def close(self) -> None:
        self._stack.close()

    def _open(self) -> Any:
        self._stack.close()
        options = {"max_pixels": str(min(self._limits.pixels, 2**31 - 1))}
        container = self._av.open(
            io.BytesIO(self._data), "r", container_options=_OPENING, options=options, metadata_errors="ignore"
        )
        self._stack.enter_context(container)
        covers = self._av.stream.Disposition.attached_pic
        stream = next((each for each in container.streams.video if not each.disposition & covers), None)
        if stream is None or stream.codec_context is None:
            raise ValueError("it has no video, or none that PyAV has a decoder for")
        pillow.check_pixels(stream.codec_context.width, stream.codec_context.height, self._limits)
        stream.codec_context.thread_count = 1  # the loader's workers fill the cores
        return stream

    def _packets(self) -> Iterator[Any]:
        for packet in self._stream.container.demux(self._stream):
            if packet.is_corrupt:
                raise ValueError("the file is cut short, damaged, or joined from several")
            if packet.size:
                yield packet

    def _decoded(self, packets: Iterable[Any], wanted: set[int] | None = None) -> Iterator[Any]:
        codec = self._stream.codec_context
        for packet in packets:
            if wanted and codec.name in _MAY_SKIP:
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from codec.decode(packet)
        yield from codec.decode(None)

    def list_by_packets(self) -> None:
        """Decodes nothing. Raises Surprise."""
        if self._stream.codec_context.name not in _ONE_TO_ONE or self._stream.container.format.name == "avi":
            raise Surprise
        self._kept = [] if len(self._data) <= _KEPT_PACKETS else None
        latest = -math.inf
        for packet in self._packets():
            if packet.pts is None or (packet.dts is not None and packet.dts < latest):  # as where files were joined
                raise Surprise
            latest = latest if packet.dts is None else packet.dts
            if packet.is_keyframe:
                self._keyframes.append(len(self._packet_times))
            self._packet_times.append(packet.pts)
            if not packet.is_discard:  # as those are that an edit list leaves out
                self.times.append(packet.pts)
            if self._kept is not None:
                self._kept.append(packet)
        self.times.sort()
        are_distinct = len(set(self._packet_times)) == len(self._packet_times)
        if not self.times or not are_distinct or self._keyframes[:1] != [0] or self.times[0] < self._packet_times[0]:
            raise Surprise
        if self._stream.codec_context.has_b_frames and self._packet_times == sorted(self._packet_times):
            raise Surprise  # its times may be those of decoding, as after copying the stream out of an AVI

    def list_by_decoding(self) -> None:
        self._stream = self._open()
        self._packet_times = []
        found = [frame.pts for frame in self._decoded(self._packets())]
        if not found:
            raise ValueError("it has no frames")
        is_avi = self._stream.container.format.name == "avi"  # whose times are in the order of decoding
        if None not in found and len(set(found)) == len(found) and (is_avi or found == sorted(found)):
            self.times = sorted(found)
        else:
            self.times = list(range(len(found)))
            self.unit = 1 / Fraction(self._stream.guessed_rate or 25)

    def frames(self, numbers: Iterable[int], convert: Convert) -> dict[int, Any]:
        """Each converted as it comes, so that no whole frames pile up. Raises Surprise."""
        chosen = set(numbers)
        frames = self._near_keyframes(chosen) if self._packet_times else self._from_the_start(chosen)
        found = {}
        for number, frame in frames:
            pillow.check_pixels(frame.width, frame.height, self._limits)
            found[number] = convert(frame)
        if len(found) < len(chosen):
            raise Surprise
        return found

    def _from_the_start(self, chosen: set[int]) -> Iterator[tuple[int, Any]]:
        self._stream = self._open()
        is_damaged = False
        for number, frame in enumerate(itertools.islice(self._decoded(self._packets()), max(chosen) + 1)):
            is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
            if number in chosen:
                if is_damaged:
                    raise ValueError(f"its frame {number} is damaged, or leans on one that is")
                yield number, frame

    def _runs(self, wanted: set[int]) -> list[list[int]]:
        """The start and stop of each run of packets that must be decoded."""
        times = self._packet_times
        runs: list[list[int]] = []
        for place in (place for place, time in enumerate(times) if time in wanted):
            key = bisect.bisect_right(self._keyframes, place) - 1
            while key and times[self._keyframes[key]] > times[place]:  # in an open group, it leans on the one before
                key -= 1
            start = self._keyframes[key]
            while runs and start <= runs[-1][1]:
                start = min(start, runs.pop()[0])
            runs.append([start, place + 1])
        return runs

    def _near_keyframes(self, chosen: set[int]) -> Iterator[tuple[int, Any]]:
        numbers = {self.times[number]: number for number in chosen}
        if self._kept is None:
            self._stream = self._open()
        packets = iter(self._kept or self._packets())
        passed = 0
        for start, stop in self._runs(set(numbers)):
            if passed:
                self._stream.codec_context.flush_buffers()
            for frame in self._decoded(itertools.islice(packets, start - passed, stop - passed), set(numbers)):
                if frame.is_corrupt:
                    raise Surprise
                if frame.pts in numbers:
                    yield numbers[frame.pts], frame
            passed = stop
