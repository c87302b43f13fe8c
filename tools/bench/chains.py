"""The sources and chains whose memory is measured, at any size of sample. The tests run them scaled down."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardflow as sf

BATCH = 2
BUFFER = 4
ROW = 2048
ROWS_IN_A_BATCH = 8
PACKED_BATCH_BYTES = ROWS_IN_A_BATCH * ROW * 3 * 8  # a packed row is three arrays of int64
_COPIES = 100


def write_samples(folder, sizes):
    """One indexed shard with a sample of each size."""
    with sf.ShardWriter(folder) as out:
        for number, size in enumerate(sizes):
            out.write({"__key__": f"{number:06d}", "bin": b"x" * size})


def write_documents(folder, count):
    """Token sequences, 200 long on average."""
    random = np.random.default_rng(0)
    with sf.ShardWriter(folder) as out:
        for number, length in enumerate(random.integers(20, 381, count)):
            out.write({"__key__": f"{number:06d}", "npy": random.integers(50_000, size=length, dtype=np.uint16)})


@dataclass(frozen=True)
class Blobs:
    """A map-style dataset that makes each sample anew, as one that reads files does."""

    size: int

    def __len__(self):
        return 10_000

    def __getitem__(self, number):
        return {"__key__": f"{number:06d}", "bin": b"x" * self.size}


@dataclass(frozen=True)
class Sources:
    """Each kind of source, over samples of up to `size` bytes. The folder's shards are named many times over."""

    folder: Path
    size: int
    budget: int

    @property
    def window(self):
        """A quarter of the budget, as with the defaults. The window decides the order, so it cannot follow `memory`."""
        return self.budget // 4

    def indexed(self, seed=0):
        return sf.shards([self.folder] * _COPIES, seed=seed, window_size=self.window)

    def with_default_window(self, seed=0):
        return sf.shards([self.folder] * _COPIES, seed=seed)

    def streamed(self, window=None):
        return sf.shards(sorted(self.folder.glob("*.tar")) * _COPIES, index=False, window_size=window)

    def dataset(self):
        return sf.from_dataset(Blobs(self.size))

    def mix(self, seed=0, then=lambda pipe: pipe):
        return sf.mix({name: then(self.with_default_window(seed + n)) for n, name in enumerate("ab")}, seed=seed)


@dataclass(frozen=True)
class Chain:
    """A pipeline over `Sources`, and how many samples its buffers and buckets were told to hold."""

    build: Callable[[Sources], sf.Pipeline]
    sized_samples: int = 0

    def bound(self, sources):
        """The promise: the budget, plus two batches and what the user sized in items."""
        return sources.budget + (2 * BATCH + self.sized_samples) * sources.size


def _rewritten(sample):
    """With new bytes, as a real function's result has."""
    return sample | {"bin": sample["bin"].upper()}


def _twice(sample):
    return [sample, _rewritten(sample)]


def _is_even(sample):
    return int(sample["__key__"]) % 2 == 0


SOURCES = {
    "indexed": Chain(lambda s: s.indexed().batch(BATCH)),
    "indexed, shuffled": Chain(lambda s: s.indexed().shuffle().batch(BATCH)),
    "indexed, shuffled in the default window": Chain(lambda s: s.with_default_window().shuffle().batch(BATCH)),
    "streamed": Chain(lambda s: s.streamed().batch(BATCH)),
    "streamed, shuffled": Chain(lambda s: s.streamed(s.window).shuffle().batch(BATCH)),
    "streamed, shuffled in a window past the budget": Chain(lambda s: s.streamed(2 * s.budget).shuffle().batch(BATCH)),
}
CHAINS = SOURCES | {
    "from_dataset": Chain(lambda s: s.dataset().batch(BATCH)),
    "map": Chain(lambda s: s.indexed().map(_rewritten).batch(BATCH)),
    "filter": Chain(lambda s: s.indexed().filter(_is_even).batch(BATCH)),
    "flat_map": Chain(lambda s: s.indexed().flat_map(_twice).batch(BATCH)),
    "buffer": Chain(lambda s: s.indexed().flat_map(_twice).shuffle(BUFFER).batch(BATCH), BUFFER),
    "batch, then shuffle": Chain(lambda s: s.indexed().batch(BATCH).shuffle(BUFFER), BUFFER * BATCH),
    "mix": Chain(lambda s: s.mix().batch(BATCH)),
    "nested mix": Chain(lambda s: sf.mix({"left": s.mix(0), "right": s.mix(2)}).batch(BATCH)),
    "mix, then bucket": Chain(lambda s: s.mix().bucket(key=_is_even, size=BATCH, buffer=BUFFER), BUFFER),
    "mix of batched sources": Chain(lambda s: s.mix(then=lambda pipe: pipe.batch(BATCH))),
}


def _documents(folder, count):
    return {f"{seed:03d}": sf.shards(folder, seed=seed).shuffle().decode() for seed in range(count)}


def packed_then_mixed(folder, count):
    sources = {name: pipe.pack(ROW, "npy") for name, pipe in _documents(folder, count).items()}
    return sf.mix(sources).batch(ROWS_IN_A_BATCH)


def mixed_then_packed(folder, count):
    return sf.mix(_documents(folder, count)).pack(ROW, "npy").batch(ROWS_IN_A_BATCH)
