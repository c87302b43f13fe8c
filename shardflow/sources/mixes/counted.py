"""An exact mix whose sources have a fixed count, and so has one itself.

Its state is the same on every rank. It has the history of `stints`, and for each source: its `signature`, among how
many `sharers` it divided the room for indexes, and, for growth and statistics, where it stands.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from shardflow.batches.chunk import Chunk, Item
from shardflow.execute.chain import Chain
from shardflow.graph.addresses import MIXED, STAND_IN
from shardflow.graph.memory import CHUNK, Allowance
from shardflow.graph.node import Count, Node
from shardflow.graph.program import Program
from shardflow.graph.recipe import Recipe
from shardflow.graph.snapshots import LazyState
from shardflow.graph.source import Opener, SavedChild, Seat, SourceSetting
from shardflow.graph.states import State, read_count, read_list
from shardflow.plan import split
from shardflow.plan.split import Layout
from shardflow.sources.lane import spot_of
from shardflow.sources.mixes.base import MixNode, MixSource, saved_sources
from shardflow.sources.mixes.stints import Stint, Stints
from shardflow.sources.mixes.stock import Epochs
from shardflow.sources.mixes.weights import Weights
from shardflow.stages.readers import ItemReader

_ROUNDS = 2**32


class CountedMix(MixSource):
    """Reads its sources by ranges of their items, so that they need no state of their own."""

    repeats_children = True

    def __init__(self, recipes: Mapping[str, Recipe], weights: Weights, lanes: int) -> None:
        super().__init__(recipes, weights)
        self.rounds = _ROUNDS * lanes  # a multiple of the lanes, so that each has the same shards in every pass
        self._stints: Stints | None = None

    def stints(self, program: Program) -> Stints:
        """Kept here, since each saved state opens a chain of its own. Growth makes another program."""
        stints = self._stints
        if not stints or stints.program is not program:
            stints = Stints(program, self.weights)
            self._stints = stints
        return stints

    @property
    def counted(self) -> bool:
        return True

    def saved_children(self, state: State, epoch: int) -> dict[str, SavedChild]:
        sources = state["sources"].items()
        return {name: SavedChild(source["signature"], int(source["next_epoch"]), None) for name, source in sources}

    def start(self) -> Opener:
        return _Opener(self)

    def stats(self, program: Program, state: State | None, layout: Layout, counts: Counter[str]) -> dict[str, float]:
        """Over all ranks."""
        sources = state["sources"] if state else {}
        total = max(1, sum(source["given"] for source in sources.values()))
        values = {}
        for name in program.children:
            given = sources[name]["given"] if name in sources else 0
            values[f"mix/{name}/share"] = given / total
            values[f"mix/{name}/epochs"] = given / max(1, sources[name]["length"]) if given else 0.0
        return values


def _signature(child: Program) -> dict[str, str]:
    """Its items are found by counting, so not even its batch size may change."""
    signature = child.signature()
    settings = child.describe_settings()
    inner = [f"{member.name}: {member.signature()}" for member in child.family()[1:]]
    return signature | {"stages": ", ".join(filter(None, [signature["stages"], settings, *inner]))}


class _Opener:
    """Keeps the sources' chains from epoch to epoch."""

    def __init__(self, source: CountedMix) -> None:
        self._source = source
        self._chains: dict[str, Chain] = {}

    def chain(self, setting: SourceSetting, name: str) -> Chain:
        if name not in self._chains:
            self._chains[name] = Chain(setting.program.children[name], setting.resources)
        return self._chains[name]

    def open(self, setting: SourceSetting, state: State | None) -> Node:
        stints = self._source.stints(setting.program)
        sources = saved_sources(setting.program, state, _signature)
        sharers = {name: max(1, read_count(source, "sharers")) for name, source in sources.items()}
        stint, given = stints.present(setting.epoch, read_list(state, "stints"), setting.seat.layout.world_size)
        return _Blending(setting, self, stint, given, sharers)


class _Ranges(Node):
    """Gives some ranges of a source's items, each from a chain that is opened for the rank that it was dealt to."""

    def __init__(self, ranges: Iterator[tuple[int, int]], epochs: Epochs, program: Program, chain: Chain, seat: Seat):
        self._ranges = ranges
        self._epochs = epochs
        self._program = program
        self._chain = chain
        self._seat = seat
        self._node: Node | None = None
        self._wanted = 0  # of that node
        self._rest = (0, 0)  # of the range that it serves

    def _open_next(self) -> bool:
        self.close()
        start, stop = self._rest if self._rest[0] < self._rest[1] else next(self._ranges, (0, 0))
        if start == stop:
            return False
        epoch, world_size, position = spot_of(start)
        length = self._epochs.length(epoch, world_size)
        part = split.part_at(position, length, world_size)
        low, high = split.bounds(length, part, world_size)
        rank = (part + epoch * length) % world_size if self._program.rotates else part
        self._node = self._chain.open(epoch, None, self._seat._replace(layout=Layout(rank, world_size)))
        self._wanted = min(stop - start, high - position)
        self._rest = start + self._wanted, stop
        self._node.skip(position - low)
        self._node.limit(self._wanted)
        return True

    def prepare(self) -> None:
        if self._wanted or self._open_next():
            assert self._node
            self._node.prepare()

    def pull(self, allowance: Allowance) -> Chunk | None:
        if not self._wanted and not self._open_next():
            return None
        chunk = self._node and self._node.pull(Allowance(min(allowance.items, self._wanted), allowance.size))
        assert chunk, "its count is fixed"
        if len(chunk) > self._wanted:
            chunk = chunk.select(slice(self._wanted))
        self._wanted -= len(chunk)
        return chunk

    def close(self) -> None:
        if self._node:
            self._node.close()
            self._node = None


