"""Packing token sequences into rows of one length."""

import functools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shardflow.archive.grouping import RESERVED, find_field
from shardflow.batches import columns
from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.batches.columns import Stack
from shardflow.errors import SampleError
from shardflow.graph.addresses import ROW, is_kind, is_valid, locate_members
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Lost, Node
from shardflow.graph.segment import missing_field
from shardflow.graph.states import State, is_count
from shardflow.graph.step import Form, Setting
from shardflow.plan import hashing
from shardflow.stages.drought import Drought
from shardflow.stages.holding import HoldingStep, PiecewiseNode

log = logging.getLogger("shardflow")

_BYTES_A_TOKEN = 3 * 8  # in a row's three arrays


@dataclass(slots=True)
class _Document:
    """One item's tokens."""

    item: Item  # without its value, which may hold far more than the tokens
    field: str
    tokens: np.ndarray
    start: int = 0  # the first token not yet in a row
    key: int = 0  # under which it is held

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.start


_Span = tuple[_Document, int, int]


@functools.lru_cache(64)
def _warn_of_other_fields(packed: str, fields: tuple[str, ...]) -> None:
    others = ", ".join(repr(field) for field in fields if field != packed)
    log.warning(
        "pack keeps only the field %r, and leaves out %s; to confirm that, drop them first with rename(keep=False)",
        packed,
        others,
    )


@dataclass(frozen=True)
class Pack(HoldingStep):
    """Lays documents end to end, or with `fit`, fills each row with whole ones out of the next `buffer`."""

    length: int
    field: str | None
    eos: int | None
    fit: bool
    buffer: int
    pad: int
    masks: bool = False  # a stand-in's tokens become padding, so that the row's other documents still count

    @property
    def capacity(self) -> int:
        return self.buffer if self.fit else 1

    def signature(self) -> str:
        return f"pack({self.length}, eos={self.eos}" + (f", fit from {self.buffer})" if self.fit else ")")

    def form_after(self, form: Form) -> Form:
        return Form.ROWS

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Packing(self, upstream, state, setting)

    def document(self, item: Item) -> _Document:
        value = item.value
        name = (self.field or "tokens").split(";")[0]
        if isinstance(value, Mapping):
            fields = tuple([field for field in value if field not in RESERVED])
            spec = self.field or (fields[0] if len(fields) == 1 else "tokens")
            if (found := find_field(spec, value)) is None:
                raise _refusal(item, f'the field "{spec}": {missing_field(spec, value).cause}')
            if len(fields) > 1:
                _warn_of_other_fields(found, fields)
            value = value[found]
            name = name if self.field else found
        tokens = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise _refusal(item, f"a flat sequence of integers, not {tokens.dtype.name} of shape {tokens.shape}")
        if self.eos is not None:
            tokens = np.append(tokens.astype(np.int64), self.eos)
        return _Document(Item(None, item.address, item.seed, item.provenance, tokens.nbytes), name, tokens)

    def assemble(self, rows: list[list[_Span]]) -> Chunk:
        tokens = np.full((len(rows), self.length), self.pad, np.int64)
        positions = np.zeros_like(tokens)
        segments = np.zeros_like(tokens)
        counting = np.arange(self.length)
        for row, spans in enumerate(rows):
            at = 0
            number = 0
            for document, start, stop in spans:
                place = row, slice(at, at + stop - start)
                at += stop - start
                if not self.masks or is_valid(document.item.address):
                    number += 1
                    tokens[place] = document.tokens[start:stop]
                    positions[place] = counting[: stop - start]
                    segments[place] = number
        firsts = [spans[0] for spans in rows]
        arrays = {firsts[0][0].field: tokens, "position_ids": positions, "segment_ids": segments}
        return Chunk(
            columns.dicts({name: Stack(array, True) for name, array in arrays.items()}),
            [[ROW, [[document.item.address, start, stop] for document, start, stop in spans]] for spans in rows],
            np.array([hashing.key(document.item.seed, start) for document, start, _ in firsts], np.uint64),
            [document.item.provenance for document, _, _ in firsts],
            _BYTES_A_TOKEN * tokens.size,
        )


