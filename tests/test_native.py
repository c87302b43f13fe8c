"""The C extension's fast paths equal their plain twins. Its images are compared in tests/fields."""

import io
import itertools
import random
import re
import tarfile

import numpy as np
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow import native
from shardflow.archive.slices import Slices
from shardflow.archive.tar import walk
from shardflow.fields.decode import _may_overflow, decoder_for
from shardflow.fields.encode import encode
from shardflow.limits import DEFAULT_LIMITS
from tests.support.data import damage, numbered, plain, tar_bytes, write_tar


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


def npy(shape, dtype, fill):
    return encode("npy", np.full(shape, fill, dtype))


# For each field, the usual value of sample i, and the ways in which one may differ.
FIELDS = {
    "txt": (lambda i: f"é{i}".encode() * (i % 7), [b"\xff", b"x" * 200_000, None]),
    "json": (lambda i: b'{"i": %d}' % i, [b"1" * 25, b"{", b"", None]),
    "npy": (lambda i: npy(4, "u2", i), [npy(4, "i2", -1), npy(5, "u2", 1), npy(4, "u2", 1)[:-1], b"", None]),
    "bin": (lambda i: bytes([i]) * 20_000, [b"", None]),
}
oddities = st.sampled_from([(field, value) for field, (_, values) in FIELDS.items() for value in values])


def odd_shards(folder, fields, odd):
    samples = [{field: FIELDS[field][0](i) for field in fields} | dict(odd.get(i, [])) for i in range(80)]
    members = [[(f"{i}.{f}", v) for f, v in each.items() if v is not None] for i, each in enumerate(samples)]
    for shard in range(2):
        write_tar(folder / f"{shard}.tar", itertools.chain(*members[shard * 40 :][:40]))
    return folder


@given(
    st.lists(st.sampled_from(list(FIELDS)), min_size=1, unique=True),
    st.dictionaries(st.integers(0, 79), st.lists(oddities, max_size=1), max_size=3),
    st.sampled_from([1, 20_000, "4MiB"]),
    st.sampled_from([60_000, None]),
    st.integers(0, 30),
)
@settings(max_examples=20)
def test_fields_of_any_shape(extension, scratch, fields, odd, block_size, window_size, skip):
    folder = odd_shards(scratch(), fields, odd)
    pipe = sf.shards(folder, errors="replace", block_size=block_size, window_size=window_size).shuffle()

    def passes():
        raw, decoded = (sf.Loader(each, workers=0) for each in (pipe, pipe.decode()))
        decoded.skip(skip)
        return plain([list(raw), list(decoded)]), decoded.failures

    fast, slow = both(passes)
    assert fast == slow


def test_fields_reach_a_worker_process_whole(extension, tmp_path):
    pipe = sf.shards(odd_shards(tmp_path, FIELDS, {}), block_size=90_000).shuffle().decode(only="txt;npy")
    with sf.Loader(pipe, mode="process", workers=1) as loader:
        assert plain(list(loader)) == plain(list(sf.Loader(pipe, workers=0)))


json_pieces = st.lists(st.sampled_from([b'"', b'"a":', b"1", b",", b"{", b"}", b"\\", b" " * 40]), max_size=4)


@given(st.lists(json_pieces.map(lambda pieces: b"{" + b"".join(pieces) + b"}"), min_size=1, max_size=3))
@example([b'{"a":"}', b'{"}'])
@example([b'{"a":"\\"}', b'{"}'])
@example([b'{"a":1},{"a":1}'])
@settings(max_examples=500)
def test_broken_json_cannot_mend_or_shift_its_neighbours(extension, texts):
    spans = np.array([(i, 0, len(text)) for i, text in enumerate(texts)]).tobytes()
    decode = decoder_for("json").column
    seeds = range(len(texts))
    assert decode(Slices(texts, spans), seeds, DEFAULT_LIMITS) == decode(texts, seeds, DEFAULT_LIMITS)


@given(st.lists(st.sampled_from([b"1", b"1" * 9, b"1" * 18, b".", b"-", b" " * 7])).map(b"".join))
@settings(max_examples=500)
def test_long_integers(extension, text):
    assert set(both(lambda: _may_overflow(text))) == {bool(re.search(rb"(?<![.\d])\d{19}", text))}


@pytest.mark.parametrize("span", [(1, 0, 0), (-1, 0, 0), (0, -1, 1), (0, 2, 1), (0, 0, 4)])
def test_spans_stay_inside_their_buffers(extension, span):
    spans = np.array(span).tobytes()
    for function, *arguments in [
        (extension.cut, [b"abc"], spans),
        (extension.bodies, [b"abc"], spans, b"", 1),
        (extension.condense, [b"abc"], spans),
        (extension.widen, [b"abc"], spans, 1, 0, 0, 0),
        (extension.spread, b"abc", spans, bytearray(24), 1, 0),
    ]:
        with pytest.raises((IndexError, ValueError)):
            function(*arguments)
