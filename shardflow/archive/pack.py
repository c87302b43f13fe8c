"""Samples as TAR bytes. Nothing here depends on the time or the user, so equal input gives equal bytes."""

import functools
from typing import NamedTuple
from zlib import adler32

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
    offsets, sizes, at = [], [], 0
    for field, data in fields.items():
        name, size = f"{key}.{field}".encode("utf-8", "surrogateescape"), len(data)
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
