"""Ranks find each other's keys through peeks, other loaders, restarts and new process groups."""

import contextlib
import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.data import flat
from tests.support.ranks import run_ranks
from tests.support.resuming import advance


def loader_of(pipe):
    return sf.Loader(pipe.batch(2), workers=0, rank_timeout=20)


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_validation_inside_the_epoch_from_the_same_split(uneven):
    def job(rank):
        train, validation = map(loader_of, sf.from_dataset(range(120), uneven=uneven).shuffle().split(0.8, 0.2))
        lengths = []
        for _ in range(2):
            for step, _ in enumerate(train):
                dist.all_reduce(torch.zeros(1))
                if step % 4 == 0:
                    lengths.append(len(list(validation)))
            lengths.append(step)
        return lengths

    zero, one = run_ranks(job, 2)
    assert zero == one


def test_two_alike_loaders_that_resume_side_by_side():
    def job(rank):
        pipe = sf.from_dataset(range(80), uneven="drop")
        loaders = [loader_of(pipe.filter(lambda i, step=step: rank == 0 or i % step == 0)) for step in (2, 5)]
        for loader in loaders:
            loader.load_state_dict(advance(loader, 4)[1])
        long, short = map(iter, loaders)
        next(long)
        return len(list(short)), len(list(long))

    assert run_ranks(job, 2) == [(0, 5)] * 2


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("peeker", [0, 1])
def test_one_ranks_peek_after_a_resume_waits_for_nobody(uneven, peeker):
    def job(rank):
        loader = loader_of(sf.from_dataset(range(40), uneven=uneven).filter(lambda i: i < 26))
        steps = [(flat(batch), loader.state_dict()) for batch in loader]
        for done in range(1, len(steps) + 1):
            loader.load_state_dict(steps[done - 1][1])
            if rank == peeker:
                next(iter(loader), None)
            dist.barrier()
            assert loader.epoch == 0 and [flat(batch) for batch in loader] == [batch for batch, _ in steps[done:]]
        return len(steps)

    assert run_ranks(job, 2) == [3 if uneven == "drop" else 10] * 2


def test_a_restart_on_the_same_store_ignores_what_the_last_attempt_left():
    """As under torchrun on two nodes, which keeps its store, and whose nodes count the restarts differently."""
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)

    def attempt(rank, number):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number * rank)
        world = dist.group.WORLD
        kept = dist.TCPStore("127.0.0.1", port, None, False, datetime.timedelta(seconds=60))
        dist.distributed_c10d._get_default_store = lambda: kept
        loader = sf.Loader(sf.from_dataset(range(40)).batch(2), workers=0, rank_timeout=20 if number else 0.2)
        for step, _ in enumerate(loader):
            dist.barrier(world)
            if step == 2 + 3 * number:
                break
        if number == 0:  # rank 1 has died, and rank 0 tries to save
            if rank == 0:
                with pytest.raises(sf.ShardflowError, match="never arrived"):
                    loader.gather_states()
            return None
        time.sleep(0.3 * (1 - rank))  # so that rank 1 looks before rank 0 has posted anew
        return loader.gather_states() == [loader.state_dict()] * 2

    port = store.port
    run_ranks(lambda rank: attempt(rank, 0), 2)
    assert run_ranks(lambda rank: attempt(rank, 1), 2) == [True, True]


def test_a_process_that_lives_on_into_a_new_group(tmp_path):
    """Ranks 0 and 1 form the first group, and ranks 0 and 2 the second."""

    def job(process):
        dist.barrier()
        dist.destroy_process_group()
        gathered = []
        for members in ((0, 1), (0, 2)):
            if process in members:
                url = f"file://{tmp_path}/store{members[1]}"
                dist.init_process_group("gloo", init_method=url, rank=members.index(process), world_size=2)
                loader = loader_of(sf.from_dataset(range(40)).filter(lambda i: i % 3))
                gathered.append((len(list(loader)), len(loader.gather_states())))
                dist.barrier()
                dist.destroy_process_group()
        return gathered

    assert run_ranks(job, 3) == [[(7, 2), (7, 2)], [(7, 2)], [(7, 2)]]


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_ranks_meet_again_after_failures_in_a_row(uneven):
    def job(rank):
        faults = [OSError(), OSError()] if rank == 0 else []

        def flaky(number):
            if number == 8 and faults:
                raise faults.pop()
            return True

        loader = loader_of(sf.from_dataset(range(40), uneven=uneven).filter(flaky))
        seen = []
        while loader.epoch == 0:
            with contextlib.suppress(OSError, sf.ShardflowError):
                seen.extend(loader)
            dist.barrier()
        return flat(seen)

    assert flat(run_ranks(job, 2)) == list(range(40))
