"""The .sfi format: where each sample of one shard lies. docs/formats.md describes it."""

import copy
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from shardflow.archive.compression import Unpacked
from shardflow.archive.grouping import RESERVED, group
from shardflow.archive.members import SKIPPABLE, member_checksums
from shardflow.archive.pack import Packed, PackedRun
from shardflow.archive.tar import Readable, walk
from shardflow.deferred import Deferred, cached
from shardflow.errors import ShardError
from shardflow.limits import Limits

SUFFIX = ".sfi"
_FORMAT = "shardflow-index"
_VERSION = 1
_ARRAYS = ("starts", "checksums", "members", "field_ids", "offsets", "sizes")
_MEMBER_CHECKSUMS = "member_checksums"
_WIDTHS = {1: "<u1", 2: "<u2", 4: "<u4", 8: "<u8"}
_MARK = 16  # samples from one noted member number and key offset to the next


def digest(data: bytes) -> str:
    return xxh3_128_hexdigest(data)


def without_member_checksums(data: bytes) -> bytes:
    """The part that every index of a shard has. Its hash names the shard's content, whichever release indexed it."""
    if _MEMBER_CHECKSUMS.encode() not in data:
        return data
    try:
        content = msgpack.unpackb(data, unicode_errors="surrogateescape")
        del content[_MEMBER_CHECKSUMS]
        return msgpack.packb(content, unicode_errors="surrogateescape")
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        return data


def narrow(values: np.ndarray) -> tuple[int, bytes]:
    """An array's stored form."""
    width = np.min_scalar_type(int(values.max(initial=0))).itemsize
    return width, values.astype(_WIDTHS[width]).tobytes()


def read_array(stored: Sequence[Any]) -> np.ndarray:
    return np.frombuffer(stored[1], _WIDTHS[stored[0]])


class NotIndexable(ShardError):
    """The shard is compressed, so its samples cannot be reached by offset."""


class IndexBuilder:
    """Collects a shard's samples in their order, and gives its index."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._fields: dict[str, int] = {}
        self._layouts: dict[tuple[str, ...], list[int]] = {}
        self._arrays = {name: array("Q") for name in _ARRAYS}
        self._faults: list[tuple[int, str | None, str]] = []
        self._member_checksums: dict[int, list[int]] = {}  # by the number of the sample's first member

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, packed: Packed, start: int) -> None:
        key, _, fields, offsets, sizes, checksum, of_members = packed
        self.add_parts(key, start, fields, offsets, sizes, checksum, of_members)

    def add_run(self, run: PackedRun, start: int) -> None:
        for field in dict.fromkeys(run.fields):
            self._fields.setdefault(field, len(self._fields))
        self._keys += run.keys
        self._arrays["checksums"].extend(run.checksums)
        self._arrays["field_ids"].extend(map(self._fields.__getitem__, run.fields))
        columns = {"starts": start + run.starts, "members": run.counts, "offsets": run.offsets, "sizes": run.sizes}
        for name, values in columns.items():
            self._arrays[name].frombytes(values.astype(np.uint64).tobytes())

    def add_parts(
        self,
        key: str,
        start: int,
        fields: tuple[str, ...],
        offsets: Sequence[int],
        sizes: Sequence[int],
        checksum: int,
        of_members: list[int] | None,
    ) -> None:
        """`offsets` count from the sample's `start`. `of_members` are their checksums, if the sample needs any."""
        if fields not in self._layouts:
            self._layouts[fields] = [self._fields.setdefault(field, len(self._fields)) for field in fields]
        arrays = self._arrays
        if of_members:
            self._member_checksums[len(arrays["sizes"])] = of_members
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
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "size": size,
            "fields": list(self._fields),
            "keys": "\0".join([*self._keys, ""]).encode("utf-8", "surrogateescape"),
            **{name: narrow(np.frombuffer(values, np.uint64)) for name, values in self._arrays.items()},
            "faults": self._faults,
        }
        if self._member_checksums:
            checksums = np.zeros(len(self._arrays["sizes"]), np.uint64)
            for first, values in self._member_checksums.items():
                checksums[first : first + len(values)] = values
            content[_MEMBER_CHECKSUMS] = narrow(checksums)
        return msgpack.packb(content, unicode_errors="surrogateescape")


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


