"""Judging `locate` against the keys of the batches that really come."""

import itertools

from tests.model.data import read
from tests.model.drivers import open_loader
from tests.model.oracle import require

_STEPS = 3


def _keys(located):
    return [(sample.source, sample.key) for sample in located]


def check_locate(scenario, job, root, state, loader_class):
    """On the job's last rank. With a `state` from the end of a global batch, a resumed loader must say the same."""
    stream = scenario.expect([job])
    if not stream.least:
        return
    key_of = {leaf: key for group in stream.groups for leaf, key in group.keys.items()}
    rank = job.world_size - 1
    seen = []
    with open_loader(scenario, job, rank, root, loader_class) as loader:
        for item in itertools.islice(loader, _STEPS):
            batch = read(item, scenario.uneven == "mask")
            real = [key_of[leaf] for leaf in batch.leaves + batch.fillers]
            seen.append(loader.locate())
            told = [sample.key for sample in seen[-1]]
            same = set(told) == set(real) if _has_rows(scenario) else sorted(told) == sorted(real)
            require(same, f"locate: it says {told}, and the batch has {real}")
        # It lists a bad sample, and not its stand-in.
        if not stream.fixed or "'replace'" in repr(scenario):
            return
        for step, located in enumerate(seen):
            told = loader.locate(step=step, epoch=0)
            require(told == located, f"locate: step {step} is {_keys(located)}, and not {_keys(told)}")
    if state is None or stream.endless:
        return
    with open_loader(scenario, job, rank, root, loader_class) as loader:
        loader.load_state_dict(state)
        for step, located in enumerate(seen):
            told = loader.locate(step=step, epoch=0)
            require(told == located, f"locate: resumed, step {step} is {_keys(told)}, and not {_keys(located)}")


def _has_rows(scenario):
    return "Pack(" in repr(scenario)
