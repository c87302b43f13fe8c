"""The decode stage: choosing each field's decoder, and running it over a whole column."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardflow.archive.grouping import find_field
from shardflow.archive.slices import Slices
from shardflow.batches import columns
from shardflow.batches.columns import Column, Objects, Stack
from shardflow.catalog.dataset import field_names, say_once
from shardflow.errors import ShardflowError
from shardflow.fields.aspects import BUCKET, AspectBuckets
from shardflow.fields.base import COMPRESSED, Decoder, as_tensors, extension
from shardflow.fields.cached import Cached, can_be_cached
from shardflow.fields.compressed import decompress, inner_field
from shardflow.fields.crops import other_seed
from shardflow.fields.decode import decoder_for
from shardflow.fields.followers import Follower, Following
from shardflow.fields.images import Cutting, ImageDecoder
from shardflow.fields.images import Decode as WholeImage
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
from shardflow.pools.shared_store import SharedStore
from shardflow.stages.spreading import decode_column

Raw = list[bytes] | Slices
Handler = Callable[[str, bytes], Any]


@dataclass(repr=False, eq=False)
class Decode(Stage):
    """Turns the bytes of each field into a value: by the decoder named for it, a handler, or the field's extension."""

    decoders: dict[str, Any]  # by field: a Decoder, a function of the bytes, or None to leave them
    handlers: list[Handler]
    only: frozenset[str] | None
    allow_pickle: bool
    errors: str | None = None
    marks: bool = False  # a built-in collate follows, so JSON is marked to stay a list
    copies: dict[str, int] = field(default_factory=dict)  # fields that hold one file, and so need draws of their own
    store: SharedStore | None = None  # for what it has decoded
    heavy = True

    @staticmethod
    def build(
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        only: str | Iterable[str] | None,
        allow_pickle: bool,
        errors: str | None,
    ) -> "Decode":
        decoders = dict(named)
        handlers = []
        for argument in arguments:
            if isinstance(argument, Mapping):
                decoders |= argument
            else:
                handlers.append(_handler(argument))
        for name, decoder in decoders.items():
            if isinstance(decoder, str):
                decoders[name] = decoder_for(decoder, allow_pickle)
                if not decoders[name]:
                    raise ValueError(f"decode({name}={decoder!r}): no decoder has that extension")
            elif isinstance(decoder, Follower):
                _check_leader(name, decoder, decoders)
            elif decoder is not None and not callable(decoder):
                raise TypeError(
                    f"decode({name}=...) takes a function of the bytes, an extension or None, not {decoder!r}"
                )
        return Decode(decoders, handlers, None if only is None else frozenset(field_names(only)), allow_pickle, errors)

    def __post_init__(self) -> None:
        self.user = bool(self.handlers) or any(
            d and not isinstance(d, (Decoder, Follower)) for d in self.decoders.values()
        )
        self.draws = any(isinstance(d, Decoder) and d.draws for d in self.decoders.values())

    def _decoder_of(self, name: str) -> Any:
        exact = (decoder for spec, decoder in self.decoders.items() if name in spec.split(";"))
        matching = (decoder for spec, decoder in self.decoders.items() if _matching(spec, [name]))
        return next(exact, None) or next(matching, None)

    def after(self, renames: Iterable[Mapping[str, str]]) -> "Decode":
        """Fields of a sample share their draws. For copies of one image at one size, that would make equal views."""
        origins: dict[str, str] = {}
        for names in renames:
            kept = {name: origin for name, origin in origins.items() if name not in names.values()}
            origins = kept | {new: origins.get(old, old) for new, old in names.items()}
        twins: dict[Any, list[str]] = {}
        for name, origin in origins.items():
            if isinstance(decoder := self._decoder_of(name), Decoder) and decoder.draws:
                kind = (*decoder.sizes, decoder.mode) if isinstance(decoder, Cutting) else repr(decoder)
                twins.setdefault((origin, kind), []).append(name)
        for same in (names for names in twins.values() if len(names) > 1):
            say_once(
                f"{' and '.join(same)} are copies of one field, and each is cut at random by itself. For equal "
                "values, put rename after decode; for an image, sf.image.Views needs only one decode"
            )
        return replace(self, copies={name: number for same in twins.values() for number, name in enumerate(same)})

    def check_buckets(self, chosen_by: AspectBuckets) -> None:
        for decoder in self.decoders.values():
            if isinstance(decoder, AspectBuckets) and not decoder.is_shaped_like(chosen_by):
                raise ValueError(
                    f"bucket has chosen among the sizes {chosen_by.sizes}, so decode needs sizes of those shapes in "
                    f"that order, and not {decoder.sizes}"
                )

    def cached(self, size: int) -> "Decode":
        if (self.user or self.draws) and not any(map(can_be_cached, self.decoders.values())):
            raise ValueError(
                f"cache keeps what the built-in decoders of images, sound and video make, unless they are random, and "
                f"{self!r} names none such; cache_dir= keeps a copy of remote files"
            )
        return replace(self, store=SharedStore(size))

    def __repr__(self) -> str:
        named = [f"{name}={decoder and name_of(decoder)}" for name, decoder in self.decoders.items()]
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
        if BUCKET in fields and any(isinstance(decoder, AspectBuckets) for decoder in named.values()):
            number, *others = set(columns.rows(fields[BUCKET]))
            if others:
                return self._one_by_one(fields, context)
            named = {
                name: each.crops[number] if isinstance(each, AspectBuckets) else each for name, each in named.items()
            }
        stored = dict(fields)
        removed: Removed = {}
        for name, column in stored.items():
            if name not in named and (not isinstance(name, str) or (only is not None and name not in only)):
                continue
            if name.startswith("__") or not isinstance(column, (list, Slices)) or type(column) is Objects:
                continue
            if bytes not in (kinds := {bytes} if isinstance(column, Slices) else set(map(type, column))):
                continue  # decoded already
            # Samples from different sources of a mix may differ in that.
            raw = None if len(kinds) == 1 else [i for i, value in enumerate(column) if type(value) is bytes]
            own_named = named
            own_context = self._with_own_draws(name, context)
            if isinstance(follower := named.get(name), Follower):
                if not (leader := find_field(follower.of, stored)):
                    return all_bad(context, missing_field(follower.of, stored))
                images = columns.rows(stored[leader] if raw is None else columns.select(stored[leader], raw))
                own_named = {
                    name: Following(follower, name, named.get(leader, WholeImage()), images, self.allow_pickle)
                }
                own_context = self._with_own_draws(leader, context)
            if raw is None:
                fields[name], failed = self._field(name, own_named, column, own_context)
            else:
                values, failed = self._field(name, own_named, [column[i] for i in raw], own_context.select(raw))
                decoded = dict(zip(raw, columns.rows(values)))
                failed = {raw[i]: bad for i, bad in failed.items()}
                fields[name] = [decoded.get(i, value) for i, value in enumerate(column)]
            removed = removed | failed if name in self._leaders(stored) else failed | removed
        return columns.dicts(fields), removed

    def _leaders(self, fields: Mapping[Any, Column]) -> list[str | None]:
        """A bad image is the cause of its followers' failures."""
        return [find_field(each.of, fields) for each in self.decoders.values() if isinstance(each, Follower)]

    def _one_by_one(self, fields: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        samples = []
        removed: Removed = {}
        for i, sample in enumerate(columns.rows(columns.dicts(fields))):
            decoded, failed = self._apply({name: [value] for name, value in sample.items()}, context.select([i]))
            samples += columns.rows(decoded)
            if failed:
                removed[i] = failed[0]
        return samples, removed

    def _with_own_draws(self, name: str, context: Context) -> Context:
        if not (number := self.copies.get(name)):
            return context
        return replace(
            context, seeds=np.array([other_seed(seed, number) for seed in context.seeds.tolist()], np.uint64)
        )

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
        if self.store and can_be_cached(decoder):
            decoder = Cached(decoder, self.store)
        try:
            values, failed = decode_column(decoder, datas, context, (id(self), name))
        except ShardflowError as error:
            raise ShardflowError(f'field "{name}" (first met near sample "{context.keys[0]}"): {error}') from None
        if isinstance(values, np.ndarray):
            values = Stack(values, decoder.tensors)
        elif decoder.tensors:
            values = list(map(as_tensors, values))
        if decoder.objects and self.marks:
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
                name = result.key
                data = result.data
            elif result is not None:
                return result
        return None


def _check_leader(name: str, follower: Follower, decoders: Mapping[str, Any]) -> None:
    for leader in follower.of.split(";"):
        specs = [spec for spec in decoders if leader in spec.split(";")]
        if not specs or not all(isinstance(decoders[spec], ImageDecoder) for spec in specs):
            raise ValueError(
                f'decode({name}={follower!r}) follows the field "{leader}", so the same decode must give that one of '
                "sf.image's crops, or sf.image.Decode()"
            )


def _matching(spec: str, fields: Iterable[Any]) -> list[str]:
    patterns = [pattern for pattern in spec.split(";") if "*" in pattern]
    names = [name for name in fields if isinstance(name, str)]
    return [name for pattern in patterns for name in names if fnmatch.fnmatchcase(name, pattern)]


def _handler(argument: Any) -> Handler:
    if isinstance(argument, (Decoder, Follower)):
        raise TypeError(f"name the field to decode, as in decode(jpg={type(argument).__name__}(...))")
    if isinstance(argument, str):
        from webdataset import autodecode

        if argument.lower() not in autodecode.imagespecs:
            raise ValueError(f"{argument!r} is not one of webdataset's image specs; decode(only=...) chooses fields")
        return autodecode.imagehandler(argument)
    if not callable(argument):
        raise TypeError(f"decode takes handlers, image specs and dicts of decoders, not {argument!r}")
    return argument
