"""Seeded scenarios in which the data grows between jobs. Each epoch of a source must hold all of one size of it.

A random `map` shows which epoch of its source a sample belongs to, since its draw is new in each.
For a longer run, `python -m tests.passes.test_growth_model FIRST COUNT` prints the scenarios that fail.
"""

import contextlib
import itertools
import logging
import math
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import shardflow as sf
from shardflow.errors import StateError
from shardflow.graph.states import encode

SIZES = (13, 23, 34, 48)
CHUNK = 256  # the most items that a stage reads ahead


def weight_of(number):
    return (1, 2, 0, 1, 3)[number % 5]


def passes_filter(number):
    return number % 4 != 1


class Item(NamedTuple):
    """A sample as it was handed out."""

    source: str
    number: int
    draw: int


class Batch(NamedTuple):
    """One step of a rank."""

    epoch: int
    items: list
    valid: list


class Folders:
    """The data at each of its `SIZES`, each being the one before with more shards, and a weighted view of each."""

    def __init__(self, root):
        self._root = Path(root)
        self._epochs = defaultdict(dict)
        for start, size in itertools.pairwise((0, *SIZES)):
            folder = self._root / f"{size}"
            if start:
                shutil.copytree(self._root / f"{start}", folder)
            samples = [{"__key__": f"k{number}", "cls": number} for number in range(start, size)]
            sf.write(samples, folder, max_samples=6, append=bool(start))
            weights = f"{list(map(weight_of, range(5)))}[cls % 5 + 1]"
            sf.select(folder, self._root / f"view{size}", weight=weights)

    def open(self, name, weighted, size, **options):
        view = self._root / f"view{size}" if weighted else None
        pipe = sf.shards(self._root / f"{size}", view=view, **options)
        return pipe.map(lambda sample, rng: Item(name, int(sample["cls"]), int(rng.integers(2**62))), rng=True)

    def epoch_of(self, item, weighted):
        """From a plain run over all the data, which goes as far as it is needed."""
        epochs = self._epochs[item.source, weighted]
        size = sum(map(weight_of, range(SIZES[-1]))) if weighted else SIZES[-1]
        while item.draw not in epochs:
            assert len(epochs) < 2000 * size, f"{item} is of no epoch"
            pipe = self.open(item.source, weighted, SIZES[-1])
            endless = sf.mix({item.source: pipe}) if item.source else pipe.repeat()
            items = endless.take(max(32 * size, 2 * len(epochs)))
            epochs.update({each.draw: place // size for place, each in enumerate(items)})
        return epochs[item.draw]


def add_stages(pipe, stages):
    for name, value in stages:
        if name == "filter":
            pipe = pipe.filter(lambda item: passes_filter(item.number))
        elif name == "buffer":
            pipe = pipe.flat_map(lambda item: [item]).shuffle(value)
        else:
            pipe = getattr(pipe, name)(value)
    return pipe


def values_of(stages, name):
    return [value for stage, value in stages if stage == name]


class Source(NamedTuple):
    """One data set and its own stages. Its name is empty unless it is in a mix."""

    name: str
    weighted: bool
    stages: list


class Job(NamedTuple):
    """One life of the script: it loads, makes its `move`, takes some batches, and saves."""

    sizes: dict  # of each source
    world_size: int
    batch_size: int
    workers: int
    move: str | None  # "skip" `distance` batches, set_epoch to the "same" epoch, or "jump" to a later one
    distance: int
    counts: list  # the batches of each rank


@dataclass
class Scenario:
    """A pipeline, and the jobs that run it one after the other. The last goes on until all growth must show."""

    sources: list
    stages: list
    uneven: str
    steps_per_epoch: int | None
    jobs: list

    @property
    def mixed(self):
        return bool(self.sources[0].name)

    @property
    def every_stage(self):
        return [stage for source in self.sources for stage in source.stages] + self.stages

    @property
    def fixed(self):
        return not self.mixed and not {"filter", "buffer"} & dict(self.every_stage).keys()

    @property
    def has_take(self):
        return "take" in dict(self.every_stage)

    def _ends(self):
        """Whether the stream is endless, and whether a take cuts an endless one."""
        endless = self.mixed
        cut = False
        for name, value in self.stages:
            cut |= endless and name == "take"
            endless = (endless and name != "take") or (name, value) == ("repeat", None)
        return endless or bool(self.steps_per_epoch), cut

    @property
    def endless(self):
        return self._ends()[0]

    @property
    def cuts_endless(self):
        return self._ends()[1]

    def open(self, folders, job, rank):
        options = {"growing": True, "uneven": self.uneven, "rank": rank, "world_size": job.world_size}
        options |= {"block_size": 5000, "window_size": 20_000}
        pipes = {
            name: add_stages(folders.open(name, weighted, job.sizes[name], **options), stages)
            for name, weighted, stages in self.sources
        }
        pipe = add_stages(sf.mix(pipes) if self.mixed else pipes[""], self.stages).batch(job.batch_size, collate=list)
        return sf.Loader(pipe, workers=job.workers, mode="thread", steps_per_epoch=self.steps_per_epoch)


def draw_stages(rng, count):
    choices = {"repeat": [2, 2, 3, 3, None], "filter": [None], "buffer": [3, 8], "take": [5, 18, 30]}
    names = rng.choices(list(choices), [5, 1.5, 1, 1], k=count)
    return [(name, rng.choice(choices[name])) for name in names]


def draw_job(rng, scenario):
    previous = scenario.jobs[-1] if scenario.jobs else None
    sizes = {source.name: SIZES[0] for source in scenario.sources}
    world_size = rng.choice([1, 2, 2, 3])
    if previous:
        steps = {name: SIZES.index(size) + rng.choice([0, 1, 1, 1, 2]) for name, size in previous.sizes.items()}
        sizes = {name: SIZES[min(step, len(SIZES) - 1)] for name, step in steps.items()}
        world_size = rng.choice([world_size, previous.world_size])
    counts = [rng.choice([0, 1, 2, 3, 4, 5, 7, 11, 16]) for _ in range(3)]
    if rng.random() < 0.7:
        counts = counts[:1] * 3
    moves = [None, None, "same", *["skip"] * 2 * scenario.fixed, *["jump"] * (scenario.fixed or not scenario.endless)]
    workers = int(rng.random() < 0.15)
    return Job(sizes, world_size, rng.choice([1, 2, 3, 5]), workers, rng.choice(moves), rng.randint(1, 25), counts)


def draw(seed):
    rng = random.Random(seed)
    sources = []
    for name in ["a", "b"] if rng.random() < 0.2 else [""]:
        own = [(stage, value) for stage, value in draw_stages(rng, rng.randint(0, 2)) if value or stage == "filter"]
        shuffle = [("shuffle", None)] * (rng.random() < 0.8)
        sources.append(Source(name, rng.random() < 0.25, shuffle + own * bool(name)))
    stages = draw_stages(rng, rng.choice([0, 1] if name else [0, 1, 1, 2, 2, 3]))
    uneven = rng.choice(["pad", "drop", "mask", "keep"])
    scenario = Scenario(sources, stages, uneven, rng.choice([None, None, None, 2, 7]), [])
    if not scenario.fixed and not scenario.endless:
        scenario.uneven = "keep"  # or the ranks would have to agree, which takes real ones
    for _ in range(rng.choice([2, 2, 3, 4])):
        scenario.jobs.append(draw_job(rng, scenario))
    return scenario


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def batches_of(loader, masked):
    """From pass to pass, without leaving a loop. The first may have begun already, so it can be short."""
    for whole in itertools.chain([False], itertools.repeat(True)):
        epoch = loader.epoch
        length = length_of(loader)
        steps = 0
        for batch in loader:
            steps += 1
            items, valid = (batch[0], batch[1].tolist()) if masked else (batch, [True] * len(batch))
            yield Batch(epoch, items, valid)
        assert not whole or length in (None, steps), f"len() was {length}, and the pass had {steps} batches"


def first(batches, count):
    return list(itertools.islice(batches, count))


def until(batches, epoch):
    return list(itertools.takewhile(lambda batch: batch.epoch < epoch, batches))


def gathered(loaders):
    """What `gather_states` gives, without a process group."""
    with mock.patch("shardflow.loader.gather", return_value=[encode(loader.state_dict()) for loader in loaders]):
        return loaders[0].gather_states()


class Growth(NamedTuple):
    """One source's epochs up to `last_old` are of `old_size` at most, and from `first_new` on of `new_size` or more."""

    old_size: int
    last_old: int
    new_size: int
    first_new: int


class Check:
    """One scenario's run. It keeps all that was handed out, by source and by the source's epoch."""

    def __init__(self, scenario, folders):
        self._scenario = scenario
        self._folders = folders
        self._sources = {source.name: source for source in scenario.sources}
        self._exit = contextlib.ExitStack()
        self._seen = {name: defaultdict(Counter) for name in self._sources}
        self._growths = {name: [] for name in self._sources}
        self._jobs = []  # as they were run
        self._states = None
        self._in_step = True
        self._last_pass = -1  # of which a batch was handed out
        self._abandoned = set()  # passes that set_epoch left or passed over
        self._rounds = math.prod(times or 1 for times in values_of(scenario.stages, "repeat"))  # in a finite pass
        self._buffered = sum(values_of(scenario.every_stage, "buffer"))

    def run(self):
        *earlier, last = self._scenario.jobs
        with self._exit:
            for job in earlier:
                job, loaders, readers = self._start(job)
                self._take(readers, job.counts)
                self._states = gathered(loaders)
            job, loaders, readers = self._start(last)
            ends = self._run_on(readers) if self._scenario.endless else self._finish_passes(job, loaders, readers)
        assert not (misfits := self._misfits(ends)), misfits[0]

    def _open(self, job, states):
        loaders = [self._scenario.open(self._folders, job, rank) for rank in range(job.world_size)]
        for loader in loaders:
            self._exit.enter_context(loader)
            if states:
                loader.load_state_dict(states)
        return loaders

    def _readers(self, loaders):
        return [batches_of(loader, self._scenario.uneven == "mask") for loader in loaders]

    def _epoch_of(self, item):
        return self._folders.epoch_of(item, self._sources[item.source].weighted)

    def _last_seen(self, name):
        return max(self._seen[name], default=-1)

    def _note(self, ranks):
        for batch in itertools.chain(*ranks):
            self._last_pass = max(self._last_pass, batch.epoch)
            # A pass that cuts an endless stream starts at an epoch that a plain run never reaches.
            for item, valid in () if self._scenario.cuts_endless else zip(batch.items, batch.valid):
                self._seen[item.source][self._epoch_of(item)][item.number] += valid
        if self._in_step and self._scenario.uneven != "keep":
            assert len({tuple(batch.epoch for batch in batches) for batches in ranks}) == 1, "unequal steps"

    def _take(self, readers, counts):
        self._in_step &= len(set(counts[: len(readers)])) == 1
        ranks = list(map(first, readers, counts))
        self._note(ranks)
        return ranks

    def _start(self, job):
        scenario = self._scenario
        try:
            loaders = self._open(job, self._states)
        except StateError as error:
            may_refuse = scenario.uneven == "keep" or not self._in_step or scenario.has_take
            if not may_refuse or "world size" not in str(error) or job.world_size == self._jobs[-1].world_size:
                raise
            return self._start(job._replace(world_size=self._jobs[-1].world_size))
        if self._jobs and job.sizes != self._jobs[-1].sizes:
            self._compare_with_no_growth(job)
            self._note_growth(job)
        self._jobs.append(job)
        return job, loaders, self._move(job, loaders)

    def _note_growth(self, job):
        for name, size in job.sizes.items():
            old_size = self._jobs[-1].sizes[name]
            last_old = self._last_seen(name)
            first_new = last_old + 1
            if not self._scenario.fixed:
                # Stages may have begun rounds of which they have handed out nothing.
                reads_mix = self._scenario.mixed and dict(self._scenario.stages).keys() - {"repeat"}
                share = old_size * 3 // 4 // max(each.world_size for each in self._jobs)
                first_new += 2 + (self._buffered + (CHUNK if reads_mix else 0)) // share
            if not self._scenario.endless:
                first_new = min(first_new, (self._last_pass + 1) * self._rounds)
                first_new = max(first_new, (max(self._abandoned, default=-1) + 1) * self._rounds)
            if size != old_size:
                self._growths[name].append(Growth(old_size, last_old, size, first_new))

    def _compare_with_no_growth(self, job):
        """What had begun goes on exactly as it would have."""
        scenario = self._scenario

        def is_old(batch):
            if scenario.cuts_endless:
                return False
            return all(self._epoch_of(item) <= self._last_seen(item.source) for item in batch.items)

        grown = self._readers(self._open(job, self._states))
        same = self._readers(self._open(job._replace(sizes=self._jobs[-1].sizes), self._states))
        for pairs in map(zip, grown, same):
            for ours, theirs in itertools.takewhile(lambda pair: is_old(pair[0]), pairs):
                assert ours == theirs or not is_old(theirs), f"with growth {ours}, and without it {theirs}"

    def _move(self, job, loaders):
        """Gives the readers that go on from there."""
        scenario = self._scenario
        epochs = [loader.epoch for loader in loaders]
        target = max(epochs) + 1 + job.distance % 2
        one_layout = len({(each.world_size, each.batch_size) for each in self._jobs}) == 1
        if job.move == "same":
            for loader in loaders:
                loader.set_epoch(loader.epoch)
        elif job.move == "jump" and not scenario.endless:
            self._abandoned.update(range(min(epochs), target))
            for loader in loaders:
                loader.set_epoch(target)
        elif job.move == "skip":
            twins = self._readers(self._open(job, self._states))
            self._take(twins, [job.distance] * job.world_size)
            for loader in loaders:
                loader.skip(job.distance)
            return self._compared(self._readers(loaders), twins)
        elif job.move == "jump" and scenario.steps_per_epoch and one_layout:
            # One epoch further, since set_epoch to the next only ends the pass. This one counts steps from the start.
            twins = self._readers(self._open(job, self._states))
            ranks = [until(twin, target + 1) for twin in twins]
            self._note(ranks)
            for loader in loaders:
                loader.set_epoch(target + 1)
            twins = self._readers(self._open(job, self._states))
            rests = [itertools.islice(twin, len(batches), None) for twin, batches in zip(twins, ranks)]
            return self._compared(self._readers(loaders), rests)
        return self._readers(loaders)

    def _compared(self, readers, twins):
        """`twins` got to the same place by reading."""

        def compared(reader, twin):
            for ours, theirs in zip(reader, twin):
                assert ours == theirs, f"after the move {ours}, and by reading {theirs}"
                yield ours

        return list(map(compared, readers, twins))

    def _finish_passes(self, job, loaders, readers):
        """Gives each source's first epoch that has not ended."""
        fresh = max(loader.epoch for loader in loaders) + 1
        ranks = [until(reader, fresh + 1) for reader in readers]
        self._note(ranks)
        others = self._open(job, None)
        for other, reader, batches in zip(others, self._readers(others), ranks):
            other.set_epoch(fresh)
            assert [batch for batch in batches if batch.epoch == fresh] == until(reader, fresh + 1), "a later pass"
        return dict.fromkeys(self._sources, (fresh + 1) * self._rounds)

    def _run_on(self, readers):
        """The same for an endless stream."""
        if self._scenario.cuts_endless:
            self._take(readers, [30] * len(readers))
            return {}
        begun = {name: self._last_seen(name) for name in self._sources}
        reached = dict.fromkeys(itertools.product(range(len(readers)), begun), -1)
        ends = dict.fromkeys(begun, 0)
        while any(epoch < ends[name] for (_, name), epoch in reached.items()):
            for rank, batches in enumerate(self._take(readers, [4] * len(readers))):
                for item in itertools.chain(*(batch.items for batch in batches)):
                    reached[rank, item.source] = max(reached[rank, item.source], self._epoch_of(item))
            ends = {name: 2 + max(epoch, self._first_whole_epoch(name)) for name, epoch in begun.items()}
        # A buffer lets an item wait for many times its size only by a small chance.
        for _ in range(40 if self._buffered else 0):
            if self._misfits(ends):
                self._take(readers, [self._buffered * len(ends)] * len(readers))
        return ends

    def _first_whole_epoch(self, name):
        """The first that has shown the latest shards, or else the first that must."""
        if not self._growths[name]:
            return 0
        growth = self._growths[name][-1]
        shown = [epoch for epoch, seen in self._seen[name].items() if max(seen, default=0) >= growth.old_size]
        return min([growth.first_new, *shown])

    def _expected(self, source, size):
        filtered = "filter" in dict(source.stages + self._scenario.stages)
        numbers = [number for number in range(size) if passes_filter(number) or not filtered]
        return Counter({number: weight_of(number) if source.weighted else 1 for number in numbers})

    def _misfits(self, ends):
        return [misfit for name, end in ends.items() for misfit in self._misfits_of(name, end)]

    def _misfits_of(self, name, end):
        """A message for each epoch that holds no size that it may have."""
        scenario = self._scenario
        source = self._sources[name]
        world_sizes = [size for size, _ in itertools.groupby(job.world_size for job in self._jobs)]
        odd = sum(size - 1 for size in world_sizes) if scenario.fixed else 0
        may_lose = odd if scenario.uneven == "drop" else 0
        may_add = odd if scenario.uneven == "pad" else 0
        if "take" in dict(source.stages + scenario.stages):
            may_lose = math.inf
        smallest = SIZES[0]
        for epoch in range(0 if scenario.cuts_endless else end):
            seen = self._seen[name][epoch]
            growths = self._growths[name]
            least = max([smallest, *(growth.new_size for growth in growths if epoch >= growth.first_new)])
            most = min([self._jobs[-1].sizes[name], *(each.old_size for each in growths if epoch <= each.last_old)])
            abandoned = epoch // self._rounds in self._abandoned
            fitting = [
                size
                for size in SIZES
                if least <= size <= most
                and max(seen, default=0) < size
                and (seen - (expected := self._expected(source, size))).total() <= may_add
                and (abandoned or (expected - seen).total() <= may_lose)
            ]
            if not fitting and not (abandoned and not seen):
                yield f"epoch {epoch} of {name!r} should be of size {least} to {most}: {sorted(seen.elements())}"
            smallest = min(fitting, default=smallest)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory.mktemp("growing"))


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_holds_one_size_of_the_data(seed, folders):
    Check(draw(seed), folders).run()


def main(first_seed, count):
    logging.getLogger("shardflow").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as root:
        prepared = Folders(root)
        for seed in range(first_seed, first_seed + count):
            try:
                Check(draw(seed), prepared).run()
            except Exception as error:
                print(f"seed {seed}: {error!r}\n  {draw(seed)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
