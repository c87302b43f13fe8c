import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow.archive.grouping import group
from shardflow.archive.tar import walk
from shardflow.limits import DEFAULT_LIMITS
from tests.support.data import flip_bit, numbered, plain, tar_bytes, write_tar
from tests.support.ranks import cli

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
both_ways = pytest.mark.parametrize("index", ["auto", False])

words = st.text("abXY01 é猫-", min_size=1, max_size=20)
folders = st.lists(words | st.sampled_from(["v1.0", "d" * 60]), max_size=3).map(
    lambda parts: "".join(p + "/" for p in parts)
)
keys = st.builds(lambda a, b, c: a + b + c, st.sampled_from(["", "./"]), folders, words)
fields = st.dictionaries(st.sampled_from(["jpg", "TXT", "left.png", "a.b.c"]), st.binary(max_size=1100), min_size=1)


def read(path, **options):
    return plain(list(sf.shards(path, **options)))


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@given(st.dictionaries(keys, fields, min_size=1, max_size=6), st.sampled_from(FORMATS))
def test_agrees_with_tarfile_and_webdataset(scratch, samples, format):
    members = [(f"{key}.{field}", data) for key, each in samples.items() for field, data in each.items()]
    extras = [special("folder", tarfile.DIRTYPE), ("README", b"x"), ("__meta__/a.json", b"{}"), (".hidden", b"")]
    try:
        path = write_tar(scratch() / "a.tar", extras + members, format=format)
    except ValueError:  # ustar cannot hold the name
        path = write_tar(scratch() / "a.tar", extras + members)
    with tarfile.open(path) as archive, open(path, "rb") as file:
        expected = [(m.name, m.offset_data, archive.extractfile(m).read()) for m in archive if m.isreg()]
        assert [(m[0], m[2], m[3]) for m in walk(file, "a", DEFAULT_LIMITS)] == expected
    theirs = plain(list(wds.DataPipeline(wds.SimpleShardList(str(path)), wds.tarfile_to_samples())))
    assert read(path) == read(path, index=False) == theirs


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_at_any_byte_is_an_error_or_loses_nothing(format):
    long = "n" * (90 if format == tarfile.USTAR_FORMAT else 120)
    data = tar_bytes([("a.txt", b"1" * 600), ("a.cls", b"1"), (f"{long}.txt", b""), (f"{long}.cls", b"2")], format)

    def samples(data):
        return ((s.key, s.fields) for s in group(walk(io.BytesIO(data), "a", DEFAULT_LIMITS), "a"))

    whole, errors = list(samples(data)), 0
    for length in range(len(data)):
        got = []
        try:
            got.extend(samples(data[:length]))
            assert got == whole
        except sf.ShardflowError as error:
            assert "at byte" in str(error)
            assert got == whole[: len(got)]
            errors += 1
    assert errors >= len(data.rstrip(b"\0"))


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flips")
    write_tar(folder / "a.tar", [(f"{k}.{f}", k.encode() * 300) for k in "abc" for f in ("txt", "bin")])
    cli("index", folder)
    return folder, (folder / "a.tar").read_bytes(), read(folder)


@settings(max_examples=300)
@given(st.data())
def test_a_flipped_bit_or_a_cut_never_gives_wrong_samples(indexed, data):
    folder, original, whole = indexed
    offset = data.draw(st.integers(0, len(original) - 1))
    (folder / "a.tar").write_bytes(original)
    if cut := data.draw(st.integers(0, 9)) == 0:
        os.truncate(folder / "a.tar", offset)
    else:
        flip_bit(folder / "a.tar", offset, data.draw(st.integers(0, 7)))
    try:
        assert read(folder) == whole
    except sf.ShardflowError as error:
        assert "a.tar" in str(error)
    else:
        assert not cut and original[offset] == 0, "only padding is outside the checksums"


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "oldgnu", "v7"])
def test_reads_what_gnu_tar_writes(tmp_path, format):
    if b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    folder = "d" * (70 if format != "v7" else 5) + "/" + "e" * 60
    (tmp_path / "in" / folder).mkdir(parents=True)
    for name in ("a.jpg", "a.txt", "b.jpg"):
        (tmp_path / "in" / folder / name).write_text(name)
    subprocess.run(
        ["tar", f"--format={format}", "--sort=name", "-cf", tmp_path / "a.tar", "-C", tmp_path / "in", "."], check=True
    )
    assert read(tmp_path / "a.tar") == [
        {"__key__": f"./{folder}/a", "jpg": b"a.jpg", "txt": b"a.txt"},
        {"__key__": f"./{folder}/b", "jpg": b"b.jpg"},
    ]


def with_size(size):
    data = bytearray(tar_bytes([("a.txt", b"hello")], tarfile.GNU_FORMAT))
    data[124:136], data[148:156] = b"\x80" + size.to_bytes(11, "big"), b" " * 8
    data[148:156] = b"%06o\0 " % sum(data[:512])
    return bytes(data)


