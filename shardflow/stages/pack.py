"""Packing token sequences into rows of one length."""

import functools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardflow.archive.grouping import RESERVED, find_field
from shardflow.batches import columns
from shardflow.batches.chunk import Address, Chunk, Item
from shardflow.batches.columns import Stack
from shardflow.errors import SampleError
from shardflow.fields.aligned import aligned
from shardflow.graph.addresses import ROW, is_kind, is_valid, locate_members
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Lost, Node
from shardflow.graph.segment import missing_field
from shardflow.graph.states import State, is_count
from shardflow.graph.step import Form, Setting
from shardflow.limits import one_of
from shardflow.plan import hashing
from shardflow.stages.drought import Drought
from shardflow.stages.holding import HoldingStep, PiecewiseNode

log = logging.getLogger("shardflow")


def check_overflow(overflow: str, too_long: str) -> bool:
    """Gives whether documents are kept whole."""
    fit = one_of(overflow, "overflow", ("split", "fit")) == "fit"
    if one_of(too_long, "too_long", ("split", "drop", "truncate")) != "split" and not fit:
        raise ValueError(f'too_long="{too_long}" applies only with overflow="fit"')
    return fit


@dataclass(slots=True)
class _Document:
    """One item's tokens."""

    item: Item  # without its value, which may hold far more than the tokens
    arrays: dict[str, np.ndarray]  # by the row's field; the first has the tokens
    count: int  # of those that go into rows
    start: int = 0  # the first token not yet in a row
    key: int = 0  # under which it is held

    @property
    def remaining(self) -> int:
        return self.count - self.start


_Span = tuple[_Document, int, int]


@functools.lru_cache(64)
def _warn_of_other_fields(packed: tuple[str, ...], fields: tuple[str, ...]) -> None:
    log.warning(
        "pack keeps only the field%s %s, and leaves out %s; to confirm that, drop them first with rename(keep=False)",
        "s" if len(packed) > 1 else "",
        ", ".join(map(repr, packed)),
        ", ".join(repr(field) for field in fields if field not in packed),
    )


@dataclass(frozen=True)
class Pack(HoldingStep):
    """Lays documents end to end, or with `fit`, fills each row with whole ones out of the next `buffer`."""

    length: int
    fields: tuple[str, ...]  # none where items are sequences, or have just one
    eos: int | None
    fit: bool
    buffer: int
    pads: tuple[int | float, ...]
    too_long: str = "split"
    masks: bool = False  # a stand-in's tokens become padding, so that the row's other documents still count

    @property
    def capacity(self) -> int:
        return self.buffer if self.fit else 1

    @property
    def row_bytes(self) -> int:
        return 8 * self.length * (len(self.pads) + 2)

    def signature(self) -> str:
        fit = f", fit from {self.buffer}" if self.fit else ""
        too_long = "" if self.too_long == "split" else f", too_long={self.too_long}"
        return f"pack({self.length}, eos={self.eos}{fit}{too_long})"

    def form_after(self, form: Form) -> Form:
        return Form.ROWS

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Packing(self, upstream, state, setting)

    def _values(self, item: Item) -> dict[str, Any]:
        value = item.value
        if not isinstance(value, Mapping):
            if len(self.fields) > 1:
                raise _refusal(item, f"a dict of the fields {', '.join(self.fields)}, not a {type(value).__name__}")
            return {self.fields[0].split(";")[0] if self.fields else "tokens": value}
        present = tuple([field for field in value if field not in RESERVED])
        found = {}
        for spec in self.fields or (present if len(present) == 1 else ["tokens"]):
            if (field := find_field(spec, value)) is None:
                raise _refusal(item, f'the field "{spec}": {missing_field(spec, value).cause}')
            found[spec.split(";")[0]] = field
        if len(present) > len(found):
            _warn_of_other_fields(tuple(found.values()), present)
        return {name: value[field] for name, field in found.items()}

    def document(self, item: Item) -> _Document:
        try:
            arrays = aligned(self._values(item), self.eos)
        except ValueError as error:
            raise _refusal(item, str(error)) from None
        size = sum(array.nbytes for array in arrays.values())
        count = len(next(iter(arrays.values())))
        return _Document(Item(None, item.address, item.seed, item.provenance, size), arrays, count)

    def assemble(self, rows: list[list[_Span]]) -> Chunk:
        firsts = [spans[0] for spans in rows]
        names = list(firsts[0][0].arrays)
        shape = len(rows), self.length
        values: list[np.ndarray] = [
            np.full(shape, pad, self._dtype(rows, place)) for place, pad in enumerate(self.pads)
        ]
        positions = np.zeros(shape, np.int64)
        segments = np.zeros(shape, np.int64)
        counting = np.arange(self.length)
        for row, spans in enumerate(rows):
            at = 0
            number = 0
            for document, start, stop in spans:
                place = row, slice(at, at + stop - start)
                at += stop - start
                if not self.masks or is_valid(document.item.address):
                    number += 1
                    for array, own in zip(values, document.arrays.values()):
                        array[place] = own[start:stop]
                    positions[place] = counting[: stop - start]
                    segments[place] = number
        arrays = {**dict(zip(names, values)), "position_ids": positions, "segment_ids": segments}
        return Chunk(
            columns.dicts({name: Stack(array, True) for name, array in arrays.items()}),
            [[ROW, [[document.item.address, start, stop] for document, start, stop in spans]] for spans in rows],
            np.array([hashing.key(document.item.seed, start) for document, start, _ in firsts], np.uint64),
            [document.item.provenance for document, _, _ in firsts],
            self.row_bytes * len(rows),
        )

    def _dtype(self, rows: list[list[_Span]], place: int) -> type:
        """By the field's pad and not by its values, which would make it depend on where a chunk ends."""
        if isinstance(self.pads[place], float):
            return np.float32
        if place == 0:
            return np.int64
        for document, _, _ in (span for spans in rows for span in spans):
            name, values = list(document.arrays.items())[place]
            if values.dtype.kind == "f" and len(values):
                raise _refusal(document.item, f'integers in "{name}"; for floats, pass pad={{"{name}": 0.0}}')
        return np.int64


