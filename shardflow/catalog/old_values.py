"""Warning where a side set has a gap, and an earlier value of the field passes for its own."""

from collections.abc import Sequence

import numpy as np

from shardflow.archive.gathering import Gathering
from shardflow.catalog.dataset import say_once
from shardflow.catalog.reader import Reader
from shardflow.catalog.sides import MISSING


class OldValues:
    """Watches the reads of a source and of its side sets. These are the layers, and the source is number 0."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._fields: dict[int, frozenset[str]] = {}  # of each side set, in the shards seen so far

    def look_in(self, shard: int, gatherings: Sequence[Gathering]) -> None:
        """`gatherings` are what is read from each layer."""
        for layer in range(1, len(self._readers)):
            fields = self._fields_of(layer, shard)
            for earlier in range(layer):
                if read := fields.intersection(gatherings[earlier].fields()):
                    say_once(
                        f'{self._readers[layer].shards.name}: it has no "{min(read)}" for some samples, so they keep '
                        "their old one. If that is not meant, make the side set again for these samples, or leave "
                        "them out with a view"
                    )

    def _fields_of(self, layer: int, shard: int) -> frozenset[str]:
        """A shard with no values does not tell, so then one that has some is asked."""
        reader = self._readers[layer]
        fields = self._fields.get(layer, frozenset()).union(reader.index(shard).fields) - {MISSING}
        if not fields:
            table = reader.shards.table
            with_values = np.flatnonzero(table.missing < table.counts)
            if len(with_values):
                fields = frozenset(reader.index(int(with_values[0])).fields) - {MISSING}
        self._fields[layer] = fields
        return fields
