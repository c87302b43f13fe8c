"""Packing token sequences into rows of one length."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardflow.archive.grouping import find_field
from shardflow.errors import SampleError
from shardflow.plan import hashing
from shardflow.stages import columns
from shardflow.stages.addresses import ROW, Address
from shardflow.stages.chunk import Chunk, Item
from shardflow.stages.columns import Stack
from shardflow.stages.node import CHUNK, Lost, Node, Reshaping, Setting, State, Step, Watch, restore
from shardflow.stages.segment import missing_field


@dataclass(slots=True)
class _Document:
    item: Item  # without its value, which may hold far more than the tokens
    field: str
    tokens: np.ndarray
    start: int  # the first token not yet in a row


_Piece = tuple[_Document, int, int]


@dataclass(frozen=True)
class Pack(Step):
    length: int
    field: str | None
    eos: int | None
    fit: bool
    buffer: int
    pad: int

    def signature(self) -> str:
        return f"pack({self.length}, eos={self.eos}" + (f", fit from {self.buffer})" if self.fit else ")")

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Packing(self, upstream, state["held"] if state else [], setting)

    def document(self, item: Item, start: int = 0) -> _Document:
        value, name = item.value, (self.field or "tokens").split(";")[0]
        where = f'{item.origin[0]}: sample "{item.origin[1]}"'
        if isinstance(value, Mapping):
            fields = [field for field in value if field not in ("__key__", "__url__")]
            spec = self.field or (fields[0] if len(fields) == 1 else "tokens")
            if (found := find_field(spec, value)) is None:
                raise SampleError(f'{where}: pack needs the field "{spec}": {missing_field(spec, value).cause}')
            value, name = value[found], name if self.field else found
        tokens = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise SampleError(
                f"{where}: pack needs a flat sequence of integers, not {tokens.dtype.name} of shape {tokens.shape}"
            )
        if self.eos is not None:
            tokens = np.append(tokens.astype(np.int64), self.eos)
        return _Document(item._replace(value=None), name, tokens, start)

    def assemble(self, rows: list[list[_Piece]]) -> Chunk:
        tokens = np.full((len(rows), self.length), self.pad, np.int64)
        positions, segments, counting = np.zeros_like(tokens), np.zeros_like(tokens), np.arange(self.length)
        for row, pieces in enumerate(rows):
            at = 0
            for number, (document, start, stop) in enumerate(pieces, 1):
                span = row, slice(at, at + stop - start)
                tokens[span], positions[span], segments[span] = (
                    document.tokens[start:stop],
                    counting[: stop - start],
                    number,
                )
                at += stop - start
        arrays = {rows[0][0][0].field: tokens, "position_ids": positions, "segment_ids": segments}
        return Chunk(
            columns.dicts({name: Stack(array, True) for name, array in arrays.items()}),
            [[ROW, [[document.item.address, start, stop] for document, start, stop in pieces]] for pieces in rows],
            np.array([hashing.key(pieces[0][0].item.seed, pieces[0][1]) for pieces in rows], np.uint64),
            [pieces[0][0].item.origin for pieces in rows],
        )


class _Packing(Reshaping):
    def __init__(self, step: Pack, upstream: Node, saved: list[list[Any]], setting: Setting) -> None:
        self._step, self.upstream, self._saved, self._counts = step, upstream, saved, setting.counts
        self._documents: deque[_Document] = deque()
        self._watch = Watch(upstream, "pack")

    def _refill(self) -> bool:
        """False at the end of the input."""
        if not (chunk := self.upstream.pull(CHUNK)):
            return False
        documents = [document for document in map(self._step.document, chunk.split()) if len(document.tokens)]
        self._documents += documents
        self._watch.passed() if documents else self._watch.dropped(chunk.addresses)
        return True

    def _cut(self, document: _Document, room: int) -> _Piece:
        start, document.start = document.start, min(len(document.tokens), document.start + room)
        return document, start, document.start

    def _split_row(self) -> list[_Piece]:
        pieces, room = [], self._step.length
        while room and (self._documents or self._refill()):
            if self._documents:
                pieces.append(self._cut(document := self._documents[0], room))
                room -= document.start - pieces[-1][1]
                if document.start == len(document.tokens):
                    self._documents.popleft()
        return pieces

    def _fitted_row(self) -> list[_Piece]:
        """The oldest document, so that none waits for ever, and then the longest that still fit."""
        while len(self._documents) < self._step.buffer and self._refill():
            pass
        candidates = [self._documents.popleft() for _ in range(min(len(self._documents), self._step.buffer))]
        pieces: list[_Piece] = []
        room = self._step.length
        for document in candidates[:1] + sorted(candidates[1:], key=lambda d: d.start - len(d.tokens)):
            if not pieces or len(document.tokens) - document.start <= room:
                pieces.append(self._cut(document, room))
                room -= document.start - pieces[-1][1]
        self._documents.extendleft(d for d in reversed(candidates) if d.start < len(d.tokens))
        return pieces

    def pull(self, most: int) -> Chunk | None:
        if self._saved:
            items = restore(self.upstream, [address for address, _ in self._saved])
            self._documents += (self._step.document(item, start) for item, (_, start) in zip(items, self._saved))
            self._saved = []
            if any(document.start >= len(document.tokens) for document in self._documents):
                raise Lost.because("a document now has fewer tokens")
        rows: list[list[_Piece]] = []
        most = max(1, min(most, 2**18 // self._step.length))
        while len(rows) < most and (pieces := self._fitted_row() if self._step.fit else self._split_row()):
            rows.append(pieces)
        self._counts["pack_tokens"] += sum(stop - start for pieces in rows for _, start, stop in pieces)
        self._counts["pack_slots"] += len(rows) * self._step.length
        return self._step.assemble(rows) if rows else None

    def state(self) -> list[State]:
        return [*self.upstream.state(), {"held": self._saved or [[d.item.address, d.start] for d in self._documents]}]

    def derive(self, addresses: list[Address], trial: bool = False) -> Chunk:
        items = iter(self.upstream.derive([piece[0] for _, pieces in addresses for piece in pieces], trial).split())
        rows = [
            [(self._step.document(next(items)), start, stop) for _, start, stop in pieces] for _, pieces in addresses
        ]
        if trial:  # the stand-in's length was not known when it was chosen
            rows = [[(d, start, min(stop, len(d.tokens))) for d, start, stop in pieces] for pieces in rows]
        if any(stop > len(document.tokens) for pieces in rows for document, _, stop in pieces):
            raise Lost.because("a document now has fewer tokens")
        return self._step.assemble(rows)

    def stand_in(self, address: Address, attempt: int) -> Address:
        return [ROW, [[self.upstream.stand_in(address[1][0][0], attempt), 0, self._step.length]]]
