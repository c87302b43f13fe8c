"""The decode stage: choosing each field's decoder, and running it over a whole column."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardflow.archive.grouping import find_field
from shardflow.archive.slices import Slices
from shardflow.batches import columns
from shardflow.batches.columns import Column, Objects, Stack
from shardflow.catalog.dataset import field_names
from shardflow.errors import ShardflowError
from shardflow.fields.base import COMPRESSED, Decoder, extension
from shardflow.fields.compressed import decompress, inner_field
from shardflow.fields.decode import decoder_for
from shardflow.graph.segment import (
    Bad,
    Context,
    Removed,
    Stage,
    all_bad,
    by_layout,
    missing_field,
    name_of,
)

Raw = list[bytes] | Slices
Handler = Callable[[str, bytes], Any]


@dataclass(repr=False, eq=False)
class Decode(Stage):
    decoders: dict[str, Any]  # by field: a Decoder, a function of the bytes, or None to leave them
    handlers: list[Handler]
    only: frozenset[str] | None
    allow_pickle: bool
    errors: str | None = None
    marks: bool = False  # a built-in collate follows, so JSON is marked to stay a list
    heavy = True

    @staticmethod
    def build(
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        only: str | Iterable[str] | None,
        allow_pickle: bool,
        errors: str | None,
    ) -> "Decode":
        decoders, handlers = dict(named), []
        for argument in arguments:
            if isinstance(argument, Mapping):
                decoders |= argument
            else:
                handlers.append(_handler(argument))
        for field, decoder in decoders.items():
            if isinstance(decoder, str):
                decoders[field] = decoder_for(decoder, allow_pickle)
                if not decoders[field]:
                    raise ValueError(f"decode({field}={decoder!r}): no decoder has that extension")
            elif decoder is not None and not callable(decoder):
                raise TypeError(
                    f"decode({field}=...) takes a function of the bytes, an extension or None, not {decoder!r}"
                )
        return Decode(decoders, handlers, None if only is None else frozenset(field_names(only)), allow_pickle, errors)

    def __post_init__(self) -> None:
        self.user = bool(self.handlers) or any(d and not isinstance(d, Decoder) for d in self.decoders.values())
        self.draws = any(isinstance(d, Decoder) and d.draws for d in self.decoders.values())

    def __repr__(self) -> str:
        named = [f"{field}={decoder and name_of(decoder)}" for field, decoder in self.decoders.items()]
        return f"decode({', '.join([*map(name_of, self.handlers), *named])})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return by_layout(self, items, context, self._apply)

    def _apply(self, fields: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        specs = list(self.decoders.items())
        named = {name: decoder for spec, decoder in reversed(specs) for name in _matching(spec, fields)}
        named |= {name: decoder for spec, decoder in specs if (name := find_field(spec, fields))}
        only = self.only and self.only.union(*(_matching(spec, fields) for spec in self.only))
        wanted = [*(spec for spec, decoder in specs if decoder), *sorted(self.only or ())]
        # Some may be optional, but not all. A pattern stands for any number, and so for none.
        if wanted and not any("*" in spec or find_field(spec, fields) for spec in wanted):
            return all_bad(context, missing_field(";".join(wanted), fields))
        removed: Removed = {}
        for name, column in fields.items():
            if name not in named and (not isinstance(name, str) or (only is not None and name not in only)):
                continue
            if name.startswith("__") or not isinstance(column, (list, Slices)) or type(column) is Objects:
                continue
            if bytes not in (kinds := {bytes} if isinstance(column, Slices) else set(map(type, column))):
                continue  # decoded already
            # Samples from different sources of a mix may differ in that.
            raw = None if len(kinds) == 1 else [i for i, value in enumerate(column) if type(value) is bytes]
            if raw is None:
                fields[name], failed = self._field(name, named, column, context)
            else:
                values, failed = self._field(name, named, [column[i] for i in raw], context.select(raw))
                decoded, failed = dict(zip(raw, columns.rows(values))), {raw[i]: bad for i, bad in failed.items()}
                fields[name] = [decoded.get(i, value) for i, value in enumerate(column)]
            removed = failed | removed
        return columns.dicts(fields), removed

    def _field(self, name: str, named: dict[str, Any], datas: Raw, context: Context) -> tuple[Column, Removed]:
        if name not in named and self.handlers:
            return self._handled(name, datas, context)
        decoder = named[name] if name in named else decoder_for(name, self.allow_pickle)
        if decoder is None:
            return datas, {}
        if not isinstance(decoder, Decoder):
            return self.call_each(decoder, context, datas, field=name)
        return self._built_in(name, decoder, datas, context)

    def _built_in(self, name: str, decoder: Decoder, datas: Raw, context: Context) -> tuple[Column, Removed]:
        try:
            values, failed = decoder.column(datas, context.seeds, context.limits)
        except ShardflowError as error:
            raise ShardflowError(f'field "{name}" (first met near sample "{context.keys[0]}"): {error}') from None
        if isinstance(values, np.ndarray):
            values = Stack(values, decoder.tensors)
        elif decoder.tensors:
            values = [value if value is None else torch.from_numpy(value) for value in values]
        elif decoder.objects and self.marks:
            values = Objects(values)
        return values, {i: Bad(name, cause) for i, cause in failed.items()}

    def _handled(self, name: str, datas: Raw, context: Context) -> tuple[Column, Removed]:
        """webdataset's handlers go first, after unpacking. What all of them pass on is decoded by extension."""
        values, removed = self.call_each(functools.partial(self._offer, name, context), context, datas, field=name)
        rest = [i for i, value in enumerate(values) if value is None and i not in removed]
        if rest:
            decoder = decoder_for(name, self.allow_pickle)
            column: Column = [datas[i] for i in rest]
            if decoder:
                column, failed = self._built_in(name, decoder, [datas[i] for i in rest], context.select(rest))
                removed |= {rest[i]: bad for i, bad in failed.items()}
            for i, value in zip(rest, columns.rows(column)):
                values[i] = value
        return values, removed

    def _offer(self, name: str, context: Context, data: bytes) -> Any:
        if extension(name) in COMPRESSED:
            data = decompress(name, data, context.limits)
            name = inner_field(name)
        name = "." + name
        for handler in self.handlers:
            result = handler(name, data)
            if type(result).__name__ == "Continue":  # webdataset's way to hand new bytes to the next handler
                name, data = result.key, result.data
            elif result is not None:
                return result
        return None


def _matching(spec: str, fields: Iterable[Any]) -> list[str]:
    patterns = [pattern for pattern in spec.split(";") if "*" in pattern]
    names = [name for name in fields if isinstance(name, str)]
    return [name for pattern in patterns for name in names if fnmatch.fnmatchcase(name, pattern)]


def _handler(argument: Any) -> Handler:
    if isinstance(argument, Decoder):
        raise TypeError(f"name the field to decode, as in decode(jpg={type(argument).__name__}(...))")
    if isinstance(argument, str):
        from webdataset import autodecode

        if argument.lower() not in autodecode.imagespecs:
            raise ValueError(f"{argument!r} is not one of webdataset's image specs; decode(only=...) chooses fields")
        return autodecode.imagehandler(argument)
    if not callable(argument):
        raise TypeError(f"decode takes handlers, image specs and dicts of decoders, not {argument!r}")
    return argument
