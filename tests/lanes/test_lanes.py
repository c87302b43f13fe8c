"""With lanes, a run is the same at any world size."""

import itertools
import json
import pickle
from collections import Counter

import pytest

import shardflow as sf
from shardflow.errors import StateError
from tests.support.chains import CHAINS, documents, fragile, tokens
from tests.support.data import damage, flat, ids, numbered, numbered_tars, plain
from tests.support.lanes import global_batches, run_elastic, run_job
from tests.support.ranks import run_ranks
from tests.support.resuming import check_every_step

COUNT = 203


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("lanes"), COUNT, 17, txt=lambda i: f"text {i} ")


def source(folder, **options):
    return sf.shards(folder, block_size=9000, **options).shuffle().decode(only="cls")


def noisy(pipe):
    return pipe.map(lambda sample, rng: (sample["cls"], int(rng.integers(10**6))), rng=True)


def numbers(batches):
    return sorted(item[0] for batch in batches for item in batch)


FIXED = {
    "map": noisy,
    "replace": lambda p: noisy(p.map(fragile, errors="replace")),
    "repeat": lambda p: noisy(p).repeat(2),
    "take": lambda p: noisy(p).take(11),
    "inner batch": lambda p: noisy(p).batch(2, collate=list),
}
RUNNING = {
    "filter": lambda p: noisy(p.filter(lambda s: s["cls"] % 3)),
    "skip": lambda p: noisy(p.map(fragile, errors="skip")),
    "buffer": lambda p: noisy(p.flat_map(documents).shuffle(5)),
    "pack": lambda p: p.map(tokens).pack(6),
    "fit": lambda p: p.map(tokens).pack(9, overflow="fit", buffer=3),
    "bucket": lambda p: noisy(p).bucket(key=lambda s: s[0] % 3, size=2, collate=list),
}


def maker(folder, stages, uneven="pad"):
    return lambda **layout: stages(source(folder, uneven=uneven, max_errors=1.0, **layout))


