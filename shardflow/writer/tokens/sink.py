"""Laying documents end to end, and cutting them into samples of one size."""

import json
from typing import Any

import numpy as np

from shardflow.archive.pack import pack
from shardflow.catalog.manifest import Entry
from shardflow.catalog.tokens import format
from shardflow.catalog.tokens.format import KEYS, STARTS, Notes, TokenizerName
from shardflow.errors import ShardflowError
from shardflow.fields.compressed import compress
from shardflow.writer.destination import Destination
from shardflow.writer.sink import Sink
from shardflow.writer.tokens.documents import ID_BYTES, Document


class TokenSink(Sink):
    """A document may go on in the next sample, but never in the next shard."""

    def __init__(
        self,
        destination: Destination,
        max_bytes: int | None,
        max_documents: int | None,
        tokenizer: TokenizerName,
        eos: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._eos = eos
        self._sample_tokens = format.SAMPLE_TOKENS
        earlier = [*(destination.before.shards if destination.before else ()), *destination.journal.shards]
        self._names = set(earlier[-1]["tokens"]["fields"]) - {"input_ids"} if earlier else None
        super().__init__(destination, max_bytes, max_documents)

    def _reset(self) -> None:
        super()._reset()
        self._waiting: list[Document] = []  # those with tokens that are in no sample yet
        self._starts: list[int] = []  # of each of them, counted from the shard's first token
        self._written = 0
        self._count = 0
        self._lengths: list[int] = []
        self._dtypes: dict[str, set[str]] = {}

    def is_full(self, document: Any) -> bool:
        """What is not yet in a sample is taken to need as many bytes a token as what is, or else two for each field."""
        each = self._size / self._written if self._written else 2 * (1 + len(document.others))
        size = each * (self._count + len(document.data) // ID_BYTES)
        return len(self._lengths) == self._max_samples or (bool(self._lengths) and size > self._max_bytes)

    def clashes(self, document: Any) -> bool:
        return False

    def add(self, document: Any) -> None:
        if self._names is None:
            self._names = set(document.others)
        elif self._names != document.others.keys():
            raise ShardflowError(
                f'document "{document.key}" has the fields {sorted({"input_ids", *document.others})}, and those before '
                f"it have {sorted({'input_ids', *self._names})}; all of a token set's must have the same"
            )
        length = len(document.data) // ID_BYTES
        self._waiting.append(document)
        self._starts.append(self._count)
        self._lengths.append(length)
        self._count += length
        while self._count - self._written >= self._sample_tokens:
            self._add_sample(self._sample_tokens)

    def _add_sample(self, count: int) -> None:
        low = self._written
        self._written += count
        ids = [np.frombuffer(document.data, np.uint32) for document in self._waiting]
        fields = {"input_ids": ids} | {
            name: [each.others[name] for each in self._waiting] for name in sorted(self._names or ())
        }
        members = {}
        for name, parts in fields.items():
            parts[-1] = parts[-1][: self._written - self._starts[-1]]
            parts[0] = parts[0][low - self._starts[0] :]
            values = format.narrowest(np.concatenate(parts))
            self._dtypes.setdefault(name, set()).add(values.dtype.name)
            members[format.member_of(name)] = format.array_bytes(values)
        starts = np.array(self._starts) - low
        members[STARTS] = format.array_bytes(format.narrowest(starts[starts >= 0]))
        members[KEYS] = compress(KEYS, json.dumps([each.key for each in self._waiting], separators=(",", ":")).encode())
        stem = self._destination.shard_name(self._number).removesuffix(".tar")
        super().add(pack(f"{stem}-{low // self._sample_tokens:06d}", members))
        goes_on = self._count > self._written
        del self._waiting[: len(self._waiting) - goes_on]
        del self._starts[: len(self._starts) - goes_on]

    def cut(self, **progress: Any) -> None:
        if self._waiting:
            self._add_sample(self._count - self._written)
        super().cut(**progress)

    def _noted(self, entry: Entry) -> Entry:
        notes = Notes(
            count=self._count,
            documents=len(self._lengths),
            shortest=min(self._lengths),
            longest=max(self._lengths),
            sample_tokens=self._sample_tokens,
            fields={name: format.widest(dtypes) for name, dtypes in self._dtypes.items()},
            tokenizer=self._tokenizer.name,
            identity=self._tokenizer.identity,
            eos=self._eos,
        )
        entry["tokens"] = notes.stored()
        return entry