def _refusal(item: Item, need: str) -> SampleError:
    return SampleError(f'{item.provenance[0]}: sample "{item.key}": pack needs {need}')


class _Packing(PiecewiseNode):
    """Holds the documents that it has looked at and not used up."""

    def __init__(self, step: Pack, upstream: Node, state: State | None, setting: Setting) -> None:
        super().__init__(step, upstream, state, setting)
        self._step = step
        self._counts = setting.counts
        self._counts_too_long = not setting.padding
        self._drought = Drought("pack", setting)
        self._documents: deque[_Document] = deque()

    def _read_document(self) -> bool:
        """Hold the next one that has tokens. False at the end of the input."""
        while found := self.take_in():
            key, item, used = found
            document = self._step.document(item)
            document.key = key
            document.start = used
            if document.count > self._step.length and self._step.fit:
                self._shorten(document)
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

    def _shorten(self, document: _Document) -> None:
        step = self._step
        kept = {"drop": 0, "truncate": step.length}.get(step.too_long, document.count)
        if kept < document.count and not self._counts["too_long_tokens"]:
            log.warning(
                'sample "%s" has %d tokens, and is the first that too_long="%s" applies to; stats() counts them',
                document.item.key,
                document.count,
                step.too_long,
            )
        if self._counts_too_long and not document.start:
            self._counts["too_long_documents"] += 1
            self._counts["too_long_tokens"] += document.count - kept
        document.count = kept

    def _cut(self, document: _Document, room: int) -> _Span:
        start = document.start
        document.start = min(document.count, start + room)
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
        longest_first = sorted(oldest_first[1:], key=lambda document: -document.remaining)
        spans: list[_Span] = []
        room = self._step.length
        for document in oldest_first[:1] + longest_first:
            if not spans or document.remaining <= room:
                spans.append(self._cut(document, room))
                room -= document.start - spans[-1][1]
        self._documents = deque(document for document in oldest_first if document.remaining)
        return spans

    def emit(self, allowance: Allowance) -> Chunk | None:
        next_row = self._fitted_row if self._step.fit else self._split_row
        wanted = allowance.fitting(self._step.row_bytes)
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
                spans[0] = document, 0, min(stop, document.count)
                if document.count > stop and self._step.too_long == "drop":
                    raise Lost.because("a document is now too long")
        if any(stop > document.count for spans in rows for document, _, stop in spans):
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