def test_a_size_in_base_256(tmp_path):
    (tmp_path / "a.tar").write_bytes(with_size(5))
    assert read(tmp_path) == [{"__key__": "a", "txt": b"hello"}]


@both_ways
def test_macos_files_never_split_a_sample(tmp_path, index):
    names = ["d/._a.jpg", "d/a.JPG", "d/._a.txt", "d/.DS_Store", "./__MACOSX/d/x.jpg", "d/a.txt", "v1.0/7.left.png"]
    write_tar(tmp_path / "a.tar", [(name, b"x") for name in names])
    assert read(tmp_path, index=index) == [
        {"__key__": "d/a", "jpg": b"x", "txt": b"x"},
        {"__key__": "v1.0/7", "left.png": b"x"},
    ]


@both_ways
def test_equal_keys_in_neighbouring_shards_are_two_samples(tmp_path, index):
    write_tar(tmp_path / "0.tar", [("a.jpg", b"0")])
    write_tar(tmp_path / "1.tar", [("a.txt", b"1")])
    assert read(tmp_path, index=index) == [{"__key__": "a", "jpg": b"0"}, {"__key__": "a", "txt": b"1"}]


@both_ways
def test_a_member_twice_is_a_bad_sample(tmp_path, index):
    write_tar(tmp_path / "0.tar", [("a.txt", b"0"), ("a.txt", b"1"), ("b.txt", b"2")])
    with pytest.raises(sf.ShardflowError, match=r'0\.tar: sample "a", field "txt".*twice'):
        read(tmp_path, index=index)
    assert read(tmp_path, index=index, errors="skip") == [{"__key__": "b", "txt": b"2"}]


GOOD = tar_bytes([("a.txt", b"a"), ("b.txt", b"b"), ("c.txt", b"c")], tarfile.GNU_FORMAT)
DAMAGED = {
    "scattered": (tar_bytes([(n, b"x") for n in ("a.jpg", "b.jpg", "a.txt", "b.txt")]), "shardflow write"),
    "symlink": (tar_bytes([("a.txt", b"x"), special("a.jpg", tarfile.SYMTYPE, "a.txt")]), "symbolic link"),
    "hard link": (tar_bytes([("a.txt", b"x"), special("b.txt", tarfile.LNKTYPE, "a.txt")]), "hard link"),
    "sparse": (tar_bytes([special("a.bin", tarfile.GNUTYPE_SPARSE)], tarfile.GNU_FORMAT), "sparse"),
    "bad header": (GOOD[:1030] + b"!" + GOOD[1031:], "at byte 1,024: a header is damaged"),
    "wiped header": (GOOD[:1024] + bytes(512) + GOOD[1536:], "at byte 1,024: data follows"),
    "concatenated": (GOOD + GOOD, "concatenated"),
    "unclosed": (GOOD[:3072], "at byte 3,072.*end marker"),
    "zero-filled": (GOOD[:1024] + bytes(3 << 20), "only zeros"),
    "html": (b"<!DOCTYPE html><html>" + b"Not found " * 100, "HTML"),
    "empty": (b"", "empty"),
    "short, with a negative sum": (b"\x80\x80\xff", "cut short"),
    "cut gzip": (gzip.compress(GOOD)[:-6], "gzip data is cut"),
    "huge name": (tar_bytes([("n" * (2 << 20) + ".txt", b"")], tarfile.GNU_FORMAT), r"Limits\(header"),
    "huge member": (with_size(2**50), r"Limits\(member"),
}


@both_ways
@pytest.mark.parametrize("case", DAMAGED)
def test_damage_is_an_error_even_when_skipping(tmp_path, index, case):
    (tmp_path / "bad.tar").write_bytes(DAMAGED[case][0])
    with pytest.raises(sf.ShardflowError, match=f"bad.tar.*{DAMAGED[case][1]}"):
        read(tmp_path, index=index, errors="skip")


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed_data_streams_under_any_name(tmp_path, compress):
    (tmp_path / "a.data").write_bytes(compress(GOOD))
    assert [sample["txt"] for sample in read(tmp_path / "a.data")] == [b"a", b"b", b"c"]


def test_a_file_whose_name_ends_in_a_slash_is_not_taken_for_a_folder(tmp_path):
    write_tar(tmp_path / "a.tar", [("v1.0/", b""), ("a.txt/", b"x")])
    assert read(tmp_path) == [{"__key__": "a", "txt": b"x"}]


def test_a_member_named_like_a_compression_signature(tmp_path):
    write_tar(tmp_path / "a.tar", [("BZh9.txt", b"x")], format=tarfile.GNU_FORMAT)
    assert len(sf.shards(tmp_path)) == 1


@both_ways
def test_the_member_limit_is_adjustable(tmp_path, index):
    numbered(tmp_path, 1, bin=lambda i: bytes(3000))
    with pytest.raises(sf.ShardflowError, match="3,000 bytes, over the limit of 2,048"):
        read(tmp_path, index=index, limits=sf.Limits(member="2KiB"))
