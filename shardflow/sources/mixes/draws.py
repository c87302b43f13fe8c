"""Which source gives a rank's next items, in a mix whose count depends on the data."""

from typing import Protocol

import numpy as np
from xxhash import xxh3_64_hexdigest

from shardflow.graph.resharding import Resharding
from shardflow.graph.source import SourceSetting
from shardflow.graph.states import State, read_count, read_list
from shardflow.plan import hashing
from shardflow.plan.blend import Blend
from shardflow.sources.mixes.weights import Weights


class Draws(Protocol):
    """Numbers the sources as `Weights.names` does. `drawn` is the number of items that this rank has given."""

    def sources(self, drawn: int, count: int) -> list[int]:
        """Up to `count`, and none only at the end."""

    def retire(self, source: int, drawn: int) -> None:
        """It was drawn, and had nothing left."""

    def state(self) -> State:
        """Its entries in the mix's state."""


class RandomDraws:
    """Each from a counter, and so independent of the others."""

    def __init__(self, weights: Weights, setting: SourceSetting) -> None:
        edges = np.cumsum(weights.phases[0].weights, dtype=np.float64)
        self._edges = edges / edges[-1]
        program = setting.program
        rank = setting.seat.layout.rank
        worker = setting.resources.worker[0]
        self._key = hashing.key("mix", program.options.seed, program.name, setting.epoch, rank, worker)

    def sources(self, drawn: int, count: int) -> list[int]:
        draws = hashing.keys(self._key, np.arange(drawn, drawn + count)) >> np.uint64(11)
        return np.searchsorted(self._edges, draws / 2.0**53, "right").tolist()

    def retire(self, source: int, drawn: int) -> None:
        raise AssertionError("sources repeat for ever")

    def state(self) -> State:
        return {}


class ExactDraws:
    """Follows a `Blend`, which begins anew when a source runs out, or when the weights or the world size have changed.

    Its state says for how many `readers` the blend was made, at what `position` over all of them, and `since` which
    of this rank's items.
    """

    def __init__(self, weights: Weights, setting: SourceSetting, state: State | None) -> None:
        self._weights = weights
        self._key = hashing.key("mix", setting.program.options.seed, setting.program.name, setting.epoch)
        rank, world_size = setting.seat.layout
        worker, workers = setting.resources.worker
        self._reader = rank * workers + worker
        self._readers = world_size * workers
        self._digest = xxh3_64_hexdigest(weights.describe().encode())
        saved = None if state is None else state["exact"]
        drawn = read_count(state, "drawn")
        self._retired = [name for name in read_list(saved, "retired") if name in weights.names]
        if saved and (saved["readers"], saved["weights"]) == (self._readers, self._digest):
            self._begin(read_count(saved, "position"), min(drawn, read_count(saved, "since")))
        else:
            self._begin(_position(state), drawn)

    def _begin(self, position: int, since: int) -> None:
        self._position = position
        self._since = since
        self._blend: Blend | None = None

    def sources(self, drawn: int, count: int) -> list[int]:
        if not self._blend:
            caps = [0 if name in self._retired else None for name in self._weights.names]
            key = hashing.key(self._key, self._position)
            self._blend = Blend(self._weights.phases, caps, self._readers, key, self._position)
        return self._blend.sources(self._reader, drawn - self._since, count)

    def retire(self, source: int, drawn: int) -> None:
        self._retired = [*self._retired, self._weights.names[source]]
        self._begin(self._position + (drawn - self._since) * self._readers, drawn)

    def state(self) -> State:
        own = {"position": self._position, "since": self._since, "retired": self._retired}
        return {"exact": own | {"readers": self._readers, "weights": self._digest}}

    @staticmethod
    def reshard(resharding: Resharding) -> State:
        """A source that had run out on some rank may be dealt more."""
        positions = [_position(each.own) for each in resharding.remainders if each.epoch == resharding.epoch]
        position = sum(positions) // len(positions)
        return {"exact": {"position": position, "since": 0, "retired": [], "readers": 0, "weights": ""}}


def _position(state: State | None) -> int:
    """The items over all ranks, if the others are as far as this one."""
    if state is None:
        return 0
    saved = state["exact"]
    since = max(0, read_count(state, "drawn") - read_count(saved, "since"))
    return read_count(saved, "position") + since * read_count(saved, "readers")
