"""Drawing an exact mix whose shares and caps are judged, and jobs that change its size, weights and caps."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import shardflow as sf
from tests.model.chains import Source
from tests.model.data import MOST_SOURCES, Data
from tests.model.scenarios import pick

_SIZES = {(1, 1): 1, (3, 2): 2, (7, 3): 2, (14, 4): 3, (23, 5): 3, (61, 9): 1}
_NESTED = MOST_SOURCES // 2  # added to a source's number, for its fellow in a nested mix


class Ingredient(NamedTuple):
    """A source and what it has of its own: nothing, a "filter", a "batch", a "take", or a "mix" with a fellow."""

    sources: tuple
    own: str | None

    @property
    def fixed(self):
        return self.own != "filter" and all(source.kind != "streamed" for source in self.sources)

    def leaves(self):
        return [number * MOST_SOURCES + source.number for source in self.sources for number in range(source.size)]

    def build(self, root, options):
        pipe, *fellows = (source.build(root, 1, options) for source in self.sources)
        if self.own == "mix":
            return sf.mix({"one": pipe, "fellow": fellows[0]}, max_epochs=1)
        if self.own == "batch":
            return pipe.batch(2, collate=list)
        if self.own == "take":
            return pipe.take(1000)
        return pipe.filter(bool) if self.own == "filter" else pipe


class Stint(NamedTuple):
    """One job. The last goes on until every source has retired that ever does."""

    world_size: int
    batch_size: int
    steps: int
    weights: tuple
    max_epochs: tuple


@dataclass(frozen=True)
class ShareScenario:
    """`again` says how a finite mix is made to go round twice: by "repeat", by "steps_per_epoch", or not."""

    seed: int
    ingredients: tuple
    schedule: tuple  # of (items, weights)
    filtered: bool  # after the mix, by a filter that drops nothing
    again: str | None
    uneven: str
    lanes: int | None
    jobs: tuple

    torch_workers = None

    @property
    def fixed(self):
        # With "keep", rounds differ in length from rank to rank.
        in_rounds = self.uneven == "keep" and (self.again or any(each.own for each in self.ingredients))
        return not self.filtered and not in_rounds and all(each.fixed for each in self.ingredients)

    def pipeline(self, root, job, rank):
        options = {"seed": self.seed, "uneven": self.uneven, "rank": rank, "world_size": job.world_size}
        pipes = {f"s{i}": each.build(root, options) for i, each in enumerate(self.ingredients)}
        pipe = sf.mix(
            pipes,
            dict(zip(pipes, job.weights)),
            self.seed,
            schedule={items: dict(zip(pipes, weights)) for items, weights in self.schedule},
            max_epochs={name: cap for name, cap in zip(pipes, job.max_epochs) if cap},
        )
        pipe = pipe.filter(bool) if self.filtered else pipe
        pipe = pipe.repeat(2) if self.again == "repeat" else pipe
        return pipe.batch(job.batch_size, collate=list)

    def __str__(self):
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("filtered", "again", "uneven", "lanes"))
        head = f"seed {self.seed}: {options}, schedule={self.schedule}"
        return "\n".join([head, *map(repr, self.ingredients), *map(repr, self.jobs)])


def ingredient_of(leaf):
    return leaf % MOST_SOURCES % _NESTED


def _draw_ingredient(rng, number, kinds):
    own = pick(rng, {None: 20, "filter": 1, "batch": 0.7, "take": 1, "mix": 1.5})
    sources = tuple(
        Source(pick(rng, kinds), Data(*pick(rng, _SIZES), False), each, rng.random() < 0.7, "raise", 1.0, 20_000, None)
        for each in [number, *[number + _NESTED] * (own == "mix")]
    )
    return Ingredient(sources, own)


def _draw_weights(rng, count, zeros):
    simple = rng.random() < 0.5
    weights = [rng.choice([1, 1, 2, 3]) if simple else round(rng.uniform(0.3, 3), 4) for _ in range(count)]
    if zeros and count > 1 and rng.random() < 0.3:
        weights[rng.randrange(count)] = 0
    return tuple(weights)


def _draw_cap(rng, ingredient):
    plain = ingredient.own is None and ingredient.fixed
    return rng.choice([1, 1, 2, 3, *[0.5, 1.5, 2.3] * plain])


def _draw_layout(rng, lanes, previous, streamed):
    if lanes:
        global_batch = lanes * rng.choice([1, 2, 3])
        world_size = rng.choice([size for size in range(1, 9) if global_batch % size == 0])
        return world_size, global_batch // world_size
    return previous.world_size if streamed and previous else rng.choice([1, 2, 3, 4, 5, 8]), rng.choice([1, 1, 2, 3])


def draw_shares(seed):
    rng = random.Random(seed)
    lanes = rng.choice([None, None, None, None, 2, 3, 4, 6])
    kinds = {"dataset": 12, "indexed": 2, "tokens": 2, "streamed": 0 if lanes else 0.7}
    ingredients = tuple(_draw_ingredient(rng, number, kinds) for number in range(rng.choice([1, 2, 2, 3, 3, 4, 6])))
    if any(each.own == "batch" for each in ingredients):  # a mask cannot mark both batches and samples
        ingredients = tuple(Ingredient(each.sources[:1], "batch") for each in ingredients)
    count = len(ingredients)
    starts = sorted(rng.sample(range(1, 80), rng.choice([0, 0, 1, 2, 3])))
    # The last weights have no zero, so that each source comes to its cap.
    schedule = tuple((start, _draw_weights(rng, count, start != starts[-1])) for start in starts)
    share_capped = rng.choice([0, 0.5, 1, 1])
    caps = tuple(_draw_cap(rng, each) if rng.random() < share_capped else None for each in ingredients)
    filtered = rng.random() < 0.25
    fixed = not filtered and all(each.fixed for each in ingredients)
    uneven = rng.choice(["keep", "mask"]) if fixed else "keep"
    again = None
    if all(caps) and all(cap % 1 == 0 for cap in caps) and rng.random() < 0.3:
        again = "steps_per_epoch" if uneven == "mask" and rng.random() < 0.5 else "repeat"
    streamed = any(source.kind == "streamed" for each in ingredients for source in each.sources)
    jobs = []
    for _ in range(rng.choice([1, 2, 2, 3, 4])):
        previous = jobs[-1] if jobs else None
        weights = previous.weights if previous and rng.random() < 0.6 else _draw_weights(rng, count, bool(schedule))
        if previous and uneven == "mask" and not again and rng.random() < 0.15:
            caps = tuple(cap and cap + rng.choice([0, 1]) for cap in caps)
        layout = _draw_layout(rng, lanes, previous, streamed)
        jobs.append(Stint(*layout, rng.choice([1, 2, 3, 5, 9]), weights, caps))
    return ShareScenario(seed, ingredients, schedule, filtered, again, uneven, lanes, tuple(jobs))
