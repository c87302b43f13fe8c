"""An exact mix as the source of a chain. Which leaves come how often is judged here, and their shares elsewhere."""

import math
from dataclasses import dataclass, replace

import shardflow as sf
from tests.model.chains import Mix, apply
from tests.model.oracle import Conditions, Stream
from tests.model.stream_stages import Repeat

_OWN_STEPS = {"Batch", "Rebatch", "Take", "Mix"}


@dataclass(frozen=True)
class ExactMix(Mix):
    """Either all of its sources retire, each after its `max_epochs`, or none does."""

    max_epochs: tuple | None
    schedule: tuple  # of (items, weights)

    def build(self, root, batch_size, options):
        # The sizes within a source may not change at a restart.
        pipes = {f"s{i}": chain.build(root, 2, options) for i, chain in enumerate(self.chains)}
        return sf.mix(
            pipes,
            dict(zip(pipes, self.weights)),
            seed=options["seed"],
            exact=True,
            schedule={items: dict(zip(pipes, weights)) for items, weights in self.schedule},
            max_epochs=self.max_epochs and dict(zip(pipes, self.max_epochs)),
        )

    def _part(self, chain, conditions, times):
        inner = replace(conditions, batch_sizes=(2,), evened=False)
        part = chain.expect(inner)
        has_steps = bool(_OWN_STEPS & set(part.history))
        if conditions.evened and has_steps:
            part = chain.expect(replace(inner, evened=True))
        part.fixed = part.fixed and not part.endless and not (has_steps and conditions.uneven == "keep")
        if not part.endless:
            apply(Repeat(times), part)
        return part

    def expect(self, conditions):
        caps = self.max_epochs or [None] * len(self.chains)
        parts = [self._part(chain, conditions, times) for chain, times in zip(self.chains, caps)]
        stream = Stream(
            conditions,
            [group for part in parts for group in part.groups],
            shape=parts[0].shape,
            width=max(part.width for part in parts),
            widest=max(max(part.widest, part.width) for part in parts),
            fixed=all(part.fixed for part in parts),
            endless=not self.max_epochs,
            least=min(part.least for part in parts),
            streamed=any(part.streamed for part in parts),
            token_rows=any(part.token_rows for part in parts),
            skips=any(part.skips for part in parts),
            cuts_endless=any(part.cuts_endless for part in parts),
            history=["Mix"],
        )
        if self.max_epochs:
            self._end(stream)
        return stream

    def _end(self, stream):
        conditions = stream.conditions
        stream.length = (0, 10**9) if stream.fixed else None
        odd = sum(size - 1 for size in conditions.world_sizes) * stream.width if conditions.evened else 0
        for group in stream.groups:
            group.even = False
            group.lost += odd * (conditions.uneven == "drop")
            group.added += odd * (conditions.uneven in ("pad", "mask"))

    def lines(self):
        head = f"ExactMix(weights={self.weights}, max_epochs={self.max_epochs}, schedule={self.schedule})"
        return [head, *super().lines()[1:]]


def draw_exact(rng, chains, weights):
    # A mix sets a last `repeat` aside, and warns of it.
    chains = [replace(chain, stages=tuple(s for s in chain.stages if not isinstance(s, Repeat))) for chain in chains]
    streams = [chain.expect(Conditions()) for chain in chains]
    finite = all(not stream.endless and group.rounds < math.inf for stream in streams for group in stream.groups)
    max_epochs = tuple(rng.choice([1, 1, 2, 3]) for _ in chains) if finite and rng.random() < 0.6 else None
    starts = sorted(rng.sample(range(1, 60), rng.choice([0, 0, 1, 2])))
    schedule = tuple((start, tuple(weight * rng.choice([1, 1.7, 2]) for weight in weights)) for start in starts)
    return ExactMix(tuple(chains), tuple(weights), max_epochs, schedule)
