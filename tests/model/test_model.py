"""The quick form of the model check, and proof that it catches faults. tools/model_check.py is the long form."""

from dataclasses import replace

import pytest

import shardflow as sf
from tests.model.chains import Chain, Mix, Source
from tests.model.check import LoaderCheck
from tests.model.data import Data
from tests.model.oracle import Mismatch
from tests.model.runner import headline, run_seeds, summary
from tests.model.scenarios import Job, Scenario

SEEDS = range(160)


def test_random_scenarios_agree_with_the_oracle():
    results = list(run_seeds(SEEDS))
    failures = [headline(result) for result in results if result.failure]
    assert not failures, "\n".join([*failures, "To see one in full: python -m tools.model_check --seed N"])
    assert len({result.driver for result in results}) == 4, summary(results)
    assert sum(bool(result.refusal) for result in results) < len(results) / 5, summary(results)


def source(number):
    return Chain(Source("dataset", Data(130, 16, False), number, True, "raise", 1.0, 5000, None), ())


def job(world_size):
    return Job(world_size, 1, {"workers": 0}, False, (), (0.5,), True, "list")


FINITE = Scenario(0, source(0), "keep", None, None, (job(2), job(3), job(3)))
MIXED = Scenario(0, Chain(Mix((source(0), source(1)), (1, 1)), ()), "keep", None, None, FINITE.jobs)
each_scenario = pytest.mark.parametrize("scenario", [FINITE, MIXED], ids=["finite", "mixed"])


class Loses(sf.Loader):
    """Leaves out its third sample, unless it has been resumed."""

    resumed = False

    def load_state_dict(self, state_dict):
        self.resumed = True
        super().load_state_dict(state_dict)

    def copies(self, step):
        return 0 if step == 2 and not self.resumed else 1

    def __iter__(self):
        for step, item in enumerate(super().__iter__()):
            yield from [item] * self.copies(step)


class Repeats(Loses):
    """Hands out its third sample twice, unless it has been resumed."""

    def copies(self, step):
        return 2 - super().copies(step)


class ResumesEarly(sf.Loader):
    """Its state is that of one batch ago."""

    def __iter__(self):
        self.stale = super().state_dict()
        for item in super().__iter__():
            yield item
            self.stale = super().state_dict()

    def state_dict(self):
        return self.stale


@each_scenario
def test_a_planted_loss_is_caught(scenario, tmp_path):
    LoaderCheck(scenario, tmp_path).run()
    with pytest.raises(Mismatch, match=r"^lost"):
        LoaderCheck(scenario, tmp_path, loader_class=Loses).run()


@each_scenario
def test_a_planted_repeat_is_caught(scenario, tmp_path):
    with pytest.raises(Mismatch, match=r"^(lost or )?repeated"):
        LoaderCheck(scenario, tmp_path, loader_class=Repeats).run()


@each_scenario
@pytest.mark.parametrize(("world_size", "verdict"), [(2, "^differs"), (3, "^(lost or )?repeated")])
def test_a_planted_wrong_resume_is_caught(scenario, world_size, verdict, tmp_path):
    scenario = replace(scenario, jobs=(job(2), job(world_size)))
    LoaderCheck(scenario, tmp_path).run()
    with pytest.raises(Mismatch, match=verdict):
        LoaderCheck(scenario, tmp_path, loader_class=ResumesEarly).run()
