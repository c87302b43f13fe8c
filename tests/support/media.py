"""Videos, sounds and rare kinds of JPEG for tests."""

import functools
import io
import random
import struct
from fractions import Fraction

import numpy as np


def sampled_jpeg(across, down, width=331, height=277):
    """With that many blocks of luma for each of chroma, which Pillow cannot write. Each block has one random level."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    rng = random.Random(0)
    levels = [0, 0, 0]
    bits = ""
    for _ in range(-(-width // (8 * across)) * -(-height // (8 * down))):
        for component in [0] * across * down + [1, 2]:
            step = rng.randint(-40, 40) - levels[component]
            levels[component] += step
            length = abs(step).bit_length()
            value = f"{step if step > 0 else step + 2**length - 1:0{length}b}" if step else ""
            bits += f"{length:04b}{value}0"  # and the end of the block
    bits += "1" * (-len(bits) % 8)
    frame = struct.pack(">BHHB", 8, height, width, 3) + bytes([1, across << 4 | down, 0, 2, 0x11, 0, 3, 0x11, 0])
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, bytes([0] + [8] * 64)),
            segment(0xC0, frame),
            segment(0xC4, bytes([0, 0, 0, 0, 12, *[0] * 12, *range(12)])),
            segment(0xC4, bytes([0x10, 1, *[0] * 15, 0])),
            segment(0xDA, bytes([3, 1, 0, 2, 0, 3, 0, 0, 63, 0])),
            int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"),
            b"\xff\xd9",
        ]
    )


def scene(number, width, height):
    """Stripes that move, so that each frame differs and leans on its neighbours."""
    down, across = np.mgrid[:height, :width]
    waves = [np.sin((across + 2 * number) / 7), np.sin((down - number) / 5), np.sin((across + down) / 11 + number / 9)]
    return (127 + 100 * np.stack(waves, axis=2)).astype(np.uint8)


@functools.cache
def video(
    count=60,
    codec="libx264",
    container="mp4",
    size=(96, 64),
    times=None,
    rotation=0,
    mirrored=False,
    options=(),
    muxing=(),
):
    """At 25 frames a second, unless `times` has each frame's, in milliseconds."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container, options=dict(muxing)) as output:
        stream = output.add_stream(codec, rate=25, options={"g": "12", **dict(options)})
        stream.width, stream.height = size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(scene(number, *size), "rgb24")
            frame.pts = times[number] if times else number
            frame.time_base = Fraction(1, 1000 if times else 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@functools.cache
def all_frames(data):
    """By a plain decode, as [frames, 3, H, W]."""
    import av

    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).transpose(0, 3, 1, 2)


@functools.cache
def sound(format="WAV", subtype=None, rate=16_000, seconds=6, channels=2):
    """A rising tone, so that no two stretches are alike."""
    import soundfile

    times = np.arange(int(rate * seconds)) / rate
    wave = np.stack(
        [0.4 * np.sin(2 * np.pi * (200 + 90 * channel + 40 * times) * times) for channel in range(channels)]
    )
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, channels, subtype, format=format) as output:
        for start in range(0, len(times), 8192):
            output.write(wave.T[start : start + 8192])
    return file.getvalue()
