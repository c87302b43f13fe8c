"""The table of sources, and chains of a source and stages: how they are built, and what the oracle expects of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import shardflow as sf
from tests.model import token_rows
from tests.model.data import Data, shards_of
from tests.model.derived import PLAIN, Derived
from tests.model.oracle import Group, Stream
from tests.model.stream_stages import Repeat


class Kind(NamedTuple):
    """An entry in the table of sources. `build` takes the `Source`, the data's folder, and the common options."""

    weight: float
    counted: bool  # its size is known, and it can be dealt to another world size
    milliseconds: float  # roughly, to open it for one round
    build: Callable


def _sizes(source):
    return {"block_size": source.block_size, "window_size": source.window_size}


def _shards(index):
    def build(source, root, options):
        return sf.shards(shards_of(source.data, root), index=index, **_sizes(source), **options).decode()

    return build


def _derived(source, root, options):
    return source.derived.build(source.data, root, _sizes(source) | options)


# Datasets are drawn most, because they run the same stages and states in a third of the time.
KINDS = {
    "indexed": Kind(1.5, True, 3, _shards(True)),
    "derived": Kind(1.7, True, 7, _derived),
    "tokens": Kind(1, True, 4, token_rows.build),
    "streamed": Kind(1.3, False, 2, _shards(False)),
    "dataset": Kind(6.2, True, 0.5, lambda source, root, options: sf.from_dataset(source.data, **options)),
}


def count_bad(data, derived):
    """In an epoch, each copy counted."""
    return sum(derived.weight(i) for i in range(data.size) if data.is_bad(i))


@dataclass(frozen=True)
class Source:
    """One data set, read in one of the `KINDS` of way. `number` tells its leaves from the other sources'."""

    kind: str
    data: Data
    number: int
    shuffled: bool
    errors: str
    max_errors: int | float
    block_size: int
    window_size: int | None
    derived: Derived = PLAIN

    def build(self, root, batch_size, options):
        options = options | {"errors": self.errors, "max_errors": self.max_errors}
        pipe = KINDS[self.kind].build(self, root, options)
        if self.shuffled:
            pipe = pipe.shuffle()
        if self.number:
            pipe = pipe.map_dict(cls=lambda leaf: leaf + self.number)
        return pipe

    @property
    def size(self):
        """The samples in an epoch, each copy counted."""
        return math.floor(sum(map(self.derived.weight, range(self.data.size))) + 0.5)

    def _sound_leaves(self, total):
        group = Group(self.number, {}, {}, total)
        for i in range(self.data.size):
            if (weight := self.derived.weight(i)) and not self.data.is_bad(i):
                sample = self.derived.sample(self.data, i)
                group.keys[sample["cls"] + self.number] = sample["__key__"]
                group.weights[sample["__key__"]] = weight
        return group

    def expect(self, conditions):
        data = self.data
        world_size = conditions.world_sizes[-1]
        size = self.size
        bad = count_bad(data, self.derived)
        group = self._sound_leaves(size - bad)
        group.even = not bad and KINDS[self.kind].counted
        stream = Stream(conditions, [group], skips=self.errors == "skip", token_rows=self.kind == "tokens")
        stream.least = size // world_size
        stream.length = (stream.least, math.ceil(size / world_size))
        if conditions.evened:
            self._even_out(stream, group)
        if not KINDS[self.kind].counted:
            stream.streamed = True
            stream.least = min(data.shard_sizes()) // (1 if len(data.shard_sizes()) >= world_size else world_size)
            stream.count_depends_on_data()
        if self.errors == "skip":
            stream.least = max(0, stream.least - bad)
            stream.count_depends_on_data()
        else:
            group.added += bad
        return stream

    def _even_out(self, stream, group):
        sizes = stream.conditions.world_sizes
        # What a later layout has left to share out is not known, but it is off by less than its world size.
        later = sum(size - 1 for size in sizes[1:])
        shorter, longer = stream.length
        if stream.conditions.uneven == "drop":
            group.lost = self.size % sizes[0] + later
            stream.length = (shorter, shorter)
        elif stream.conditions.uneven != "keep":
            group.added = -self.size % sizes[0] + later
            stream.length = (longer, longer)
            stream.least = longer

    def lines(self):
        return [repr(self)]


@dataclass(frozen=True)
class Mix:
    """A blend of chains."""

    chains: tuple
    weights: tuple

    def build(self, root, batch_size, options):
        pipes = {f"s{i}": chain.build(root, batch_size, options) for i, chain in enumerate(self.chains)}
        return sf.mix(pipes, dict(zip(pipes, self.weights)), seed=options["seed"])

    def expect(self, conditions):
        parts = [chain.expect(conditions, endless=True) for chain in self.chains]
        return Stream(
            conditions,
            [group for part in parts for group in part.groups],
            shape=parts[0].shape,
            width=max(part.width for part in parts),
            widest=max(max(part.widest, part.width) for part in parts),
            fixed=False,
            endless=True,
            least=min(part.least for part in parts),
            streamed=any(part.streamed for part in parts),
            token_rows=any(part.token_rows for part in parts),
            skips=any(part.skips for part in parts),
            cuts_endless=any(part.cuts_endless for part in parts),
            history=["Mix"],
        )

    def lines(self):
        return [f"Mix(weights={self.weights})", *(f"  {line}" for chain in self.chains for line in chain.lines())]


def apply(stage, stream):
    stream.widest = max(stream.widest, stream.width)
    stage.expect(stream)
    stream.history.append(type(stage).__name__)


@dataclass(frozen=True)
class Chain:
    """A source or a mix, and the stages after it."""

    source: Source | Mix
    stages: tuple

    def build(self, root, batch_size, options):
        pipe = self.source.build(root, batch_size, options)
        for stage in self.stages:
            pipe = stage.build(pipe, batch_size)
        return pipe

    def expect(self, conditions, endless=False):
        """With `endless`, it is repeated for ever, as in a mix or under steps_per_epoch."""
        stream = self.source.expect(conditions)
        for stage in self.stages:
            apply(stage, stream)
        if endless and not stream.endless:
            apply(Repeat(None), stream)
        return stream

    def expect_whole(self, conditions, endless):
        """As a whole pipeline, whose source evens out the ranks if the count is fixed to the end."""
        stream = self.expect(conditions, endless)
        return self.expect(replace(conditions, evened=True), endless) if stream.fixed else stream

    def lines(self):
        return [*self.source.lines(), *(f"  .{stage!r}" for stage in self.stages)]
