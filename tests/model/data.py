"""The data that scenarios read, and reading the leaves back out of what a loader yields.

A leaf is the smallest thing that can be lost: a sample, a child of `flat_map`, or a token. Each is a number of its
own, in the field "cls", and its lowest digit in base `MOST_SOURCES` says which source of a mix it comes from.
"""

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

import shardflow as sf

MOST_SOURCES = 16
MOST_CHILDREN = 8


@functools.cache
def scatter(leaf, salt):
    """A number that looks random, for the functions that drop, fail or multiply a leaf."""
    return zlib.crc32(b"%d %d" % (salt, leaf)) * 2654435761 >> 16


def children(leaf, salt, most):
    number, source = divmod(leaf, MOST_SOURCES)
    count = scatter(leaf, salt) % (most + 1)
    return [(number * MOST_CHILDREN + child) * MOST_SOURCES + source for child in range(count)]


@dataclass(frozen=True)
class Data:
    """A data set of numbered samples, as shards or as a map-style dataset. If `damaged`, one in 13 is bad."""

    size: int
    per_shard: int
    damaged: bool

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        if self.is_bad(number):
            raise ValueError("a bad sample")
        return self.sample(number) | {"__url__": "memory"}

    def is_bad(self, number):
        return self.damaged and number % 13 == 4

    def key(self, number):
        return f"k{number:04d}"

    def sample(self, number):
        # Some texts take a second TAR block, so that blocks and windows differ in their counts.
        return {"__key__": self.key(number), "cls": number * MOST_SOURCES, "txt": "." * (600 if number % 7 else 1)}

    def shard_sizes(self):
        return [min(self.per_shard, self.size - first) for first in range(0, self.size, self.per_shard)]


@functools.cache
def shards_of(data, root):
    """The folder with this data's shards. They are written at the first call."""
    folder = Path(root, f"{data.size}-{data.per_shard}-{data.damaged}")
    if not folder.exists():
        with sf.ShardWriter(folder, max_samples=data.per_shard) as writer:
            for number in range(data.size):
                damage = {"cls": b"not a number"} if data.is_bad(number) else {}
                writer.write(data.sample(number) | damage)
    return folder


class Batch(NamedTuple):
    """One item that a loader yielded, in a form that == compares."""

    leaves: list  # those that count
    fillers: list  # those that are known to be padding or stand-ins
    noise: list  # what stages with rng=True drew


def _units(item):
    """The leaves of each sample or packed row in an item. A mask has one flag for each of these."""
    if isinstance(item, list):
        return [unit for member in item for unit in _units(member)]
    values = item["cls"]
    if "segment_ids" in item:
        assert item["labels"].equal(values.masked_fill(item["segment_ids"] == 0, -100))
        rows = values.reshape(-1, values.shape[-1]).tolist()
        segments = item["segment_ids"].reshape(-1, values.shape[-1]).tolist()
        return [[token for token, segment in zip(*pair) if segment] for pair in zip(rows, segments)]
    if isinstance(values, torch.Tensor):
        return [[value] for value in values.flatten().tolist()]
    return [[values]]


def leaves_of(item):
    return [leaf for unit in _units(item) for leaf in unit]


def _noise(item):
    if isinstance(item, list):
        return [text for member in item for text in _noise(member)]
    texts = item.get("txt", [])
    return [text for text in ([texts] if isinstance(texts, str) else texts) if text[0] != "."]


def read(item, masked):
    if not masked:
        return Batch(leaves_of(item), [], _noise(item))
    item, valid = item
    batch = Batch([], [], _noise(item))
    for unit, counts in zip(_units(item), valid.flatten().tolist(), strict=True):
        (batch.leaves if counts else batch.fillers).extend(unit)
    return batch