@pytest.mark.parametrize("uneven", ["pad", "drop", "mask", "keep"])
@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_count_gives_the_same_epoch_at_any_size(folder, name, uneven):
    if (name, uneven) == ("inner batch", "mask"):
        uneven = "pad"  # short inner batches make a flat mask
    make = maker(folder, FIXED[name], uneven)
    expected = run_elastic(make, 24, [(1, 1, None)], lanes=8)
    for world_size, accumulation in [(1, 3), (2, 1), (3, 1), (3, 4), (6, 1), (8, 3)]:
        ranks, _ = run_job(make, world_size, 24 // world_size // accumulation, lanes=8)
        assert global_batches(ranks, accumulation) == expected, (world_size, accumulation)
        assert uneven == "keep" or len(set(map(len, ranks))) == 1
    assert run_elastic(make, 24, [(4, 2, 1), (3, 1, 1), (12, 1, 1), (2, 1, None)], lanes=8) == expected


@pytest.mark.parametrize(("uneven", "count"), [("pad", 208), ("drop", 200), ("keep", 203)])
def test_uneven_evens_out_the_lanes(folder, uneven, count):
    found = numbers(run_elastic(maker(folder, noisy, uneven), 24, [(3, 1, None)], lanes=8))
    assert len(found) == count and len(set(found)) == min(count, COUNT)
    assert len(sf.Loader(ids(folder, uneven=uneven, rank=0, world_size=3).batch(8), lanes=8)) == 9


@pytest.mark.parametrize("name", RUNNING)
def test_an_endless_run_is_the_same_at_any_size(folder, name):
    make = maker(folder, lambda pipe: RUNNING[name](pipe).repeat())
    expected = run_elastic(make, 12, [(1, 1, 30)], lanes=4)
    assert run_elastic(make, 12, [(3, 1, 30)], lanes=4) == expected
    assert run_elastic(make, 12, [(4, 1, 7), (3, 2, 6), (6, 1, 5), (6, 2, 5), (1, 1, 7)], lanes=4) == expected


@pytest.mark.parametrize(
    ("name", "uneven"), [("filter", "pad"), ("buffer", "mask"), ("pack", "drop"), ("fit", "mask"), ("skip", "keep")]
)
def test_real_ranks_agree_on_the_same_end(folder, name, uneven):
    make = maker(folder, RUNNING[name], uneven)
    expected = run_elastic(make, 12, [(1, 1, None)], lanes=4)
    assert run_elastic(make, 12, [(2, 1, 3), (3, 1, None)], lanes=4, real=True, workers=1, mode="thread") == expected


@pytest.mark.parametrize("uneven", ["mask", "keep"])
def test_each_item_comes_once_however_the_lanes_run_dry(folder, uneven):
    wanted = [i for i in range(COUNT) if i % 7 == 0 and i < 60]
    make = maker(folder, lambda p: noisy(p.filter(lambda s: s["cls"] in wanted)), uneven)
    items = [item for batch in run_elastic(make, 16, [(1, 1, None)], lanes=16) for item in batch]
    items = [item for item, valid in items if valid] if uneven == "mask" else items
    assert numbers([items]) == wanted


@pytest.mark.parametrize("stages", [noisy, RUNNING["filter"]], ids=["fixed", "filtered"])
def test_a_state_from_the_middle_of_a_global_batch_loses_nothing_and_says_so(folder, stages, caplog):
    make = maker(folder, stages, "keep")
    expected = numbers(run_elastic(make, 8, [(1, 1, None)], lanes=8))
    found = []
    states = None
    for world_size, size, steps in [(3, 2, 5), (5, 1, 3), (2, 3, 1), (3, 5, None)]:
        ranks, states = run_job(make, world_size, size, steps, states, lanes=8)
        found += itertools.chain(*ranks)
    assert numbers(found) == expected
    assert "middle of a global batch" in caplog.text and "over a multiple of 4 steps" in caplog.text


def test_ranks_at_their_own_pace_go_on_at_another_size(folder):
    make = maker(folder, RUNNING["filter"], "keep")
    jobs = [run_job(make, 2, 4, steps, lanes=4) for steps in (3, None)]
    found = jobs[0][0][0] + jobs[1][0][1]
    ranks, _ = run_job(make, 3, 4, None, [jobs[0][1][0], jobs[1][1][1]], lanes=4)
    assert numbers([*found, *itertools.chain(*ranks)]) == [i for i in range(COUNT) if i % 3]


@pytest.mark.parametrize("uneven", ["mask", "drop"])
def test_more_ranks_than_the_last_batch_has_items_still_take_equal_steps_and_say_so(folder, uneven, caplog):
    make = maker(folder, noisy, uneven)
    lanes = 4 if uneven == "mask" else 1
    expected = run_elastic(make, 8, [(1, 1, None)], lanes=lanes)
    assert not caplog.text
    ranks, _ = run_job(make, 8, 1, lanes=lanes)
    assert len(set(map(len, ranks))) == 1 and "too few items for 8 ranks" in caplog.text
    found = global_batches(ranks)
    assert found[:25] == expected[:25]
    if uneven == "mask":
        assert [item for item in found[25] if item[1]] == [item for item in expected[25] if item[1]]
    assert run_elastic(make, 8, [(8, 1, None)], lanes=lanes, drop_last=True) == expected[:25]


def test_a_cut_end_is_said_also_where_the_job_resumes_just_before_it(caplog):
    def make(**layout):
        return sf.from_dataset(range(40), uneven="drop", **layout)

    assert len(run_elastic(make, 12, [(2, 1, 3), (6, 1, None)], lanes=4)) == 3
    assert "more of them are left out" in caplog.text


def test_a_step_that_is_left_out_is_said(caplog):
    pipe = sf.from_dataset(range(8), uneven="keep").filter(lambda number: number > 2)
    assert list(sf.Loader(pipe, lanes=2, workers=0)) == [3, 4, 5, 6, 7] and "is left out" in caplog.text


def test_one_rank_may_peek_at_an_epochs_only_batch():
    def run(rank):
        pipe = sf.from_dataset(range(8), uneven="drop").filter(lambda number: number >= 0).batch(4)
        loader = sf.Loader(pipe, lanes=4, workers=0)
        return rank or len(next(iter(loader))), len(list(loader))

    assert run_ranks(run, 2) == [(4, 1), (1, 1)]


def test_a_rank_does_not_hold_its_neighbours_items():
    def run(rank):
        pipe = sf.from_dataset(range(999), rank=0, world_size=32).filter(bool).map(lambda _: bytes(1 << 20)).batch(2)
        with sf.Loader(pipe, lanes=1, workers=0, memory="8MiB") as loader:
            next(iter(loader))
            return loader.stats()["peak_memory_bytes"]

    assert run_ranks(run, 1)[0] < 16 << 20


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_lanes_of_large_items_keep_the_budget_or_say_so(uneven, caplog):
    pipe = sf.from_dataset(range(200), uneven=uneven).filter(bool).map(lambda _: bytes(1 << 20)).batch(2)
    with sf.Loader(pipe, lanes=32, workers=0, memory="8MiB") as loader:
        assert len(list(itertools.islice(loader, 40))) == 40
        kept = loader.stats()["peak_memory_bytes"] < 12 << 20
    assert kept == (uneven == "pad") == ("the next items of lanes=32" not in caplog.text)


def test_a_lane_that_stays_empty_is_named(folder):
    pipe = source(folder).filter(lambda sample: sample["cls"] < 17).batch(4)
    with pytest.raises(sf.ShardflowError, match="same_shards keeps"):
        list(sf.Loader(pipe, lanes=4, same_shards=True, steps_per_epoch=2, workers=0))


@pytest.mark.parametrize("name", CHAINS)
def test_every_chain_resumes_at_every_step(tmp_path, name):
    pipe = CHAINS[name](sf.shards(numbered(tmp_path, 19, 5), max_errors=1.0, uneven="mask").shuffle().decode())
    check_every_step(pipe, epochs=1, lanes=3)


def test_the_order_does_not_depend_on_memory_workers_or_the_cache(folder, tmp_path):
    def run(cache=None, **options):
        pipe = source(folder, cache_dir=cache).to_tuple("cls", "txt").batch(8)
        with sf.Loader(pipe, lanes=4, **options) as loader:
            return [plain(list(loader)) for _ in range(2)]

    first, second = expected = run(workers=0)
    assert first != second
    assert run(workers=2, memory="64KiB") == run(tmp_path, workers=1, memory="300KiB") == expected


def test_memory_decides_the_size_of_a_read_and_not_the_bytes_read(tmp_path):
    folder = numbered(tmp_path, 640, 160, bin=lambda i: bytes(20_000))
    stored = sum(path.stat().st_size for path in folder.glob("*.tar"))
    requests = []
    for memory in ("1GiB", "2MiB"):
        with sf.Loader(sf.shards(folder).shuffle().batch(8), lanes=2, memory=memory, workers=0) as loader:
            assert sum(len(batch["bin"]) for batch in loader) == 640
            stats = loader.stats()
        assert stats["bytes_read"] < 1.02 * stored
        requests.append(stats["requests"])
    assert requests[1] > 2 * requests[0] and stats["peak_memory_bytes"] < 3 << 20


@pytest.mark.parametrize("stages", [lambda p: p, lambda p: p.filter(lambda s: s["cls"] % 5)], ids=["fixed", "filtered"])
def test_same_shards_keeps_a_rank_on_its_share(folder, stages):
    def epochs(**options):
        pipe = stages(source(folder, rank=1, world_size=2, uneven="keep")).to_tuple("cls")
        loader = sf.Loader(pipe, lanes=4, workers=0, **options)
        return [flat(list(loader)) for _ in range(6)]

    same = epochs(same_shards=True)
    assert len(set(flat(same))) <= len(same[0]) + 3 and len(set(map(tuple, same))) == 6
    assert len({number // 17 for number in flat(same)}) <= 8
    assert len(set(flat(epochs()))) > 1.7 * len(same[0])


def test_steps_per_epoch_and_take_count_on_with_other_accumulation(folder):
    for stages, options in [(lambda p, n: p, "steps_per_epoch"), (lambda p, n: p.take(n), None)]:

        def make(size, stages=stages, options=options):
            pipe = stages(noisy(source(folder)).batch(size, collate=list), 80 // size)
            return sf.Loader(pipe, lanes=4, workers=0, **({options: 80 // size} if options else {}))

        expected = numbers(make(8))
        first = make(8)
        batches = iter(first)
        found = list(itertools.islice(batches, 3))
        second = make(2)
        second.load_state_dict(first.state_dict())
        assert len(second) == 40 and numbers([*found, *second]) == expected and second.epoch == 1


def test_a_fixed_count_has_one_small_state_and_skips(folder):
    make = maker(folder, noisy)
    ranks, states = run_job(make, 3, 8, 4, lanes=8)
    assert states[0] == states[1] == states[2] and len(json.dumps(states[0])) < 1024
    loader = sf.Loader(make(rank=2, world_size=3).batch(8, collate=list), lanes=8)
    loader.skip(3)
    assert plain(next(iter(pickle.loads(pickle.dumps(loader))))) == ranks[2][3]


def test_a_bad_sample_is_counted_once_although_its_lane_goes_round_again(tmp_path):
    folder = numbered(tmp_path, 40, txt=lambda i: f"text {i} ")
    damage(folder, b"text 3 ")
    pipe = sf.shards(folder, errors="skip", max_errors=1).decode().filter(lambda s: s["cls"] < 5 or s["cls"] > 19)
    with sf.Loader(pipe.to_tuple("cls").batch(2), lanes=2, workers=0) as loader:
        assert Counter(flat(list(loader))) == dict.fromkeys([0, 1, 2, 4], 5) | dict.fromkeys(range(20, 40), 1)
        assert loader.stats()["bad_samples"] == 1 and loader.stats()["padded_batches"] == 8


def test_appended_shards_are_taken_in_alike_at_any_size(tmp_path):
    numbered(tmp_path, 48, 8)
    for stages in (noisy, RUNNING["filter"]):

        def make(folders, stages=stages):
            return lambda **layout: stages(sf.shards(folders, growing=True, **layout).shuffle().decode()).repeat()

        _, states = run_job(make([tmp_path]), 2, 6, 1, lanes=4)
        grown = make([tmp_path, numbered(tmp_path.parent / f"{tmp_path.name}-{id(stages)}", 24, 8, first=48)])
        one, three = (global_batches(run_job(grown, size, 12 // size, 40, states, lanes=4)[0]) for size in (1, 3))
        assert one == three and max(numbers(one[:1])) < 48 and max(numbers(one)) == 71


def test_what_cannot_be_the_same_is_refused_or_said(folder, tmp_path, caplog):
    with pytest.raises(ValueError, match="lanes need an index"):
        sf.Loader(sf.shards(numbered_tars(tmp_path, [3, 3]), index=False), lanes=2)
    with pytest.raises(ValueError, match="same_shards needs lanes"):
        sf.Loader(ids(folder), same_shards=True)
    with pytest.raises(ValueError, match="reads none"):
        sf.Loader(sf.from_dataset(range(9)), lanes=2, same_shards=True)
    with pytest.raises(ValueError, match="drop_last would drop other"):
        sf.Loader(ids(folder, uneven="keep").filter(bool).batch(4, drop_last=True), lanes=2)
    sf.Loader(ids(folder).batch(4).shuffle(3), lanes=2)
    assert "each lane makes whole batches" in caplog.text
    state = sf.Loader(ids(folder), lanes=4).state_dict()
    for options in ({}, {"lanes": 2}, {"lanes": 4, "same_shards": True}):
        with pytest.raises(StateError, match="another order"):
            sf.Loader(ids(folder), **options).load_state_dict(state)


def test_weights_change_only_where_no_rank_has_to_count_past_anothers_items(folder):
    def make(weight):
        def blend(**layout):
            sources = {name: ids(folder, **layout).map(lambda s, name=name: (name, s[0])) for name in "ab"}
            return sf.mix(sources, {"a": 1, "b": weight})

        return blend

    before, states = run_job(make(1), 3, 4, 5, lanes=4)
    after, _ = run_job(make(3), 3, 4, 5, states, lanes=4)
    found = [tuple(item) for batches in before + after for batch in batches for item in batch]
    assert len(set(found)) == len(found) == 120
    with pytest.raises(StateError, match="gather_states"):
        run_job(make(3), 3, 4, 5, states[0], lanes=4)
