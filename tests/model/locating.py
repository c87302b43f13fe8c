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
    key_of = {leaf: key for group in stream.groups for leaf, key in group.keys.items()}
    rank = job.world_size - 1
    seen = []
    with open_loader(scenario, job, rank, root, loader_class) as loader:
        for item in itertools.islice(loader, _STEPS):
            batch = read(item, scenario.uneven == "mask")
            real = [key_of[leaf] for leaf in batch.leaves + batch.fillers]
            seen.append(loader.locate())
            told = [sample.key for sample in seen[-1]]
            # A document without tokens has no leaf, and may be listed with its neighbours.
            with_leaves = set(told) & set(key_of.values()) if len(stream.groups) == 1 else set(told) & set(real)
            same = with_leaves == set(real) if "Pack(" in repr(scenario) else sorted(told) == sorted(real)
            if "Unbatch(" in repr(scenario):  # it lists all of a batch that the user's code has worked on
                same = set(told) >= set(real)
            require(same, f"locate: it says {told}, and the batch has {real}")
    # By step, it lists a bad sample, and not its stand-in.
    if not stream.fixed or "'replace'" in repr(scenario):
        return
    with open_loader(scenario, job, rank, root, loader_class) as loader:
        if state is not None and not stream.endless:
            loader.load_state_dict(state)
        for step, located in enumerate(seen):
            told = loader.locate(step=step, epoch=0)
            require(told == located, f"locate: step {step} is {_keys(located)}, and not {_keys(told)}")
