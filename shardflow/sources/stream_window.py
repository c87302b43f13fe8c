"""One window of a stream. It decides the order, so if it does not fit in memory it waits in a temporary file."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from shardflow.archive.block import Block, Spans
from shardflow.batches.chunk import Chunk
from shardflow.execute.resources import Resources
from shardflow.graph.addresses import EPOCH_SHIFT
from shardflow.graph.memory import Account, Allowance
from shardflow.graph.program import Program
from shardflow.limits import MiB, format_size
from shardflow.sources.sized import sample_seeds
from shardflow.sources.stream_readers import StreamBlock
from shardflow.sources.window_buffer import WindowBuffer, fitting_cuts, lengths
from shardflow.storage.store import as_storage_error

# Saved states pin these. An address holds a shard, its block's offset in 512-byte units, and a sample of that block.
SAMPLE_BITS = 11
OFFSET_BITS = 32

_OVERSHOOT = 3 * MiB  # a window ends with a whole block, which is no reason to write it out
_SAMPLE_BYTES = 128  # besides its fields


def locate(address: int) -> tuple[int, int, int]:
    """The shard, the block's offset, and the sample's number in that block."""
    rest, number = divmod(address % (1 << EPOCH_SHIFT), 1 << SAMPLE_BITS)
    shard, offset = divmod(rest, 1 << OFFSET_BITS)
    return shard, offset << 9, number


def _sample_sizes(block: Block) -> np.ndarray:
    sizes = np.full(len(block), _SAMPLE_BYTES)
    for name, column in block.columns.items():
        sizes += column.highs - column.lows if isinstance(column, Spans) else lengths(block.column(name), block.gaps)
    return sizes


class StreamWindow:
    """Blocks are added, then `arrange` orders their samples, and `take` gives them out."""

    def __init__(self, program: Program, resources: Resources, epoch: int, room: float) -> None:
        self._program = program
        self._resources = resources
        self._epoch = epoch
        self._room = room
        self._account = Account(resources.ledger)
        self._blocks: list[Block | int] = []  # each block, or where it lies in the file
        self._picks: list[np.ndarray] = []
        self._sizes: list[np.ndarray] = []  # of the picks, for the blocks in the file
        self._places: list[np.ndarray] = []  # each sample's address, without the epoch
        self._file: IO[bytes] | None = None
        self._pieces: Iterator[tuple[WindowBuffer, np.ndarray]] = iter(())
        self._piece: tuple[WindowBuffer, np.ndarray] | None = None
        self.count = 0

    def add(self, found: StreamBlock, picks: np.ndarray) -> None:
        """`picks` are the samples of it that are wanted."""
        size = int(_sample_sizes(found.block).sum())
        base = ((found.shard << OFFSET_BITS) + (found.start >> 9)) << SAMPLE_BITS
        self._blocks.append(found.block)
        self._picks.append(picks)
        self._places.append(np.uint64(base) + picks.astype(np.uint64))
        self.count += len(picks)
        self._account.add(size)
        too_large = self._account.size + size > self._room + _OVERSHOOT  # the next block is likely to be as large
        if self._file or (too_large and len(self._blocks) > 1):
            self._write_out()

    def _write_out(self) -> None:
        if not self._file:
            self._resources.warn_once(
                "a stream's window does not fit in the %s that the loader's memory leaves for it, so it goes through "
                "a temporary file; raise memory=, or lower window_size=",
                format_size(self._room),
            )
        with as_storage_error(f"{tempfile.gettempdir()}, for a window that does not fit in the loader's memory"):
            self._file = self._file or tempfile.TemporaryFile(prefix="shardflow-")  # noqa: SIM115
            for number in range(len(self._sizes), len(self._blocks)):
                block = self._block(number)
                self._sizes.append(_sample_sizes(block)[self._picks[number]])
                self._blocks[number] = self._file.tell()
                pickle.dump(block, self._file, protocol=5)
            self._file.flush()
        self._account.set(0)

    def _block(self, number: int) -> Block:
        block = self._blocks[number]
        if isinstance(block, Block):
            return block
        assert self._file
        self._file.seek(block)
        return pickle.load(self._file)

    def arrange(self, order: np.ndarray | None, used: int = 0) -> None:
        """`order` names the sample for each slot. The first `used` slots are left out."""
        order = (np.arange(self.count) if order is None else order)[used:]
        self._pieces = self._fill_pieces(order)

    def _fill_pieces(self, order: np.ndarray) -> Iterator[tuple[WindowBuffer, np.ndarray]]:
        if not self._file:
            yield self._fill(order)
            return
        sizes = np.concatenate(self._sizes)[order]
        for start, stop in fitting_cuts(sizes, int(max(self._room - 2 * sizes.max(), self._room / 4))):
            yield self._fill(order[start:stop])

    def _fill(self, order: np.ndarray) -> tuple[WindowBuffer, np.ndarray]:
        places = np.concatenate(self._places)[order]
        slots = np.full(self.count, -1)
        slots[order] = np.arange(len(order))
        ends = np.cumsum([len(picks) for picks in self._picks])
        wanted = [(number, each) for number, each in enumerate(np.split(slots, ends[:-1])) if each.max() >= 0]
        self._account.set(0)  # the buffer counts them from here on
        seeds = sample_seeds(self._program.options.seed, self._epoch, places)
        buffer = WindowBuffer(seeds, len(wanted), self._account)
        for place, (number, their_slots) in enumerate(wanted):
            block = self._block(number)
            chosen = their_slots >= 0
            picks = self._picks[number][chosen]
            buffer.put(place, block, None if len(picks) == len(block) else picks, their_slots[chosen])
            del block  # before the next is read from the file
            if not self._file:
                self._blocks[number] = 0  # the buffer may have copied its values
        if not self._file:
            self._blocks = []
        return buffer, places

    def take(self, allowance: Allowance) -> Chunk:
        """There must be a sample left."""
        if not self._piece or self._piece[0].taken == len(self._piece[0]):
            self._piece = next(self._pieces)
        buffer, places = self._piece
        base = self._epoch << EPOCH_SHIFT
        chosen = places[buffer.taken : buffer.taken + buffer.fitting(allowance)]
        return buffer.take([base + place for place in chosen.tolist()])

    def close(self) -> None:
        self._pieces = iter(())
        self._account.close()
        if self._file:
            self._file.close()
