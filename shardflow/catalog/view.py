"""Views: which samples of a data set to read, and how often. docs/formats.md describes their two files."""

import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgpack
import numpy as np
import orjson
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from shardflow.archive.index import narrow, read_array
from shardflow.catalog.table import Table
from shardflow.errors import NotFound, ShardError
from shardflow.limits import Limits
from shardflow.plan import copies
from shardflow.storage import urls
from shardflow.storage.store import Storage

NAME = "shardflow.view.json"
SUFFIX = ".sfv"
COUNTS = ("samples", "items", "bytes", "portions", "length")

_FORMAT = "shardflow-view"
_VERSION = 1
_RUN_AGAIN = "run `shardflow select` (sf.select) again"


@dataclass(frozen=True)
class Chosen:
    """A view's samples in one shard: their numbers, ascending, and their weights unless all are 1."""

    numbers: np.ndarray
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def size_in_memory(self) -> int:
        return self.numbers.nbytes + (0 if self.weights is None else self.weights.nbytes)

    def dumps(self) -> bytes:
        weights = {} if self.weights is None else {"weights": narrow(self.weights)}
        return msgpack.packb({"numbers": narrow(self.numbers), **weights})


def _told_apart(contents: list[str]) -> list[tuple[str, int]]:
    """Shards with the same bytes are numbered."""
    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(content, next(seen[content])) for content in contents]


def record_hash(record: bytes) -> str:
    return xxh3_64_hexdigest(record)


def records_name(hashes: Sequence[str]) -> str:
    """Named by content and never by the view, which therefore can point to no other file."""
    return xxh3_64_hexdigest("".join(hashes).encode()) + SUFFIX


def dumps(source: str, made_with: dict[str, Any], drawn: bool, shards: dict[str, list[Any]]) -> bytes:
    about = {"source": source, "made_with": made_with, "drawn": drawn}
    content = {"format": _FORMAT, "version": _VERSION, **about, "shards": shards}
    return orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE)


@dataclass(frozen=True)
class View:
    """An opened view. The lists and arrays have an entry for each shard of its source."""

    name: str
    records_url: str
    source: str  # describes the data that it was made for
    made_with: dict[str, Any]
    drawn: bool  # some weights are not whole numbers
    contents: list[str]  # of the source's shards
    hashes: list[str]  # of its records
    samples: np.ndarray  # chosen
    items: np.ndarray  # in an epoch, which counts copies
    sizes: np.ndarray  # the stored bytes of those
    portions: np.ndarray
    offsets: np.ndarray  # of the records
    lengths: np.ndarray
    weighs: bool = True

    def fingerprint(self, shard_count: int) -> str:
        """Of all that decides the order, in its first shards."""
        numbers = np.stack([self.items, self.sizes, self.portions])[:, :shard_count].astype("<i8")
        return xxh3_128_hexdigest("".join(self.hashes[:shard_count]).encode() + numbers.tobytes())[:16]

    def without_weights(self) -> "View":
        """Gives each chosen sample once."""
        sizes = self.sizes // np.maximum(1, self.items) * self.samples
        return replace(self, items=self.samples, sizes=sizes, portions=np.ones_like(self.portions), weighs=False)

    def fitted(self, table: Table, source_name: str, may_lack_shards: bool) -> "View":
        """With its entries in the order of the table's shards. Any other data is refused."""
        view = self if self.contents == table.contents else self._reordered(table, source_name, may_lack_shards)
        if (view.samples > table.counts).any():
            raise ShardError(f"{self.name}: the view is damaged (it has more samples than its source); {_RUN_AGAIN}")
        return view

    def _reordered(self, table: Table, source_name: str, may_lack_shards: bool) -> "View":
        places = {shard: place for place, shard in enumerate(_told_apart(self.contents))}
        wanted = _told_apart(table.contents)
        new = sum(shard not in places for shard in wanted)
        gone = len(places.keys() - set(wanted))
        if new and not gone:
            appended = self.contents == table.contents[: len(self.contents)]
            raise ShardError(
                f"{self.name}: this view was made before {source_name} grew by {new:,} of its "
                f"{len(table.shards):,} shards; {_RUN_AGAIN}, with {'the same options' if appended else 'overwrite'}"
            )
        if new or (gone and not may_lack_shards):
            raise ShardError(
                f"{self.name}: this is a view of other data. It was made for {self.source}, and {source_name} has "
                f"{table.identity()}; read it with the shards that it was made for, or {_RUN_AGAIN}"
            )
        order = [places[shard] for shard in wanted]
        arrays = {
            name: getattr(self, name)[order] for name in ("samples", "items", "sizes", "portions", "offsets", "lengths")
        }
        return replace(self, contents=table.contents, hashes=[self.hashes[place] for place in order], **arrays)

    def load(self, shard: int, shard_samples: int, storage: Storage) -> Chosen:
        start = int(self.offsets[shard])
        try:
            with storage.open(self.records_url, start, start + int(self.lengths[shard])) as download:
                record = download.read(int(self.lengths[shard]))
        except NotFound:
            raise NotFound(
                f"{urls.redact(self.records_url)}: this part of the view is missing; copy the view's whole folder, "
                "or open the view anew if it was replaced"
            ) from None
        try:
            if record_hash(record) != self.hashes[shard]:
                raise ValueError("a checksum is wrong")
            return self._parse_record(record, shard, shard_samples)
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise ShardError(f"{urls.redact(self.records_url)}: the view is damaged ({error}); {_RUN_AGAIN}") from None

    def _parse_record(self, record: bytes, shard: int, shard_samples: int) -> Chosen:
        content = msgpack.unpackb(record)
        numbers = read_array(content["numbers"])
        ascending = (numbers[1:] > numbers[:-1]).all()
        if len(numbers) != self.samples[shard] or not ascending or int(numbers.max(initial=0)) >= shard_samples:
            raise ValueError("its sample numbers are impossible")
        if "weights" not in content or not self.weighs:
            if len(numbers) != self.items[shard]:
                raise ValueError("its counts do not agree")
            return Chosen(numbers)
        weights = read_array(content["weights"])
        if len(weights) != len(numbers) or weights.sum(dtype=np.float64) >= 2**62:
            raise ValueError("its weights are impossible")
        if not copies.can_give(weights.astype(np.int64), int(self.items[shard])):
            raise ValueError("its counts do not agree")
        return Chosen(numbers, weights.astype(np.int64))


