"""A loader keeps its memory budget, by the kernel's count and not by its own estimate."""

import gc
import itertools
import logging
import sys

import pytest
import torch

import shardflow as sf
from tests.support import memory
from tests.support.memory import MiB
from tools.bench import chains

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SAMPLE = 3 * MiB
BUDGET = 64 * MiB
# A chain that holds hundreds of samples has failed long before this, and is stopped to spare the machine.
LIMIT = 5 * BUDGET
PREFETCH = 2


def sources_of(folder, sizes):
    chains.write_samples(folder, sizes)
    return chains.Sources(folder, max(sizes), BUDGET)


@pytest.fixture(scope="module")
def tiny(scratch):
    return sources_of(scratch(), [1024] * 8)


@pytest.fixture(scope="module")
def large(scratch):
    return sources_of(scratch(), [SAMPLE] * 8)


@pytest.fixture(scope="module")
def tiny_and_large(scratch):
    """The tiny samples come first, so neither the mean size nor the sizes so far tell what is next."""
    return sources_of(scratch(), [100] * 260 + [SAMPLE] * 40)


@pytest.fixture(scope="module")
def documents(scratch):
    folder = scratch()
    chains.write_documents(folder, 3000)
    return folder


def peak_of(build, rehearse, steps):
    def measure():
        memory.return_freed_blocks()
        return memory.measure_peak(build(), rehearse(), BUDGET, steps)

    return memory.in_fresh_process(measure, LIMIT)


def check(peak, bound):
    figures = f"grew by {peak.resident / MiB:.0f} MiB, and stats() says {peak.reported / MiB:.0f}"
    assert peak.resident <= bound, f"over the bound of {bound / MiB:.0f} MiB: {figures}"
    # Below this, the loop's own batches and the interpreter's objects are too much of the growth.
    if peak.resident >= BUDGET / 2:
        assert abs(peak.reported - peak.resident) <= 0.3 * peak.resident, f"the estimate is off: {figures}"


@linux_only
@pytest.mark.parametrize("name", chains.CHAINS)
def test_large_samples_stay_within_the_budget(name, large, tiny):
    chain = chains.CHAINS[name]
    peak = peak_of(lambda: chain.build(large), lambda: chain.build(tiny), steps=12)
    check(peak, chain.bound(large))


@linux_only
@pytest.mark.parametrize("name", chains.SOURCES)
def test_a_shard_of_tiny_and_large_samples_stays_within_the_budget(name, tiny_and_large, tiny):
    chain = chains.SOURCES[name]
    peak = peak_of(lambda: chain.build(tiny_and_large), lambda: chain.build(tiny), steps=300 // chains.BATCH)
    check(peak, chain.bound(tiny_and_large))


@linux_only
@pytest.mark.parametrize("build", [chains.packed_then_mixed, chains.mixed_then_packed])
def test_many_packed_sources_stay_within_the_budget(build, documents):
    peak = peak_of(lambda: build(documents, 40), lambda: build(documents, 1), steps=20)
    check(peak, BUDGET + 2 * chains.PACKED_BATCH_BYTES)


@linux_only
def test_the_measure_sees_memory_that_is_freed_again_and_stops_a_runaway():
    def spike(size):
        baseline = memory.reset_peak()
        b"x" * size
        return memory.peak_since(baseline)

    def runaway():
        held = b"x" * BUDGET
        while held:
            memory.wait_until_idle()

    assert memory.in_fresh_process(lambda: spike(BUDGET), LIMIT) == pytest.approx(BUDGET, rel=0.05)
    with pytest.raises(memory.TooLarge):
        memory.in_fresh_process(runaway, BUDGET // 2)


def tensors(seed=0):
    return sf.from_dataset(torch.zeros(4000, 16), seed=seed)


ON_DEVICE = {
    "batch": lambda: tensors().batch(4),
    "mix of batched sources": lambda: sf.mix({"a": tensors(0).batch(4), "b": tensors(1).batch(4)}),
    "batch, then shuffle": lambda: tensors().batch(4).shuffle(4),
    "batch, then flat_map": lambda: tensors().batch(4).flat_map(lambda batch: [batch, batch + 1]),
    "unbatched": tensors,
}


def most_on_device(pipe):
    """Counts the living tensors, so it does not depend on how the loader makes its copies."""
    gc.freeze()  # hides the imports from get_objects, which makes it quick
    counts = []
    with memory.threaded_loader(pipe, device="meta", prefetch=PREFETCH) as loader:
        for item in itertools.islice(loader, 20):
            assert item.is_meta
            memory.wait_until_idle()
            counts.append(sum(type(each) is torch.Tensor and each.is_meta for each in gc.get_objects()))
    return max(counts)


@linux_only
@pytest.mark.parametrize("name", ON_DEVICE)
def test_only_the_prefetched_items_are_on_the_device(name):
    most = memory.in_fresh_process(lambda: most_on_device(ON_DEVICE[name]()), LIMIT)
    # Beside those in the queue: the one that the loop holds, and one on its way in or out.
    assert 1 <= most <= PREFETCH + 2


HOLDERS = {
    "buffer": lambda pipe, count: pipe.flat_map(lambda sample: [sample]).shuffle(count).batch(1),
    # No two keys are equal, so no bucket fills and `count` samples wait.
    "bucket": lambda pipe, count: pipe.bucket(key=lambda sample: sample["__key__"], size=2, buffer=count),
}


def run_holding(name, count, caplog):
    """Holds `count` samples of 256 KiB under a budget of 8 MiB. Gives the reported peak, and the warnings."""
    pipe = HOLDERS[name](sf.from_dataset(chains.Blobs(MiB // 4)), count)
    with caplog.at_level(logging.WARNING, "shardflow"), memory.threaded_loader(pipe, memory=8 * MiB) as loader:
        assert sum(1 for _ in itertools.islice(loader, 300)) == 300
        reported = loader.stats()["peak_memory_bytes"]
    return reported, [record for record in caplog.records if record.name == "shardflow"]


@pytest.mark.parametrize("name", HOLDERS)
def test_what_is_sized_in_items_is_counted_and_warns_once_past_the_budget(name, caplog):
    reported, records = run_holding(name, 400, caplog)
    assert reported == pytest.approx(100 * MiB, rel=0.3)
    assert [record.levelno for record in records] == [logging.WARNING]
    assert "memory" in records[0].getMessage()


@pytest.mark.parametrize("name", HOLDERS)
def test_what_is_sized_in_items_does_not_warn_within_the_budget(name, caplog):
    _, records = run_holding(name, 4, caplog)
    assert not records
