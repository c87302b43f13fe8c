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


def breaks_at(*numbers):
    """Fails for an item that holds one of these numbers."""

    def check(item):
        assert not set(numbers) & set(flat(item["tokens"] if isinstance(item, dict) else item))
        return item

    return check


STAND_INS = {
    "batch": lambda p: p.batch(4),
    "filter and batch": lambda p: p.filter(lambda s: s[0] % 2).batch(32),
    "flat_map": lambda p: p.flat_map(lambda s: [s, (s[0] + 1000,)]),
    "pack": lambda p: p.pack(4),
    "mix": lambda p: sf.mix({"a": p, "b": p}).take(500),
    "bucket": lambda p: p.bucket(key=lambda s: s[0] % 3, size=4),
}


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("name", STAND_INS)
def test_a_stand_in_after_a_stage_that_makes_items(tmp_path, name, index):
    pipe = STAND_INS[name](ids(numbered(tmp_path, 200, 50), index=index, uneven="mask"))
    sound = plain(list(sf.Loader(pipe, workers=0)))
    loader = sf.Loader(pipe.map(breaks_at(17), errors="replace").shuffle(3).shuffle(2), workers=0)
    in_order = plain(list(sf.Loader(pipe.map(breaks_at(17), errors="replace"), mode="thread")))
    replaced = [(item, valid) for (item, valid), before in zip(in_order, sound) if [item, valid] != before]
    assert len(in_order) == len(sound) and 1 <= len(replaced) <= 4
    assert not any(flat([valid for _, valid in replaced]))
    breaks_at(17)([item["tokens"] if isinstance(item, dict) else item for item, _ in in_order])
    steps = [(plain(batch), loader.state_dict()) for batch in loader]
    holding = next(i for i, ((_, valid), _) in enumerate(steps) if not any(flat(valid)))
    loader.load_state_dict(steps[max(0, holding - 1)][1])
    assert plain(list(loader)) == [batch for batch, _ in steps[max(1, holding) :]]


def test_a_stand_in_is_padding_in_a_masked_row(tmp_path):
    pipe = ids(numbered(tmp_path, 20, first=1), uneven="mask").map(breaks_at(7), errors="replace").pack(5)
    rows = list(sf.Loader(pipe, workers=0))
    assert all(valid for _, valid in rows)
    tokens = flat([row["tokens"][row["segment_ids"] > 0] for row, _ in rows])
    assert sorted(tokens) == [n for n in range(1, 21) if n != 7]


@pytest.mark.parametrize(("count", "steps"), [(8, 50), (3000, 200)])
def test_an_endless_stream_does_not_add_up_its_bad_samples_for_ever(count, steps):
    pipe = sf.from_dataset(range(count), max_errors=3).map(lambda i: 1 // (i % 200), errors="skip")
    loader = sf.Loader(pipe.batch(1), workers=0, steps_per_epoch=steps)
    assert [len(list(loader)) for _ in range(8)] == [steps] * 8 and loader.stats()["bad_samples"] > 3


@pytest.mark.parametrize("after_the_mix", [False, True])
def test_each_source_of_a_mix_has_its_own_error_budget(after_the_mix):
    def run(strict_data, lax_data, weight):
        def guarded(pipe):
            return pipe.map(lambda i: 1 // i, errors="skip")

        sources = {"a": sf.from_dataset(strict_data, max_errors=0.05), "b": sf.from_dataset(lax_data, max_errors=0.9)}
        if not after_the_mix:
            sources = {name: guarded(pipe) for name, pipe in sources.items()}
        pipe = sf.mix(sources, {"a": weight, "b": 1})
        return list(sf.Loader((guarded(pipe) if after_the_mix else pipe).batch(100), workers=0, steps_per_epoch=80))

    assert len(run([1] * 100, [0, 1] * 50, weight=1)) == 80
    with pytest.raises(sf.ShardflowError, match=r'of the source "a" are bad, which is over max_errors=0.05'):
        run([0, 1, 1, 1, 1, 1, 1] * 100, [1] * 100, weight=0.1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_is_not_charged_with_what_is_prefetched_for_the_next(workers):
    pipe = sf.from_dataset(range(10**6), max_errors=30).map(lambda i: 1 // (i % 10), errors="replace").batch(10)
    with sf.Loader(pipe, workers=workers, mode="thread", steps_per_epoch=20, prefetch=64) as loader:
        assert [len(list(loader)) for _ in range(20)] == [20] * 20
    with pytest.raises(sf.ShardflowError, match="over max_errors=30"):
        list(sf.Loader(pipe, workers=workers, mode="thread", steps_per_epoch=40))
