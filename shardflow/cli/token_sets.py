"""What `info`, `verify` and `show` make of a token set."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.archive.block import Block
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.tokens import format
from shardflow.catalog.tokens.documents import Documents, member
from shardflow.catalog.tokens.format import KEYS, STARTS, Notes
from shardflow.cli.wording import plural, shorten
from shardflow.errors import SampleError, ShardError, ShardflowError, printable
from shardflow.limits import format_size
from shardflow.storage import urls

_MEASURED_SHARDS = 4
_SHOWN_VALUES = 24
_SHOWN_CHARACTERS = 400


def summarize(shards: ShardSet) -> dict[str, Any]:
    notes = format.notes_of(shards.table, shards.name)
    documents = Documents(shards, notes)
    chosen = range(0, len(notes), -(-len(notes) // _MEASURED_SHARDS))
    lengths = np.concatenate([np.diff(documents.edges(shard)) for shard in chosen])
    count = sum(each.count for each in notes)
    document_count = sum(each.documents for each in notes)
    median, percentile_90, percentile_99 = np.percentile(lengths, [50, 90, 99], method="inverted_cdf").tolist()
    names = dict.fromkeys(name for each in notes for name in each.fields)
    return {
        "count": count,
        "documents": document_count,
        "tokenizers": [name for name, _ in dict.fromkeys(each.tokenizer_name for each in notes)],
        "eos": list(dict.fromkeys(each.eos for each in notes)),
        "fields": {name: format.widest(each.fields[name] for each in notes if name in each.fields) for name in names},
        "lengths": {
            "shortest": min(each.shortest for each in notes),
            "median": median,
            "mean": round(count / document_count, 1),
            "90%": percentile_90,
            "99%": percentile_99,
            "longest": max(each.longest for each in notes),
        },
        "documents_examined": len(lengths),
    }


def render(found: dict[str, Any]) -> list[str]:
    tokens = found["tokens"]
    counts = f"{plural(tokens['count'], 'token')} of {plural(tokens['documents'], 'document')}"
    size = f"{format_size(found['bytes'])}, {found['bytes'] / tokens['count']:.2f} bytes a token"
    examined = tokens["documents_examined"]
    scope = "" if examined == tokens["documents"] else f" (percentiles from {plural(examined, 'document')})"
    return [
        f"{found['source']}: {counts} in {plural(found['shards'], 'shard')}, {size}",
        f"tokenizer: {', '.join(tokens['tokenizers'])}; eos: {', '.join(str(eos).lower() for eos in tokens['eos'])}",
        "fields: " + ", ".join(f"{name} ({dtype})" for name, dtype in tokens["fields"].items()),
        "lengths: " + ", ".join(f"{name} {value:,}" for name, value in tokens["lengths"].items()) + scope,
        *(f"warning: {warning}" for warning in found["warnings"]),
    ]


class Check:
    """Compares one shard's samples with what the manifest says of them."""

    def __init__(self, shards: ShardSet, number: int) -> None:
        shard = shards.table.shards[number]
        self._name = urls.redact(shard.url)
        self._limits = shards.limits
        self._notes = Notes.read(shard.tokens, shard.samples or 0, self._name)
        self._samples = 0
        self._documents = 0

    def add(self, block: Block) -> None:
        """The next samples. Those that do not fit are added to the block's failures."""
        notes = self._notes
        for place, number in enumerate(range(self._samples, self._samples + len(block))):
            name = STARTS
            try:
                self._documents += len(format.read_starts(member(block, name, place), notes, number))
                for name in map(format.member_of, notes.fields):
                    format.read_array(member(block, name, place), notes.tokens_in(number))
                name = KEYS
                format.read_keys(
                    {each: member(block, each, place) for each in (STARTS, KEYS)}, notes, number, self._limits
                )
            except ValueError as error:
                block.failures.setdefault(place, block.failure(place, name, str(error)))
        self._samples += len(block)

    def finish(self) -> None:
        if self._documents != self._notes.documents:
            raise ShardError(f"{self._name}: it has {self._documents:,} documents, and the manifest says otherwise")