def _pick_keys(text: bytes, marks: np.ndarray, samples: np.ndarray) -> list[str]:
    lows = marks[samples // _MARK].tolist()
    highs = marks[samples // _MARK + 1].tolist()
    keys = [text[low:high].split(b"\0")[skip] for low, high, skip in zip(lows, highs, (samples % _MARK).tolist())]
    return [key.decode("utf-8", "surrogateescape") for key in keys]


class Index:
    """A checked index. It stays as small as its file, and positions are worked out for a run at a time."""

    def __init__(self, data: bytes, name: str) -> None:
        self.size_in_memory = len(data)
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
        arrays = {name: read_array(content[name]) for name in _ARRAYS}
        if arrays["members"].itemsize == 8:
            raise ValueError("a sample has too many members")
        self.size: int = content["size"]
        self.fields: list[str] = content["fields"]
        self._starts = arrays["starts"]
        self._checksums = arrays["checksums"]
        self._counts = arrays["members"]
        self.field_ids = arrays["field_ids"]
        self._offsets = arrays["offsets"]
        self.sizes = arrays["sizes"]
        self.faults = {int(i): (field and str(field), str(cause)) for i, field, cause in content["faults"]}
        self._keys: bytes = content["keys"]
        self.keys_hash = xxh3_64_intdigest(self._keys)
        self.member_checksums = read_array(content[_MEMBER_CHECKSUMS]) if _MEMBER_CHECKSUMS in content else None
        member_count, key_count = self._set_marks()
        sound = (
            type(self.size) is int
            and 0 <= self.size < 2**60
            and type(self.fields) is list
            and all(type(field) is str and field not in RESERVED for field in self.fields)
            and len(set(self.fields)) == len(self.fields)
            and len(self._starts) == len(self._checksums) == len(self._counts) == key_count
            and member_count == len(self.field_ids) == len(self._offsets) == len(self.sizes)
            and (self.member_checksums is None or len(self.member_checksums) == member_count)
            and all(int(arrays[name].max(initial=0)) <= self.size for name in ("starts", "offsets", "sizes"))
            and (not len(self.field_ids) or int(self.field_ids.max()) < len(self.fields))
        )
        if not sound:
            raise ValueError("its parts do not agree")
        # Usually every sample has all fields, in one order. Then this is their number, and otherwise 0.
        width = len(self.fields)
        alike = width and (self._counts == width).all()
        self.width = width if alike and (self.field_ids.reshape(-1, width) == np.arange(width)).all() else 0
        whole = self.extents(0, len(self))
        inside = whole.highs <= np.repeat(whole.ends, whole.counts)
        if not inside.all() or (whole.ends > np.append(whole.starts[1:], self.size)).any():
            raise ValueError("its samples overlap, or lie outside the shard")

    def _set_marks(self) -> tuple[int, int]:
        """Gives the number of members and that of keys."""
        first = np.concatenate([[0], np.cumsum(self._counts, dtype=np.int64)])
        key_starts = np.concatenate([[0], np.flatnonzero(np.frombuffer(self._keys, np.uint8) == 0) + 1])
        self._first_marks = first[::_MARK].copy()
        self._key_marks = np.append(key_starts[::_MARK], key_starts[-1])
        return int(first[-1]), len(key_starts) - 1

    def __len__(self) -> int:
        return len(self._starts)

    def only(self, samples: np.ndarray) -> "Index":
        """An index of just these, numbered from 0, so that a sparse view does not hold its whole source's indexes."""
        if len(samples) == len(self):
            return self
        samples = samples.astype(np.int64)
        members = self._members_of(samples)
        part = copy.copy(self)
        part._starts = self._starts[samples]
        part._checksums = self._checksums[samples]
        part._counts = self._counts[samples]
        part.field_ids = self.field_ids[members]
        part._offsets = self._offsets[members]
        part.sizes = self.sizes[members]
        if self.member_checksums is not None:
            part.member_checksums = self.member_checksums[members]
        keys = self._keys.split(b"\0")
        part._keys = b"\0".join([*map(keys.__getitem__, samples.tolist()), b""])
        bad = np.flatnonzero(np.isin(samples, list(self.faults)))
        part.faults = {row: self.faults[int(samples[row])] for row in bad.tolist()}
        part.size_in_memory = self.size_in_memory * len(samples) // len(self)
        part._set_marks()
        return part

    @cached
    def unskippable_fields(self) -> list[str]:
        """Those that would be worth leaving unread, if the index had checksums of single members."""
        if self.member_checksums is not None or len(self.sizes) == len(self):
            return []
        totals = np.bincount(self.field_ids.astype(np.int64), self.sizes, len(self.fields))
        return [field for field, total in zip(self.fields, totals) if total >= SKIPPABLE * len(self)]

    def _first_member(self, sample: int) -> int:
        if self.width:
            return sample * self.width
        return int(self._first_marks[sample // _MARK]) + int(self._counts[sample - sample % _MARK : sample].sum())

    def _members_of(self, samples: np.ndarray) -> np.ndarray:
        counts = self._counts[samples].astype(np.int64)
        if self.width:
            firsts = samples * self.width
        else:
            firsts = self._first_marks[samples // _MARK]
            for back in range(1, _MARK):
                later = samples % _MARK >= back
                firsts[later] += self._counts[samples[later] - back]
        return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def extents(self, first: int, stop: int) -> Extents:
        return self._extents(slice(first, stop), slice(self._first_member(first), self._first_member(stop)))

    def extents_of(self, samples: np.ndarray) -> tuple[Extents, np.ndarray]:
        """The same for any samples, with the numbers of their members."""
        members = self._members_of(samples)
        return self._extents(samples, members), members

    def _extents(self, samples: slice | np.ndarray, members: slice | np.ndarray) -> Extents:
        starts = self._starts[samples].astype(np.int64)
        counts = self._counts[samples].astype(np.int64)
        lows = starts.repeat(self.width or counts) + self._offsets[members].astype(np.int64)
        highs = lows + self.sizes[members].astype(np.int64)
        if self.width:
            ends = highs[self.width - 1 :: self.width]
        else:
            ends = np.where(counts > 0, np.append(0, highs)[np.cumsum(counts)], starts)
        return Extents(starts, ends, self._checksums[samples], counts, self.field_ids[members], lows, highs)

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

    def keys_of(self, samples: np.ndarray) -> Deferred:
        return Deferred(functools.partial(_pick_keys, self._keys, self._key_marks, samples), len(samples))


class _Recorder:
    """Keeps the bytes that the walk has read until their sample has been summed."""

    def __init__(self, stream: Readable, progress: Callable[[int], object]) -> None:
        self._stream = stream
        self._progress = progress
        self._held = bytearray()
        self.position = 0

    def read(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._held += data
        self.position += len(data)
        self._progress(len(data))
        return data

    def checksums(self, start: int, offsets: list[int], sizes: list[int]) -> tuple[int, list[int] | None]:
        """Those of a sample and of its members."""
        low = start - (self.position - len(self._held))
        high = low + (offsets[-1] + sizes[-1] if sizes else 0)
        with memoryview(self._held)[low:high] as sample:
            checksums = xxh3_64_intdigest(sample), member_checksums(sample, offsets, sizes)
        del self._held[:high]
        return checksums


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
    recorder = _Recorder(unpacked, progress)
    builder = IndexBuilder()
    for sample in group(walk(recorder, shard, limits), shard, limits):
        start = sample.start
        sizes = [len(data) for data in sample.fields.values()]
        offsets = [offset - start for offset in sample.offsets]
        builder.add_parts(
            sample.key, start, tuple(sample.fields), offsets, sizes, *recorder.checksums(start, offsets, sizes)
        )
        if sample.failure:
            builder.mark_bad(sample.failure.field, sample.failure.cause)
    return builder.finish(recorder.position), len(builder), recorder.position
