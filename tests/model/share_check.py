"""Judging an exact mix's shares at every step, and how often each sample has come once its source has retired."""

import itertools
import json
import math
from collections import Counter

import shardflow as sf
from tests.model.check import Refusal
from tests.model.data import leaves_of
from tests.model.drivers import length_of
from tests.model.oracle import require
from tests.model.share_scenarios import ingredient_of

_NEAR = 4  # items, as the manual says
_FOR_EACH_RANK = 3  # more, for each retirement or change of size where the count is not fixed
_STEPS_PER_EPOCH = 3


class Ideal:
    """What each source should have given, found by pouring one item after the other."""

    def __init__(self, count):
        self.given = [0.0] * count
        self.items = 0

    def pour(self, phases, caps):
        rest = 1.0
        begun = sum(start <= self.items for start, _ in phases)
        # Once all that have a weight have retired, the next phase begins early.
        for _, weights in phases[begun - 1 :]:
            while rest > 1e-9 and (
                active := [i for i, w in enumerate(weights) if w and self.given[i] < caps[i] - 1e-9]
            ):
                total = sum(weights[i] for i in active)
                amount = min(rest, *((caps[i] - self.given[i]) * total / weights[i] for i in active))
                for i in active:
                    self.given[i] += amount * weights[i] / total
                rest -= amount
        self.items += 1


