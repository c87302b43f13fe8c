"""`locate` names a batch's samples, and `skip` moves on, for any pipeline."""

import itertools
import random

import pytest
import torch

import shardflow as sf
from tests.support.chains import CHAINS, documents, fragile, tokens
from tests.support.data import flat, ids, numbered, numbered_tars, plain
from tests.support.ranks import run_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("locating"), 53, 7, bin=lambda i: bytes(3000))


def numbers(located):
    return [int(sample.key) for sample in located]


def blend(folder, **layout):
    sources = {name: sf.shards(folder, seed=seed, **layout).shuffle() for seed, name in enumerate("ab")}
    return sf.mix({"inner": sf.mix(sources, max_epochs=1), "c": sf.shards(folder, **layout)}, max_epochs=1)


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("make", [lambda folder, **layout: sf.shards(folder, **layout).shuffle(), blend])
def test_any_step_is_known_without_reading_or_moving(folder, make, lanes):
    loader = sf.Loader(make(folder, rank=2, world_size=3).batch(4), lanes=lanes, workers=0)
    told = [[loader.locate(step, epoch) for step in range(len(loader))] for epoch in range(2)]
    assert loader.stats()["bytes_read"] == 0 and loader.epoch == 0
    for epoch in range(2):
        for step, batch in enumerate(loader):
            assert [sample[:2] for sample in told[epoch][step]] == list(zip(batch["__key__"], batch["__url__"]))
            assert loader.locate() == loader.locate(step) == told[epoch][step]
        assert loader.locate(0) == loader.locate(0, epoch + 1)
    assert {sample.source for batch in told[0] for sample in batch} in ({None}, {"inner/a", "inner/b", "c"})


def test_a_step_needs_only_the_indexes(tmp_path):
    sf.select(numbered(tmp_path / "all", 30), tmp_path / "view", where="cls % 2 = 0", weight="1.5")
    loader = sf.Loader(ids(tmp_path / "all", view=tmp_path / "view").batch(5), workers=0)
    batches = list(map(flat, loader))
    for path in (tmp_path / "all").glob("*.tar"):
        path.unlink()
    assert [numbers(loader.locate(step, 0)) for step in range(len(batches))] == batches


