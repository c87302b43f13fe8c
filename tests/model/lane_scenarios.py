"""Drawing a scenario with lanes: one chain and one global batch, which jobs of any size take turns to run."""

import itertools
import math
import random
from dataclasses import dataclass, replace

from tests.model import cost
from tests.model.chains import Chain, Mix
from tests.model.item_stages import FailsOnce
from tests.model.oracle import Conditions
from tests.model.scenarios import (
    LARGE,
    MIXED,
    MOST_REAL_RANKS,
    SMALL,
    Job,
    Theme,
    draw_chain,
    draw_job,
    draw_kind,
    draw_stages,
    pick,
)
from tests.model.stream_stages import Batch, Repeat, Take

INNER_BATCH = 2  # the size of any batch but the last
_MOST_ROUNDS = 30  # nested repeats of a capped mix would take minutes, and pass for a hang


@dataclass(frozen=True)
class LaneScenario:
    """`chain` runs in each lane. `tail` is the last batch and what follows, or empty if the lanes make whole items.

    `steps_per_epoch`, and a `take` in the tail, count global batches.
    """

    seed: int
    chain: Chain
    tail: tuple
    uneven: str
    lanes: int
    same_shards: bool
    global_batch: int
    steps_per_epoch: int | None
    jobs: tuple

    torch_workers = None

    @property
    def drop_last(self):
        return bool(self.tail) and self.tail[0].drop_last

    @property
    def most_batches(self):
        return min((stage.count for stage in self.tail if isinstance(stage, Take)), default=math.inf)

    def job(self, world_size):
        """A plain one, with as little accumulation as can be."""
        share = self.global_batch // world_size
        size = share if self.tail else 1
        return Job(world_size, size, {"workers": 0}, False, (), ("all",), False, "list", share // size)

    def pipeline(self, root, job, rank):
        options = {"seed": self.seed, "uneven": self.uneven, "rank": rank, "world_size": job.world_size}
        pipe = self.chain.build(root, INNER_BATCH, options)
        for stage in self.tail:
            scaled = Take(stage.count * job.accumulation) if isinstance(stage, Take) else stage
            pipe = scaled.build(pipe, job.batch_size)
        return pipe

    def loader_options(self, job):
        steps = self.steps_per_epoch and self.steps_per_epoch * job.accumulation
        return {"steps_per_epoch": steps, "lanes": self.lanes, "same_shards": self.same_shards}

    def expect_lanes(self):
        """The oracle's stream of the lanes' items, with the lanes as its ranks."""
        repeats = [stage for stage in self.tail if isinstance(stage, Repeat)]
        chain = replace(self.chain, stages=(*self.chain.stages, *repeats))
        conditions = Conditions(self.uneven, (self.lanes,), (INNER_BATCH,))
        endless = bool(self.steps_per_epoch) and self.most_batches == math.inf
        stream = chain.expect_whole(conditions, endless)
        if self.uneven == "keep" and ("Repeat" in stream.history or stream.endless):
            stream.fixed = False
        return stream

    def expect(self, jobs=()):
        """That of the batches, which is the same whatever the jobs."""
        stream = self.expect_lanes()
        stream.endless = stream.endless and self.most_batches == math.inf
        stream.length = (0, math.inf) if stream.fixed and not stream.endless else None
        if (self.drop_last or self.uneven in ("drop", "keep")) and stream.least * self.lanes < self.global_batch:
            stream.least = 0
        return stream

    def __str__(self):
        names = ("uneven", "lanes", "same_shards", "global_batch", "steps_per_epoch")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        lines = [f"seed {self.seed}: {options}", *self.chain.lines(), f"tail: {self.tail}"]
        return "\n".join([*lines, *map(repr, self.jobs)])


def _indexed(chain):
    """The same, with an index for each stream."""
    source = chain.source
    if isinstance(source, Mix):
        return replace(chain, source=replace(source, chains=tuple(map(_indexed, source.chains))))
    return replace(chain, source=replace(source, kind="indexed")) if source.kind == "streamed" else chain


def _cut_at_last_batch(chain):
    names = [type(stage).__name__ for stage in chain.stages]
    if "Batch" not in names:
        return chain, ()
    place = len(names) - 1 - names[::-1].index("Batch")
    later = names[place + 1 :]
    repeats_a_take = "Take" in later and "Repeat" in later[later.index("Take") :]
    if repeats_a_take or not set(later) <= {"FailsOnce", "Take", "Repeat"}:
        return chain, ()
    return replace(chain, stages=chain.stages[:place]), chain.stages[place:]


def _draw_parts(rng, theme):
    chain = _indexed(draw_chain(rng, itertools.count(), theme))
    if chain.stages and isinstance(chain.stages[-1], Batch):
        later = draw_stages(rng, chain.expect(Conditions()), rng.choice([0, 0, 0, 1, 2]), [FailsOnce, Take, Repeat])
        chain = replace(chain, stages=(*chain.stages, *later))
    return _cut_at_last_batch(chain)


def _divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _draw_job(rng, theme, scenario, stream, previous):
    most = MOST_REAL_RANKS if theme.driver != "in process" else 12
    sizes = [size for size in _divisors(scenario.global_batch) if size <= most]
    world_size = rng.choices(sizes, [1 / max(3, size) for size in sizes])[0]
    share = scenario.global_batch // world_size
    accumulation = rng.choice([1, *_divisors(share)[:3]]) if scenario.tail else share
    if previous and rng.random() < 0.25:
        world_size = previous.world_size
        accumulation = previous.accumulation
    job = draw_job(rng, theme, stream, None)
    # Where ranks must agree, a loop that could have gone on waits for the others.
    events = [event for event in job.events if event.name != "look" or not stream.needs_agreement]
    return replace(
        job,
        world_size=world_size,
        batch_size=scenario.global_batch // world_size // accumulation,
        accumulation=accumulation,
        events=tuple(event._replace(rank=rng.randrange(world_size)) for event in events),
        stops=job.stops[:1],
        saves_whole=rng.random() < 0.7,
    )


def _draw(rng, seed, theme):
    """None if it does not suit the theme."""
    chain, tail = _draw_parts(rng, theme)
    lanes = pick(rng, {1: 0.5, 2: 3, 3: 3, 4: 3, 5: 0.5, 6: 1, 8: 0.5})
    global_batch = lanes * rng.choice([1, 2, 2, 3, 3, 4, 6] + [12, 24] * 3 * (theme.sizes is LARGE))
    uneven = pick(rng, {"pad": 2, "drop": 2, "mask": 2, "keep": 2})
    same_shards = any(source.kind != "dataset" for source in cost.sources(chain)) and rng.random() < 0.4
    steps_per_epoch = rng.choice([1, 2, 5]) if rng.random() < 0.25 else None
    scenario = LaneScenario(seed, chain, tail, uneven, lanes, same_shards, global_batch, steps_per_epoch, ())
    stream = scenario.expect()
    if steps_per_epoch and scenario.most_batches < math.inf:
        return None  # that repeats a take, so the lanes would make whole batches
    if uneven == "keep" and scenario.drop_last and not (stream.fixed or stream.endless):
        return None
    if stream.needs_agreement != (theme.driver == "agreeing"):
        return None
    if not all(group.shortest_round for group in stream.groups) or (not stream.least and rng.random() < 0.7):
        return None
    if any(_MOST_ROUNDS < group.rounds < math.inf for group in stream.groups):
        return None
    jobs = []
    for _ in range(pick(rng, {1: 1, 2: 6, 3: 2.5, 4: 0.5})):
        jobs.append(_draw_job(rng, theme, scenario, stream, jobs[-1] if jobs else None))
    scenario = replace(scenario, jobs=tuple(jobs))
    readers = tuple(replace(job, world_size=max(lanes, job.world_size)) for job in jobs)
    milliseconds = cost.milliseconds(replace(scenario, jobs=readers), scenario.expect_lanes())
    return scenario if milliseconds <= theme.milliseconds else None


def draw_with_lanes(seed):
    rng = random.Random(seed)
    driver = pick(rng, {"in process": 84, "agreeing": 14, "gathering": 2})
    mixed = rng.random() < 0.2
    large = rng.random() < 0.03
    sizes = LARGE if large else MIXED if mixed else SMALL
    focus = pick(rng, {None: 9, "rounds": 1})
    exact = mixed and (rng.random() < 0.7 or driver == "agreeing")
    theme = Theme(driver, draw_kind(rng), sizes, mixed, focus, 70 + 100 * mixed + 200 * large, exact)
    while not (scenario := _draw(rng, seed, theme)):
        theme = theme._replace(milliseconds=theme.milliseconds * 1.05)
    return scenario
