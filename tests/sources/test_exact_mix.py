"""Exact mixes: their shares, schedules and caps, with a fixed count and without."""

import itertools
import json
from collections import Counter

import pytest
import torch

import shardflow as sf
from shardflow.errors import StateError
from tests.support.data import flat, numbered, numbered_tars
from tests.support.lanes import global_batches, run_elastic, run_job
from tests.support.resuming import check_every_step

SIZES = {"a": 150, "b": 61, "c": 7}
WEIGHTS = {"a": 0.6, "b": 0.3, "c": 0.1}


def blend(weights=WEIGHTS, then=lambda pipe: pipe, inner=lambda pipe: pipe, sizes=SIZES, uneven="pad", **options):
    """Items are (source, number)."""

    def make(**layout):
        sources = {
            name: inner(sf.from_dataset([(name, i) for i in range(size)], uneven=uneven, **layout).shuffle())
            for name, size in sizes.items()
        }
        return then(sf.mix(sources, weights, exact=True, **options))

    return make


def uncounted(pipe):
    return pipe.filter(bool)


both_kinds = pytest.mark.parametrize("then", [lambda pipe: pipe, uncounted], ids=["fixed", "filtered"])


def counted(batches):
    return Counter(tuple(item) for batch in batches for item in batch)


def shares(batches):
    return Counter(item[0] for batch in batches for item in batch)


def everything(sizes=SIZES, times=1):
    return {(name, i): times for name, size in sizes.items() for i in range(size)}


