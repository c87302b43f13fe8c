"""Joining side sets, and leaving unwanted bytes unread without giving up checksums."""

import contextlib
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow import native
from shardflow.archive import index, pack
from shardflow.catalog import table
from tests.support.data import damage, flat, ids, numbered, plain, write_tar
from tests.support.ranks import cli
from tests.support.resuming import advance
from tests.support.views import captions, described, key, payload, read_all, stored_bytes, write_table

SMALL = {"block_size": 50_000, "window_size": 200_000}


@pytest.fixture
def source(tmp_path):
    return described(tmp_path / "source", 40, size=100_000)


@pytest.fixture
def side(source, tmp_path):
    sf.attach(source, tmp_path / "side", captions(tmp_path / "t.csv", range(40)))
    return tmp_path / "side"


@contextlib.contextmanager
def old_indexes():
    """Within it, indexes are made as version 0.1 made them."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (index, pack):
            patch.setattr(module, "member_checksums", lambda *arguments: None)
        yield


def test_a_join_changes_neither_the_order_nor_the_state(source, tmp_path):
    big = numbered(tmp_path / "big", 40, other=lambda i: payload(-i, 300_000))
    whole = flat(list(ids(source, **SMALL)))
    for options in ({}, {"fields": "cls"}):
        assert flat(read_all(ids(source, join=big, **SMALL, **options), memory="1MiB")[0]) == whole
    _, state = advance(sf.Loader(ids(source, **SMALL)), 9)
    loader = sf.Loader(ids(source, join=big, **SMALL))
    loader.load_state_dict(state)
    assert flat(list(loader)) == whole[9:]


def test_joined_fields_count_toward_the_budget(tmp_path):
    source = numbered(tmp_path / "source", 200, 50)
    big = numbered(tmp_path / "big", 200, 50, other=lambda i: payload(i, 200_000))
    samples, stats = read_all(sf.shards(source, join=big).shuffle().map(lambda s: s["other"][:14]), memory="8MiB")
    assert sorted(samples) == sorted(payload(i)[:14] for i in range(200))
    assert stats["peak_memory_bytes"] < 10 << 20


def test_keys_are_checked(source, tmp_path):
    with sf.ShardWriter(tmp_path / "swapped", max_samples=10) as out:
        for i in [*range(24), 25, 24, *range(26, 40)]:
            out.write({"__key__": key(i), "txt": "x"})
    with pytest.raises(sf.ShardflowError, match=r'shard-000002.tar: .* sample 4 has the key "000025".* has "000024"'):
        list(sf.shards(source, join=tmp_path / "swapped", errors="skip", fields="txt"))
    with pytest.raises(sf.ShardflowError, match="not have the same samples in the same shards"):
        sf.shards(source, join=numbered(tmp_path / "recut", 40, 11))


def test_a_side_set_fits_its_own_data_or_part_of_it(source, side, tmp_path):
    with pytest.raises(sf.ShardflowError, match="made for other data"):
        sf.shards(described(tmp_path / "same keys", 40), join=side)
    cli("index", side)
    some = [source / "shard-000003.tar", source / "shard-000001.tar"]
    assert [sample["txt"] for sample in sf.shards(some, join=side)][9:11] == [b"new 39", b"new 10"]


def test_damage_in_a_side_set_is_named_and_a_stand_in_brings_its_own_values(source, side):
    shard = damage(side, b"new 17")
    with pytest.raises(sf.ShardflowError, match=f'{shard}: sample "000017", field "txt"'):
        list(sf.shards(source, join=side))
    samples = list(sf.shards(source, join=side, errors="replace").shuffle().decode())
    assert len(samples) == 40
    assert all(sample["txt"] == f"new {sample['cls']}" != "new 17" for sample in samples)


def test_only_joined_fields_leave_the_sources_shards_untouched(source, side):
    for shard in source.glob("*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    samples, stats = read_all(sf.shards(source, join=side, fields="txt"))
    assert plain(samples) == [{"__key__": key(i), "txt": b"new %d" % i} for i in range(40)]
    assert stats["bytes_read"] < 1.3 * stored_bytes(side)


@pytest.mark.parametrize("fields", [["cls"], ["cls", "json"], ["txt;text"]])
def test_large_members_stay_unread(source, fields):
    samples, stats = read_all(sf.shards(source, fields=fields).shuffle())
    wanted = ("__key__", "__url__", *";".join(fields).split(";"))
    whole = sf.shards(source).shuffle()
    assert samples == [{name: value for name, value in sample.items() if name in wanted} for sample in whole]
    assert stats["bytes_read"] < 0.03 * stored_bytes(source)


def test_remote_members_stay_unread_where_that_saves_a_requests_worth(tmp_path, minio):
    for size, most_bytes, most_requests in ((400_000, 0.02, 20), (20_000, 1.1, 4)):
        folder = described(tmp_path / str(size), 12, 12, size=size)
        samples, stats = read_all(sf.shards(minio.upload(folder), fields="cls", storage_options=minio.options))
        assert [int(sample["cls"]) for sample in samples] == list(range(12))
        assert stats["bytes_read"] < most_bytes * stored_bytes(folder)
        assert stats["requests"] <= most_requests


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("extension", [native.extension, None])
def test_what_is_read_is_checked(source, tmp_path, monkeypatch, cached, extension):
    monkeypatch.setattr(native, "extension", extension)
    damage(source, b"<payload 5>")
    damage(source, b"old 22")
    damage(source, b"000031.txt")
    options = {"fields": "txt", "errors": "skip", "cache_dir": tmp_path / "cache" if cached else None}
    for _ in range(2):
        with sf.Loader(sf.shards(source, **options), workers=0) as loader:
            assert len(list(loader)) == 38
            assert [(bad.key, bad.field) for bad in loader.failures] == [("000022", "txt"), ("000031", "txt")]


members = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([0, 1, 512, 8000, 9000, 30_000]), min_size=1)


@given(st.lists(st.tuples(members, members | st.just({}), st.booleans()), min_size=1, max_size=40), st.data())
def test_any_samples_read_as_their_merged_fields(scratch, samples, data):
    def write(folder, layer):
        files = [
            (f"{i}.{field}", (b"%d %d %b" % (layer, i, field.encode()) * size)[:size])
            for i, sample in enumerate(samples)
            for field, size in (sample[layer] or {"__missing__": 0}).items()
        ]
        return write_tar(folder / "0.tar", files).parent

    source = write(scratch(), 0)
    side = write(scratch(), 1)
    options = {"block_size": 40_000, "cache_dir": data.draw(st.sampled_from([None, scratch()]))}
    chosen = [str(i) for i, sample in enumerate(samples) if sample[2]]
    if chosen:
        options["view"] = scratch()
        sf.select(source, options["view"], keys=chosen)
    fields = data.draw(st.none() | st.sets(st.sampled_from("abcd")))
    merged = plain([first | second for first, second in zip(sf.shards(source), sf.shards(side))])
    expected = [
        {name: value for name, value in sample.items() if name in ("__key__", *("abcd" if fields is None else fields))}
        for sample in merged
        if sample["__key__"] in chosen or not chosen
    ]
    assert plain(list(sf.shards(source, join=side, fields=fields, **options))) == expected
    assert plain(list(sf.Samples(source, join=side, fields=fields, view=options.get("view")))) == expected


def test_small_samples_keep_the_index_and_manifest_that_they_had(tmp_path):
    folder = described(tmp_path, 10, size=2000)
    assert b"member_checksums" not in (folder / "shard-000000.tar.sfi").read_bytes()
    assert list(json.loads((folder / "shardflow.json").read_text())["shards"][0]) == [
        "name",
        "samples",
        "size",
        "index",
    ]


def test_states_views_and_side_sets_outlive_a_new_index(tmp_path, caplog):
    with old_indexes():
        source = described(tmp_path / "source", 40, size=100_000)
    sf.select(source, tmp_path / "view", fraction=0.5)
    sf.attach(source, tmp_path / "side", captions(tmp_path / "t.csv", range(40)))
    options = {"view": tmp_path / "view", "join": tmp_path / "side", "fields": ["cls", "txt"]}
    opened_before = ids(source, **options)
    whole, stats = read_all(opened_before)
    assert stats["bytes_read"] > 0.45 * stored_bytes(source)
    assert "`shardflow index` adds them" in caplog.text
    _, state = advance(sf.Loader(opened_before), 7)

    cli("index", source)
    assert read_all(opened_before)[0] == whole
    with sf.Loader(ids(source, **options), workers=0) as loader:
        loader.load_state_dict(state)
        assert list(loader) == whole[7:]
        assert loader.stats()["bytes_read"] < 0.03 * stored_bytes(source)


def test_states_outlive_the_users_cache_of_old_indexes(source, tmp_path, monkeypatch):
    (tmp_path / "bare").mkdir()
    for shard in source.glob("*.tar"):
        shutil.copy(shard, tmp_path / "bare")
    with old_indexes():
        taken, state = advance(sf.Loader(ids(tmp_path / "bare")), 7)
    for cache in (None, tmp_path / "empty cache"):
        if cache:
            monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        loader = sf.Loader(ids(tmp_path / "bare"))
        loader.load_state_dict(state)
        assert sorted(flat([taken, list(loader)])) == list(range(40))


def test_a_state_that_the_first_release_saved_on_a_new_index_loads(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(table, "content_of", lambda entry: entry["index"])
        taken, state = advance(sf.Loader(ids(source)), 7)
    loader = sf.Loader(ids(source))
    assert json.loads(state["shardflow"])["data"] != json.loads(loader.state_dict()["shardflow"])["data"]
    loader.load_state_dict(state)
    assert sorted(flat([taken, list(loader)])) == list(range(40))


OLD_TEXT = 'it has no "txt" for some samples'


@pytest.mark.parametrize("where", ["score < 3", "cls < 10", "cls >= 30"])
@pytest.mark.parametrize("fields", [None, ["cls", "txt"]])
def test_old_values_beyond_a_side_sets_view_are_warned_of_once(source, tmp_path, caplog, where, fields):
    side = tmp_path / "side"
    sf.select(source, tmp_path / "view", where=where)
    sf.attach(source, side, captions(tmp_path / "t.csv", range(40)), view=tmp_path / "view")
    read_all(sf.shards(source, view=tmp_path / "view", join=side, fields=fields))
    read_all(sf.shards(source, join=side, fields=["cls"]))
    assert not caplog.text
    sf.select(source, tmp_path / "other", where="cls = 15")
    (sample,), _ = read_all(sf.shards(source, view=tmp_path / "other", join=side, fields=fields))
    assert sample["txt"] == b"old 15" and caplog.text.count(OLD_TEXT) == 1
    samples, _ = read_all(sf.shards(source, join=side, fields=fields))
    assert samples[15]["txt"] == b"old 15" and caplog.text.count(OLD_TEXT) == 1


def test_an_old_value_beside_a_new_one_is_warned_of_also_in_a_copy(source, side, tmp_path, caplog):
    rows = [{"key": key(i), "txt": None if i == 17 else "newer", "mark": i} for i in range(40)]
    table = write_table(tmp_path / "t.parquet", rows)
    sf.attach(source, tmp_path / "partial", table, fields={"txt": "txt", "mark.json": "mark"}, missing="keep")
    read_all(sf.shards(source, join=[tmp_path / "partial", side]))
    assert not caplog.text
    assert OLD_TEXT in cli("write", source, tmp_path / "copy", "--join", tmp_path / "partial").stderr