def read_view(storage: Storage, url: str, limits: Limits) -> View:
    """`url` is the view's folder, or the JSON file in it."""
    folder = urls.split(url)[0] if urls.split(url)[1] == NAME else url
    name = urls.redact(folder)
    try:
        data = storage.read(urls.join(folder, NAME), limits)
    except NotFound:
        raise NotFound(f"{name}: no view here (no {NAME}); `shardflow select` (sf.select) writes one") from None
    try:
        return _parse(orjson.loads(data.removeprefix(codecs.BOM_UTF8)), folder, limits)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ShardError(f"{name}: this is not a sound view ({type(error).__name__}: {error}); {_RUN_AGAIN}") from None


def _parse(content: dict[str, Any], folder: str, limits: Limits) -> View:
    if content["format"] != _FORMAT:
        raise ValueError("wrong format name")
    if content["version"] != _VERSION:
        raise ShardError(f"{urls.redact(folder)}: view version {content['version']!r} needs a newer shardflow")
    shards = content["shards"]
    contents = shards["content"]
    hashes = shards["hash"]
    if any(type(shards[name]) is not list or len(shards[name]) != len(contents) for name in shards):
        raise ValueError("its lists are not equally long")
    if not re.fullmatch("[0-9a-f]*", "".join(contents) + "".join(hashes)):
        raise ValueError("a hash is not hexadecimal")
    counts = np.array([shards[name] for name in COUNTS])
    if not contents or counts.dtype.kind != "i" or counts.ndim != 2 or counts.min() < 0 or counts.max() >= 2**56:
        raise ValueError("its counts are impossible")
    samples, items, sizes, portions, lengths = counts
    sound = (
        (items <= np.where(samples > 0, samples + copies.MOST_REPEATS, 0)).all()
        and ((portions >= 1) & (portions <= copies.MOST_PORTIONS)).all()
        and (lengths <= limits.index).all()
    )
    if not sound:
        raise ValueError("its counts are impossible")
    return View(
        name=urls.redact(folder),
        records_url=urls.join(folder, records_name(hashes)),
        source=str(content["source"]),
        made_with=dict(content["made_with"]),
        drawn=bool(content["drawn"]),
        contents=contents,
        hashes=hashes,
        samples=samples,
        items=items,
        sizes=sizes,
        portions=portions,
        offsets=np.cumsum(lengths) - lengths,
        lengths=lengths,
    )
