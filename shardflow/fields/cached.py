"""Keeping what a decoder has made. It goes by the file's bytes and the decoder's settings, so it cannot be stale."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from shardflow.fields.base import Decoder, Seeds
from shardflow.limits import Limits
from shardflow.pools.shared_store import SharedStore


def can_be_cached(decoder: Any) -> bool:
    return isinstance(decoder, Decoder) and decoder.costly and not decoder.draws


class Cached(Decoder):
    """Each value that it gives is a new copy."""

    def __init__(self, decoder: Decoder, store: SharedStore) -> None:
        self._decoder = decoder
        self._store = store
        self.tensors = decoder.tensors

    def column(self, datas: Sequence[bytes], seeds: Seeds, limits: Limits) -> tuple[Any, dict[int, str]]:
        settings = xxh3_64_intdigest(repr((self._decoder, limits)).encode())
        keys = [xxh3_128_digest(data, settings) for data in datas]
        values = [found and pickle.loads(found) for found in map(self._store.get, keys)]
        missing = [i for i, value in enumerate(values) if value is None]
        if not missing:
            return values, {}
        made, failed = self._decoder.column([datas[i] for i in missing], [seeds[i] for i in missing], limits)
        for place, (i, value) in enumerate(zip(missing, made)):
            if place not in failed:
                values[i] = value.copy() if isinstance(made, np.ndarray) else value  # a row keeps all others alive
                if self._store.has_room(getattr(value, "nbytes", 0)):
                    self._store.add(keys[i], pickle.dumps(value, protocol=4))
        return values, {missing[place]: cause for place, cause in failed.items()}
