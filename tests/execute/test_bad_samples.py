import logging
import shutil

import pytest

import shardflow as sf
from tests.support.data import damage, flat, ids, jpeg, numbered, plain

BAD = {3, 17}


@pytest.fixture
def folder(tmp_path):
    """Sample 3 is a cut JPEG, and sample 17 has a flipped bit."""
    numbered(tmp_path, 30, jpg=lambda i: jpeg(i)[:900] if i == 3 else jpeg(i), txt=lambda i: f"text {i}.")
    damage(tmp_path, b"text 17.")
    return tmp_path


def test_the_error_names_shard_key_field_and_offset(folder):
    with pytest.raises(
        sf.ShardflowError, match=r'shard-000000.tar: sample "000003", field "jpg", at byte [\d,]+: .*errors="replace"'
    ):
        list(sf.shards(folder).decode())
    with pytest.raises(sf.ShardflowError, match=r'shard-000001.tar: sample "000017".*checksum'):
        list(sf.shards(folder))
    assert len(list(sf.shards(folder, verify=False))) == 30


def test_skip_drops_and_reports(folder):
    loader = sf.Loader(ids(folder, errors="skip").batch(4))
    assert sorted(flat(list(loader))) == sorted(set(range(30)) - BAD)
    assert {(f.key, f.shard[-5:]) for f in loader.failures} == {("000003", "0.tar"), ("000017", "1.tar")}
    assert loader.stats()["bad_samples"] == 2


@pytest.mark.parametrize("index", [True, False])
def test_replace_keeps_the_count_and_mask_marks_it(folder, index):
    pipe, bad = ids(folder, errors="replace", uneven="mask", index=index).batch(4), BAD if index else {3}
    runs = [
        plain(list(sf.Loader(pipe, **options)))
        for options in ({"workers": 0}, {"workers": 3}, {"mode": "process", "workers": 1})
    ]
    assert runs[0] == runs[1] == runs[2]
    pairs = [pair for (numbers,), valid in runs[0] for pair in zip(numbers, valid)]
    assert len(pairs) == 30 and not bad & {n for n, _ in pairs}
    assert sorted(n for n, valid in pairs if valid) == sorted(set(range(30)) - bad)


def test_a_stage_has_its_own_policy(folder):
    pipe = sf.shards(folder).take(10).decode(errors="skip").map(lambda s: 10 // (s["cls"] - 5), errors="replace")
    loader = sf.Loader(pipe, mode="thread")
    assert len(list(loader)) == 9
    assert [failure.field or failure.cause for failure in loader.failures] == [
        "jpg",
        "map(<lambda>) raised ZeroDivisionError: integer division or modulo by zero",
    ]
    with pytest.raises(sf.ShardflowError, match="000003"):
        list(sf.shards(folder, errors="skip").decode(errors="raise"))


def test_a_budget_stops_the_run_and_logging_is_limited(tmp_path, caplog):
    numbered(tmp_path, 600, 100, json=lambda i: b"{" if i % 4 == 0 else b"{}")
    for options in ({"errors": "skip"}, {"errors": "replace", "max_errors": 100}):
        with pytest.raises(sf.ShardflowError, match="over max_errors"):
            list(ids(tmp_path, **options))
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert len(list(sf.Loader(ids(tmp_path, errors="skip", max_errors=0.3)))) == 450
    assert 1 <= len(caplog.records) <= 6


def test_replace_gives_up_when_nothing_is_good(tmp_path):
    with pytest.raises(sf.ShardflowError, match="is any better"):
        list(ids(numbered(tmp_path, 5, json=lambda i: b"{"), errors="replace"))


@pytest.mark.parametrize(("count", "first", "message"), [(10, 10, "replaced"), (9, 0, "cut short or replaced")])
@pytest.mark.parametrize("opened_before", [False, True])
def test_a_stale_index_is_never_skipped(tmp_path, count, first, message, opened_before):
    folder = numbered(tmp_path / "a", 10)
    pipe = opened_before and ids(folder, errors="skip")
    shutil.copy(numbered(tmp_path / "b", count, first=first) / "shard-000000.tar", folder)
    with pytest.raises(sf.ShardflowError, match=f"shard-000000.tar.*{message}"):
        list(pipe or ids(folder, errors="skip"))
