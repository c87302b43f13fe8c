"""What a token set's shards and manifest hold. docs/formats.md describes it."""

import functools
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from shardflow.archive.block import Spans
from shardflow.catalog.table import Table
from shardflow.errors import ShardError, ShardflowError
from shardflow.fields.compressed import decompress
from shardflow.fields.decode import load_json
from shardflow.limits import Limits
from shardflow.storage import urls

VERSION = 1
STARTS = "starts.npy"
KEYS = "keys.json.gz"
# Such a sample is the unit of a read and of a checksum. Its headers cost 2% of it, and a start in it fits 16 bits.
SAMPLE_TOKENS = 1 << 16
MOST_TOKENS = 1 << 40  # in a shard

FIELD_NAME = re.compile(r"[a-z][a-z0-9_]*")
DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float32")
_ARRAY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([<|][uif][1248])', 'fortran_order': False, 'shape': \((\d+),\), \} *\n", re.S
)


class TokenizerName(NamedTuple):
    """Which tokenizer made a set."""

    name: str
    identity: str  # a hash of its vocabulary, or of a function's code. Empty where the caller has given the name

    def is_same(self, other: "TokenizerName") -> bool:
        return self.identity == other.identity if self.identity and other.identity else self.name == other.name


@dataclass(frozen=True)
class Notes:
    """What a manifest says of one shard of a token set."""

    count: int  # of tokens
    documents: int
    shortest: int
    longest: int
    sample_tokens: int  # in each sample but the last
    fields: dict[str, str]  # for each, a type that holds all of its values
    tokenizer: str
    identity: str
    eos: int | None

    @property
    def tokenizer_name(self) -> TokenizerName:
        return TokenizerName(self.tokenizer, self.identity)

    def tokens_in(self, sample: int) -> int:
        return min(self.sample_tokens, self.count - sample * self.sample_tokens)

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @staticmethod
    def read(stored: Any, samples: int, shard: str) -> "Notes":
        try:
            if stored["version"] != VERSION:
                raise ShardError(f"{shard}: token set version {stored['version']!r} needs a newer shardflow")
            notes = Notes(**{name: stored[name] for name in Notes.__annotations__})
            notes._check(samples)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ShardError(f"{shard}: what the manifest says of its tokens is not sound ({error})") from None
        return notes

    def _check(self, samples: int) -> None:
        counts = (self.count, self.documents, self.shortest, self.longest, self.sample_tokens)
        if not all(type(count) is int and 0 < count < MOST_TOKENS for count in counts):
            raise ValueError("a count is impossible")
        if -(-self.count // self.sample_tokens) != samples:
            raise ValueError(f"{self.count:,} tokens do not fill {samples:,} samples")
        if "input_ids" not in self.fields or not all(dtype in DTYPES for dtype in self.fields.values()):
            raise ValueError("its fields are impossible")


def is_token_set(table: Table) -> bool:
    return table.indexed and any(table.tokens)


def refuse_token_set(table: Table, name: str) -> None:
    if is_token_set(table):
        raise ShardflowError(
            f"{name}: this is a token set, whose samples are runs of tokens and not documents; choose, extend or "
            "reorder the documents before `shardflow tokenize`"
        )


def refuse_appending(entries: Iterable[Mapping[str, Any]], name: str) -> None:
    if any("tokens" in entry for entry in entries):
        raise ShardflowError(f"{name}: this is a token set, which only `shardflow tokenize` appends to")


def notes_of(table: Table, name: str) -> list[Notes]:
    """For each shard."""
    if not is_token_set(table):
        raise ShardflowError(
            f"{name}: this is not a token set, or its manifest is missing; `shardflow tokenize` (sf.tokenize) makes one"
        )
    notes = []
    for shard in table.shards:
        if not shard.tokens:
            raise ShardflowError(f"{name}: {urls.redact(shard.url)} is not of a token set, though other shards are")
        notes.append(Notes.read(shard.tokens, shard.samples or 0, urls.redact(shard.url)))
    return notes


def refuse_other_tokenizers(by_owner: Iterable[tuple[str, TokenizerName]], advice: str) -> None:
    seen: dict[TokenizerName, str] = {}
    for owner, tokenizer in by_owner:
        if tokenizer in seen:
            continue
        for other, other_owner in seen.items():
            if not tokenizer.is_same(other):
                which = "another one" if tokenizer.name == other.name else repr(tokenizer.name)
                raise ShardflowError(
                    f"{other_owner} has the tokenizer {other.name!r}, and {owner} has {which}, so one id would have "
                    f"two meanings. {advice}"
                )
        seen[tokenizer] = owner


def member_of(field: str) -> str:
    return f"{field}.npy"


def narrowest(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype("<f4")
    low = int(values.min(initial=0))
    high = int(values.max(initial=0))
    dtype = next(name for name in DTYPES if np.iinfo(name).min <= low and high <= np.iinfo(name).max)
    return values.astype(np.dtype(dtype).newbyteorder("<"))


def widest(dtypes: Iterable[str]) -> str:
    """The narrowest that holds the values of all."""
    dtype = np.result_type(*set(dtypes))
    return "float32" if dtype.kind == "f" else dtype.name


def array_bytes(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


@functools.lru_cache(256)
def _usual_header(dtype: np.dtype, count: int) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)})
    return file.getvalue()


def are_arrays(members: Spans, dtype: np.dtype, counts: list[int]) -> bool:
    """A quick check that each has this type and its count of values. Where it fails, `read_array` decides."""
    headers = {count: _usual_header(dtype, count) for count in set(counts)}
    return all(
        high - low == len(headers[count]) + count * dtype.itemsize and members.data.startswith(headers[count], low)
        for low, high, count in zip(members.lows.tolist(), members.highs.tolist(), counts)
    )


def read_array(data: bytes | memoryview | None, count: int | None = None) -> np.ndarray:
    """A view of a member's bytes. Raises ValueError."""
    if data is None:
        raise ValueError("the member is missing")
    header = _ARRAY_HEADER.match(data)
    if not header:
        raise ValueError("it is not a flat array")
    values = np.frombuffer(data, header[1].decode(), offset=header.end())
    if len(values) != int(header[2]) or count not in (None, len(values)):
        raise ValueError(f"it has {len(values):,} values, where there should be {count or int(header[2]):,}")
    return values


def read_starts(data: bytes | memoryview | None, notes: Notes, sample: int) -> np.ndarray:
    """Where documents start in a sample, counted from the shard's first token. Raises ValueError."""
    starts = read_array(data).astype(np.int64)
    is_inside = not len(starts) or (starts[0] >= 0 and starts[-1] < notes.tokens_in(sample))
    if not is_inside or (starts[1:] <= starts[:-1]).any() or (sample == 0 and starts[:1].tolist() != [0]):
        raise ValueError("the starts of its documents are impossible")
    return starts + sample * notes.sample_tokens


def read_keys(members: Mapping[str, Any], notes: Notes, sample: int, limits: Limits) -> tuple[np.ndarray, list[str]]:
    """For each document that has tokens in a sample, the first of those, and its key. Raises ValueError."""
    firsts = np.union1d(read_starts(members.get(STARTS), notes, sample), [sample * notes.sample_tokens])
    keys = load_json(decompress(KEYS, bytes(members.get(KEYS) or b""), limits))
    if type(keys) is not list or len(keys) != len(firsts):
        raise ValueError("it has not one key for each document")
    return firsts, list(map(str, keys))
