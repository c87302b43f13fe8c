"""The model's data as a token set: each sample is a document that fills one row."""

import functools
from pathlib import Path

import numpy as np

import shardflow as sf
from tests.support.data import damage
from tests.support.tokens import token_set

_LENGTH = 5
_FIRST_TOKEN = 0x7100  # so that a row's bytes stand nowhere else in a shard


def _tokens(number):
    return np.full(_LENGTH, _FIRST_TOKEN + number, "<u2")


@functools.cache
def _folder(data, root):
    """Sound rows cross the edges of what is stored. Damaged ones do not, so that each spoils only itself."""
    folder = Path(root, f"tokens-{data.size}-{data.per_shard}-{data.damaged}")
    if not folder.exists():
        documents = [{"__key__": data.key(number), "input_ids": _tokens(number)} for number in range(data.size)]
        token_set(folder, documents, _LENGTH if data.damaged else 7, max_samples=data.per_shard)
        for number in filter(data.is_bad, range(data.size)):
            damage(folder, _tokens(number).tobytes())
    return folder


def _sample(data, row):
    """A row that is not whole becomes a leak."""
    number = int(row["input_ids"][0]) - _FIRST_TOKEN
    is_whole = row["input_ids"].tolist() == _tokens(number).tolist() and row["segment_ids"].tolist() == [1] * _LENGTH
    return data.sample(number if is_whole else 10**6) | {"__url__": "rows"}


def build(source, root, options):
    data = source.data
    fit = not data.damaged and options["seed"] % 2
    sizes = {"block_size": source.block_size // 6, "window_size": source.window_size and source.window_size // 6}
    rows = sf.tokens(_folder(data, root), _LENGTH, overflow="fit" if fit else "split", **sizes, **options)
    return rows.map(functools.partial(_sample, data))
