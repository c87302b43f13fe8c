"""Every way to name shards, and finding their indexes."""

import json
import os
import shutil

import msgpack
import pytest

import shardflow as sf
from shardflow.archive.index import digest
from tests.support.data import contents, flat, numbered, numbered_tars
from tests.support.ranks import cli


def numbers(source, **options):
    return flat(list(sf.shards(source, **options).decode().to_tuple("cls")))


@pytest.fixture(scope="module", params=["disk", "s3"])
def place(request, tmp_path_factory):
    folder = numbered(tmp_path_factory.mktemp("sources") / "my shards", 8, 2)
    (folder / "shard-000000.parquet").write_text("other")
    (folder / "shard-000000_stats.json").write_text("other")
    if request.param == "disk":
        return str(folder), {}
    minio = request.getfixturevalue("minio")
    return minio.upload(folder), {"storage_options": minio.options}


FORMS = {
    "{}": range(8),
    "{}/": range(8),
    "{}/shardflow.json": range(8),
    "{}/shard-000001.tar": [2, 3],
    "{}/shard-{{000001..000002}}.tar": [2, 3, 4, 5],
    "{0}/shard-00000{{3,0}}.tar::{0}/shard-{{000001..000001}}.tar": [6, 7, 0, 1, 2, 3],
    "{}/*.tar": range(8),
    "{}/*": range(8),
    "{}/shard-00000[13].ta?": [2, 3, 6, 7],
    "{}/**/*2.tar": [4, 5],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_finds_its_shards_and_their_index(place, form):
    root, options = place
    assert numbers(form.format(root), index=True, **options) == list(FORMS[form])


def test_paths_lists_home_and_odd_names(tmp_path, monkeypatch):
    folder = numbered(tmp_path / "a [b] {c}", 4, 2)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    assert numbers(folder) == numbers("~/a [b] {c}") == numbers(".") == [0, 1, 2, 3]
    assert numbers([folder / "shard-000001.tar", f"file://{folder}/shard-000000.tar"]) == [2, 3, 0, 1]


def test_gaps_are_listed_at_the_start_or_skipped(place):
    root, options = place
    with pytest.raises(sf.ShardflowError, match=r'2 of 4 shards not found.*000004\.tar.*000005\.tar.*missing="skip"'):
        sf.shards(root + "/shard-{000002..000005}.tar", **options)
    assert numbers(root + "/shard-{000002..000005}.tar", missing="skip", **options) == [4, 5, 6, 7]
    for nothing in ("/*.tgz", "/nope", "/x-{0..3}.tar"):
        with pytest.raises(sf.ShardflowError):
            sf.shards(root + nothing, missing="skip", **options)


def test_a_huge_pattern_is_refused_at_once():
    for pattern in ("a-{0..99999999999}.tar", "{0..9999}/{0..9999}.tar"):
        with pytest.raises(sf.ShardflowError, match=r"Limits\(shards"):
            sf.shards(pattern)


def test_a_large_manifest_needs_no_request_for_each_shard(minio, relay, no_hedges):
    url = minio.bucket()
    shards = [{"name": f"{i}.tar", "samples": 10, "size": 20480, "index": "0" * 32} for i in range(100_000)]
    minio.fs.pipe_file(
        url + "/shardflow.json", json.dumps({"format": "shardflow-manifest", "version": 1, "shards": shards}).encode()
    )
    assert len(sf.shards(url, storage_options=relay.options)) == 1_000_000 and len(relay.requests) == 1
    with pytest.raises(sf.ShardflowError, match=r"Limits\(index"):
        sf.shards(url, storage_options=relay.options, limits=sf.Limits(index="1MiB"))


def test_a_large_manifest_reads_like_a_small_one(tmp_path, monkeypatch):
    def read():
        loader = sf.Loader(sf.shards(tmp_path).shuffle(), workers=0)
        return list(loader), loader.state_dict(), sf.Samples(tmp_path)["000017"], len(sf.shards([tmp_path] * 2))

    numbered(tmp_path, 25)
    small = read()
    monkeypatch.setattr("shardflow.catalog.finder._LISTED", 2)
    assert read() == small


def test_local_shards_are_scanned_once_and_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = numbered_tars(tmp_path / "data", [3, 0, 2])
    before = contents(folder)
    assert len(sf.shards(folder)) == 5 and contents(folder) == before
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.sfi")}
    assert len(sf.shards(folder)) == 5 and len(stamps) == 3
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    numbered_tars(folder, [3], first=50)
    assert numbers(folder) == [50, 51, 52, 3, 4]
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # nowhere to keep them
    assert len(sf.shards(folder)) == 5 and numbers(folder) == [50, 51, 52, 3, 4]


def test_too_much_to_scan_streams_and_says_so_once(tmp_path, caplog):
    folder, limits = numbered_tars(tmp_path, [3, 2]), sf.Limits(scan=1000)
    assert numbers(folder, limits=limits) == numbers(folder, limits=limits) == [0, 1, 2, 3, 4]
    assert len(caplog.records) == 1 and "shardflow index" in caplog.text
    assert len(sf.shards(folder, limits=limits, index=True)) == 5


def test_an_index_kept_elsewhere(minio, tmp_path):
    url, options = minio.upload(numbered_tars(tmp_path / "data", [3, 2])), {"storage_options": minio.options}
    with pytest.raises(sf.ShardflowError, match="an index is needed"):
        sf.shards(url, index=True, **options)
    cli("index", url, "--out", tmp_path / "index", "--endpoint-url", minio.endpoint)
    assert len(minio.fs.ls(url)) == 2 and len(sf.shards(url, index=tmp_path / "index", **options)) == 5
    assert numbers(url + "/001.tar", index=f"{tmp_path}/index/shardflow.json", **options) == [3, 4]


def test_a_shard_outside_the_manifest_is_reported(tmp_path, caplog):
    numbered_tars(numbered(tmp_path, 4), [1], first=9)
    assert numbers(tmp_path) == [0, 1, 2, 3] and "000.tar" in caplog.text


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "shardflow.json").read_text())
    manifest["shards"][0] |= changes
    (folder / "shardflow.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "name", ["pipe:touch marker", "../other/a.tar", "a/../../b.tar", "/a.tar", "s3://b/a.tar", "", "..", "a\n.tar"]
)
def test_a_manifest_may_name_only_its_own_files(tmp_path, name):
    edit_manifest(numbered(tmp_path, 2), name=name)
    with pytest.raises(sf.ShardflowError, match="refusing the shard name"):
        sf.shards(tmp_path)


