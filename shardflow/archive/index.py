"""The .sfi format: where each sample of one shard lies. docs/formats.md describes it."""

import functools
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from shardflow.archive.compression import Unpacked
from shardflow.archive.grouping import RESERVED, group
from shardflow.archive.tar import Readable, walk
from shardflow.deferred import Deferred
from shardflow.errors import ShardError
from shardflow.limits import Limits

SUFFIX = ".sfi"
_FORMAT, _VERSION = "shardflow-index", 1
_ARRAYS = ("starts", "checksums", "members", "field_ids", "offsets", "sizes")
_WIDTHS = {1: "<u1", 2: "<u2", 4: "<u4", 8: "<u8"}
_MARK = 16  # samples from one noted member number and key offset to the next


def digest(data: bytes) -> str:
    return xxh3_128_hexdigest(data)


def _narrow(values: "array[int]") -> tuple[int, bytes]:
    wide = np.frombuffer(values, np.uint64)
    width = np.min_scalar_type(int(wide.max(initial=0))).itemsize
    return width, wide.astype(_WIDTHS[width]).tobytes()


class NotIndexable(ShardError):
    """The shard is compressed, so its samples cannot be reached by offset."""


class IndexBuilder:
    def __init__(self) -> None:
        self._keys: list[str] = []
        self._fields: dict[str, int] = {}
        self._layouts: dict[tuple[str, ...], list[int]] = {}
        self._arrays = {name: array("Q") for name in _ARRAYS}
        self._faults: list[tuple[int, str | None, str]] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(
        self, key: str, start: int, fields: tuple[str, ...], offsets: Iterable[int], sizes: Iterable[int], checksum: int
    ) -> None:
        """`offsets` count from the sample's `start`."""
        if fields not in self._layouts:
            self._layouts[fields] = [self._fields.setdefault(field, len(self._fields)) for field in fields]
        arrays = self._arrays
        self._keys.append(key)
        arrays["starts"].append(start)
        arrays["checksums"].append(checksum)
        arrays["members"].append(len(fields))
        arrays["field_ids"].extend(self._layouts[fields])
        arrays["offsets"].extend(offsets)
        arrays["sizes"].extend(sizes)

    def mark_bad(self, field: str | None, cause: str) -> None:
        self._faults.append((len(self) - 1, field, cause))

    def finish(self, size: int) -> bytes:
        return msgpack.packb(
            {
                "format": _FORMAT,
                "version": _VERSION,
                "size": size,
                "fields": list(self._fields),
                "keys": "".join(key + "\0" for key in self._keys).encode("utf-8", "surrogateescape"),
                **{name: _narrow(values) for name, values in self._arrays.items()},
                "faults": self._faults,
            },
            unicode_errors="surrogateescape",
        )


class Extents(NamedTuple):
    """Where a run of samples, and each of their members, lie in the shard."""

    starts: np.ndarray
    ends: np.ndarray
    checksums: np.ndarray
    counts: np.ndarray  # of each sample's members
    field_ids: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


def _split_keys(text: bytes, skip: int, count: int) -> list[str]:
    return text.decode("utf-8", "surrogateescape").split("\0")[skip : skip + count]


