"""Reading through a view: the promises hold, only its samples are read, and it fits only its own data."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.plan import copies
from tests.support.data import damage, flat, flip_bit, ids, numbered, plain
from tests.support.resuming import advance, check_every_step, run_elastic
from tests.support.views import captions, described, grow, key, numbers_in, payload, read_all, stored_bytes

SMALL = {"block_size": 50_000, "window_size": 200_000}
WEIGHTS = {i: i % 10 % 4 for i in range(60) if i % 10 % 4 and i // 10 != 2}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return described(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def views(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    sf.select(source, root / "some", where="score in (1, 2, 7)")
    sf.select(source, root / "weighted", where="cls // 10 != 2", weight="score % 4")
    sf.select(source, root / "drawn", weight="0.25 + (score = 0)::int * 2.5")
    sf.attach(source, root / "side", captions(root / "t.csv", range(0, 60, 2)), missing="keep")
    return root


@pytest.mark.parametrize("view", ["some", "weighted", "drawn"])
def test_it_resumes_at_every_step(source, views, view):
    pipe = sf.shards(source, view=views / view, join=views / "side", fields=["cls", "txt"], **SMALL)
    check_every_step(pipe.shuffle().decode().to_tuple("cls", "txt").batch(7))


@pytest.mark.parametrize("world_sizes", [(1, 3, 2), (4, 1, 5), (3, 7, 3)])
def test_each_copy_comes_once_across_world_sizes(source, views, world_sizes):
    def make(rank, world_size):
        return ids(source, view=views / "weighted", rank=rank, world_size=world_size, uneven="mask", **SMALL).batch(2)

    *first, last = world_sizes
    batches = run_elastic(make, [(size, 2) for size in first], last)
    assert Counter(number for (numbers,), valid in batches for number, ok in zip(numbers, valid) if ok) == WEIGHTS


def test_ranks_take_equal_steps_and_can_skip(source, views):
    for rank in range(4):
        pipe = ids(source, view=views / "drawn", rank=rank, world_size=4).batch(3)
        loader = sf.Loader(pipe, workers=0)
        whole = flat(list(loader)), flat(list(loader))
        assert len(loader) == 3 and len(whole[0]) == 8
        loader = sf.Loader(pipe, workers=0)
        loader.skip(4)
        assert flat(list(loader)) == whole[1][3:]


def test_batches_do_not_depend_on_memory_workers_cache_or_place(source, views, minio, tmp_path):
    def run(source, root, reading, **options):
        pipe = sf.shards(source, view=f"{root}/drawn", join=f"{root}/side", **SMALL, **reading).shuffle()
        pipe = pipe.map(lambda sample, rng: sample | {"draw": rng.random()}, rng=True)
        with sf.Loader(pipe, mode="thread", **options) as loader:
            return plain([[list(sample.items())[2:] for sample in loader] for _ in range(2)])

    expected = run(source, views, {}, workers=0)
    assert expected[0] != expected[1]
    assert run(source, views, {}, workers=2, memory=100_000) == expected
    bucket = minio.bucket()
    for name in ("drawn", "side"):
        minio.fs.put(f"{views / name}/", f"{bucket}/{name}/", recursive=True)
    for reading in ({}, {"cache_dir": tmp_path}, {"cache_dir": tmp_path}):
        assert run(minio.upload(source), bucket, reading | {"storage_options": minio.options}) == expected


def test_a_sample_is_augmented_as_without_the_view_and_its_copies_differently(source, views):
    def draws(**options):
        pipe = (
            sf.shards(source, **options).shuffle().map(lambda sample, rng: (sample["__key__"], rng.random()), rng=True)
        )
        return set(pipe)

    weighted = draws(view=views / "weighted")
    assert len(weighted) == sum(WEIGHTS.values())
    assert {name for name, _ in weighted & draws()} == set(map(key, WEIGHTS))


def test_fractions_are_drawn_anew_with_the_right_chances(source, views):
    pipe = ids(source, view=views / "drawn", fields="cls")
    epochs = [Counter(flat(list(pipe))) for _ in range(60)]
    assert all(epoch.total() == len(pipe) == 30 for epoch in epochs)
    assert all(epoch[i] in ((2, 3) if i % 10 == 0 else (0, 1)) for epoch in epochs for i in range(60))
    totals = sum(epochs, Counter())
    assert all(150 <= totals[i] <= 178 if i % 10 == 0 else 4 <= totals[i] <= 28 for i in range(60))


@given(st.lists(st.integers(1, 5 * copies.UNIT), min_size=1, max_size=40), st.booleans(), st.integers(0, 2**64 - 1))
def test_a_draw_has_the_fixed_count_and_rounds_each_weight(weights, up, seed):
    weights = np.array(weights)
    count = -(-weights.sum() // copies.UNIT) if up else weights.sum() // copies.UNIT
    drawn = copies.draw(weights, int(count), seed)
    assert drawn.sum() == count
    assert ((drawn == weights // copies.UNIT) | (drawn == -(-weights // copies.UNIT))).all()
    samples, numbers = copies.lay_out(drawn)
    assert sorted(zip(samples.tolist(), numbers.tolist())) == [(i, n) for i, c in enumerate(drawn) for n in range(c)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_copies_are_spread_over_the_epoch_and_the_ranks(tmp_path, shuffled):
    folder = numbered(tmp_path / "data", 2000, 50)
    sf.select(folder, tmp_path / "view", weight="case when cls % 100 = 0 then 8 else 1 end")
    eighths = []
    for rank in range(8):
        pipe = sf.shards(folder, view=tmp_path / "view", rank=rank, world_size=8, block_size=4096, window_size=30_000)
        eighths.append(Counter(int(sample["__key__"]) for sample in (pipe.shuffle() if shuffled else pipe)))
    assert np.mean([sum(i in eighth for eighth in eighths) for i in range(0, 2000, 100)]) > 4


def test_only_the_chosen_samples_are_read(source, views):
    samples, stats = read_all(sf.shards(source, view=views / "some").shuffle())
    assert sorted(sample["bin"] for sample in samples) == sorted(payload(i) for i in range(60) if i % 10 in (1, 2, 7))
    assert stats["bytes_read"] < 0.32 * stored_bytes(source)


@pytest.mark.parametrize("view", ["some", "drawn"])
def test_the_cache_serves_later_epochs(source, views, minio, tmp_path, view):
    pipe = sf.shards(minio.upload(source), view=views / view, storage_options=minio.options, cache_dir=tmp_path)
    with sf.Loader(pipe.shuffle(), workers=0) as loader:
        list(loader)
        first = loader.stats()["cache_misses"]
        for _ in range(3):
            list(loader)
        assert loader.stats()["cache_misses"] == first > 0


def test_damage_matters_only_in_chosen_samples_and_stand_ins_are_chosen_too(tmp_path):
    folder = described(tmp_path / "data", 40)
    sf.select(folder, tmp_path / "view", where="cls % 2 = 1")
    damage(folder, b"<payload 12>")
    assert numbers_in(folder, view=tmp_path / "view") == list(range(1, 40, 2))
    shard = damage(folder, b"<payload 25>")
    with pytest.raises(sf.ShardflowError, match=rf'{shard.name}: sample "000025".*at byte [\d,]+: its checksum'):
        numbers_in(folder, view=tmp_path / "view")
    replaced = numbers_in(folder, view=tmp_path / "view", errors="replace")
    assert len(replaced) == 20
    assert set(replaced) == set(range(1, 40, 2)) - {25}


def test_a_replaced_shard_is_no_bad_sample(tmp_path):
    folder = described(tmp_path / "data", 20)
    sf.select(folder, tmp_path / "view", keys=["000013"])
    shutil.copy(described(tmp_path / "other", 20, first=20) / "shard-000001.tar", folder)
    with pytest.raises(sf.ShardflowError, match="replaced"):
        numbers_in(folder, view=tmp_path / "view", errors="skip")


def test_a_state_fits_only_its_own_view(source, views, tmp_path):
    _, state = advance(sf.Loader(ids(source, view=views / "some")), 3)
    sf.select(source, tmp_path / "other", where="score in (1, 2, 8)")
    for view in (None, tmp_path / "other"):
        with pytest.raises(sf.ShardflowError, match=r"other data.*the view"):
            sf.Loader(ids(source, view=view)).load_state_dict(state)
    sf.select(source, tmp_path / "same", where="score % 5 = 2 or score = 1")
    loader = sf.Loader(ids(shutil.copytree(source, tmp_path / "moved"), view=tmp_path / "same"))
    loader.load_state_dict(state)
    assert len(list(loader)) == 15


def test_a_view_fits_only_its_own_data(source, views, tmp_path):
    view = views / "some"
    for other in (described(tmp_path / "other", size=20_001), f"{source}/shard-00000{{0..3}}.tar"):
        with pytest.raises(sf.ShardflowError, match="view of other data"):
            sf.shards(other, view=view)
    backwards = sorted(source.glob("*.tar"), reverse=True)
    assert numbers_in(backwards, view=view)[:4] == [51, 52, 57, 41]
    copy = shutil.copytree(source, tmp_path / "copy")
    grow(copy, 60, 10)
    with pytest.raises(sf.ShardflowError, match=r"grew by 1 of its 7 shards; run `shardflow select`"):
        sf.shards(copy, view=view)
    for name in ("shard-000000.tar", "shard-000006.tar"):
        os.unlink(copy / name)
    assert numbers_in(copy, view=view, missing="skip") == numbers_in(source, view=view)[3:]


def test_mistaken_paths_say_what_is_wanted(source, views):
    with pytest.raises(sf.ShardflowError, match="no view here"):
        sf.shards(source, view=source)
    with pytest.raises(sf.ShardflowError, match="this is a view"):
        sf.shards(views / "some")


@pytest.mark.parametrize(
    ("column", "value"),
    [("hash", "../../x"), ("hash", 5), ("content", "pipe:ls"), ("items", 2), ("items", 2**40), ("samples", 11)]
    + [(column, value) for column in ("portions", "length", "bytes") for value in (-1, 0.5, "1", None, 2**70)],
)
def test_an_edited_view_is_refused(source, views, tmp_path, column, value):
    path = shutil.copytree(views / "some", tmp_path / "view") / "shardflow.view.json"
    content = json.loads(path.read_text())
    content["shards"][column][1] = value
    path.write_text(json.dumps(content))
    with pytest.raises(sf.ShardflowError, match="shardflow select"):
        numbers_in(source, view=path)


def test_a_view_holds_no_path_and_damage_to_it_is_an_error(source, views, tmp_path):
    view = shutil.copytree(views / "some", tmp_path / "view")
    assert not any(b"/" in path.read_bytes() for path in view.iterdir())
    (records,) = view.glob("*.sfv")
    flip_bit(records, -1)
    with pytest.raises(sf.ShardflowError, match="view is damaged"):
        numbers_in(source, view=view, errors="skip")
    records.unlink()
    with pytest.raises(sf.ShardflowError, match="whole folder"):
        numbers_in(source, view=view)


def test_samples_write_and_mix_go_through_views_and_joins(source, views, tmp_path):
    through = {"view": views / "weighted", "join": views / "side"}
    expected = plain(list(sf.shards(source, **through)))
    samples = sf.Samples(source, **through)
    assert plain(list(samples)) == expected
    assert list(samples.keys()) == [sample["__key__"] for sample in expected]
    assert samples["000002"]["txt"] == b"new 2"
    assert "000003" in samples and "000004" not in samples
    assert list(sf.Samples(source).keys()) == list(map(key, range(60)))

    sf.write(source, tmp_path / "copy", **through)
    assert [sample["txt"] for sample in sf.shards(tmp_path / "copy")] == [sample["txt"] for sample in expected]

    blend = sf.mix({"a": ids(source, view=views / "some"), "b": ids(source, **through)}).batch(5)
    assert set(flat(check_every_step(blend, steps_per_epoch=4))) <= {*WEIGHTS, *numbers_in(source, view=views / "some")}


def test_dataloader_workers_share_a_view(source, views):
    batches = DataLoader(ids(source, view=views / "weighted", join=views / "side").batch(4), None, num_workers=2)
    assert Counter(flat(list(batches))) == WEIGHTS
