"""Scenarios that once lost, repeated or leaked samples. They are spelled out, since new stages change the seeds."""

from dataclasses import replace

import pytest

from tests.model.chains import Chain, Mix, Source
from tests.model.check import LoaderCheck, Refusal
from tests.model.data import Data
from tests.model.item_stages import Filter, Split
from tests.model.scenarios import Job, Scenario
from tests.model.script import Event
from tests.model.stream_stages import Batch, Repeat, Unbatch
from tests.model.torch_check import TorchCheck

SOURCE = Source("indexed", Data(61, 9, False), 0, True, "raise", 1.0, 15_000, None)
BATCH = Batch(False, False)
FILTER = Filter(3, 0)


def job(world_size, *stops, **changes):
    return replace(Job(world_size, 2, {"workers": 0}, False, (), stops or (0.5,), True, "list"), **changes)


def scenario(stages, *jobs, source=SOURCE, **changes):
    return replace(Scenario(0, Chain(source, tuple(stages)), "keep", None, None, jobs), **changes)


KNOWN = {
    "set_epoch after the last step, at another size": scenario(
        [BATCH], job(2, "all"), job(1, counts_epochs=True), source=Mix((Chain(SOURCE, ()),), (1,)), steps_per_epoch=5
    ),
    "nested repeats": scenario([FILTER, Repeat(2), Repeat(2), BATCH], job(2, 0.4, 0.6), job(1)),
    "a finished rank's last round": scenario(
        [FILTER, Repeat(2), BATCH], job(2, "all", 0.3, saves_in_loop=False), job(3)
    ),
    "resume, one batch, break": scenario([BATCH], job(1), job(1, events=(Event("break", "one", 0),))),
    "split after unbatch": scenario([BATCH, Unbatch(), Split(0, ""), BATCH], job(1)),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_loss_stays_fixed(name, tmp_path):
    LoaderCheck(KNOWN[name], tmp_path).run()


@pytest.mark.parametrize("uneven", ["keep", "pad"])
def test_a_list_of_unequal_steps_is_refused_where_the_count_is_fixed(uneven, tmp_path):
    with pytest.raises(Refusal, match="unequal steps"):
        LoaderCheck(scenario([BATCH], job(2, 0.8, 0.3), job(2), uneven=uneven), tmp_path).run()


def test_dataloader_workers_share_out_rounds_of_unequal_length(tmp_path):
    TorchCheck(scenario([Repeat(6), FILTER, BATCH], job(2), torch_workers=2), tmp_path).run()