class Index:
    """A checked index. It stays as small as its file, and positions are worked out for a run at a time."""

    def __init__(self, data: bytes, name: str) -> None:
        self.file_size = len(data)
        try:
            content = msgpack.unpackb(data, unicode_errors="surrogateescape")
            if content["format"] != _FORMAT:
                raise ValueError("wrong format name")
            if content["version"] != _VERSION:
                raise ShardError(f"{name}: index version {content['version']!r} needs a newer shardflow")
            self._load(content)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, msgpack.UnpackException) as error:
            raise ShardError(f"{name}: the index is damaged ({error}); run `shardflow index` again") from None

    def _load(self, content: dict[str, Any]) -> None:
        arrays = {name: np.frombuffer(content[name][1], _WIDTHS[content[name][0]]) for name in _ARRAYS}
        if arrays["members"].itemsize == 8:
            raise ValueError("a sample has too many members")
        self.size: int = content["size"]
        self.fields: list[str] = content["fields"]
        self._starts, self._checksums, self._counts = arrays["starts"], arrays["checksums"], arrays["members"]
        self.field_ids, self._offsets, self.sizes = arrays["field_ids"], arrays["offsets"], arrays["sizes"]
        self.faults = {int(i): (field and str(field), str(cause)) for i, field, cause in content["faults"]}
        self._keys: bytes = content["keys"]
        first = np.concatenate([[0], np.cumsum(self._counts, dtype=np.int64)])
        key_starts = np.concatenate([[0], np.flatnonzero(np.frombuffer(self._keys, np.uint8) == 0) + 1])
        sound = (
            type(self.size) is int
            and 0 <= self.size < 2**60
            and type(self.fields) is list
            and all(type(field) is str and field not in RESERVED for field in self.fields)
            and len(set(self.fields)) == len(self.fields)
            and len(self._starts) == len(self._checksums) == len(first) - 1 == len(key_starts) - 1
            and first[-1] == len(self.field_ids) == len(self._offsets) == len(self.sizes)
            and all(int(arrays[name].max(initial=0)) <= self.size for name in ("starts", "offsets", "sizes"))
            and (not len(self.field_ids) or int(self.field_ids.max()) < len(self.fields))
        )
        if not sound:
            raise ValueError("its parts do not agree")
        self._first_marks, self._key_marks = first[::_MARK].copy(), np.append(key_starts[::_MARK], key_starts[-1])
        # Usually every sample has all fields, in one order. Then this is their number, and otherwise 0.
        width = len(self.fields)
        alike = width and (self._counts == width).all()
        self.width = width if alike and (self.field_ids.reshape(-1, width) == np.arange(width)).all() else 0
        whole = self.extents(0, len(self))
        inside = whole.highs <= np.repeat(whole.ends, whole.counts)
        if not inside.all() or (whole.ends > np.append(whole.starts[1:], self.size)).any():
            raise ValueError("its samples overlap, or lie outside the shard")

    def __len__(self) -> int:
        return len(self._starts)

    def _first_member(self, sample: int) -> int:
        if self.width:
            return sample * self.width
        return int(self._first_marks[sample // _MARK]) + int(self._counts[sample - sample % _MARK : sample].sum())

    def extents(self, first: int, stop: int) -> Extents:
        members = slice(self._first_member(first), self._first_member(stop))
        starts, counts = self._starts[first:stop].astype(np.int64), self._counts[first:stop].astype(np.int64)
        lows = starts.repeat(self.width or counts) + self._offsets[members].astype(np.int64)
        highs = lows + self.sizes[members].astype(np.int64)
        if self.width:
            ends = highs[self.width - 1 :: self.width]
        else:
            ends = np.where(counts > 0, np.append(0, highs)[np.cumsum(counts)], starts)
        return Extents(starts, ends, self._checksums[first:stop], counts, self.field_ids[members], lows, highs)

    def offset(self, sample: int) -> int:
        """Where a sample starts. Any after the last start at the shard's end."""
        return self._starts.item(sample) if sample < len(self._starts) else self.size

    def offsets(self, samples: np.ndarray) -> np.ndarray:
        """The same for many."""
        starts = self._starts[np.minimum(samples, len(self) - 1)].astype(np.int64)
        return np.where(samples < len(self), starts, self.size)

    def keys(self, first: int, stop: int) -> Deferred:
        text = self._keys[self._key_marks[first // _MARK] : self._key_marks[-(-stop // _MARK)]]
        return Deferred(functools.partial(_split_keys, text, first % _MARK, stop - first), stop - first)


class _Recorder:
    """Keeps the bytes that the walk has read until their sample has been summed."""

    def __init__(self, stream: Readable, progress: Callable[[int], object]) -> None:
        self._stream, self._progress = stream, progress
        self._held = bytearray()
        self.position = 0

    def read(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._held += data
        self.position += len(data)
        self._progress(len(data))
        return data

    def checksum(self, start: int, end: int) -> int:
        base = self.position - len(self._held)
        checksum = xxh3_64_intdigest(memoryview(self._held)[start - base : end - base])
        del self._held[: end - base]
        return checksum


def build_index(
    stream: Readable, shard: str, limits: Limits, progress: Callable[[int], object] = lambda count: None
) -> tuple[bytes, int, int]:
    """Read a whole shard. Gives its index, its sample count and its size."""
    unpacked = Unpacked(stream, shard)
    if unpacked.format:
        raise NotIndexable(
            f"{shard}: a TAR compressed with {unpacked.format} can be streamed but not indexed; "
            "`shardflow write SRC DEST` makes plain, indexed shards of it"
        )
    recorder, builder = _Recorder(unpacked, progress), IndexBuilder()
    for sample in group(walk(recorder, shard, limits), shard, limits):
        start, sizes = sample.start, [len(data) for data in sample.fields.values()]
        end = sample.offsets[-1] + sizes[-1] if sizes else start
        offsets = [offset - start for offset in sample.offsets]
        builder.add(sample.key, start, tuple(sample.fields), offsets, sizes, recorder.checksum(start, end))
        if sample.failure:
            builder.mark_bad(sample.failure.field, sample.failure.cause)
    return builder.finish(recorder.position), len(builder), recorder.position