class _Drawing:
    """One rank's items, from its `given`th on. A source is opened when it is first drawn."""

    def __init__(self, mix: "_Blending", rank: int, given: int) -> None:
        self._mix = mix
        self._rank = rank
        self._given = given
        self._starts = mix.stint.blend.counts(np.array([rank]), given)[0].tolist()
        self._ranges: dict[int, _Ranges] = {}
        self._readers: dict[int, ItemReader] = {}

    def _open(self, number: int) -> ItemReader:
        mix = self._mix
        name = mix.stint.names[number]
        stock = mix.stint.stocks[number]
        ranges = stock.ranges(self._rank, self._starts[number])
        node = _Ranges(ranges, stock.epochs, mix.program.children[name], mix.chain(name), mix.seat(name))
        self._ranges[number] = node
        self._readers[number] = ItemReader(node, [], mix.resources.ledger, mix.resources.pull_bytes, 1)
        return self._readers[number]

    def next_sources(self, count: int) -> list[int]:
        """Those that are drawn for the first time all start to read."""
        numbers = self._mix.stint.blend.sources(self._rank, self._given, count)
        if len(self._readers) < len(self._starts):
            for number in dict.fromkeys(numbers):
                if number not in self._readers:
                    self._open(number)
                    self._ranges[number].prepare()
        return numbers

    def take(self, allowance: Allowance) -> Chunk:
        names = self._mix.stint.names
        readers = self._readers
        numbers = self.next_sources(allowance.items)
        room = allowance.size
        items = []
        for number in numbers:
            item: Item | None = readers[number].next()
            assert item, "the blend draws no more than a source has"
            value, address, seed, provenance, size = item
            items.append((value, [MIXED, names[number], address], seed, provenance, size))
            room -= size
            if room < size:
                break
        self._given += len(items)
        for number in set(numbers[: len(items)]):
            readers[number].report()
        return Chunk.of(items)

    def close(self) -> None:
        for number, reader in self._readers.items():
            reader.close()
            self._ranges[number].close()


class _Blending(MixNode):
    """Evens out the ranks at the mix's end, as a source of known size does."""

    def __init__(self, setting: SourceSetting, opener: _Opener, stint: Stint, given: int, sharers: dict[str, int]):
        self.program = setting.program
        self.resources = setting.resources
        self.stint = stint
        self.chain = functools.partial(opener.chain, setting)
        self._setting = setting
        self._given = given
        self._sharers = sharers
        self._drawing: _Drawing | None = None
        self._idle: dict[str, Node] = {}
        self._rank, world_size = setting.seat.layout
        self._own = stint.blend.total_of(self._rank)
        evened = {"keep": self._rank, "drop": world_size - 1}.get(self.program.options.uneven, 0)
        self._length = stint.blend.total_of(evened)
        self._stop = self._length  # sooner, once `limit` has been called

    def seat(self, name: str) -> Seat:
        """The indexes' room decides the order, so a source keeps the share that it started with."""
        return self._setting.seat._replace(sharers=self._sharers.get(name, self.resources.windows))

    def node_of(self, name: str) -> Node:
        if name not in self._idle:
            self._idle[name] = self.chain(name).open(self.stint.before[name].unread.epoch, None, self.seat(name))
        return self._idle[name]

    def _begun(self) -> _Drawing:
        self._drawing = self._drawing or _Drawing(self, self._rank, self._given)
        return self._drawing

    def _wanted(self, most: int) -> int:
        return int(min(most, min(self._own, self._stop) - self._given))

    def prepare(self) -> None:
        if (count := self._wanted(CHUNK // self.resources.lanes_held + 1)) > 0:
            self._begun().next_sources(count)

    def pull(self, allowance: Allowance) -> Chunk | None:
        if self._given >= self._stop:
            return None
        if self._given < self._own:
            chunk = self._begun().take(Allowance(self._wanted(allowance.items), allowance.size))
        else:
            chunk = self._padding(allowance.size)
        self._given += len(chunk)
        return chunk

    def _padding(self, room: int) -> Chunk:
        again = _Drawing(self, self._rank if self._own else 0, 0)
        try:
            chunk = again.take(Allowance(1, room))
        finally:
            again.close()
        chunk.addresses = [[STAND_IN, chunk.addresses[0]]]
        return chunk

    def save(self) -> LazyState:
        return functools.partial(self._state, self._given)

    def _state(self, given: int) -> State:
        stint = self.stint
        sources = {
            name: {
                "signature": _signature(self.program.children[name]),
                "sharers": self.seat(name).sharers,
                "next_epoch": stock.next_epoch(counts),
                "given": stint.before[name].given + int(counts.sum()),
                "length": stock.epochs.length(stint.before[name].unread.epoch, stint.terms["world_size"]),
            }
            for name, stock, counts in zip(stint.names, stint.stocks, stint.counts(given))
        }
        return {
            "stints": [*stint.earlier, stint.terms | {"items": given}] if given else stint.earlier,
            "sources": sources,
        }

    def left(self) -> Count:
        return max(0, self._length - self._given)

    def skip(self, count: int) -> None:
        self._given = int(min(self._given + count, max(self._given, self._length)))

    def limit(self, count: int) -> None:
        self._stop = min(self._stop, self._given + count)

    def close(self) -> None:
        if self._drawing:
            self._drawing.close()
