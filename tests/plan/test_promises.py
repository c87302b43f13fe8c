"""Promises 1 to 4 and 6, over random shards, ranks, batch sizes and workers."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.plan import hashing, split
from shardflow.plan.order import Order, Shuffling
from tests.support.data import flat, ids, numbered, numbered_tars, plain
from tests.support.mixing import classes_in_a_batch
from tests.support.resuming import advance, run_elastic

shard_sizes = st.lists(st.integers(0, 25), min_size=1, max_size=6).filter(sum)
windows = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 9000, "4MiB"]),
        "window_size": st.sampled_from([1, 40_000, None]),
        "seed": st.integers(0, 9),
    }
)


@given(
    shard_sizes,
    st.integers(1, 9),
    st.integers(1, 7),
    st.integers(0, 3),
    st.sampled_from(["pad", "drop", "keep", "mask"]),
    windows,
)
def test_each_sample_once_in_equal_steps(scratch, sizes, world_size, batch, workers, uneven, options):
    folder, total = numbered_tars(scratch(), sizes), sum(sizes)
    assume(total >= world_size or uneven in ("pad", "mask"))
    passes = []
    for rank in range(world_size):
        with sf.Loader(
            ids(folder, rank=rank, world_size=world_size, uneven=uneven, **options).batch(batch), workers=workers
        ) as loader:
            passes.append([list(loader), list(loader)])
            assert [len(each) for each in passes[-1]] == [len(loader)] * 2
    for epoch in zip(*passes):
        assert uneven == "keep" or len(set(map(len, epoch))) == 1
        batches = [batch for rank in epoch for batch in rank]
        seen = Counter(flat([numbers[valid] for (numbers,), valid in batches] if uneven == "mask" else batches))
        if uneven == "drop":
            assert len(seen) == seen.total() == total - total % world_size
        else:
            assert sorted(seen) == list(range(total))
            assert seen.total() == total + (-total % world_size if uneven == "pad" else 0)


@given(
    shard_sizes,
    st.integers(1, 3),
    st.integers(1, 7),
    windows,
    st.sampled_from(["auto", False]),
    st.sampled_from([20_000, "1GiB"]),
)
def test_batches_do_not_depend_on_workers_or_memory(scratch, sizes, workers, batch, options, index, memory):
    pipe = (
        ids(numbered_tars(scratch(), sizes), index=index, **options)
        .map(lambda s, rng: (*s, rng.random()), rng=True)
        .batch(batch)
    )
    with sf.Loader(pipe, workers=0) as inline, sf.Loader(pipe, workers=workers, mode="thread", memory=memory) as pooled:
        assert plain([list(inline), list(inline)]) == plain([list(pooled), list(pooled)])


@given(st.lists(st.integers(0, 25), min_size=1, max_size=6), st.integers(1, 4), windows)
def test_streams_hold_each_sample_once(scratch, sizes, world_size, options):
    folder = numbered_tars(scratch(), [size + world_size for size in sizes])
    pipes = [
        ids(folder, index=False, rank=rank, world_size=world_size, uneven="keep", **options)
        for rank in range(world_size)
    ]
    assert sorted(flat([list(pipe) for pipe in pipes])) == list(range(sum(sizes) + world_size * len(sizes)))


@pytest.mark.parametrize("per_shard", [200, 10])
def test_every_pass_is_a_new_shuffle_dealt_anew(tmp_path, per_shard):
    loader = sf.Loader(ids(numbered(tmp_path, 200, per_shard), rank=0, world_size=4).batch(10))
    passes = [flat(list(loader)) for _ in range(4)]
    assert len({frozenset(each) for each in passes}) == 4
    loader.set_epoch(1)
    assert flat(list(loader)) == passes[1]


schedules = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=4)


@given(shard_sizes, schedules, st.integers(1, 5), windows, st.integers(1, 3))
def test_elastic_resume_gives_exactly_the_rest(scratch, sizes, schedule, last, options, rounds):
    folder = numbered_tars(scratch(), sizes)

    def make(rank, world_size):  # the batch size changes too
        pipe = ids(folder, rank=rank, world_size=world_size, uneven="mask", **options)
        return (pipe.repeat(rounds) if rounds > 1 else pipe).batch(1 + world_size % 3)

    batches = run_elastic(make, schedule, last)
    assert sorted(n for (numbers,), valid in batches for n, ok in zip(numbers, valid) if ok) == sorted(
        [*range(sum(sizes))] * rounds
    )


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 5), st.integers(0, 12))
def test_any_ranks_state_serves_all(scratch, total, world_size, batch, steps):
    folder = numbered(scratch(), total)
    pipes = [ids(folder, rank=rank, world_size=world_size).repeat(2).batch(batch) for rank in range(world_size)]
    states = [advance(sf.Loader(pipe, workers=0), steps)[1] for pipe in pipes]
    assert states == states[:1] * world_size


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_a_masked_metric_is_the_same_on_any_number_of_ranks(tmp_path, world_size):
    folder, total, count = numbered(tmp_path, 37), 0, 0
    for rank in range(world_size):
        for (numbers,), valid in sf.Loader(ids(folder, rank=rank, world_size=world_size, uneven="mask").batch(4)):
            assert valid.dtype == torch.bool
            total, count = total + (numbers[valid] ** 2).sum(), count + valid.sum()
    assert (total, count) == (sum(i * i for i in range(37)), 37)


def test_an_empty_pass_is_an_error(tmp_path):
    folder = numbered(tmp_path, 3)
    for pipe in (
        ids(folder, rank=0, world_size=4, uneven="drop"),
        ids(folder).batch(4, drop_last=True),
        ids(folder).filter(lambda s: 0),
    ):
        for source in (pipe, sf.Loader(pipe, mode="thread")):
            with pytest.raises(sf.ShardflowError, match="empty"):
                list(source)


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 8)), max_size=4))
def test_a_history_leaves_what_its_ranks_did_not_consume(total, history):
    ranges = [(0, total)]
    for world_size, consumed in history:
        ranges = [
            r for rank in range(world_size) for r in split.section(split.share(ranges, rank, world_size), consumed)
        ]
    assert split.remaining([(0, total)], history) == ranges


@pytest.mark.parametrize("count", [1, 2, 1024, 1025, 70_000])
def test_permute_is_a_permutation(count):
    assert np.array_equal(np.sort(hashing.permute(7, count, np.arange(count))), np.arange(count))


def test_planning_takes_memory_by_shards_not_samples():
    counts = np.full(1_000_000, 10_000)
    sizes = counts * 100_000
    tracemalloc.start()
    window = Order(counts, sizes, Shuffling(deal=True, permute=True), 0, 3, 4096).window_at(10**10 - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert window.stop == 10**10
    assert peak < 200e6


@pytest.mark.parametrize(("block_bytes", "classes"), [(4 << 20, 55), (1, 200)])
def test_a_batch_of_class_sorted_data_holds_many_classes(block_bytes, classes):
    assert classes_in_a_batch(block_bytes) >= classes


@given(shard_sizes, st.integers(1, 9), st.booleans(), st.integers(0, 3), st.data())
def test_a_windows_runs_hold_the_samples_at_its_positions(sizes, block, permute, gap, data):
    counts = np.array(sizes)
    window = Order(counts, counts, Shuffling(block, deal=permute, permute=permute), 0, 0, 1).window_at(0)
    whole = list(range(window.start, window.stop))
    some = st.lists(st.sampled_from(whole), min_size=1, max_size=30).map(sorted)
    positions = np.array(data.draw(st.just(whole) | some))
    found = []
    for number, samples, slots in window.runs(positions, [gap] * len(window.shards)):
        assert set(np.diff(samples)) <= set(range(gap + 2))
        found += [(slot, number, sample) for slot, sample in zip(slots, samples)]
    assert sorted(found) == list(zip(range(len(positions)), *window.samples(positions)))


def test_shuffle_n_widens_the_window(tmp_path):
    source = sf.shards(numbered(tmp_path, 200, 200), block_size=4096, window_size=4096)

    def neighbours(pipe):
        numbers = flat(list(pipe.decode().to_tuple("cls")))
        return sum(a // 4 == b // 4 for a, b in itertools.pairwise(numbers))

    assert neighbours(source.shuffle()) > 60
    assert neighbours(source.shuffle(100)) < 20