@pytest.mark.parametrize(
    "change", [{"samples": 1}, {"samples": -1}, {"samples": 10**15}, {"size": "1"}, {"index": "00"}, {"name": 5}]
)
def test_a_wrong_manifest_is_an_error(tmp_path, change):
    edit_manifest(numbered(tmp_path, 2), **change)
    with pytest.raises(sf.ShardflowError, match="manifest"):
        numbers(tmp_path)


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"keys": b""}, {"starts": [1, b"\0\0"]}, {"sizes": [8, b"\xff" * 16]}, {"fields": []}]
)
def test_a_wrong_index_is_an_error(tmp_path, change):
    path = numbered(tmp_path, 2) / "shard-000000.tar.sfi"
    path.write_bytes(msgpack.packb(msgpack.unpackb(path.read_bytes()) | change))
    edit_manifest(tmp_path, index=digest(path.read_bytes()))
    with pytest.raises(sf.ShardflowError, match=r"\.sfi: .*(damaged|newer)"):
        numbers(tmp_path)


def test_a_manifest_saved_by_a_windows_editor(tmp_path):
    path = numbered(tmp_path, 2) / "shardflow.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert numbers(tmp_path) == [0, 1]


def test_a_missing_index_file_names_the_fix(tmp_path):
    shutil.move(numbered(tmp_path, 2) / "shard-000000.tar.sfi", tmp_path / "moved")
    with pytest.raises(sf.ShardflowError, match=r"index is missing.*shardflow index"):
        numbers(tmp_path)
