"""The part of `tokenize` that workers do: from a source's items to documents of tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardflow.archive.grouping import RESERVED
from shardflow.catalog.tokens.format import FIELD_NAME
from shardflow.errors import SampleError, annotate
from shardflow.fields import base
from shardflow.fields.aligned import aligned
from shardflow.fields.decode import decoder_for
from shardflow.limits import Limits
from shardflow.pools.threads import Report
from shardflow.writer.preparing import skipped_or_raised
from shardflow.writer.sources.base import Item, Skip
from shardflow.writer.sources.columns import Row, Unreadable
from shardflow.writer.tokens.tokenizers import Encoder

ID_BYTES = 4
DEFAULT_TEXT = "text"

_NOT_FIELDS = ("position_ids", "segment_ids", "starts")


class Document(NamedTuple):
    """One document's tokens."""

    key: str
    data: bytes  # its input_ids, as uint32
    others: dict[str, np.ndarray]

    def describe(self) -> str:
        fields = f" in input_ids and {', '.join(self.others)}" if self.others else ""
        return f'the first document is "{self.key}", with {len(self.data) // ID_BYTES:,} tokens{fields}'


class _Text(NamedTuple):
    """A document that is still to be encoded."""

    key: str
    text: str


@dataclass
class Tokenize:
    """Has an `encoder` or a `function`."""

    load: Callable[[Any], Any] | None
    encoder: Encoder | None
    function: Callable[[Any], Any] | None
    text: str
    eos: int | None  # to append
    skip_errors: bool
    limits: Limits
    column: str | None = None  # of a table, where its text is all that a row gives
    has_own_process: bool = False

    def __call__(self, items: list[Item], report: Report) -> list[list[Any]]:
        outputs = [self._outputs(*item) for item in items]
        if not self.encoder:
            return outputs
        if self.has_own_process:  # there is one for each core
            self.encoder.keep_to_one_thread()
        encodings = iter(self.encoder.encode([each.text for own in outputs for each in own if type(each) is _Text]))
        end = b"" if self.eos is None else np.uint32(self.eos).tobytes()
        return [
            [_encoded(each.key, next(encodings) + end) if type(each) is _Text else each for each in own]
            for own in outputs
        ]

    def _outputs(self, number: int, payload: Any) -> list[Any]:
        if type(payload) is Skip:
            return [payload]
        key = f"{number:09d}"
        try:
            if self.column and type(payload) is Row and self.column in payload.cells:
                cell = payload.cells[self.column]
                if not isinstance(cell, (bytes, dict, Unreadable)):  # saves making a sample of it, and decoding that
                    return [_checked_text(key, cell)]
            sample = self.load(payload) if self.load else payload
            if isinstance(sample, Mapping) and sample.get("__key__") is not None:
                key = str(sample["__key__"])
            values = self._texts(sample, key) if self.encoder else self._call(sample, key)
            keys = [key] if len(values) == 1 else [f"{key}_{place}" for place in range(len(values))]
            make: Any = _checked_text if self.encoder else self._document
            return list(map(make, keys, values)) or [Skip(key, "it gave no document")]
        except SampleError as error:
            return [skipped_or_raised(key, error, self.skip_errors)]

    def _texts(self, sample: Any, key: str) -> list[Any]:
        """The field that `text` names, or that member of the sample's JSON."""
        if not isinstance(sample, Mapping):
            return [sample]
        for name in (self.text, "txt") if self.text == DEFAULT_TEXT else (self.text,):
            for suffix in ("", ".gz", ".zst"):
                if name + suffix in sample:
                    return [self._decoded(sample[name + suffix], "txt" + suffix, key)]
        for field in sample:
            if base.inner_extension(str(field)) in (*base.JSON, "jsonl", *base.MSGPACK):
                value = self._decoded(sample[field], field, key)
                rows = value if isinstance(value, list) else [value]
                if any(isinstance(row, Mapping) and self.text in row for row in rows):
                    return [row.get(self.text) if isinstance(row, Mapping) else None for row in rows]
        fields = ", ".join(str(field) for field in sample if field not in RESERVED)
        raise SampleError(f'sample "{key}" has no text in "{self.text}"; it has {fields}. --text (text=) names another')

    def _decoded(self, value: Any, field: str, key: str) -> Any:
        decoder = decoder_for(field) if isinstance(value, bytes) else None
        try:
            return decoder.one(value, 0, self.limits) if decoder else value
        except Exception as error:
            raise SampleError(f'sample "{key}": its text cannot be decoded: {base.cause(error)}') from None

    def _call(self, sample: Any, key: str) -> list[Any]:
        assert self.function
        if type(sample) is dict and type(sample.get("json")) is dict:  # a table's row
            sample = sample["json"] | sample
        try:
            result = self.function(sample)
            result = list(result) if isinstance(result, Iterator) else result
        except Exception as error:
            annotate(error, f'in the tokenizer, for "{key}"')
            raise
        if result is None:
            return []
        are_several = isinstance(result, list) and result and isinstance(result[0], Mapping)
        return result if are_several else [result]

    def _document(self, key: str, value: Any) -> Document | Skip:
        fields = dict(value) if isinstance(value, Mapping) else {"input_ids": getattr(value, "ids", value)}
        key = str(fields.pop("__key__", key))
        try:
            if "input_ids" not in fields:
                raise ValueError(f'"input_ids" among its fields, which are {", ".join(map(str, fields))}')
            for name in fields:
                if not FIELD_NAME.fullmatch(str(name)) or name in _NOT_FIELDS:
                    raise ValueError(
                        f"fields named as input_ids is, and none of {', '.join(_NOT_FIELDS)}; not {name!r}"
                    )
            arrays = aligned({"input_ids": fields["input_ids"], **fields}, self.eos)
            ids = arrays.pop("input_ids")
            if len(ids) and not 0 <= ids.min() <= ids.max() < 2**32:
                raise ValueError(f"ids from 0 to 2**32 - 1, not {ids.min()} to {ids.max()}")
            if any(values.dtype == np.uint64 and values.max(initial=0) >= 2**63 for values in arrays.values()):
                raise ValueError("values that fit int64")
        except ValueError as error:
            raise SampleError(f'sample "{key}": the tokenizer must give {error}') from None
        others = {
            name: values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
            for name, values in sorted(arrays.items())
        }
        return Document(key, ids.astype(np.uint32).tobytes(), others) if len(ids) else Skip(key, "it has no tokens")


def _encoded(key: str, ids: bytes) -> Document | Skip:
    return Document(key, ids, {}) if ids else Skip(key, "it has no tokens")


def _checked_text(key: str, text: Any) -> _Text | Skip:
    if not isinstance(text, str):
        what = "null" if text is None else f"of the type {type(text).__name__}"
        raise SampleError(f'sample "{key}": its text is {what}; for chats and the like, give sf.tokenize a function')
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SampleError(f'sample "{key}": its text has half of a surrogate pair') from None
    return _Text(key, text) if text else Skip(key, "its text is empty")