class ShareCheck:
    """One scenario's run. No rank waits for another, so they run one after the other."""

    used_real_ranks = False

    def __init__(self, scenario, root, loader_class=sf.Loader):
        self._scenario = scenario
        self._root = root
        self._loader_class = loader_class
        self._ideal = Ideal(len(scenario.ingredients))
        self._given = Counter()  # items, by source
        self._seen = Counter()  # by leaf
        self._jobs = []
        self.log = []

    def run(self):
        try:
            self._run_jobs()
        except sf.ShardflowError as error:
            scenario = self._scenario
            readers = scenario.lanes or max(job.world_size for job in scenario.jobs)
            sources = [source for each in scenario.ingredients for source in each.sources]
            scarce = any(source.size < readers or source.kind == "streamed" for source in sources)
            scarce = scarce or sum(self._caps(self._jobs[-1])) < readers
            if scarce and ("empty" in str(error) or "gave nothing" in str(error)):
                raise Refusal("an empty pass") from error
            raise

    def _run_jobs(self):
        scenario = self._scenario
        states = None
        for job in scenario.jobs:
            self._jobs.append(job)
            if job is not scenario.jobs[-1]:
                ranks, saved = zip(*(self._run_rank(job, rank, states, job.steps) for rank in range(job.world_size)))
                if all(saved) and not self._may_reach_end(job):
                    self._count(job, ranks)
                    states = self._to_load(saved)
                    continue
            self._finish(job, states)
            return

    def _may_reach_end(self, job):
        """Of a first round, beyond which the ideal is not followed."""
        items = self._ideal.items + job.steps * job.batch_size * job.world_size
        return self._scenario.again == "steps_per_epoch" and items >= sum(self._caps(job)) / 2

    def _to_load(self, states):
        if not self._scenario.fixed:
            return list(states)
        require(all(state == states[0] for state in states), "state: the ranks' states differ, with a fixed count")
        return states[-1]

    def _finish(self, job, states):
        scenario = self._scenario
        steps = None
        if scenario.again == "steps_per_epoch" or not all(job.max_epochs):
            weights = scenario.schedule[-1][1] if scenario.schedule else job.weights
            caps = self._caps(job)
            slowest = max((cap + 10) * sum(weights) / w if cap < math.inf else 0 for cap, w in zip(caps, weights))
            items = 100 + 2 * max(slowest, 20 * job.world_size)
            steps = math.ceil(items / job.world_size / job.batch_size)
        ranks = [self._run_rank(job, rank, states, steps)[0] for rank in range(job.world_size)]
        if scenario.uneven != "keep":
            require(len(set(map(len, ranks))) == 1, f"steps: the ranks took {list(map(len, ranks))}")
        self._check_skip(job, states, ranks[-1])
        self._count(job, ranks)
        if scenario.again != "steps_per_epoch":
            self._check_caps(job)

    def _open(self, job, rank, states):
        scenario = self._scenario
        steps = _STEPS_PER_EPOCH if scenario.again == "steps_per_epoch" else None
        pipe = scenario.pipeline(self._root, job, rank)
        loader = self._loader_class(pipe, workers=0, lanes=scenario.lanes, steps_per_epoch=steps)
        if states:
            loader.load_state_dict(states)
        return loader

    def _read(self, batch):
        """For each item, its first leaf and those that count."""
        if self._scenario.uneven != "mask":
            return [(leaves_of(item)[0], leaves_of(item)) for item in batch]
        items, valid = batch
        flags = iter(valid.flatten().tolist())
        return [(leaves_of(item)[0], [leaf for leaf in leaves_of(item) if next(flags)]) for item in items]

    def _batches(self, loader):
        yield from map(self._read, loader)
        while self._scenario.again == "steps_per_epoch":
            yield from map(self._read, loader)

    def _run_rank(self, job, rank, states, steps):
        """Its batches, and its state after them, or None if no more follow."""
        with self._open(job, rank, states) as loader:
            length = length_of(loader)
            batches = self._batches(loader)
            taken = list(itertools.islice(batches, steps))
            if steps is None and not states:
                require(length is not None or not self._scenario.fixed, "length: no len(), with a fixed count")
                require(length in (None, len(taken)), f"length: len() is {length}, and the pass had {len(taken)}")
            state = json.loads(json.dumps(loader.state_dict()))
            return taken, state if next(batches, None) else None

    def _check_skip(self, job, states, batches):
        if batches:
            count = len(batches) * 2 // 3
            with self._open(job, job.world_size - 1, states) as loader:
                loader.skip(count)
                require(next(self._batches(loader)) == batches[count], f"differs: the batch after skip({count})")

    def _caps(self, job):
        sizes = [len(each.leaves()) for each in self._scenario.ingredients]
        return [cap * size if cap else math.inf for cap, size in zip(job.max_epochs, sizes)]

    def _tolerance(self, job):
        """Endless where the manual gives no bound, or the items in a source's epoch depend on the layout."""
        scenario = self._scenario
        capped = [each for each, cap in zip(scenario.ingredients, job.max_epochs) if cap]
        if any(each.own or not each.fixed for each in capped):
            return math.inf
        if scenario.fixed:
            return _NEAR
        if len({each.weights for each in self._jobs}) > 1:
            return math.inf
        readers = scenario.lanes or max(each.world_size for each in self._jobs)
        return _NEAR + _FOR_EACH_RANK * readers * (len(capped) + len(self._jobs) - 1)

    def _count(self, job, ranks):
        phases = [(0, job.weights), *self._scenario.schedule]
        caps = self._caps(job)
        tolerance = self._tolerance(job)
        for batches in itertools.zip_longest(*ranks, fillvalue=[]):
            for first, leaves in itertools.chain(*batches):
                self._ideal.pour(phases, caps)
                self._given[ingredient_of(first)] += 1
                self._seen.update(leaves)
            if self._ideal.items > sum(caps) - len(caps) / 2:
                continue  # padding, or another round
            for number, due in enumerate(self._ideal.given):
                given = self._given[number]
                message = f"share: of {self._ideal.items} items, source {number} gave {given}, and not {due:.1f}"
                require(abs(given - due) <= tolerance, message)
        if self._scenario.again == "steps_per_epoch":
            self._check_rounds(job)

    def _check_rounds(self, job):
        """All ranks go round together, so no leaf is more than a round ahead of another."""
        rounds = [
            self._seen[leaf] / cap
            for each, cap in zip(self._scenario.ingredients, job.max_epochs)
            for leaf in each.leaves()
        ]
        require(
            math.ceil(max(rounds)) - math.floor(min(rounds)) <= 1, f"lost or repeated: rounds {sorted(set(rounds))}"
        )

    def _check_caps(self, job):
        rounds = 2 if self._scenario.again else 1
        for number, (each, cap, total) in enumerate(zip(self._scenario.ingredients, job.max_epochs, self._caps(job))):
            if not cap:
                continue
            times = [self._seen[leaf] for leaf in each.leaves()]
            message = f"source {number}, with max_epochs={cap}, gave its samples {sorted(Counter(times).items())} times"
            require(min(times) >= rounds * math.floor(cap) and sum(times) >= rounds * total - 0.5, f"lost: {message}")
            require(
                max(times) <= rounds * math.ceil(cap) and sum(times) <= rounds * total + 0.5, f"repeated: {message}"
            )