class _Shown:
    """Finds documents by position or key, and reads them."""

    def __init__(self, shards: ShardSet) -> None:
        self._shards = shards
        self.notes = format.notes_of(shards.table, shards.name)
        self._documents = Documents(shards, self.notes)
        self._firsts = np.cumsum([0, *(each.documents for each in self.notes)])
        self.total = int(self._firsts[-1])

    def _keys(self, shard: int) -> list[str]:
        _, are_starts, keys = self._documents.keys(shard, np.arange(self._shards.table.counts[shard]))
        return [keys[place] for place in np.flatnonzero(are_starts).tolist()]

    def positions(self, wanted: list[str | int]) -> Iterator[int]:
        """Text is a key. Failing that, if it is a number, it is a position."""
        keys = {one for one in wanted if isinstance(one, str)}
        found: dict[str | int, list[int]] = {}
        if keys:
            for shard in range(len(self.notes)):
                for position, key in enumerate(self._keys(shard), int(self._firsts[shard])):
                    if key in keys:
                        found.setdefault(key, []).append(position)
        for one in wanted:
            if one in found:
                yield from found[one]
            elif re.fullmatch(r"-?\d+", str(one)) and -self.total <= int(one) < self.total:
                yield int(one) % self.total
            else:
                raise ShardflowError(f"{self._shards.name}: there is no document {one!r}")

    def read(self, position: int) -> tuple[str, str, dict[str, np.ndarray]]:
        """Its key, its shard and its fields."""
        shard = int(np.searchsorted(self._firsts, position, "right")) - 1
        notes = self.notes[shard]
        number = position - int(self._firsts[shard])
        start, stop = self._documents.edges(shard)[number : number + 2].tolist()
        samples = np.arange(start // notes.sample_tokens, (stop - 1) // notes.sample_tokens + 1)
        firsts, _, keys = self._documents.keys(shard, samples[:1])
        block, _ = Fetcher(self._shards).request(shard, samples, 1).read()
        if block.failures:
            raise SampleError(str(min(block.failures.items())[1]))
        fields = {}
        for name in notes.fields:
            arrays = [format.read_array(member(block, format.member_of(name), place)) for place in range(len(block))]
            fields[name] = np.concatenate(arrays)[start % notes.sample_tokens :][: stop - start]
        return keys[int(np.searchsorted(firsts, start))], block.shard, fields


def show(shards: ShardSet, wanted: list[str | int], count: int, field: str | None, tokenizer: str | None) -> None:
    """With `field`, all of its values, or all of the text."""
    shown = _Shown(shards)
    encoder = _encoder(tokenizer, shown.notes, shards.name) if tokenizer else None
    for position in list(shown.positions(wanted)) if wanted else range(min(count, shown.total)):
        key, shard, arrays = shown.read(position)
        text = encoder.decode(arrays["input_ids"].tolist(), skip_special_tokens=False) if encoder else ""
        if field:
            if field not in arrays and not (encoder and field == "text"):
                raise SampleError(
                    f'there is no field "{field}"; it has {", ".join(arrays)}, and with --tokenizer, text'
                )
            values = " ".join(map(str, arrays[field].tolist())) if field in arrays else text
            print(printable(values) if sys.stdout.isatty() else values)
            continue
        print(printable(f"{key}  (document {position}, {plural(len(arrays['input_ids']), 'token')}, in {shard})"))
        for name, array in arrays.items():
            values = " ".join(map(str, array[:_SHOWN_VALUES].tolist()))
            if len(array) > _SHOWN_VALUES:
                values += " ..."
            print(printable(f"  {name:<10} {values}"))
        if encoder:
            print(printable(f"  {'text':<10} {shorten(text, _SHOWN_CHARACTERS)}"))


def _encoder(tokenizer: str, notes: list[Notes], name: str) -> Any:
    from shardflow.writer.tokens import tokenizers

    encoder = tokenizers.load(tokenizer)
    assert encoder
    recorded = [(name, each.tokenizer_name) for each in notes if not each.tokenizer.endswith("()")]  # not a function
    format.refuse_other_tokenizers([*recorded, ("--tokenizer", encoder.name)], "Give the one that made it")
    return encoder.tokenizer
