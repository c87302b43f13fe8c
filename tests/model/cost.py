"""A rough guess at how long a scenario takes. Most seeds may take only a little, so that many can be run."""

from tests.model.chains import KINDS, Mix
from tests.model.oracle import CHUNK

# In milliseconds.
_LEAF = 0.01  # for each stage
_BATCH = 0.15
_LOADER = 2


def sources(chain):
    if isinstance(chain.source, Mix):
        return [source for inner in chain.source.chains for source in sources(inner)]
    return [chain.source]


def _round(source, world_size):
    """One rank's round of a source."""
    sample_bytes = 10_000 if source.derived.large else 2500
    blocks = min(source.size, source.size * sample_bytes / source.block_size + len(source.data.shard_sizes()))
    return KINDS[source.kind].milliseconds * (1 + blocks / world_size / 6)


def milliseconds(scenario, stream):
    stages = len(scenario.chain.lines())
    inputs = sources(scenario.chain)
    samples = sum(source.size for source in inputs)
    total = 0
    for job in scenario.jobs:
        # Repeats count for less than they take, because so many faults need them.
        rounds = (2 + len(job.events) / 2) * min(6, max(group.rounds for group in stream.groups)) ** 0.5
        if stream.endless or stream.cuts_endless:
            # Stages read whole chunks ahead, which is many rounds of small data.
            ahead = (
                max(group.held for group in stream.groups)
                + 8 * stream.width
                + (CHUNK / 4 if "Mix" in stream.history else 0)
            )
            if "Mix" in stream.history and {"Shuffle", "Pack", "Unbatch", "FlatMap"} & set(stream.history):
                ahead += CHUNK * stream.width
            rounds += 2 * ahead * job.world_size / stream.size
        opening = sum(_round(source, job.world_size) for source in inputs) * job.world_size
        total += rounds * (opening + max(samples, stream.size) * stages * _LEAF + stream.size / stream.width * _BATCH)
        total += _LOADER * job.world_size
    return total
