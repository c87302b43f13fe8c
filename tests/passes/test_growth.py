"""States from before shards were appended: the epoch ends on the old shards, and the next takes in the new."""

import json
import pickle
import shutil
from collections import Counter

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from tests.support.data import flat, ids
from tests.support.resuming import advance, run_until
from tests.support.torch_workers import check_first_batch_fails
from tests.support.views import described, grow

OLD = list(range(23))
NEW = list(range(40))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One data set at three ages."""
    root = tmp_path_factory.mktemp("growth")
    old = described(root / "old", 23, size=10)
    grow(shutil.copytree(old, root / "new"), 23, 17, size=10)
    grow(shutil.copytree(root / "new", root / "newest"), 40, 5, size=10)
    return old, root / "new", root / "newest"


def loaded(pipe, state, **options):
    loader = sf.Loader(pipe, workers=0, **options)
    loader.load_state_dict(state)
    return loader


def growing(folder, **options):
    return ids(folder, growing=True, block_size=8000, window_size=20_000, **options)


def test_growth_is_refused_unless_it_is_asked_for(folders, tmp_path):
    old, new, _ = folders
    _, state = advance(sf.Loader(ids(old)), 5)
    with pytest.raises(sf.ShardflowError, match=r"has grown since, from 23 samples.*growing=True"):
        loaded(ids(new), state)
    for other in (described(tmp_path, 40), sorted(new.glob("*.tar"), reverse=True), f"{old}/shard-00000[01].tar"):
        with pytest.raises(sf.ShardflowError, match="other data"):
            loaded(ids(other, growing=True), state)


def test_the_epoch_ends_as_it_would_have_and_the_next_is_that_of_the_new_data(folders):
    old, new, _ = folders
    before = run_until(sf.Loader(growing(old).batch(4), workers=0), 2)
    after = run_until(sf.Loader(growing(new).batch(4), workers=0), 4)
    for done in range(6, 12):
        loader = loaded(growing(new).batch(4), before[done][2])
        assert len(loader) == (6 if done < 11 else 10)
        rest = run_until(loader, 4)
        assert [step[:2] for step in rest] == [step[:2] for step in before[done + 1 :] + after[20:]]
        assert len(loader) == 10
        again = run_until(loaded(ids(new, block_size=8000, window_size=20_000).batch(4), rest[0][2]), 4)
        assert [step[:2] for step in again] == [step[:2] for step in rest[1:]]


def test_it_may_grow_twice_and_change_its_world_size(folders):
    seen = []
    states = None
    for folder, world_size, steps in zip(folders, (2, 3, 2), (2, 2, 99)):
        loaders = [sf.Loader(growing(folder, rank=r, world_size=world_size, uneven="keep")) for r in range(world_size)]
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        taken, states = zip(*(advance(loader, steps) for loader in loaders))
        seen += flat(taken)
    assert sorted(seen) == OLD
    assert sorted(flat([list(loader) for loader in loaders])) == list(range(45))


def test_only_a_grown_state_has_the_new_version(folders):
    _, state = advance(sf.Loader(growing(folders[0])), 5)
    assert json.loads(state["shardflow"])["version"] == 1
    assert json.loads(loaded(growing(folders[1]), state).state_dict()["shardflow"])["version"] == 2


def test_a_loaded_loader_can_be_pickled_and_can_load_an_ordinary_state(folders):
    old, new, _ = folders
    taken, state = advance(sf.Loader(growing(old)), 5)
    loader = loaded(growing(new), state)
    assert sorted(flat([taken, list(pickle.loads(pickle.dumps(loader)))])) == OLD
    loader.load_state_dict(sf.Loader(growing(new)).state_dict())
    assert sorted(flat(list(loader))) == NEW


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda pipe: pipe.batch(3), {}),
        (lambda pipe: pipe.repeat(3).batch(4), {}),
        (lambda pipe: pipe.repeat(2).repeat(2).batch(5), {}),
        (lambda pipe: pipe.batch(4), {"steps_per_epoch": 7}),
    ],
)
def test_len_and_skip_agree_with_what_is_read(folders, build, options):
    old, new, _ = folders
    _, state = advance(sf.Loader(build(growing(old)), **options), 6)
    loader = loaded(build(growing(new)), state, **options)
    length = len(loader)
    steps = run_until(loader, 3)
    assert length == 6 + sum(epoch == 0 for epoch, *_ in steps)
    for count in range(len(steps)):
        loader = loaded(build(growing(new)), state, **options)
        loader.skip(count)
        assert (loader.epoch, advance(loader, 1)[0][0]) == steps[count][:2]
    if options:
        loader.set_epoch(2)
        loader.set_epoch(1)
        assert flat(list(loader)) == flat([batch for epoch, batch, _ in steps if epoch == 1])


def test_ranks_in_different_rounds_of_a_mix_change_over_together(folders):
    old, new, _ = folders

    def make(folder, rank):
        options = {"rank": rank, "world_size": 2}
        blend = sf.mix({"grows": growing(folder, **options), "other": sf.from_dataset([(-1,)] * 9, **options)})
        return sf.Loader(blend.flat_map(lambda item: [item]).shuffle(3), workers=0)

    taken, states = zip(*(advance(make(old, rank), steps) for rank, steps in enumerate((10, 60))))
    with pytest.raises(sf.ShardflowError, match="gather_states"):
        make(new, 0).load_state_dict(states[0])
    counts = Counter(flat(taken))
    rounds_of_old = None
    for rank in range(2):
        loader = make(new, rank)
        loader.load_state_dict(states)
        batches, state = advance(loader, 800)
        ((last_epoch, shards),) = json.loads(*state.values())["eras"]["grows/"]
        assert shards == 3 and rounds_of_old in (None, last_epoch + 1)
        rounds_of_old = last_epoch + 1
        counts.update(flat(batches))
    assert counts[39] > 5
    assert all(abs(counts[i] - counts[39] - (rounds_of_old if i < 23 else 0)) <= 3 for i in NEW)


def test_a_view_that_was_made_again_takes_the_state(folders, tmp_path):
    old, new, _ = folders
    options = {"where": "score < 7", "weight": "1 + (score = 0)::int"}
    sf.select(old, tmp_path / "view", **options)
    whole = flat(list(growing(old, view=tmp_path / "view")))
    _, state = advance(sf.Loader(growing(old, view=tmp_path / "view")), 5)
    sf.select(new, tmp_path / "view", **options)
    loader = loaded(growing(new, view=tmp_path / "view"), state)
    assert flat(list(loader)) == whole[5:]
    assert Counter(flat(list(loader))) == {i: 1 + (i % 10 == 0) for i in NEW if i % 10 < 7}
    sf.select(new, tmp_path / "other", where="score < 6")
    with pytest.raises(sf.ShardflowError, match="other data"):
        loaded(growing(new, view=tmp_path / "other"), state)


@pytest.mark.parametrize("workers", [0, 2])
def test_under_a_stateful_dataloader(folders, workers):
    old, new, _ = folders
    first = StatefulDataLoader(growing(old).batch(2), None, num_workers=workers)
    taken = next(batches := iter(first))
    second = StatefulDataLoader(growing(new).batch(2), None, num_workers=workers)
    second.load_state_dict(first.state_dict())
    del batches
    assert sorted(flat([taken, list(second)])) == OLD
    assert sorted(flat(list(second))) == NEW


def test_workers_that_repeat_cannot_agree_and_are_refused(folders):
    old, new, _ = folders
    first = StatefulDataLoader(growing(old).repeat().batch(2), None, num_workers=2)
    next(iter(first))
    second = StatefulDataLoader(growing(new).repeat().batch(2), None, num_workers=2)
    second.load_state_dict(first.state_dict())
    check_first_batch_fails(second, "no worker knows")
