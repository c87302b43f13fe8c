"""The entries in the table of stages that treat each item by itself."""

import math
import threading

from xxhash import xxh3_64_intdigest

from tests.model.data import children, leaves_of, scatter
from tests.model.stage import ANY_SHAPE, Stage


class OneOffError(Exception):
    """What the user's code raises once."""


class _Fuse:
    """Once armed, it lets some calls pass and fails the next."""

    def __init__(self):
        self._lock = threading.Lock()
        self._left = -1

    def arm(self, calls):
        with self._lock:
            self._left = calls

    def burn(self):
        with self._lock:
            self._left -= 1
            if self._left == -1:
                raise OneOffError


FUSE = _Fuse()


def _fail_if_armed(item):
    FUSE.burn()
    return item


class FailsOnce(Stage):
    """A `map` that passes everything on, until a scenario arms `FUSE`."""

    weight = 3
    shapes = ANY_SHAPE

    def build(self, pipe, batch_size):
        return pipe.map(_fail_if_armed)


class Noise(Stage):
    """A random `map`, whose draws a resumed run must repeat."""

    def build(self, pipe, batch_size):
        return pipe.map(lambda sample, rng: sample | {"txt": str(rng.integers(10**6))}, rng=True)


class Fields(Stage):
    """The stages that only move fields about, there and back again."""

    def build(self, pipe, batch_size):
        tuples = pipe.rename(label="cls").map_dict(label=int).to_tuple("__key__", "__url__", "label", "txt")
        return tuples.map(lambda values: dict(zip(("__key__", "__url__", "cls", "txt"), values)))


class Filter(Stage):
    """Drops one sample in `every`."""

    every: int
    salt: int
    weight = 3
    choices = ((2, 3, 10), range(100))

    def build(self, pipe, batch_size):
        return pipe.filter(lambda sample: scatter(sample["cls"], self.salt) % self.every)

    def expect(self, stream):
        stream.replace_leaves(lambda leaf, key: [leaf] if scatter(leaf, self.salt) % self.every else [])
        stream.count_depends_on_data()


class Split(Stage):
    """One part of a split in two."""

    part: int
    salt: str
    choices = ((0, 1), ("", "other"))

    def fits(self, stream):
        return not stream.token_rows

    def build(self, pipe, batch_size):
        return pipe.split(0.6, 0.4, salt=self.salt)[self.part]

    def _part_of(self, key):
        # Users' held-out sets rest on this hash, so it is pinned here.
        return int(xxh3_64_intdigest(f"{self.salt}\0{key}".encode()) / 2**64 >= 0.6)

    def expect(self, stream):
        stream.replace_leaves(lambda leaf, key: [leaf] if self._part_of(key) == self.part else [])
        stream.count_depends_on_data()


class FlatMap(Stage):
    """Gives each sample up to `most` children, which keep its key."""

    most: int
    salt: int
    weight = 2
    choices = ((2, 3), range(100))

    def build(self, pipe, batch_size):
        return pipe.flat_map(lambda s: [s | {"cls": leaf} for leaf in children(s["cls"], self.salt, self.most)])

    def expect(self, stream):
        stream.replace_leaves(lambda leaf, key: children(leaf, self.salt, self.most), self.most)
        stream.count_depends_on_data()


class Fragile(Stage):
    """A `map` that always fails on the items with certain leaves, under its own `errors`."""

    errors: str
    every: int
    salt: int
    weight = 3
    shapes = ANY_SHAPE
    choices = (("skip", "replace"), (9, 60), range(100))

    def _is_bad(self, leaf):
        return scatter(leaf, self.salt) % self.every == 0

    def _map(self, item):
        if any(map(self._is_bad, leaves_of(item))):
            raise ValueError("a bad item")
        return item

    def _bad_in_round(self, group):
        return sum(group.most(leaf) for leaf in group.keys if self._is_bad(leaf))

    def fits(self, stream):
        """Most items are sound, or there would be no stand-in to find."""
        return all(self._bad_in_round(group) * stream.width * 3 <= group.shortest_round for group in stream.groups)

    def build(self, pipe, batch_size):
        return pipe.map(self._map, errors=self.errors)

    def expect(self, stream):
        bad = sum(group.rounds * count for group in stream.groups if (count := self._bad_in_round(group)))
        least = stream.least
        for group in stream.groups if bad else ():
            # A bad item takes its sound leaves with it, and in a mix they may be another source's.
            items = math.inf if len(stream.groups) > 1 and stream.width > 1 else bad + group.added
            if stream.width > 1:
                group.lost += items * stream.width
            if self.errors == "replace":
                group.added += items * stream.width
        stream.replace_leaves(lambda leaf, key: [] if self._is_bad(leaf) else [leaf])
        if self.errors == "skip":
            stream.count_depends_on_data()
        else:
            stream.least = least