def _refusal(item: Item, need: str) -> SampleError:
    return SampleError(f'{item.provenance[0]}: sample "{item.key}": pack needs {need}')


class _Packing(PiecewiseNode):
    """Holds the documents that it has looked at and not used up."""

    def __init__(self, step: Pack, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step
        self._counts = setting.counts
        self._drought = Drought("pack", setting)
        self._documents: deque[_Document] = deque()

    def _read_document(self) -> bool:
        """Hold the next one that has tokens. False at the end of the input."""
        while found := self.take_in():
            key, item, used = found
            document = self._step.document(item)
            document.key = key
            document.start = used
            if document.remaining > 0:
                self._drought.end()
                self._documents.append(document)
                self.held.hold(key, document.item)
                self.note_used(key, document.item, used)
                return True
            if used:
                raise Lost.because("a document now has fewer tokens")
            self._drought.dropped([item.address])
        return False

    def _cut(self, document: _Document, room: int) -> _Span:
        start = document.start
        document.start = min(len(document.tokens), start + room)
        if document.remaining:
            self.note_used(document.key, document.item, document.start)
        else:
            self.held.release(document.key)
        return document, start, document.start

    def _split_row(self) -> list[_Span]:
        spans = []
        room = self._step.length
        while room and (self._documents or self._read_document()):
            document, start, stop = self._cut(self._documents[0], room)
            spans.append((document, start, stop))
            room -= stop - start
            if not document.remaining:
                self._documents.popleft()
        return spans

    def _fitted_row(self) -> list[_Span]:
        """The oldest document, so that none waits for ever, and then the longest that still fit."""
        while len(self._documents) < self._step.buffer and self._read_document():
            pass
        oldest_first = list(self._documents)
        longest_first = sorted(oldest_first[1:], key=lambda document: document.start - len(document.tokens))
        spans: list[_Span] = []
        room = self._step.length
        for document in oldest_first[:1] + longest_first:
            if not spans or len(document.tokens) - document.start <= room:
                spans.append(self._cut(document, room))
                room -= document.start - spans[-1][1]
        self._documents = deque(document for document in oldest_first if document.start < len(document.tokens))
        return spans

    def emit(self, allowance: Allowance) -> Chunk | None:
        next_row = self._fitted_row if self._step.fit else self._split_row
        wanted = allowance.fitting(_BYTES_A_TOKEN * self._step.length)
        rows: list[list[_Span]] = []
        while len(rows) < wanted and (spans := next_row()):
            rows.append(spans)
        self._counts["pack_tokens"] += sum(stop - start for spans in rows for _, start, stop in spans)
        self._counts["pack_slots"] += len(rows) * self._step.length
        return self._step.assemble(rows) if rows else None

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        items = self.upstream.derive([span[0] for _, spans in addresses for span in spans], trial).split()
        documents = map(self._step.document, items)
        rows = [[(next(documents), start, stop) for _, start, stop in spans] for _, spans in addresses]
        for spans in rows:
            document, start, stop = spans[0]
            if (start, stop) == (0, self._step.length):  # as for a stand-in, whose length was not known when chosen
                spans[0] = document, 0, min(stop, len(document.tokens))
        if any(stop > len(document.tokens) for spans in rows for document, _, stop in spans):
            raise Lost.because("a document now has fewer tokens")
        return self._step.assemble(rows)

    def knows(self, address: Address) -> bool:
        if not is_kind(address, ROW) or not address[1]:
            return False
        sound = all(
            is_count(start) and is_count(stop) and start <= stop and self.upstream.knows(document)
            for document, start, stop in address[1]
        )
        return sound and sum(stop - start for _, start, stop in address[1]) <= self._step.length

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        masks = self._step.masks
        rows = [[document for document, _, _ in spans if not masks or is_valid(document)] for _, spans in addresses]
        return locate_members(self.upstream, rows)

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [ROW, [[self.upstream.stand_in(address[1][0][0], attempt), 0, self._step.length]]]
