"""Clips of videos."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

import shardflow as sf
from shardflow.fields import video_frames
from tests.support.data import numbered, plain
from tests.support.media import all_frames, sound, video
from tests.support.ranks import cli
from tests.support.resuming import check_every_step

LIMITS = sf.Limits()
B_FRAMES = (("x264-params", "bframes=3:b-adapt=0:scenecut=0"),)
UNEVEN = tuple(itertools.accumulate(20 + number * 37 % 90 for number in range(60)))
KINDS = {
    "b-frames": {"options": B_FRAMES},
    "open groups": {"options": (("x264-params", "bframes=3:b-adapt=0:open-gop=1:scenecut=0"),)},
    "intra refresh": {"options": (("x264-params", "intra-refresh=1"),)},
    "variable rate": {"options": B_FRAMES, "times": UNEVEN},
    "late start": {"options": B_FRAMES, "container": "matroska", "times": tuple(7000 + time for time in UNEVEN)},
    "edit list": {"options": B_FRAMES, "times": tuple(range(-200, 2200, 40))},
    "fragments": {"options": B_FRAMES, "muxing": (("movflags", "frag_keyframe+empty_moov"),)},
    "transport stream": {"options": B_FRAMES, "container": "mpegts"},
    "avi": {"options": B_FRAMES, "container": "avi"},
    "bare stream": {"options": B_FRAMES, "container": "h264"},
    "hevc": {"codec": "libx265", "options": (("x265-params", "log-level=none:keyint=12"),)},
    "vp9": {"codec": "libvpx-vp9", "container": "webm"},
    "mpeg-4": {"codec": "mpeg4", "container": "avi", "options": (("bf", "2"),)},
    "live": {"container": "matroska", "muxing": (("live", "1"),)},
}


def numbers(clip, data):
    """Of the frames of a plain decode that these are, pixel for pixel."""
    known = {frame.tobytes(): number for number, frame in enumerate(all_frames(data))}
    return [known[frame.tobytes()] for frame in np.asarray(clip)]


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_plain_decode(kind, monkeypatch):
    data = video(**KINDS[kind])
    total = len(all_frames(data))
    assert numbers(sf.video.Clip(total, start=0)(data), data) == list(range(total))
    for seed, (frames, stride) in enumerate([(1, 1), (4, 1), (5, 3), (3, 25)] * 6):
        if seed == 12:
            monkeypatch.setattr(video_frames, "_KEPT_PACKETS", 0)
        found = numbers(sf.video.Clip(frames, stride=stride).one(data, seed, LIMITS), data)
        assert found == list(range(found[0], found[0] + frames * stride, stride))


def test_little_is_decoded(monkeypatch):
    decoded = []
    original = video_frames.Video._decoded
    monkeypatch.setattr(
        video_frames.Video, "_decoded", lambda *given: (decoded.append(1) or each for each in original(*given))
    )
    sf.video.Clip(3, stride=4, start=48 / 25)(video(options=B_FRAMES))
    assert len(decoded) <= 6


def test_every_start_that_fits_is_drawn():
    data = video(12)
    assert {numbers(sf.video.Clip(3, stride=4).one(data, seed, LIMITS), data)[0] for seed in range(40)} == {0, 1, 2, 3}
    assert numbers(sf.video.Clip(4, stride=2, start="center")(data), data) == [2, 4, 6, 8]


def test_fps_takes_the_frames_that_are_on_show():
    data = video(**KINDS["late start"])
    shown = [int(np.searchsorted(UNEVEN, UNEVEN[0] + 250 * place + 1, "right")) - 1 for place in range(8)]
    assert numbers(sf.video.Clip(8, fps=4, start=0)(data), data) == shown
    data = video(container="matroska", times=tuple(round(number * 1000 / 30) for number in range(60)))
    assert numbers(sf.video.Clip(5, fps=15, start=1)(data), data) == [30, 32, 34, 36, 38]


def test_a_short_video_repeats_its_last_frame():
    data = video(5)
    assert numbers(sf.video.Clip(4, stride=3)(data), data) == [0, 3, 4, 4]
    assert numbers(sf.video.Clip(3, fps=10)(data), data) == [0, 2, 4]
    with pytest.raises(ValueError, match=r"lasts 0\.20 s"):
        sf.video.Clip(1, start=0.3)(data)


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_are_upright_and_cropped_as_images_are(rotation):
    data = video(4, rotation=rotation)
    upright = np.rot90(all_frames(data), rotation // 90, (2, 3))
    assert np.array_equal(sf.video.Clip(4)(data), upright)
    crop = sf.image.RandomResizedCrop((24, 32), scale=(0.4, 1), flip=True)
    for seed in range(6):
        ((box, flip, *_),) = crop.cuts(*upright.shape[:1:-1], seed)
        for frame, whole in zip(sf.video.Clip(4, size=crop).one(data, seed, LIMITS), upright):
            expected = np.asarray(Image.fromarray(whole.transpose(1, 2, 0)).resize((32, 24), 2, box)).astype(int)
            assert np.abs(frame.transpose(1, 2, 0) - (expected[:, ::-1] if flip else expected)).mean() < 12


@pytest.mark.parametrize("kind", ["b-frames", "fragments", "late start", "live", "avi", "vp9", "transport stream"])
def test_a_cut_file_is_a_bad_sample(tmp_path, kind):
    data = video(**KINDS[kind])
    numbered(tmp_path, 2, mp4=lambda i: data[: len(data) * 3 // 4 | 1] if i else data)
    with sf.Loader(sf.shards(tmp_path, errors="skip", max_errors=1).decode(mp4=sf.video.Clip(2, start=0))) as loader:
        assert len(list(loader)) == 1 and "cut short" in loader.failures[0].cause


def test_what_is_no_video_is_bad_and_opens_nothing(tmp_path):
    (tmp_path / "a.mp4").write_bytes(video())
    for data in (b"", sound(), sound("OGG"), f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode()):
        with pytest.raises(ValueError, match="no video"):
            sf.video.Clip(1)(data)


def test_limits_bound_a_clip():
    for limits, size in ((sf.Limits(pixels=5000), 8), (sf.Limits(unpacked=50_000), None), (sf.Limits(unpacked=99), 8)):
        with pytest.raises(ValueError, match="limit"):
            sf.video.Clip(4, size=size).one(video(), 0, limits)


def test_clips_are_reproducible_and_fresh(tmp_path):
    numbered(tmp_path, 4, mp4=lambda i: video())
    clip = sf.video.Clip(2, size=sf.image.RandomResizedCrop(8))
    pipe = sf.shards(tmp_path).shuffle().decode(mp4=clip).to_tuple("mp4").batch(2)
    with sf.Loader(pipe, workers=0) as loader:
        first, second = list(loader), list(loader)
    assert first[0][0].shape == (2, 2, 3, 8, 8) and first[0][0].dtype == torch.uint8
    assert plain(list(sf.Loader(pipe, workers=2))) == plain(first) != plain(second)
    check_every_step(pipe, epochs=1)


def test_the_command_line_knows_videos(tmp_path):
    numbered(tmp_path, 2, mp4=lambda i: video()[: -500 if i else None])
    assert "video, 2.40 s, 60 frames, 96 x 64" in cli("show", tmp_path).stdout
    cli("show", tmp_path, "--sheet", tmp_path / "sheet.png")
    assert np.asarray(Image.open(tmp_path / "sheet.png"))[100:190, 10:190].std() > 40
    assert "cut short" in cli("verify", tmp_path, "--decode", ok=False).stdout


@pytest.mark.parametrize(
    "options", [{"stride": 2, "fps": 5}, {"start": "end"}, {"start": -1}, {"size": sf.image.CenterCrop(8, mode="L")}]
)
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(ValueError):
        sf.video.Clip(2, **options)


def test_frames_keep_their_order_where_the_times_mislead():
    import av

    with av.open(io.BytesIO(video(options=B_FRAMES))) as source, av.open(file := io.BytesIO(), "w", "mp4") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            copy.mux(packet)
    data = file.getvalue()
    assert numbers(sf.video.Clip(20, stride=2, start=0)(data), data) == list(range(0, 40, 2))


def test_a_mirrored_video_is_shown_as_players_show_it():
    data = video(4, mirrored=True)
    assert np.array_equal(sf.video.Clip(4)(data), all_frames(data)[..., ::-1])


def test_metadata_in_another_encoding_does_no_harm():
    assert sf.video.Clip(1)(video().replace(b"VideoHandler", b"Vid\xe9oHandler")).shape == (1, 3, 64, 96)


@pytest.mark.parametrize("kind", ["late start", "live", "b-frames"])
def test_a_hole_is_damage(kind):
    data = video(**KINDS[kind])
    third = len(data) // 3
    with pytest.raises(ValueError, match="damaged"):
        sf.video.Clip(60)(data[:third] + bytes(third) + data[2 * third :])
