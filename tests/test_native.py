"""The C extension's fast paths equal their plain twins. Its images are compared in tests/fields."""

import io
import random
import tarfile

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow import native
from shardflow.archive.tar import walk
from tests.support.data import damage, numbered, plain, tar_bytes


def both(function):
    with pytest.MonkeyPatch.context() as patch:
        fast = function()
        patch.setattr(native, "extension", None)
        return fast, function()


@settings(max_examples=300)
@given(
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.integers(0, 7000),
    st.integers(0, 255),
)
def test_the_walk(extension, format, offset, byte):
    data = bytearray(tar_bytes([("a.txt", b"a"), ("é" * 48 + ".txt", b""), ("d/", b""), ("b.bin", bytes(513))], format))
    data[offset] = byte

    def members():
        found = []
        try:
            found.extend(walk(io.BytesIO(data), "a", sf.Limits()))
        except sf.ShardflowError as error:
            found.append(str(error))
        return found

    fast, slow = both(members)
    assert fast == slow


def test_checksums(extension):
    data = random.Random(0).randbytes(5000)
    for end in range(5000):
        checksum = xxhash.xxh3_64_intdigest(data[:end])
        right, wrong = (
            extension.checksums_hold(data, np.array([0, end, c], np.uint64).tobytes()) for c in (checksum, checksum ^ 1)
        )
        assert (right, wrong) == (end > 240 and extension.kernel() == "avx2", False)


@pytest.mark.parametrize("index", [True, False])
def test_whole_passes(extension, tmp_path, index):
    damage(numbered(tmp_path, 60, 25, txt=lambda i: f"text {i}." + "x" * 50 * i, bin=lambda i: b""), b"text 7.")
    fast, slow = both(lambda: plain(list(sf.shards(tmp_path, index=index, errors="skip").shuffle().decode().batch(8))))
    assert fast == slow and len(fast) == 8


@pytest.mark.parametrize("span", [(1, 0, 0), (-1, 0, 0), (0, -1, 1), (0, 2, 1), (0, 0, 4)])
def test_cut_stays_inside_its_buffers(extension, span):
    with pytest.raises((IndexError, ValueError)):
        extension.cut([b"abc"], np.array(span).tobytes())
