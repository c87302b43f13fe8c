"""Running an epoch against storage that misbehaves."""

import functools
import itertools

import shardflow as sf
from tests.support.data import plain


def epoch(source, workers="auto", **options):
    """The batches, and the loader's statistics."""
    pipe = sf.shards(source, block_size="128KiB", window_size="512KiB", **options).shuffle().batch(16)
    with sf.Loader(pipe, workers=workers) as loader:
        return plain(list(loader)), loader.stats()


@functools.cache
def sound_batches(folder, index="auto"):
    return epoch(folder, index=index)[0]


def in_turn(*faults, most=10**9):
    turns = itertools.islice(itertools.cycle(faults), most)
    return lambda request: next(turns, None) if request.command == "GET" else None


def is_read_of_shard(request):
    """As against a look at its first byte."""
    return request.path.partition("?")[0].endswith(".tar") and request.headers["Range"] != "bytes=0-0"


def on_shards(*faults):
    """The first reads of shards meet these, one each."""
    turns = iter(faults)
    return lambda request: next(turns, None) if is_read_of_shard(request) else None