@both_kinds
@pytest.mark.parametrize("world_size", [1, 3, 16])
@pytest.mark.parametrize("weights", [WEIGHTS, {"a": 2**0.5, "b": 0.7371, "c": 0.013}], ids=["simple", "any"])
def test_each_source_stays_within_a_few_items_of_its_share(world_size, weights, then):
    ranks, _ = run_job(blend(weights, then), world_size, 1, 1200 // world_size)
    given = Counter()
    for batch in global_batches(ranks):
        given += shares([batch])
        assert all(abs(given[name] - given.total() * w / sum(weights.values())) < 4 for name, w in weights.items())


@both_kinds
def test_a_schedule_counts_over_all_ranks(then):
    schedule = {60: {"a": 0, "b": 1, "c": 0}, 120: {"a": 1, "b": 0, "c": 1}}
    make = blend({"a": 1, "b": 0, "c": 0}, then, schedule=schedule)
    batches = run_elastic(make, 12, [(3, 1, 20)])
    assert [shares(batches[low:high]) for low, high in ((0, 5), (5, 10), (10, 20))] == [
        {"a": 60},
        {"b": 60},
        {"a": 60, "c": 60},
    ]


@both_kinds
@pytest.mark.parametrize("sizes", [(1,), (4,), (3, 5, 2), (7, 1, 16, 3)])
def test_max_epochs_gives_each_sample_exactly_that_often_across_restarts(sizes, then):
    make = blend(then=then, uneven="keep", max_epochs=2)
    found = []
    states = None
    for number, world_size in enumerate(sizes, 1):
        ranks, states = run_job(make, world_size, 2, 3 if number < len(sizes) else None, states)
        found += itertools.chain(*ranks)
    assert counted(found) == everything(times=2)


@both_kinds
def test_max_epochs_by_name_and_in_parts(then):
    make = blend(then=then, uneven="keep", max_epochs={"a": 0.5, "b": 1, "c": 3})
    found = counted(run_elastic(make, 6, [(3, 1, 4), (2, 1, None)]))
    assert Counter((name, times) for (name, _), times in found.items()) == {("a", 1): 75, ("b", 1): 61, ("c", 3): 7}
    endless = run_elastic(blend(then=then, max_epochs={"c": 2}), 6, [(3, 1, 100)])
    assert shares(endless)["c"] == 14 and abs(shares(endless)["a"] - (600 - 14) * 2 / 3) < 6


@pytest.mark.parametrize(("uneven", "items"), [("pad", 220), ("mask", 220), ("drop", 216), ("keep", 218)])
def test_a_finite_mix_has_a_length_and_equal_steps(uneven, items):
    make = blend(uneven=uneven, max_epochs=1)
    ranks, _ = run_job(make, 4, 1)
    assert sum(map(len, ranks)) == items
    assert [len(make(rank=rank, world_size=4)) for rank in range(4)] == list(map(len, ranks))
    if uneven == "mask":
        assert counted([[item for item, valid in batch if valid] for batch in global_batches(ranks)]) == everything()


def test_one_small_state_serves_all_ranks_at_any_size():
    _, states = run_job(blend(), 4, 3, 10)
    assert states[0] == states[3] and len(json.dumps(states[0])) < 1024
    assert run_job(blend(), 3, 4, 5, states[0]) == run_job(blend(), 3, 4, 5, states)


def test_restarts_do_not_add_up_to_a_drift():
    weights = {"a": 2**0.5, "b": 0.7371, "c": 0.13}
    jobs = [(world_size, 1, 1) for world_size in (2, 3, 1, 2, 1) * 4]
    given = shares(run_elastic(blend(weights), 12, jobs))
    assert all(abs(given[name] - 240 * weight / sum(weights.values())) < 4 for name, weight in weights.items())


@both_kinds
def test_weights_change_and_sources_are_added_at_a_restart(then):
    sizes = {"a": 150, "b": 150}
    before, states = run_job(blend(None, then, sizes=sizes), 2, 5, 4)
    after, _ = run_job(blend({"a": 0, "b": 1, "c": 1}, then, sizes=sizes | {"c": 300}), 2, 5, 20, states)
    assert set(counted(itertools.chain(*before, *after)).values()) == {1}
    assert shares(global_batches(after)[-5:]) == pytest.approx({"b": 25, "c": 25}, abs=3)
    with pytest.raises(StateError, match='a source "b" that this mix lacks'):
        run_job(blend(None, then, sizes={"a": 150}), 2, 5, 1, states)


@pytest.mark.parametrize("inner", [lambda p: p.batch(4, collate=list), lambda p: p.take(5)], ids=["batch", "take"])
def test_sources_with_steps_keep_the_count_fixed(inner):
    make = blend(inner=inner, uneven="mask", max_epochs=1)
    ranks, _ = run_job(make, 3, 1)
    assert list(map(len, ranks)) == [len(make(rank=0, world_size=3))] * 3
    assert run_job(make, 3, 1, None, run_job(make, 3, 1, 2)[1])[0] == [batches[2:] for batches in ranks]


def test_a_sources_batch_size_is_pinned_where_its_items_are_counted():
    _, states = run_job(blend(inner=lambda p: p.batch(4, collate=list)), 1, 1, 3)
    with pytest.raises(StateError, match="other stages"):
        run_job(blend(inner=lambda p: p.batch(5, collate=list)), 1, 1, 3, states)


@both_kinds
@pytest.mark.parametrize("lanes", [None, 3])
def test_it_resumes_at_every_step(tmp_path, then, lanes):
    folders = {"a": numbered(tmp_path / "a", 23, 5), "b": numbered(tmp_path / "b", 5, 2, first=100)}
    sources = {name: sf.shards(folder).decode().to_tuple("cls") for name, folder in folders.items()}
    pipe = then(sf.mix(sources, {"a": 3, "b": 1}, schedule={12: {"a": 1, "b": 1}}, max_epochs={"a": 1, "b": 2.4}))
    batches = check_every_step(pipe.shuffle().batch(6), lanes=lanes)
    assert set(flat(batches)) == {*range(23), *range(100, 105)} and batches[:6] != batches[6:]


@both_kinds
def test_with_lanes_it_is_the_same_at_any_size(then):
    make = blend(then=then, schedule={100: {"a": 1, "b": 1, "c": 1}}, max_epochs={"c": 4})
    expected = run_elastic(make, 24, [(1, 1, 20)], lanes=8)
    assert run_elastic(make, 24, [(4, 1, 5), (3, 2, 6), (12, 1, 9)], lanes=8) == expected
    assert shares(expected)["c"] == 28


def test_skip_is_arithmetic_and_agrees_with_running():
    make = blend(schedule={50: {"a": 1, "b": 5, "c": 0}}, max_epochs={"b": 3})
    ranks, _ = run_job(make, 3, 2, 90)
    loader = sf.Loader(make(rank=1, world_size=3).batch(2, collate=list), workers=0)
    loader.skip(89)
    assert list(map(list, next(iter(loader)))) == ranks[1][89]
    loader.skip(10**12)
    assert {name for name, _ in next(iter(loader))} == {"a"}
    assert loader.stats()["mix/b/epochs"] == 3


def test_epochs_can_be_asked_beforehand():
    assert blend()().epochs_after(1000) == pytest.approx({"a": 4, "b": 300 / 61, "c": 100 / 7})
    capped = blend(max_epochs={"c": 2}, then=lambda pipe: pipe.batch(3))()
    assert capped.epochs_after(1014) == pytest.approx({"a": 2000 / 3 / 150, "b": 1000 / 3 / 61, "c": 2})
    assert blend(max_epochs=1.5)().epochs_after(1e9)["b"] == 91 / 61
    assert blend(inner=uncounted)().epochs_after(10) == dict.fromkeys(SIZES)
    with pytest.raises(TypeError, match=r"starts with sf\.mix"):
        sf.from_dataset([1]).epochs_after(1)


def test_sources_whose_count_depends_on_the_data_retire_when_they_run_out(tmp_path):
    def make(**layout):
        streamed = sf.shards(tmp_path, index=False, uneven="keep", **layout).decode().to_tuple("cls")
        odd = sf.from_dataset([(i,) for i in range(100, 140)], uneven="keep", **layout).filter(lambda s: s[0] % 2)
        return sf.mix({"streamed": streamed, "odd": odd.repeat()}, max_epochs={"streamed": 1, "odd": 2})

    numbered_tars(tmp_path, [5, 9, 3])
    found = Counter(flat(run_elastic(make, 4, [(2, 1, 3), (2, 1, None)])))
    assert found == dict.fromkeys(range(17), 1) | dict.fromkeys(range(101, 140, 2), 2)


def test_a_cap_that_cannot_change_is_named():
    _, states = run_job(blend(then=uncounted, max_epochs=2), 1, 200, 1)
    with pytest.raises(StateError, match=r"max_epochs=2\.0 for the source"):
        run_job(blend(then=uncounted, max_epochs=1), 1, 1, 1, states)


def test_a_source_that_drop_leaves_empty_is_named():
    with pytest.raises(sf.ShardflowError, match='the source "c" is empty'):
        run_job(blend(inner=lambda pipe: pipe.take(9), uneven="drop", max_epochs=1), 8, 1)


def test_batched_and_single_items_share_a_mask():
    single = sf.from_dataset(range(4), uneven="mask")
    pipe = sf.mix({"a": single.batch(2), "b": single}, exact=True).batch(2, collate=list)
    assert next(iter(pipe))[1].tolist() == [True] * 3


def test_a_dataloaders_workers_share_the_blend():
    pipe = blend(max_epochs=1)()
    assert counted([torch.utils.data.DataLoader(pipe, batch_size=None, num_workers=2)]) == everything()


def test_each_of_many_sources_is_drawn_from_all_over(tmp_path):
    folder = numbered(tmp_path, 3000, 30)
    sources = {f"s{i}": sf.shards(folder).shuffle().map(lambda s, i=i: (i, s["__url__"])) for i in range(40)}
    with sf.Loader(sf.mix(sources, exact=True).batch(4000, collate=list), workers=0, memory="32MiB") as loader:
        assert len({url for number, url in next(iter(loader)) if number == 7}) > 50
        assert loader.stats()["peak_memory_bytes"] < 32 << 20


def test_a_source_that_has_grown_ends_its_epoch_on_the_old_shards(tmp_path):
    def make(*folders):
        def build(**layout):
            own = sf.shards(list(folders), growing=True, uneven="keep", **layout).shuffle().decode().to_tuple("cls")
            other = sf.from_dataset([(-1,)], uneven="keep", **layout)
            return sf.mix({"own": own, "other": other}, max_epochs={"own": 2, "other": 40})

        return build

    old = numbered(tmp_path / "old", 30)
    before, states = run_job(make(old), 2, 4, 3)
    after, _ = run_job(make(old, numbered(tmp_path / "new", 10, first=30)), 3, 4, None, states)
    assert Counter(flat(before + after)) == {-1: 40} | dict.fromkeys(range(30), 2) | dict.fromkeys(range(30, 40), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": {0: WEIGHTS}}, "either as weights"),
        ({"schedule": {5: {"a": 1}}}, "the weights at 5 items"),
        ({"schedule": {-1: WEIGHTS}}, "number of items"),
        ({"max_epochs": 0}, "positive number"),
        ({"max_epochs": {"x": 1}}, "none of the sources"),
        ({"max_epochs": 1, "inner": lambda pipe: pipe.repeat().batch(2)}, "which is endless"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sf.Loader(blend(**options)())
