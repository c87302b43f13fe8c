"""The entries in the table of stages that hold, group or count items."""

import math

from torch.utils.data import default_collate

import shardflow as sf
from tests.model.data import children, scatter
from tests.model.stage import ANY_SHAPE, Stage


def _group(stream, size, widest, drop_last):
    """What `batch` and `bucket` have in common. `widest` is the largest size that the epoch has had."""
    if drop_last and not stream.endless:
        readers = sum(stream.conditions.world_sizes) * stream.conditions.workers
        for group in stream.groups:
            group.lost += (widest - 1) * stream.width * readers
            group.even = False
    rounded = math.floor if drop_last else math.ceil
    if stream.length:
        stream.length = tuple(rounded(items / size) for items in stream.length)
    if not stream.endless:
        stream.least = rounded(stream.least / widest)
    stream.width *= widest
    stream.shape = "batches" if stream.shape == "samples" else "nested"


def _hold(stream, leaves):
    stream.count_depends_on_data()
    for group in stream.groups:
        group.held += leaves


class Shuffle(Stage):
    """It reorders the reads, or after a stage that makes new items is a buffer."""

    size: int
    weight = 3
    shapes = ANY_SHAPE
    choices = ((2, 7, 30, 300),)

    def fits(self, stream):
        """The manual leaves open whether the count stays fixed after these."""
        return not stream.fixed or not ("Rebatch" in stream.history or {"Take", "Repeat"} <= set(stream.history))

    def build(self, pipe, batch_size):
        return pipe.shuffle(self.size)

    def expect(self, stream):
        if {"Mix", "FlatMap", "Batch", "Unbatch", "Pack", "Bucket", "Fill"} & set(stream.history) or (
            "Take" in stream.history and not stream.fixed
        ):
            _hold(stream, self.size * stream.width)


class Batch(Stage):
    """Its size is the job's, so it can change at a restart."""

    drop_last: bool
    as_list: bool
    weight = 2
    shapes = ("samples", "batches", "rows")
    choices = ((False, False, False, True), (False, False, True))

    def fits(self, stream):
        return self.as_list or stream.shape != "batches"  # the last may be short, and so would not stack

    def build(self, pipe, batch_size):
        return pipe.batch(batch_size, self.drop_last, list if self.as_list else None)

    def expect(self, stream):
        sizes = stream.conditions.batch_sizes
        _group(stream, sizes[-1], max(sizes), self.drop_last)


class Rebatch(Stage):
    """`unbatch` straight after `batch`, which keeps the count fixed."""

    size: int
    choices = ((2, 5),)

    def build(self, pipe, batch_size):
        return pipe.batch(self.size).unbatch().map_dict(cls=int)


class Unbatch(Stage):
    """`unbatch` after a stage that works on whole batches."""

    weight = 6
    shapes = ("batches",)

    def build(self, pipe, batch_size):
        return pipe.map(lambda batch: batch).unbatch().map_dict(cls=int)

    def expect(self, stream):
        stream.count_depends_on_data()
        stream.shape = "samples"
        stream.width = 1


def _dimensions(sample):
    return 1 + scatter(sample["cls"], 0) % 3, 1


def _without_bucket(samples):
    """Or the sources of a mix would differ in their fields."""
    return {name: values for name, values in default_collate(samples).items() if name != "__bucket__"}


class Bucket(Stage):
    """Three buckets."""

    by: str
    size: int
    buffer: int
    drop_last: bool
    sync: bool
    weight = 1.5
    choices = (("key", "cost", "aspect"), (2, 5), (4, 20), (False, False, False, True), (False, False, True))

    def build(self, pipe, batch_size):
        options = {"buffer": self.buffer, "drop_last": self.drop_last, "sync": self.sync}
        if self.by == "aspect":
            buckets = sf.image.AspectBuckets([(1, 1), (1, 2), (1, 3)], dimensions=_dimensions)
            return pipe.bucket(key=buckets, size=self.size, collate=_without_bucket, **options)
        if self.by == "cost":
            return pipe.bucket(lambda sample: 1 + scatter(sample["cls"], 0) % 3, self.size, **options)
        return pipe.bucket(key=lambda sample: scatter(sample["cls"], 0) % 3, size=self.size, **options)

    def expect(self, stream):
        _hold(stream, self.buffer if self.sync else 3 * self.size)
        _group(stream, 3 * self.size, 3 * self.size, self.drop_last)
        stream.width = self.size


