"""Real ranks that must agree on where a pass ends."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.data import flat, ids, jpeg, numbered, plain
from tests.support.ranks import run_ranks
from tests.support.resuming import advance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("ranks"), 96, jpg=jpeg)


def lopsided(folder, rank, uneven="pad", **options):
    """Rank 1 drops three samples in four."""
    pipe = sf.shards(folder, uneven=uneven, fields="cls").decode().to_tuple("cls")
    return sf.Loader(pipe.filter(lambda s: rank != 1 or s[0] % 4 == 0).batch(4), mode="thread", **options)


def in_lockstep(loader):
    """With a collective at each step, as in DDP, so that unequal steps would hang."""
    return [dist.all_reduce(torch.ones(1)) or plain(batch) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_filter_on_one_rank_causes_no_hang(folder, workers):
    def job(rank):
        results = {}
        for uneven in ("drop", "pad", "mask"):
            loader = lopsided(folder, rank, uneven, workers=workers)
            if rank == 0:
                next(iter(loader))
            results[uneven] = [in_lockstep(loader) for _ in range(4)], dict(loader.stats())
        return results, dist.distributed_c10d._get_default_store().num_keys()

    (zero, _), (one, keys) = run_ranks(job, 2)
    kept = list(range(48, 96, 4))
    for epoch in range(4):
        assert (flat(zero["drop"][0][epoch]), flat(one["drop"][0][epoch])) == (list(range(12)), kept)
        assert (flat(zero["pad"][0][epoch]), flat(one["pad"][0][epoch])) == (list(range(48)), kept * 4)
        assert flat([valid for _, valid in one["mask"][0][epoch]]) == [True] * 12 + [False] * 36
    assert (zero["drop"][1]["dropped_samples"], one["pad"][1]["padded_batches"]) == (4 * 36, 4 * 9)
    assert keys < 20


@pytest.mark.parametrize("uneven", ["drop", "mask"])
def test_agreed_passes_resume_at_every_step(folder, uneven):
    def job(rank):
        loader = lopsided(folder, rank, uneven)
        steps = [(plain(batch), loader.state_dict(), loader.gather_states()) for batch in loader]
        for done, (_, own, every) in enumerate(steps, 1):
            loader.load_state_dict(own if done % 2 else every)
            assert in_lockstep(loader) == [step[0] for step in steps[done:]]
        return len(steps)

    assert run_ranks(job, 2) == [3 if uneven == "drop" else 12] * 2


def test_gathered_states_load_on_three_ranks(folder):
    def make():
        return sf.Loader(ids(folder, uneven="mask", fields="cls").filter(lambda s: s[0] % 3).batch(5), mode="thread")

    def before(rank):
        loader = make()
        return advance(loader, 4)[0], loader.gather_states()

    (a, states), (b, _) = run_ranks(before, 2)

    def after(rank):
        loader = make()
        loader.load_state_dict(states)
        return in_lockstep(loader)

    batches = [*a, *b, *(batch for rest in run_ranks(after, 3) for batch in rest)]
    assert sorted(n for (numbers,), valid in batches for n, ok in zip(numbers, valid) if ok) == [
        n for n in range(96) if n % 3
    ]


def test_streamed_ranks_with_unequal_shards_keep_in_step(folder):
    passes = run_ranks(lambda rank: in_lockstep(sf.Loader(ids(folder, index=False, fields="cls").batch(4))), 3)
    assert len(set(map(len, passes))) == 1 and set(flat(passes)) == set(range(96))


@pytest.mark.parametrize("fate", ["dies", "never starts", "has no batch"])
def test_an_absent_rank_is_named(folder, fate):
    def job(rank):
        pipe = ids(folder, uneven="drop", fields="cls").filter(lambda s: rank != 2 or fate != "has no batch").batch(2)
        if rank == 2 and fate == "never starts":
            return None
        with pytest.raises(sf.ShardflowError) as caught:
            for step, _ in enumerate(sf.Loader(pipe, workers=0, rank_timeout=2)):
                if rank == 2 and step == 3:
                    os._exit(1)
        return str(caught.value)

    messages = run_ranks(job, 3)
    assert all("rank 2" in message for message in messages[:2])


def test_without_a_store_the_ways_out_are_named(folder):
    with pytest.raises(sf.ShardflowError, match=r'steps_per_epoch.*uneven="keep"'):
        iter(sf.Loader(ids(folder, rank=0, world_size=2).filter(bool)))


def test_peers_get_identical_batches_and_others_block_nobody(folder):
    def job(rank):
        if rank == 4:  # a later pipeline stage, which builds no loader
            return None
        pipe = sf.shards(folder, rank=rank // 2, world_size=2).shuffle().decode(jpg=sf.image.RandomResizedCrop(4))
        loader = sf.Loader(pipe.filter(lambda s: s["cls"] % 3).batch(4), mode="thread", workers=rank % 2)
        passes = [plain(list(loader)) for _ in range(4)]
        validation = sf.Loader(ids(folder, rank=0, world_size=1).filter(bool), mode="thread") if rank == 0 else ()
        return passes, len(list(validation))

    results = run_ranks(job, 5)
    assert results[0][0] == results[1][0] != results[2][0] == results[3][0] and results[0][1] == 96


def test_a_peer_may_lag_by_many_passes(folder):
    def job(rank):
        pipe = ids(folder, rank=rank // 2, world_size=2, fields="cls").filter(lambda s: s[0] % 5).batch(4)
        loader = sf.Loader(pipe, workers=0, rank_timeout=5)
        if rank == 1:
            dist.barrier()  # until the others are done
        try:
            return [(plain(list(loader)), len(loader.gather_states())) for _ in range(8)]
        finally:
            if rank != 1:
                dist.barrier()

    results = run_ranks(job, 4)
    assert results[0] == results[1] != results[2] == results[3]


def test_a_mixed_filtered_packed_stream_through_three_restarts(tmp_path):
    def lines(i):
        return [{"text": f"document {i} {j} " + "word " * (i * j % 40)} for j in range(30)]

    web = numbered(tmp_path / "web", 400, 50, jsonl=lines)
    code = numbered(tmp_path / "code", 3000, 500, txt=lambda i: f"def f{i}(): pass" * (i % 9))

    def make():
        sources = {
            "web": sf.shards(web).shuffle().decode().flat_map(lambda s: [d["text"] for d in s["jsonl"]]).shuffle(100),
            "code": sf.shards(code).shuffle().decode().map(lambda s: s["txt"]),
        }
        pipe = sf.mix(sources, {"web": 3, "code": 1}).filter(lambda text: len(text) > 20)
        return sf.Loader(pipe.map(lambda text: list(text.encode())).pack(256, eos=0).batch(8), mode="thread")

    def job(rank):
        unbroken, restarted, state, sizes = advance(make(), 200)[0], [], None, []
        for steps in (37, 1, 90, 72):
            loader = make()
            if state:
                loader.load_state_dict(state)
            taken, state = advance(loader, steps)
            restarted, sizes = restarted + taken, [*sizes, len(json.dumps(state))]
        assert restarted == unbroken
        return max(sizes), unbroken[0]

    (size, first), (_, other) = run_ranks(job, 2)
    assert size < 8000 and first != other


def test_bucketed_audio_keeps_equal_steps(tmp_path):
    folder = numbered(
        tmp_path, 60, flac=lambda i: (np.zeros((1, 400 + 40 * i), np.float32), 8000), json=lambda i: 400 + 40 * i
    )

    def job(rank):
        pipe = (
            sf.shards(folder, uneven="mask")
            .decode(only="json")
            .bucket(lambda s: s["json"], budget=8000, collate=sf.pad_collate())
        )
        return in_lockstep(sf.Loader(pipe.decode().map(lambda b: (b["cls"], b["flac"][0][1])), mode="thread"))

    short, long = run_ranks(job, 2)
    real = Counter(
        (n, size) for (numbers, sizes), valid in short + long for n, size, ok in zip(numbers, sizes, valid) if ok
    )
    assert len(short) == len(long) and real == Counter((i, 400 + 40 * i) for i in range(60))
