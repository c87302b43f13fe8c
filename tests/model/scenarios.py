"""Drawing a scenario from its seed: a chain, and the jobs that run it one after the other."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.model import cost
from tests.model.chains import KINDS, Chain, Mix, Source, apply, count_bad
from tests.model.data import Data
from tests.model.derived import PLAIN, draw_derived
from tests.model.exact_mix import draw_exact
from tests.model.item_stages import Filter, FlatMap, Fragile
from tests.model.oracle import Conditions
from tests.model.script import EVENTS, Event
from tests.model.stage import STAGES
from tests.model.stream_stages import Batch, Pack, Repeat

MOST_REAL_RANKS = 4
# (samples, samples in a shard): weight
SMALL = {(1, 1): 0.1, (3, 2): 0.4, (7, 3): 1, (14, 4): 5, (23, 5): 5, (40, 40): 1.5, (61, 9): 1, (130, 16): 0.2}
LARGE = {(300, 70): 2, (530, 100): 4, (811, 350): 1}  # more than a chunk of 256, also for each of two or three ranks
MIXED = {(7, 3): 0.2, (23, 12): 2, (40, 40): 3, (61, 31): 3}  # a mix reads a chunk ahead, which is slow on tiny data
# The share of the seeds. Real ranks and forked workers take a few hundred milliseconds, whatever the data.
_DRIVERS = {"in process": 86, "agreeing": 4, "gathering": 1, "torch": 7.5, "torch workers": 1.5}
_FOCUSES = {"budget": 15, None: 73, "rounds": 12}


class Theme(NamedTuple):
    """What a seed settles first. The rest is drawn again until it is quick enough, which must not crowd these out."""

    driver: str
    kind: str  # of the first source
    sizes: dict
    mixed: bool
    focus: str | None  # "budget": max_errors is a count with little to spare; "rounds": repeats of uneven rounds
    milliseconds: float
    exact: bool = False  # most of its mixes are


@dataclass(frozen=True)
class Job:
    """One life of the training script. It loads what the job before saved, goes through its events, and saves."""

    world_size: int
    batch_size: int
    options: dict  # for the Loader
    counts_epochs: bool  # it calls set_epoch before each pass, with a counter of its own
    events: tuple
    stops: tuple  # where in its last pass it saves; one place for all ranks, or one for each
    saves_in_loop: bool
    saves: str  # "gathered", a hand-made "list", or "least": only the states that the next job needs
    accumulation: int = 1  # with lanes, the steps in a global batch
    saves_whole: bool = True  # it goes on to the end of a global batch before it saves


@dataclass(frozen=True)
class Scenario:
    """Everything that one check does. `torch_workers` is None under the Loader."""

    seed: int
    chain: Chain
    uneven: str
    steps_per_epoch: int | None
    torch_workers: int | None
    jobs: tuple

    def pipeline(self, root, job, rank):
        options = {"seed": self.seed, "uneven": self.uneven, "rank": rank, "world_size": job.world_size}
        return self.chain.build(root, job.batch_size, options)

    def loader_options(self, job):
        return {"steps_per_epoch": self.steps_per_epoch}

    def expect(self, jobs):
        """The oracle's stream, for an epoch that has had these jobs' layouts."""
        world_sizes = tuple(job.world_size for job in jobs)
        batch_sizes = tuple(job.batch_size for job in jobs)
        conditions = Conditions(self.uneven, world_sizes, batch_sizes, self.torch_workers or 1)
        return self.chain.expect_whole(conditions, bool(self.steps_per_epoch))

    def __str__(self):
        options = f"uneven={self.uneven!r}, steps_per_epoch={self.steps_per_epoch}, torch_workers={self.torch_workers}"
        return "\n".join([f"seed {self.seed}: {options}", *self.chain.lines(), *map(repr, self.jobs)])


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def draw_kind(rng):
    return pick(rng, {name: kind.weight for name, kind in KINDS.items()})


def draw_source(rng, number, theme):
    errors = pick(rng, {"raise": 7, "skip": 1, "replace": 1.5})
    data = Data(*pick(rng, theme.sizes), damaged=errors != "raise")
    kind = draw_kind(rng) if number else theme.kind
    derived = draw_derived(rng) if kind == "derived" else PLAIN
    # Room for one epoch's bad samples, and for one of them coming again as padding.
    budget = count_bad(data, derived) + 1 if theme.focus == "budget" else 1.0
    block_size = rng.choice([6000, 20_000, 20_000, 60_000] if data.size < 100 else [40_000, 200_000])
    block_size *= 4 if derived.large else 1
    window_size = rng.choice([block_size, 4 * block_size, None])
    return Source(kind, data, number, rng.random() < 0.75, errors, budget, block_size, window_size, derived)


def draw_stage(rng, kind):
    return kind(*map(rng.choice, kind.choices))


def draw_stages(rng, stream, count, kinds):
    stages = []
    for _ in range(count):
        fitting = {kind: kind.weight for kind in kinds if stream.shape in kind.shapes}
        stage = draw_stage(rng, pick(rng, fitting))
        if stage.fits(stream):
            apply(stage, stream)
            stages.append(stage)
    return stages


def _draw_mix(rng, numbers, theme, depth):
    ending = rng.choice([[], [], [], [], [draw_stage(rng, Batch)], [draw_stage(rng, Pack)]]) if not depth else []
    chains = []
    for _ in range(rng.choice([1, 2, 2, 2, 3])):
        chain = draw_chain(rng, numbers, theme, depth + 1)
        while chain.expect(Conditions()).shape != "samples":
            chain = replace(chain, stages=chain.stages[:-1])
        chains.append(replace(chain, stages=(*chain.stages, *ending)))
    # By size, so that a tiny source does not go round thousands of times while a large one goes round twice.
    weights = [max(1, chain.expect(Conditions()).size) * rng.choice([1, 2]) for chain in chains]
    if theme.exact and (not depth or rng.random() < 0.7):
        return draw_exact(rng, chains, weights)
    return Mix(tuple(chains), tuple(weights))


def draw_chain(rng, numbers, theme, depth=0):
    if theme.mixed and (depth == 0 or (depth == 1 and rng.random() < 0.2)):
        source = _draw_mix(rng, numbers, theme, depth)
    else:
        source = draw_source(rng, next(numbers), theme)
    # By name, so that the order of imports does not change what a seed draws.
    kinds = sorted(STAGES, key=lambda kind: kind.__name__)
    if theme.focus == "budget":
        kinds.remove(Fragile)
    stream = source.expect(Conditions(batch_sizes=(8,)))
    if theme.focus == "rounds":
        stages = draw_stages(rng, stream, 2 if depth else 3, [Filter, FlatMap, Repeat])
    else:
        stages = draw_stages(rng, stream, rng.choice([0, 1, 2] if depth else [0, 1, 1, 2, 2, 3, 4, 5]), kinds)
    if not depth and stream.shape in ("samples", "rows") and rng.random() < 0.8:
        stages += draw_stages(rng, stream, 1, [Batch])
    return Chain(source, tuple(stages))


def _draw_place(rng):
    """Where in the rest of a pass: a count from its start or its end, or a share of it. Faults gather at the ends."""
    return rng.choice(["one", "two", "all but one", "all", "all", *(round(rng.random(), 2) for _ in range(5))])


def draw_options(rng):
    memory = rng.choice(["64KiB", "1MiB", "1GiB"])
    if rng.random() < 0.0002:  # each takes seconds to start
        return {"workers": 1, "mode": "process", "memory": memory}
    if rng.random() < 0.8:
        return {"workers": 0, "memory": memory}
    return {"workers": rng.choice([1, 2]), "mode": "thread", "memory": memory, "prefetch": rng.choice([1, 3, "auto"])}


def draw_job(rng, theme, stream, previous):
    world_size = pick(rng, {1: 2, 2: 5, 3: 2.5, 4: 0.4, 5: 0.2})
    batch_size = rng.choice([1, 2, 3, 5] if stream.size < 50 else [3, 8] if stream.size < 200 else [8, 32, 100])
    if previous and rng.random() < (0.85 if stream.streamed else 0.35):
        world_size = previous.world_size
        batch_size = rng.choice([batch_size, previous.batch_size, previous.batch_size])
    real_ranks = theme.driver in ("agreeing", "gathering")
    saves = pick(rng, {"gathered": 12 * real_ranks, "list": 6, "least": 3})
    if real_ranks:
        world_size = min(world_size, MOST_REAL_RANKS)
    weights = {name: weight for name, (weight, _) in EVENTS.items()}
    events = [
        Event(pick(rng, weights), _draw_place(rng), rng.randrange(world_size))
        for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))
    ]
    # Agreeing ranks wait for each other, so they cannot be at unequal steps. Where the count is fixed, a hand-made
    # list of unequal steps is refused, which ends the scenario.
    chance = 0.1 if stream.fixed and saves != "gathered" else 0.9 if theme.focus == "rounds" else 0.4
    unequal = not stream.needs_agreement and rng.random() < chance
    stops = [rng.choice(["none", *[_draw_place(rng)] * 11]) for _ in range(world_size if unequal else 1)]
    counts_epochs = rng.random() < 0.5
    in_loop = rng.random() < 0.6
    return Job(world_size, batch_size, draw_options(rng), counts_epochs, tuple(events), tuple(stops), in_loop, saves)


def draw_theme(rng):
    driver = pick(rng, _DRIVERS)
    large = rng.random() < 0.04
    mixed = rng.random() < 0.06 and driver != "agreeing"  # a mix is endless, so ranks have no end to agree on
    milliseconds = pick(rng, {35: 6, 70: 3, 150: 0.5} if driver == "in process" else {100: 1})
    milliseconds = max(milliseconds, 150 * mixed + 200 * large)
    sizes = LARGE if large else MIXED if mixed else SMALL
    kind = draw_kind(rng)
    focus = pick(rng, {"budget": 15, None: 45, "rounds": 40} if driver == "torch workers" else _FOCUSES)
    return Theme(driver, kind, sizes, mixed, focus, milliseconds)


def _reshards_rounds(stream, jobs):
    """Whether several ranks can be in different rounds, and a second job, if there is one, has another size."""
    sizes = [job.world_size for job in jobs]
    resized = stream.streamed or sizes[1:2] != sizes[:1]
    repeats = stream.endless or "Repeat" in stream.history
    return repeats and not stream.fixed and sizes[0] > 1 and resized


def draw_scenario(rng, seed, theme):
    """None if it does not suit the theme."""
    chain = draw_chain(rng, itertools.count(), theme)
    uneven = pick(rng, {"pad": 2, "drop": 1.5, "mask": 2, "keep": 3})
    torch_workers = {"torch": 0, "torch workers": rng.choice([1, 2, 2, 2, 2, 3])}.get(theme.driver)
    steps_per_epoch = rng.choice([1, 2, 5, 12]) if torch_workers is None and rng.random() < 0.25 else None
    stream = chain.expect(Conditions(uneven), bool(steps_per_epoch))
    if stream.needs_agreement and theme.driver != "agreeing":
        uneven = "keep"
        stream.conditions = Conditions(uneven)
    if not all(group.shortest_round for group in stream.groups) or stream.needs_agreement != (
        theme.driver == "agreeing"
    ):
        return None
    jobs = [draw_job(rng, theme, stream, None)]
    for _ in range(pick(rng, {1: 7, 2: 2.5, 3: 0.5}) if torch_workers is None else 0):
        jobs.append(draw_job(rng, theme, stream, jobs[-1]))
    if theme.focus == "rounds" and not _reshards_rounds(stream, jobs):
        return None
    scenario = Scenario(seed, chain, uneven, steps_per_epoch, torch_workers, tuple(jobs))
    stream = chain.expect(Conditions(uneven, batch_sizes=(jobs[0].batch_size,)), bool(steps_per_epoch))
    if cost.milliseconds(scenario, stream) > theme.milliseconds:
        return None
    # An empty pass is an error that ends the scenario, so few of those that risk one are kept.
    scarce = stream.size < 3 * stream.width * max(job.world_size for job in jobs)
    if scarce and rng.random() < 0.9 and not all(scenario.expect([job]).least for job in jobs):
        return None
    return scenario


def draw(seed):
    rng = random.Random(seed)
    return _draw_within(rng, seed, draw_theme(rng))


def draw_with_exact_mix(seed):
    rng = random.Random(seed)
    driver = pick(rng, {"in process": 88, "agreeing": 10, "gathering": 2})
    return _draw_within(rng, seed, Theme(driver, draw_kind(rng), MIXED, True, None, 150, exact=True))


def _draw_within(rng, seed, theme):
    while not (scenario := draw_scenario(rng, seed, theme)):
        theme = theme._replace(milliseconds=theme.milliseconds * 1.08)  # so that every theme finds one soon
    return scenario
