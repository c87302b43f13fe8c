"""The quick form of the model check for lanes and exact mixes, and proof that it catches faults in them."""

from dataclasses import replace

import numpy as np
import pytest

import shardflow as sf
from shardflow.plan.dealing import Deal
from shardflow.sources.mixes.stock import Stock
from tests.model.chains import Chain, Source
from tests.model.data import Data
from tests.model.families import seeds
from tests.model.lane_check import LaneCheck
from tests.model.lane_scenarios import LaneScenario
from tests.model.oracle import Mismatch
from tests.model.runner import headline, run_seeds, summary
from tests.model.share_check import ShareCheck
from tests.model.share_scenarios import Ingredient, ShareScenario, Stint
from tests.model.stream_stages import Batch

SEEDS = seeds(0, 36, only_lanes=True)


def test_random_scenarios_agree_with_the_oracle():
    results = list(run_seeds(SEEDS))
    failures = [headline(result) for result in results if result.failure]
    assert not failures, "\n".join([*failures, "To see one in full: python -m tools.model_check --seed N"])
    assert {result.driver for result in results} >= {"lanes", "lanes on real ranks", "exact mix", "shares"}
    assert sum(bool(result.refusal) for result in results) < len(results) / 5, summary(results)


def source(number, size):
    return Source("dataset", Data(size, 16, False), number, True, "raise", 1.0, 5000, None)


def with_lanes(*jobs):
    """A job is (world size, accumulation, where it saves)."""
    scenario = LaneScenario(0, Chain(source(0, 61), ()), (Batch(False, False),), "mask", 4, False, 12, None, ())
    changes = [
        replace(
            scenario.job(size), batch_size=12 // size // steps, accumulation=steps, stops=(stop,), saves_whole=False
        )
        for size, steps, stop in jobs
    ]
    return replace(scenario, jobs=tuple(changes))


class DealsOtherwise(sf.Loader):
    """Each sample still comes once, in equal steps, but in other global batches."""

    def __init__(self, pipe, lanes, **options):
        super().__init__(pipe, lanes=2 * lanes, **options)


def test_a_planted_change_of_the_global_batches_is_caught(tmp_path):
    scenario = with_lanes((3, 1, "two"))
    LaneCheck(scenario, tmp_path).run()
    with pytest.raises(Mismatch, match=r"^differs: global batch 0"):
        LaneCheck(scenario, tmp_path, loader_class=DealsOtherwise).run()


def test_a_planted_loss_within_a_global_batch_is_caught(monkeypatch, tmp_path):
    scenario = with_lanes((2, 6, "one"), (1, 1, "all"))
    LaneCheck(scenario, tmp_path).run()
    after = Deal.after

    def forgetful(deal, given):
        turn, owed = after(deal, given)
        return turn, owed[1:]

    monkeypatch.setattr(Deal, "after", forgetful)
    with pytest.raises(Mismatch, match=r"^lost"):
        LaneCheck(scenario, tmp_path).run()


def test_a_planted_repeat_in_an_exact_mix_is_caught(monkeypatch, tmp_path):
    ingredients = (Ingredient((source(0, 23),), None), Ingredient((source(1, 14),), None))
    jobs = tuple(Stint(world_size, 2, 2, (2, 1), (1, 2)) for world_size in (3, 2))
    scenario = ShareScenario(0, ingredients, (), False, None, "mask", None, jobs)
    ShareCheck(scenario, tmp_path).run()
    after = Stock.after
    monkeypatch.setattr(Stock, "after", lambda stock, given: after(stock, np.maximum(0, given - 1)))
    with pytest.raises(Mismatch, match=r"^(repeated|share)"):
        ShareCheck(scenario, tmp_path).run()
