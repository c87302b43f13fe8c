"""Stages that pick and name fields."""

from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest

from shardflow.archive.grouping import find_field
from shardflow.batches import columns
from shardflow.batches.columns import Column, Records
from shardflow.errors import ShardflowError
from shardflow.graph.segment import Context, Removed, Stage, all_bad, by_layout, missing_field, own_key


@dataclass(repr=False, eq=False)
class Rename(Stage):
    """Gives fields new names."""

    names: dict[str, str]  # new -> old
    keep: bool
    errors: str | None = None

    def __repr__(self) -> str:
        return f"rename({', '.join(f'{new}={old!r}' for new, old in self.names.items())})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return by_layout(self, items, context, self._apply)

    def _apply(self, fields: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        # All of "jpg;png" go, so that samples come out with the same fields whichever they had.
        named = {name for spec in self.names.values() for name in spec.split(";")}
        result = {n: c for n, c in fields.items() if n in ("__key__", "__url__") or (self.keep and n not in named)}
        for new, spec in self.names.items():
            if (old := find_field(spec, fields)) is None:
                return all_bad(context, missing_field(spec, fields))
            result[new] = fields[old]
        return columns.dicts(result), {}


@dataclass(repr=False, eq=False)
class ToTuple(Stage):
    """Replaces each sample by a tuple of some of its fields."""

    specs: tuple[str, ...]
    errors: str | None = None

    def __repr__(self) -> str:
        return f"to_tuple({', '.join(map(repr, self.specs))})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        return by_layout(self, items, context, self._apply)

    def _apply(self, fields: dict[Any, Column], context: Context) -> tuple[Column, Removed]:
        names = [find_field(spec, fields) for spec in self.specs]
        if None in names:
            return all_bad(context, missing_field(self.specs[names.index(None)], fields))
        return Records(None, [fields[name] for name in names]), {}


@dataclass(repr=False, eq=False)
class KeyRange(Stage):
    """Keeps the samples whose key hashes into [low, high). Users' splits rest on this hash, so it must never change."""

    low: float
    high: float
    salt: str
    own_keys: bool = False  # the items came out of batches, and the context has only each batch's first key
    filters = True

    def __repr__(self) -> str:
        return f"split({self.low:g} to {self.high:g})"

    def apply(self, items: Column, context: Context) -> tuple[Column, Removed]:
        keys = list(map(_required_key, columns.rows(items))) if self.own_keys else context.keys
        texts = (f"{self.salt}\0{key.removeprefix('./')}".encode(errors="surrogateescape") for key in keys)
        places = ((xxh3_64_intdigest(text) >> 11) / 2**53 for text in texts)
        return items, {i: None for i, place in enumerate(places) if not self.low <= place < self.high}


def _required_key(item: Any) -> str:
    if (key := own_key(item)) is None:
        raise ShardflowError(
            'split goes by each sample\'s key, and an item that was taken out of a batch has no "__key__"; '
            "put split before batch, bucket and pack"
        )
    return key
