import gc
import subprocess
import tarfile

import pytest

import shardflow as sf
from tests.support.data import contents, flat, ids, numbered
from tests.support.ranks import cli

NAMES = ["a", "folder/b", "v1.0/c", "猫 d", "long/" + "e" * 200]


def test_tar_reads_our_shards_and_extended_headers_are_rare(tmp_path):
    with sf.ShardWriter(tmp_path / "out") as out:
        for key in NAMES:
            out.write({"__key__": key, "txt": key, "__url__": "left out"})
    path = tmp_path / "out/shard-000000.tar"
    subprocess.run(["tar", "xf", path, "-C", tmp_path], check=True)
    assert [(tmp_path / f"{key}.txt").read_text() for key in NAMES] == NAMES
    with tarfile.open(path) as archive:
        assert [bool(member.pax_headers) for member in archive] == [False] * 4 + [True]
    before = contents(tmp_path / "out")
    cli("index", tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_shards_keep_to_their_limits(tmp_path):
    with sf.ShardWriter(tmp_path, max_bytes="8KiB", max_samples=4, classes=["x"]) as out:
        for i, size in enumerate([10] * 5 + [3000, 3000, 20_000, 10]):
            out.write({"__key__": i, "bin": bytes(size)})
    assert [len(sf.shards(path)) for path in sorted(tmp_path.glob("*.tar"))] == [4, 2, 1, 1, 1]
    assert sf.shards(tmp_path).classes == ["x"]


REFUSED = [
    ({"__key__": "take 2.0", "txt": ""}, "first dot.*take 2_0"),
    ({"__key__": "../up", "txt": ""}, "safe relative path"),
    ({"__key__": "__meta__/a", "txt": ""}, "readers skip"),
    ({"__key__": "", "txt": ""}, "safe relative path"),
    ({"txt": ""}, "__key__"),
    ({"__key__": "b"}, "no fields"),
    ({"__key__": "b", "x/y": b""}, "cannot name a field"),
    ({"__key__": "b", "cls": 1.5}, 'field "cls"'),
    ({"__key__": "b", "what": 1}, "no encoder"),
    ({"__key__": "a", "cls": 1}, "already written"),
]


def test_what_would_not_read_back_is_refused(tmp_path):
    with sf.ShardWriter(tmp_path) as out:
        out.write({"__key__": "a", "txt": ""})
        for sample, message in REFUSED:
            with pytest.raises(sf.ShardflowError, match=message):
                out.write(sample)
    assert len(sf.shards(tmp_path)) == 1


@pytest.mark.parametrize("ending", ["raises", "is dropped"])
def test_an_unfinished_write_cannot_be_read_as_whole(tmp_path, ending):
    out = sf.ShardWriter(tmp_path, max_samples=2)
    for i in range(5):
        out.write({"__key__": i, "cls": i})
    if ending == "raises":
        with pytest.raises(KeyError), out:
            raise KeyError
    del out
    gc.collect()
    assert len(contents(tmp_path)) == 5  # two shards, their indexes, and the record of the write
    with pytest.raises(sf.ShardflowError, match="did not finish"):
        sf.shards(tmp_path)


def test_other_data_is_kept_unless_told(tmp_path):
    (numbered(tmp_path, 25) / "README").write_text("mine")
    with pytest.raises(sf.ShardflowError, match="already holds other data"):
        sf.ShardWriter(tmp_path)
    for option, expected in (("append", [*range(25), 99]), ("overwrite", [99])):
        with sf.ShardWriter(tmp_path, **{option: True}) as out:
            out.write({"__key__": "z", "cls": 99})
        assert sorted(flat(list(ids(tmp_path)))) == expected
    assert list(contents(tmp_path)) == ["README", "shard-000000.tar", "shard-000000.tar.sfi", "shardflow.json"]


def test_a_failed_upload_leaves_no_object_and_no_parts(minio, relay):
    url = minio.bucket()
    relay.fault = lambda request: (403, "AccessDenied") if "partNumber=2" in request.path else None
    with pytest.raises(sf.ShardflowError, match="denied"), sf.ShardWriter(url, storage_options=relay.options) as out:
        out.write({"__key__": "a", "bin": bytes(40 << 20)})
    assert [name for name in minio.fs.find(url) if "unfinished" not in name] == []
    assert minio.fs.list_multipart_uploads(url.removeprefix("s3://")) == []


def test_uploads_are_retried(minio, relay):
    url, faults = minio.bucket(), iter([500, None, 503, 503])
    relay.fault = lambda request: next(faults, None) if request.command == "PUT" else None
    with sf.ShardWriter(url, storage_options=relay.options) as out:
        out.write({"__key__": "a", "cls": 1})
    assert flat(list(ids(url, storage_options=minio.options))) == [1]
