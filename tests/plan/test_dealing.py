"""Dealing lanes to ranks, over random numbers of each."""

import math
import random

import numpy as np
import pytest

from shardflow.plan.dealing import Deal, ending, own_lanes
from shardflow.plan.split import Layout


def draws(count=150):
    for seed in range(count):
        rng = random.Random(seed)
        yield rng, rng.randint(1, 12), rng.randint(1, 14)


def everyone(deal, stop, start=0):
    return [deal.items(rank, start, stop).tolist() for rank in range(deal.world_size)]


def test_a_global_batch_is_whole_turns_of_the_ranks_own_lanes():
    for rng, lanes, world_size in draws():
        turn = rng.randrange(50)
        deal = Deal(lanes, world_size, turn)
        share = math.lcm(lanes, world_size) // world_size * rng.randint(1, 3)
        ranks = everyone(deal, 3 * share, 2 * share)
        first = turn * lanes + 2 * share * world_size
        assert sorted(np.concatenate(ranks)) == list(range(first, first + share * world_size))
        assert deal.ends_turn(share)
        for rank, items in enumerate(ranks):
            assert items == sorted(items)
            assert {item % lanes for item in items} == set(own_lanes(lanes, Layout(rank, world_size)))


def test_restarts_at_any_place_lose_and_repeat_nothing():
    for rng, lanes, world_size in draws():
        history = []
        found = []
        for size in rng.choices(range(1, 10), k=rng.randint(1, 4)):
            deal = Deal.replayed(lanes, size, 0, history)
            given = rng.choices(range(9), k=size) if rng.random() < 0.3 else [rng.randrange(9)] * size
            found += [item for rank in range(size) for item in deal.items(rank, 0, given[rank]).tolist()]
            history.append((size, given))
        deal = Deal.replayed(lanes, world_size, 0, history)
        end = (deal.turn + rng.randrange(4)) * lanes + rng.randrange(lanes)
        for rank, count in enumerate(deal.counts(end)):
            items = deal.items(rank, 0, count + 1).tolist()
            assert items[-1] >= end
            found += items[:-1]
        assert sorted(found) == list(range(end))


def test_first_turns_and_turns_for_agree_with_the_items():
    for rng, lanes, world_size in draws():
        deal = Deal.replayed(lanes, world_size, 0, [(rng.randint(1, 9), rng.randrange(9))])
        given = rng.randrange(12)
        rank = rng.randrange(world_size)
        later = deal.items(rank, given, given + 200).tolist()
        assert deal.first_turns(rank, given) == {item % lanes: item // lanes for item in reversed(later)}
        assert deal.counts(deal.turns_for(given) * lanes).min() >= given


@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
def test_an_ending_has_equal_steps_and_says_when_that_costs_items(uneven):
    for rng, lanes, world_size in draws(400):
        deal = Deal(lanes, world_size)
        size = rng.randint(1, 5)
        end = lanes * rng.randint(1, 12)
        endings = [ending(deal, rank, 0, end, size, False, uneven) for rank in range(world_size)]
        assert uneven == "keep" or len({each.steps for each in endings}) == 1
        assert len({each.forced for each in endings}) == 1
        assert all(0 < each.size_of(step) <= size for each in endings for step in range(each.steps))
        items = [each.items_in(each.steps) for each in endings]
        if endings[0].forced:
            assert sum(items) < end if uneven == "drop" else sum(items) > end
        else:
            assert items == deal.counts(end).tolist()


def test_an_ending_is_the_same_from_any_of_its_steps():
    for rng, lanes, world_size in draws(400):
        deal = Deal(lanes, world_size)
        size = rng.randint(1, 5)
        end = lanes * rng.randint(1, 12)
        uneven = rng.choice(["pad", "drop"])
        rank = rng.randrange(world_size)
        whole = ending(deal, rank, 0, end, size, False, uneven)
        sizes = list(map(whole.size_of, range(whole.steps)))
        for step in range(whole.steps):
            rest = ending(deal, rank, whole.items_in(step), end, size, False, uneven)
            assert list(map(rest.size_of, range(rest.steps))) == sizes[step:], (lanes, world_size, size, end, step)
