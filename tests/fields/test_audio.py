"""Stretches of sound, resampled and mixed down."""

import io

import numpy as np
import pytest
import soundfile
import soxr

import shardflow as sf
from shardflow.fields import mp3
from shardflow.fields.base import uniform
from tests.support.data import numbered
from tests.support.media import sound
from tests.support.ranks import cli

LIMITS = sf.Limits()
KINDS = {"wav": ("WAV",), "flac": ("FLAC",), "ogg": ("OGG",), "opus": ("OGG", "OPUS"), "mp3": ("MP3",)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stretch_is_part_of_the_whole_and_all_that_is_read(kind, monkeypatch):
    data = sound(*KINDS[kind])
    whole, _ = sf.audio.Decode().one(data, 0, LIMITS)
    counts = []
    read = soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda file, n, **rest: counts.append(n) or read(file, n, **rest))
    for seed in range(30):
        start = int(next(uniform(seed)) * (whole.shape[1] - 8000 + 1))
        stretch, rate = sf.audio.Decode(seconds=0.5).one(data, seed, LIMITS)
        np.testing.assert_allclose(stretch, whole[:, start : start + 8000], atol=0 if kind in ("wav", "flac") else 1e-3)
    assert rate == 16_000 and max(counts) <= (32_000 if kind == "ogg" else 16_000)


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000])
def test_resampling_and_mixing_down(rate):
    whole, _ = sf.audio.Decode().one(sound(), 0, LIMITS)
    expected = soxr.resample(whole.mean(0), 16_000, rate)
    found, found_rate = sf.audio.Decode(rate, mono=True)(sound())
    assert found_rate == rate and np.allclose(found, expected[None], atol=1e-6)
    for seed in range(20):
        start = round(int(next(uniform(seed)) * (whole.shape[1] - 5328 + 1)) * rate / 16_000)
        (stretch,), _ = sf.audio.Decode(rate, True, 0.333).one(sound(), seed, LIMITS)
        assert len(stretch) == round(0.333 * rate)
        assert np.abs(stretch - expected[start : start + len(stretch)]).max() < 0.15  # within half a sample


def test_a_short_recording_comes_whole():
    assert sf.audio.Decode(8000, seconds=10)(sound())[0].shape == (2, 48_000)
    assert sf.audio.Decode(8000, seconds=1)(sound(seconds=0))[0].shape == (2, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seconds", [None, 0.1])
def test_a_cut_file_is_bad(kind, seconds):
    data = sound(*KINDS[kind])
    for share in (0.5, 0.9, 0.995):
        with pytest.raises((ValueError, soundfile.SoundFileError)):
            sf.audio.Decode(seconds=seconds).one(data[: int(len(data) * share)], 1, LIMITS)


def test_verify_finds_a_cut_file(tmp_path):
    numbered(tmp_path, 2, wav=lambda i: sound()[: -1000 if i else None])
    assert "1 bad sample" in cli("verify", tmp_path, "--decode", ok=False).stdout


def test_files_that_were_written_to_a_pipe_or_have_tags_are_whole():
    flac = bytearray(sound("FLAC"))
    flac[21] &= 0xF0
    flac[22:26] = bytes(4)
    wav = sound()[:40] + b"\xff" * 4 + sound()[44:]
    mp3 = b"ID3\4\0\0\0\0\0\5" + bytes(5) + sound("MP3") + b"TAG" + bytes(125)
    for data, same in ((bytes(flac), sound("FLAC")), (wav, sound()), (mp3, sound("MP3"))):
        assert np.array_equal(sf.audio.Decode()(data)[0], sf.audio.Decode()(same)[0])
        assert sf.audio.Decode(seconds=1)(data)[0].shape == (2, 16_000)


def test_stretches_make_a_batch_and_change_with_the_epoch(tmp_path):
    numbered(tmp_path, 2, flac=lambda i: sound("FLAC", rate=(8000, 44_100)[i], channels=1 + i))
    loader = sf.Loader(sf.shards(tmp_path).decode(flac=sf.audio.Decode(16_000, True, 1)).batch(2))
    (first, rates), (second, _) = (batch["flac"] for _ in range(2) for batch in loader)
    assert first.shape == (2, 1, 16_000) and rates.tolist() == [16_000] * 2 and not first.equal(second)


def without_first_frame(data):
    return data[mp3._edges(data)[1] :]


def test_an_mp3_that_states_no_length_is_read_whole():
    noise = np.random.RandomState(0).uniform(-0.4, 0.4, 48_000)
    for wave in (np.append(noise, noise * 0), np.append(noise * 0, noise)):
        soundfile.write(file := io.BytesIO(), wave, 16_000, format="MP3")
        data = without_first_frame(file.getvalue())
        whole, _ = sf.audio.Decode().one(data, 0, LIMITS)
        assert abs(whole.shape[1] - 96_000) < 2000
        for seed in range(10):
            start = int(next(uniform(seed)) * (whole.shape[1] - 8000 + 1))
            stretch, _ = sf.audio.Decode(seconds=0.5).one(data, seed, LIMITS)
            np.testing.assert_allclose(stretch, whole[:, start : start + 8000], atol=1e-3)


def test_a_wav_with_careless_sizes_is_read_whole():
    wav = sound()
    for outer, inner in ((bytes(4), bytes(4)), (wav[4:8], wav[4:8])):
        assert sf.audio.Decode()(wav[:4] + outer + wav[8:40] + inner + wav[44:])[0].shape == (2, 96_000)


def test_what_would_be_read_in_part_is_bad():
    ogg = sound("OGG", seconds=20)
    cover = b"ID3\4\0\0\0\4\0\0" + bytes(1 << 16)
    for data in (
        ogg * 2,
        sound("MP3") * 2,
        cover + sound("MP3")[:-1001],
        sound()[:30],
        ogg[: len(ogg) // 2] + bytes(9) + ogg[len(ogg) // 2 + 9 :],
    ):
        with pytest.raises(ValueError, match=r"several|cut short|damaged"):
            sf.audio.Decode()(data)


def test_copies_of_a_recording_get_stretches_of_their_own(tmp_path):
    stretch = sf.audio.Decode(seconds=0.1)
    (sample,) = (
        sf.shards(numbered(tmp_path, 1, wav=lambda i: sound())).rename(a="wav", b="wav").decode(a=stretch, b=stretch)
    )
    assert not sample["a"][0].equal(sample["b"][0])
