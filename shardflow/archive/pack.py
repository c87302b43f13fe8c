"""Samples as TAR bytes. Nothing here depends on the time or the user, so equal input gives equal bytes."""

import functools
import itertools
from typing import NamedTuple
from zlib import adler32

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow.archive.members import SKIPPABLE, member_checksums

END = bytes(1024)

_OWNER = b"0000644\0" + b"0000000\0" * 2
_MTIME = b"00000000000\0"
_LARGEST = 8**11 - 1
_TAILS = {kind: (kind + bytes(100) + b"ustar\x0000").ljust(356, b"\0") for kind in (b"0", b"x")}
_CONSTANT = {kind: sum(_OWNER + _MTIME + b" " * 8 + tail) for kind, tail in _TAILS.items()}
_PADDING = [bytes(count) for count in range(512)]


class Packed(NamedTuple):
    """One sample, ready to be appended to any shard. Offsets count from its own start."""

    key: str
    data: bytes
    fields: tuple[str, ...]
    offsets: list[int]
    sizes: list[int]
    checksum: int
    member_checksums: list[int] | None


@functools.lru_cache(maxsize=4096)
def _after_name(name_sum_and_one: int, size: int, kind: bytes) -> bytes:
    digits = b"%011o\0" % size
    checksum = name_sum_and_one - 1 + sum(digits) + _CONSTANT[kind]
    return b"%b%b%b%06o\0 %b" % (_OWNER, digits, _MTIME, checksum, _TAILS[kind])


def _header(name: bytes, size: int, kind: bytes) -> bytes:
    return name.ljust(100, b"\0") + _after_name(adler32(name) & 0xFFFF, size, kind)


def _pax_record(key: bytes, value: bytes) -> bytes:
    length = len(key) + len(value) + 3
    length += len(str(length + len(str(length))))  # the length counts its own digits
    return b"%d %b=%b\n" % (length, key, value)


def _extended(name: bytes, size: int) -> bytes:
    records = _pax_record(b"path", name) + (_pax_record(b"size", b"%d" % size) if size > _LARGEST else b"")
    headers = _header(b"././@PaxHeader", len(records), b"x") + records + _PADDING[-len(records) % 512]
    return headers + _header(name[:100], size if size <= _LARGEST else 0, b"0")


def pack(key: str, fields: dict[str, bytes]) -> Packed:
    parts: list[bytes] = []
    offsets = []
    sizes = []
    at = 0
    for field, data in fields.items():
        name = f"{key}.{field}".encode("utf-8", "surrogateescape")
        size = len(data)
        header = _header(name, size, b"0") if len(name) <= 100 and size <= _LARGEST else _extended(name, size)
        parts += header, data, _PADDING[-size % 512]
        at += len(header)
        offsets.append(at)
        sizes.append(size)
        at += size + 511 & ~511
    whole = b"".join(parts)
    checksum = xxh3_64_intdigest(memoryview(whole)[: offsets[-1] + sizes[-1]])
    of_members = member_checksums(whole, offsets, sizes) if at >= SKIPPABLE else None
    return Packed(key, whole, tuple(fields), offsets, sizes, checksum, of_members)


class PackedRun(NamedTuple):
    """Consecutive samples. `starts` count from the first's, and the last three have an entry for each member."""

    keys: list[str]
    data: bytes
    starts: np.ndarray
    checksums: list[int]
    counts: np.ndarray
    fields: list[str]
    offsets: np.ndarray
    sizes: np.ndarray


def _octal(numbers: np.ndarray, digits: int) -> np.ndarray:
    return (numbers[:, None] >> 3 * np.arange(digits)[::-1] & 7) + ord("0")


def _headers(names: list[bytes], sizes: np.ndarray) -> list[bytes]:
    headers = np.tile(np.frombuffer(_header(b"", 0, b"0"), np.uint8), (len(names), 1))
    padded_names = np.array(names, "S100").view(np.uint8).reshape(-1, 100)
    digits = _octal(sizes, 11)
    headers[:, :100] = padded_names
    headers[:, 124:135] = digits
    headers[:, 148:154] = _octal(padded_names.sum(1, np.int64) + digits.sum(1) + _CONSTANT[b"0"], 6)
    return headers.view("V512").ravel().tolist()


def pack_run(keys: list[str], samples: list[dict[str, bytes]]) -> PackedRun | None:
    """What `pack` gives for each, several times as fast. None unless all are small and have short names."""
    fields = list(itertools.chain.from_iterable(samples))
    values = list(itertools.chain.from_iterable(map(dict.values, samples)))
    names = [f"{key}.{field}" for key, sample in zip(keys, samples) for field in sample]
    encoded = "\0".join(names).encode("utf-8", "surrogateescape").split(b"\0")
    counts = np.fromiter(map(len, samples), np.int64, len(samples))
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    edges = np.append(0, np.cumsum(512 + sizes + -sizes % 512))
    lasts = np.cumsum(counts) - 1
    starts = edges[lasts + 1 - counts]
    ends = edges[lasts] + 512 + sizes[lasts]
    if max(map(len, encoded)) > 100 or (ends - starts).max() >= SKIPPABLE:
        return None
    paddings = map(_PADDING.__getitem__, (-sizes % 512).tolist())
    data = b"".join(itertools.chain.from_iterable(zip(_headers(encoded, sizes), values, paddings)))
    checksums = [xxh3_64_intdigest(data[start:end]) for start, end in zip(starts.tolist(), ends.tolist())]
    return PackedRun(keys, data, starts, checksums, counts, fields, edges[:-1] + 512 - starts.repeat(counts), sizes)
