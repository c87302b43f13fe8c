"""Running all ranks of a job with lanes, and joining their batches into global ones."""

import itertools

import shardflow as sf
from tests.support.data import plain
from tests.support.ranks import run_ranks
from tests.support.resuming import through_json


def items_of(batch):
    """For a batch that is a list, or the pair that uneven="mask" gives."""
    if isinstance(batch, tuple):
        return [(plain(item), plain(valid)) for item, valid in zip(*batch)]
    return plain(batch)


def run_job(make, world_size, size, steps=None, states=None, real=False, **options):
    """Each rank's batches in one pass or its first `steps`, and the states after them.

    `make` takes the common options of a source, and gives the pipeline without its last batch.
    """
    drop_last = options.pop("drop_last", False)

    def run(rank):
        pipe = make(rank=rank, world_size=world_size).batch(size, drop_last, collate=list)
        with sf.Loader(pipe, **{"workers": 0, "rank_timeout": 30} | options) as loader:
            if states:
                loader.load_state_dict(states)
            batches = iter(loader)
            taken = [items_of(batch) for batch in itertools.islice(batches, steps)]
            return taken, through_json(loader.state_dict())

    results = run_ranks(run, world_size) if real and world_size > 1 else list(map(run, range(world_size)))
    return [taken for taken, _ in results], [state for _, state in results]


def global_batches(ranks, accumulation=1):
    """Each one's items, sorted."""
    steps = range(0, max(map(len, ranks)), accumulation)
    return [
        sorted((item for batches in ranks for batch in batches[step : step + accumulation] for item in batch), key=repr)
        for step in steps
    ]


def run_elastic(make, global_batch, jobs, **options):
    """The global batches of jobs that each resume the one before. A job is (world size, accumulation, steps)."""
    found = []
    states = None
    for world_size, accumulation, steps in jobs:
        size = global_batch // world_size // accumulation
        ranks, states = run_job(make, world_size, size, steps and steps * accumulation, states, **options)
        found += global_batches(ranks, accumulation)
    return found