@pytest.mark.parametrize("kind", ["indexed", "streamed", "lanes"])
def test_the_last_batch_is_known_after_any_stage(tmp_path, kind):
    source = sf.shards(numbered_tars(tmp_path, [9, 14, 8]), index=kind != "streamed").shuffle().decode()
    options = {"workers": 0, "lanes": 2 if kind == "lanes" else None}

    def check(pipe, owners):
        with sf.Loader(pipe, **options) as loader:
            for batch in loader:
                assert numbers(loader.locate()) == owners(batch)

    def in_rows(batch):
        rows = [[token // 100 for token in row if token] for row in batch["tokens"].tolist()]
        return [number for row in rows for number, _ in itertools.groupby(row)]

    check(source.filter(lambda s: s["cls"] % 3).to_tuple("cls").batch(4), flat)
    check(source.flat_map(documents).shuffle(5).batch(4), lambda batch: [cls // 10 for cls in flat(batch["cls"])])
    check(source.map(tokens).pack(7).batch(2), in_rows)
    check(source.batch(5).to_tuple("cls").unbatch().batch(3), flat)
    check(source.to_tuple("cls").bucket(key=lambda s: s[0] % 3, size=4), flat)
    check(sf.mix({"a": source, "b": source}).to_tuple("cls").batch(4).take(9), flat)


def test_a_stand_in_whose_tokens_are_padding_is_not_listed():
    source = sf.from_dataset([{"cls": cls} for cls in range(1, 8)], uneven="mask", max_errors=1.0)
    loader = sf.Loader(source.map(fragile, errors="replace").map(tokens).pack(64), workers=0)
    next(iter(loader))
    assert numbers(loader.locate()) == [0, 1, 2, 3, 5, 6]
    rows = sf.Loader(source.map(fragile, errors="replace").map(lambda _: [1]).pack(1), workers=0)
    assert [numbers(rows.locate()) for _ in rows] == [[0], [1], [2], [3], [], [5], [6]]


def test_a_batch_that_the_user_has_reordered_is_listed_whole(folder):
    loader = sf.Loader(sf.shards(folder).batch(4, collate=list).map(lambda b: b[::-2]).unbatch().batch(2), workers=0)
    assert next(iter(loader))["__key__"] == ["000003", "000001"] and numbers(loader.locate()) == [0, 1, 2, 3]


def test_a_datasets_keys_are_found_without_disturbing_random_draws():
    class Noisy:
        def __len__(self):
            return 6

        def __getitem__(self, number):
            return {"__key__": f"k{number}", "noise": random.random() + torch.rand(())} if number else {}

    loader = sf.Loader(sf.from_dataset(Noisy()).batch(3, collate=list), workers=0)
    before = random.getstate(), torch.get_rng_state().tolist()
    assert loader.locate(0) == [("0", None, None), ("k1", None, None), ("k2", None, None)]
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("lanes", [None, 6])
def test_steps_before_a_change_of_world_size_are_refused_unless_lanes_keep_them(folder, lanes):
    def make(rank, world_size):
        return sf.Loader(ids(folder, rank=rank, world_size=world_size).batch(6 // world_size), lanes=lanes, workers=0)

    first = make(0, 2)
    first.skip(3)
    resumed = make(1, 3)
    resumed.load_state_dict(first.state_dict())
    assert numbers(resumed.locate(4)) == flat(list(resumed)[1]) == numbers(resumed.locate(4, 0))
    if lanes:
        assert resumed.locate(1, 0) == make(1, 3).locate(1)
    else:
        with pytest.raises(ValueError, match="before a restart with another world size"):
            resumed.locate(1, 0)


def test_steps_per_epoch_counts_on_after_a_break(folder):
    loader = sf.Loader(ids(folder).batch(4), steps_per_epoch=5, workers=0)
    first = list(map(flat, loader))
    assert numbers(loader.locate(2, 0)) == first[2]
    for step, _ in enumerate(loader):
        if step == 1:
            break
    assert loader.locate(1) == loader.locate() and numbers(loader.locate(2, 0)) == first[2]
    told = numbers(loader.locate(3, 2))
    assert flat(list(loader)[3]) == told
    assert numbers(loader.locate(2, 0)) == first[2]
    resumed = sf.Loader(ids(folder).batch(4), steps_per_epoch=5)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="before a `break`"):
        resumed.locate(0, 1)


def test_an_endless_streams_earlier_epochs_are_where_the_loops_left_them(folder):
    loader = sf.Loader(ids(folder).repeat().batch(4), workers=0)
    epochs = [list(map(flat, itertools.islice(loader, 3))) for _ in range(3)]
    assert [[numbers(loader.locate(step, epoch)) for step in range(3)] for epoch in range(3)] == epochs
    with pytest.raises(ValueError, match="has not been in epoch 7"):
        loader.locate(0, 7)


def test_what_cannot_be_located_is_named(folder):
    loader = sf.Loader(ids(folder).batch(10))
    with pytest.raises(sf.ShardflowError, match="not handed out a batch"):
        loader.locate()
    with pytest.raises(ValueError, match="has 6 steps, so there is no step 6"):
        loader.locate(6)
    with pytest.raises(ValueError, match="needs a step"):
        loader.locate(epoch=1)
    with pytest.raises(TypeError, match=r"loader\.skip"):
        sf.Loader(ids(folder).filter(bool)).locate(0)


@pytest.mark.parametrize("name", ["filter", "shuffle buffer", "pack", "bucket by key"])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}, {"lanes": 2}], ids=str)
def test_skip_runs_on_where_the_count_depends_on_the_data(folder, name, options):
    def batches_after(skips):
        pipe = CHAINS[name](sf.shards(folder, fields="cls").shuffle().decode())
        with sf.Loader(pipe, workers=0, **options) as loader:
            for count in skips:
                loader.skip(count)
            return [(loader.epoch, plain(batch)) for _ in range(loader.epoch, 9) for batch in loader]

    unbroken = batches_after([])
    for skips in ([1], [2, 0, 1], [21]):
        assert batches_after(skips) == unbroken[sum(skips) :]


def test_a_skip_to_an_epochs_end_leaves_no_empty_pass(folder):
    loader = sf.Loader(ids(folder).filter(lambda s: s[0] < 12).batch(4), workers=0)
    loader.skip(3)
    assert loader.epoch == 1 and len(list(loader)) == 3


def test_ranks_that_agree_on_the_end_skip_together(folder):
    def run(rank):
        def batches_after(count):
            with sf.Loader(ids(folder).filter(lambda s: s[0] % 3 and s[0] < 40).batch(2), workers=0) as loader:
                loader.skip(count)
                return [flat(batch) for _ in range(loader.epoch, 3) for batch in loader]

        return batches_after(0)[11:] == batches_after(11)

    assert run_ranks(run, 2) == [True, True]
