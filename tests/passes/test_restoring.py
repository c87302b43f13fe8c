"""States of ranks that were not in step, at the same and at another world size."""

import json
from collections import Counter

import pytest

import shardflow as sf
from shardflow.graph import states as codec
from tests.support.data import flat, ids, numbered
from tests.support.ranks import run_ranks
from tests.support.resuming import advance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("restoring"), 41)


def save(make, steps, **options):
    """What ranks hand out in these numbers of steps, and their states."""
    seen = []
    states = []
    for rank, count in enumerate(steps):
        batches, state = advance(sf.Loader(make(rank, len(steps)), workers=0, **options), count)
        seen += flat(batches)
        states.append(state)
    return seen, states


def resume(make, states, world_size, **options):
    loaders = [sf.Loader(make(rank, world_size), workers=0, **options) for rank in range(world_size)]
    for loader in loaders:
        loader.load_state_dict(states)
    return loaders


@pytest.mark.parametrize("uneven", ["keep", "pad"])
@pytest.mark.parametrize("steps", [(8, 3), (3, 99)])
@pytest.mark.parametrize("world_size", [2, 3])
def test_a_plain_list_of_fixed_count_states_at_unequal_steps_is_refused(folder, uneven, steps, world_size):
    def make(rank, world_size):
        return ids(folder, rank=rank, world_size=world_size, uneven=uneven).batch(2)

    with pytest.raises(sf.ShardflowError, match=r"different steps.*gather_states"):
        resume(make, save(make, steps)[1], world_size)


def test_gathered_states_at_unequal_steps_go_on_exactly(folder):
    def job(rank):
        loader = sf.Loader(ids(folder, uneven="keep").batch(2), workers=0)
        before, _ = advance(loader, (8, 3)[rank])
        states = loader.gather_states()
        with pytest.raises(sf.ShardflowError, match="each on its own rank"):
            loader.load_state_dict(states[1 - rank])
        loader.load_state_dict(states)
        return flat([before, list(loader)])

    assert sorted(flat(run_ranks(job, 2))) == list(range(41))


def test_a_rank_with_a_shorter_share_may_have_finished(folder):
    def make(rank, world_size):
        return ids(folder, rank=rank, world_size=world_size, uneven="keep").batch(2)

    seen, states = save(make, (10, 10))
    assert sorted(seen + flat([list(loader) for loader in resume(make, states, 3)])) == list(range(41))


def test_whether_a_rank_had_finished_in_step_does_not_depend_on_the_new_batch_size():
    def in_batches_of(size):
        def make(rank, world_size):
            return sf.from_dataset(range(14), rank=rank, world_size=world_size, uneven="keep").batch(size, True)

        return make

    seen, states = save(in_batches_of(2), (1, 1, 1, 1))
    assert sorted(seen + flat([list(loader) for loader in resume(in_batches_of(1), states, 3)])) == list(range(14))
    with pytest.raises(sf.ShardflowError, match="different steps"):
        resume(in_batches_of(3), save(in_batches_of(1), (5, 7))[1], 1)


def _dropping_last(size, count):
    def make(rank, world_size):
        return sf.from_dataset(range(count), rank=rank, world_size=world_size, uneven="keep").batch(size, True)

    return make


def _without_batch_sizes(states):
    """As the first release saved them."""
    contents = [json.loads(state["shardflow"]) for state in states]
    return [{"shardflow": json.dumps({k: v for k, v in each.items() if k != "batch_sizes"})} for each in contents]


@pytest.mark.parametrize("age", [list, _without_batch_sizes])
def test_ranks_that_ran_ahead_to_the_end_are_not_taken_for_those_with_short_shares(age):
    _, states = save(_dropping_last(3, 23), (1, 0, 0, 0, 1))
    with pytest.raises(sf.ShardflowError, match="different steps"):
        resume(_dropping_last(2, 23), age(states), 1)
    seen, states = save(_dropping_last(2, 14), (1, 1, 1, 1))
    assert sorted(seen + flat([list(each) for each in resume(_dropping_last(1, 14), age(states), 3)])) == [*range(14)]


def test_a_short_share_may_end_early_after_the_batch_size_has_changed():
    seen, states = save(_dropping_last(1, 18), (1, 1, 1, 1))
    loaders = resume(_dropping_last(2, 18), states, 4)
    batches, states = zip(*(advance(loader, 1) for loader in loaders))
    seen += flat(batches)
    assert sorted(seen + flat([list(each) for each in resume(_dropping_last(1, 18), states, 3)])) == [*range(18)]


def test_a_rank_that_has_not_begun_is_not_in_step_with_one_that_has_finished():
    def make(rank, world_size):
        return sf.from_dataset(range(21), rank=rank, world_size=world_size, uneven="keep").batch(2, True)

    with pytest.raises(sf.ShardflowError, match="different steps"):
        resume(make, save(make, (0, 5))[1], 2)


def test_a_take_of_batches_does_not_hide_that_ranks_were_in_step():
    def make(rank, world_size):
        return sf.from_dataset(range(23), rank=rank, world_size=world_size, uneven="keep").batch(4, True).take(5)

    seen, states = save(make, (2, 2))
    rest = flat(list(resume(make, states, 1)[0]))
    assert len(rest) == 4 and set(rest).isdisjoint(seen)