class Fill(Stage):
    """`pack_samples`, with costs from 1 to 3."""

    budget: int
    buffer: int
    choices = ((3, 7), (2, 12))

    def build(self, pipe, batch_size):
        return pipe.pack_samples(
            lambda sample: 1 + scatter(sample["cls"], 0) % 3, self.budget, buffer=self.buffer, collate=default_collate
        )

    def expect(self, stream):
        _hold(stream, self.buffer)
        _group(stream, self.budget, self.budget, False)


class Pack(Stage):
    """Gives each sample up to five tokens, and packs them with a second field."""

    length: int
    fit: bool
    salt: int
    weight = 1.5
    choices = ((4, 9, 16), (False, True), range(100))

    def build(self, pipe, batch_size):
        documents = pipe.map(lambda sample: dict.fromkeys(("cls", "labels"), children(sample["cls"], self.salt, 5)))
        options = {"overflow": "fit", "buffer": 4} if self.fit else {}
        return documents.pack(self.length, ["cls", "labels"], **options)

    def expect(self, stream):
        stream.replace_leaves(lambda leaf, key: children(leaf, self.salt, 5), 5)
        _hold(stream, 4 * self.length if self.fit else 0)
        stream.least = min(stream.least, 1)
        stream.shape = "rows"
        stream.width = self.length


class Take(Stage):
    """The first items of each rank's pass."""

    count: int
    weight = 1.5
    shapes = ANY_SHAPE
    choices = ((3, 10, 25, 70, 300),)

    def fits(self, stream):
        return not stream.endless or self.count * stream.width <= 4 * stream.size  # more rounds only take longer

    def build(self, pipe, batch_size):
        return pipe.take(self.count)

    def expect(self, stream):
        one_layout = len(stream.conditions.world_sizes) == 1 and stream.conditions.workers == 1
        for group in stream.groups:
            if stream.endless:
                group.rounds = math.inf
            if one_layout and len(stream.groups) == 1 and group.rounds < math.inf:
                group.lost += max(0, group.longest_round * group.rounds + group.added - self.count) + group.added
            else:
                group.lost = math.inf
            group.even = group.even and stream.endless
        if stream.endless:
            stream.cuts_endless = True
            stream.endless = False
            stream.length = (self.count, self.count)
            stream.least = self.count if stream.least else 0
        else:
            stream.length = stream.length and tuple(min(items, self.count) for items in stream.length)
            stream.least = min(stream.least, self.count)


class Repeat(Stage):
    """Several rounds in a pass, or with None, no end."""

    times: int | None
    weight = 4
    shapes = ANY_SHAPE
    choices = ((2, 2, 2, 2, 3, 5, None),)

    def fits(self, stream):
        return not stream.endless

    def build(self, pipe, batch_size):
        return pipe.repeat(self.times)

    def expect(self, stream):
        for group in stream.groups:
            group.rounds *= self.times or 1
            group.lost *= self.times or 1
            group.added *= self.times or 1
            group.even = group.even and not stream.cuts_endless
        if stream.fixed and "Mix" in stream.history and stream.conditions.uneven == "keep":
            stream.count_depends_on_data()  # an exact mix's ranks would drift apart
        if self.times is None:
            stream.endless = True
            stream.length = None
        else:
            stream.length = stream.length and tuple(items * self.times for items in stream.length)
            stream.least *= self.times
