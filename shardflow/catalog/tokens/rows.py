"""A token set seen as rows of one length. To the plan, its rows are a shard's samples."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from shardflow.catalog import patterns
from shardflow.catalog.dataset import ShardSet, say_once
from shardflow.catalog.tokens import fit_cache, format
from shardflow.catalog.tokens.documents import Documents
from shardflow.catalog.tokens.format import STARTS, TokenizerName
from shardflow.deferred import cached
from shardflow.errors import ShardflowError
from shardflow.plan.copies import Portions
from shardflow.progress import progress
from shardflow.storage import urls

MADE_FIELDS = ("position_ids", "segment_ids")
SAME_TOKENIZER = 'If their ids agree, say so with sf.tokens(..., tokenizer="NAME") and one name for all'

_ROW_OVERHEAD = 256  # about what a row holds in a window besides its tokens. It decides the order
_PACKING_THREADS = 8


class RowLayout(NamedTuple):
    """How tokens are cut into rows."""

    length: int
    overlap: int
    fit: bool
    too_long: str

    @property
    def stride(self) -> int:
        return self.length - self.overlap

    def describe(self) -> str:
        if self.fit:
            return f"rows of {self.length} tokens, fitted, too_long={self.too_long}"
        return f"rows of {self.length} tokens, overlap={self.overlap}"


class RowSet(ShardSet):
    """`stored` has the fields that a row is read with, and for each, the type in which it waits for its turn."""

    def __init__(
        self,
        source: patterns.Source,
        layout: RowLayout,
        row_fields: Sequence[str] | None,
        tokenizer: str | None,
        **options: Any,
    ) -> None:
        super().__init__(source, quiet=True, **options)
        self.require_index("sf.tokens")
        self.layout = layout
        self.notes = format.notes_of(self.table, self.name)
        self.tokenizer = TokenizerName(tokenizer, "") if tokenizer else self._own_tokenizer()
        self.row_fields = self._choose(row_fields)
        names = [self.origin(field) for field in self.row_fields if field not in MADE_FIELDS]
        self.stored = {name: format.widest(notes.fields[name] for notes in self.notes) for name in names}
        self.marks_documents = any(field in MADE_FIELDS for field in self.row_fields)
        members = [format.member_of(name) for name in names]
        if self.marks_documents:
            members.append(STARTS)
        self.keep = frozenset(members).__contains__
        self.too_long_counts: dict[str, int] = {}
        tokens = np.array([notes.count for notes in self.notes])
        self._counts = self._fit() if layout.fit else np.maximum(1, -(-(tokens - layout.overlap) // layout.stride))

    def _own_tokenizer(self) -> TokenizerName:
        shards = (urls.redact(shard.url) for shard in self.table.shards)
        format.refuse_other_tokenizers(zip(shards, (notes.tokenizer_name for notes in self.notes)), SAME_TOKENIZER)
        return self.notes[0].tokenizer_name

    def origin(self, field: str) -> str:
        """The stored field that a row's is read from. Plain text is its own labels."""
        return "input_ids" if field == "labels" and not any(field in notes.fields for notes in self.notes) else field

    def _choose(self, wanted: Sequence[str] | None) -> list[str]:
        known = [*dict.fromkeys(name for notes in self.notes for name in notes.fields), *MADE_FIELDS]
        for field in wanted or known:
            name = self.origin(field)
            if name not in known:
                raise ShardflowError(f'{self.name}: its rows have no field "{field}"; they have {", ".join(known)}')
            if name != field and "loss_mask" in known and "loss_mask" not in (wanted or known):
                raise ShardflowError(
                    f'{self.name}: it has no "labels", and its tokens would not heed its "loss_mask"; ask for that '
                    "too, and let sf.packed_collate() make the labels"
                )
            if name not in MADE_FIELDS and not all(name in notes.fields for notes in self.notes):
                raise ShardflowError(
                    f'{self.name}: only some of its shards have the field "{field}"; leave it out with fields=, or '
                    "read each set by itself and use sf.mix"
                )
        return list(dict.fromkeys(wanted or known))

    def packing(self, documents: Documents, shard: int) -> fit_cache.Packing:
        layout = self.layout
        return fit_cache.packing(documents, shard, self.table.contents[shard], layout.length, layout.too_long)

    def _fit(self) -> np.ndarray:
        documents = Documents(self, self.notes)

        def count(shard: int) -> tuple[int, int, int]:
            packing = self.packing(documents, shard)
            return len(packing), packing.rows.too_long, packing.rows.lost_tokens

        found = []
        pool = ThreadPoolExecutor(_PACKING_THREADS, "shardflow-io")
        try:
            with progress(f"Packing {self.name}", len(self.notes)) as advance:
                for counts in pool.map(count, range(len(self.notes))):
                    found.append(counts)
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        rows, too_long, lost_tokens = np.array(found).T
        self.too_long_counts = {"too_long_documents": int(too_long.sum()), "too_long_tokens": int(lost_tokens.sum())}
        self._report_too_long(int(rows.sum()))
        return rows

    def _report_too_long(self, rows: int) -> None:
        documents, tokens = self.too_long_counts.values()
        layout = self.layout
        if not rows:
            raise ShardflowError(f"{self.name}: all of its documents are longer than {layout.length:,} tokens")
        if tokens:
            say_once(
                f"{self.name}: {documents:,} of {sum(notes.documents for notes in self.notes):,} documents are longer "
                f'than {layout.length:,} tokens; too_long="{layout.too_long}" leaves out {tokens:,} of '
                f"{sum(notes.count for notes in self.notes):,} tokens"
            )

    @property
    def item_counts(self) -> np.ndarray:
        return self._counts

    @cached
    def firsts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._counts)])

    def _row_bytes(self, dtypes: Sequence[str]) -> int:
        return self.layout.length * sum(np.dtype(dtype).itemsize for dtype in dtypes) + _ROW_OVERHEAD

    @cached
    def mean_sizes(self) -> np.ndarray:
        return np.full(len(self.notes), self._row_bytes(list(self.stored.values())))

    def portions(self, shard_count: int | None = None) -> Portions:
        """By all stored fields, so that `fields=` changes no order."""
        counts = self._counts[:shard_count]
        row_bytes = [self._row_bytes(list(notes.fields.values())) for notes in self.notes[:shard_count]]
        return Portions.whole(counts, counts * np.array(row_bytes))

    def _describe(self, shard_count: int) -> str:
        return f"{int(self.firsts[shard_count]):,} {self.layout.describe()}, of {self.table.identity(shard_count)}"
