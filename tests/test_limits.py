"""Small inputs that would grow past a limit are refused before the memory is taken."""

import gzip
import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import shardflow as sf
from shardflow.archive.zstandard import zstd
from shardflow.fields import audio, decode
from shardflow.fields.encode import encode
from tests.support.data import numbered, tar_bytes

LIMITS = sf.Limits(unpacked="1MiB", member="4MiB")
LARGE = 16 << 20


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def understated_npz(method):
    data = zipped({"a.npy": encode("npy", np.zeros(LARGE, np.uint8))}, method)
    size_at = data.rindex(b"PK\1\2") + 24
    return data[:size_at] + (200).to_bytes(4, "little") + data[size_at + 4 :]


def deflated_pth():
    with zipfile.ZipFile(io.BytesIO(encode("pth", torch.zeros(LARGE // 4)))) as archive:
        return zipped({name: archive.read(name) for name in archive.namelist()})


def streamed_zstd(size):
    """With no size in its header."""
    compressor = zstd.ZstdCompressor()
    return compressor.compress(bytes(size)) + compressor.flush()


def silence(field):
    return encode(field, (np.zeros((2, 600_000), np.float32), 48_000))


FIELDS = {
    "deflated npz": ("npz", lambda: understated_npz(zipfile.ZIP_DEFLATED)),
    "bzip2 npz": ("npz", lambda: understated_npz(zipfile.ZIP_BZIP2)),
    "lzma npz": ("npz", lambda: understated_npz(zipfile.ZIP_LZMA)),
    "zst": ("bin.zst", lambda: zstd.compress(bytes(LARGE))),
    "streamed zst": ("bin.zst", lambda: streamed_zstd(LARGE)),
    "zst of many frames": ("bin.zst", lambda: streamed_zstd(LARGE // 64) * 64),
    "pth": ("pth", deflated_pth),
    "flac": ("flac", lambda: silence("flac")),
    "ogg": ("ogg", lambda: silence("ogg")),
}


@pytest.mark.parametrize(("field", "make"), FIELDS.values(), ids=FIELDS)
def test_a_field_that_unpacks_to_too_much(tmp_path, field, make):
    pipe = sf.shards(numbered(tmp_path, 1, **{field: lambda i: make()}), limits=LIMITS).decode()
    tracemalloc.start()
    try:
        with pytest.raises(sf.ShardflowError, match=f'sample "000000", field "{field}"'):
            list(pipe)
        assert tracemalloc.get_traced_memory()[1] < LARGE // 4
    finally:
        tracemalloc.stop()


def test_uncompressed_fields_are_bounded_only_as_members(tmp_path):
    numbered(tmp_path, 1, pth=lambda i: torch.zeros(1 << 19), wav=lambda i: silence("wav"))
    (sample,) = sf.shards(tmp_path, limits=sf.Limits(unpacked="1MiB")).decode()
    assert (sample["pth"].shape, sample["wav"][0].shape) == ((1 << 19,), (2, 600_000))


def test_a_sample_of_many_members(tmp_path):
    path = tmp_path / "a.tar.gz"
    path.write_bytes(gzip.compress(tar_bytes([(f"a.f{i}", bytes(1 << 20)) for i in range(8)]), 1))
    with pytest.raises(sf.ShardflowError, match=r'sample "a" has at least.*member='):
        list(sf.shards(path, limits=LIMITS))
    with pytest.raises(sf.ShardflowError, match=r'sample "a" has at least.*member='):
        sf.write(path, tmp_path / "out", limits=LIMITS)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_npz_of_any_compression_is_read(tmp_path, method):
    data = zipped({f"{size}.npy": encode("npy", np.arange(size)) for size in (3, 5000)}, method)
    (sample,) = sf.shards(numbered(tmp_path, 1, npz=lambda i: data)).decode()
    assert [list(sample["npz"][name]) for name in ("3", "5000")] == [[0, 1, 2], list(range(5000))]


def test_the_default_limit_admits_long_recordings_but_not_silence(monkeypatch):
    monkeypatch.setattr(audio, "DEFAULT_LIMITS", LIMITS)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 200_000)).astype(np.float32)
    assert decode.decoder_for("ogg").one(encode("ogg", (noise, 48_000)), 0, LIMITS)[0].shape == noise.shape
    with pytest.raises(ValueError, match="unpacks to"):
        decode.decoder_for("flac").one(silence("flac"), 0, LIMITS)