def test_ranks_in_step_resume_in_one_epoch_although_one_had_finished(folder):
    def job(rank):
        loader = sf.Loader(ids(folder, uneven="keep").batch(10), workers=0)
        advance(loader, 2)
        loader.load_state_dict(loader.gather_states())
        return loader.epoch, len(list(loader))

    assert run_ranks(job, 2) == [(0, 1), (0, 0)]


@pytest.mark.parametrize("steps", [(99, 3), (3, 99)])
def test_a_state_is_loaded_again_when_the_rank_turns_out_to_be_another(folder, steps, monkeypatch):
    def make(rank, world_size):
        return ids(folder, rank=rank, world_size=world_size, uneven="keep").filter(bool).batch(2)

    states = save(make, steps)[1]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader = sf.Loader(make(None, None), workers=0)
    loader.load_state_dict(states)
    monkeypatch.setenv("RANK", "1")
    assert flat(list(loader)) == flat(list(resume(make, states, 2)[1]))


def test_a_take_goes_on_from_its_count_in_the_furthest_round():
    def make(rank, world_size):
        return sf.from_dataset(range(100), rank=rank, world_size=world_size, uneven="keep").take(10).repeat(2)

    states = save(make, (9, 11))[1]
    assert [len(list(loader)) for loader in resume(make, states, 3)] == [9, 9, 9]


REPEATS = {
    "after a take that cuts nothing": (lambda pipe: pipe.take(10**6).repeat(2), 2),
    "twice twice": (lambda pipe: pipe.repeat(2).repeat(2), 4),
    "three times": (lambda pipe: pipe.repeat(3), 3),
    "with a buffer between": (lambda pipe: pipe.repeat(2).flat_map(lambda s: [s]).shuffle(3).repeat(3), 6),
}


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.parametrize("steps", [(15, 15), (1, 24), (0, 9), (2, 999), (999, 17)])
@pytest.mark.parametrize("world_size", [1, 3])
def test_rounds_are_neither_lost_nor_repeated(folder, name, steps, world_size):
    repeat, rounds = REPEATS[name]

    def make(rank, world_size):
        pipe = sf.shards(folder, rank=rank, world_size=world_size, uneven="keep").decode().to_tuple("cls")
        return repeat(pipe.filter(lambda sample: sample[0] >= 8)).batch(2)

    seen, states = save(make, steps)
    seen += flat([list(loader) for loader in resume(make, states, world_size)])
    assert Counter(seen) == dict.fromkeys(range(8, 41), rounds)


def test_a_state_from_an_epochs_last_step_stays_so_at_another_world_size(folder):
    def make(rank, world_size):
        return sf.mix({"a": ids(folder, rank=rank, world_size=world_size)}).batch(2)

    seen, states = save(make, (4, 4), steps_per_epoch=4)
    (loader,) = resume(make, states, 1, steps_per_epoch=4)
    loader.set_epoch(0)
    assert list(loader) == []
    loader.set_epoch(1)
    assert len(set(seen + flat(list(loader)))) == 24


def test_the_next_epoch_after_a_state_from_mid_pass_goes_on_with_the_stream(folder):
    def make(rank, world_size):
        return ids(folder).filter(bool).batch(2)

    seen, states = save(make, (3,), steps_per_epoch=10)
    (loader,) = resume(make, states, 1, steps_per_epoch=10)
    loader.set_epoch(1)
    assert len(set(seen + flat(list(loader)))) == 26


@pytest.mark.parametrize("steps", range(1, 9))
def test_ranks_have_equal_steps_after_a_take_of_a_mix_is_dealt_anew(folder, steps):
    def make(rank, world_size):
        return sf.mix({"a": ids(folder, rank=rank, world_size=world_size)}).take(300).map(list).batch(1)

    for world_size in (3, 5):
        assert len({len(list(loader)) for loader in resume(make, save(make, (steps, steps))[1], world_size)}) == 1


def edited(state, change):
    ((key, text),) = state.items()
    content = json.loads(text)
    nodes, lap = codec.decode(content["nodes"])
    change(nodes)
    return {key: json.dumps(content | {"nodes": codec.encode([nodes, lap])})}


def test_an_endless_history_is_refused(folder):
    loader = sf.Loader(ids(folder).batch(2), workers=0)
    state = edited(advance(loader, 2)[1], lambda nodes: nodes[0].update(history=[[10**6, 0]] * 10**5))
    with pytest.raises(sf.ShardflowError, match="too long to replay"):
        loader.load_state_dict(state)


JUNK = [None, "x", -1, 1.5, 2**200 - 1, [], ["b", []], ["c", 1], ["m", "nope", 0], ["r", [[0, 0, 99]]], {"a": 1}]


@pytest.mark.parametrize("index", [True, False])
def test_an_edited_address_is_refused_when_it_is_loaded(folder, index):
    rows = sf.mix({"a": ids(folder, index=index)}).flat_map(lambda s: [[s[0]] * 3]).pack(4).shuffle(2)
    loader = sf.Loader(rows.batch(2).shuffle(2), workers=0)
    _, state = advance(loader, 3)
    for place in range(1, 7):
        for junk in JUNK:
            for entry in (junk, [junk, 0]):
                with pytest.raises(sf.ShardflowError, match="not a sound"):
                    loader.load_state_dict(edited(state, lambda nodes, p=place, e=entry: nodes[p].update(held=[e])))
