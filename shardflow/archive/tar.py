"""Walking a TAR's headers: ustar, GNU and PAX. Unlike `tarfile`, it never takes damage for the end."""

import re
from collections.abc import Iterator
from typing import Protocol, cast
from zlib import adler32

from shardflow import native
from shardflow.archive.impostors import other_content
from shardflow.archive.runs import Run
from shardflow.errors import ShardError
from shardflow.limits import Limits, MiB, refusal

# The name, where its first header starts, where its data starts, the data, and for a
# member whose bytes are not in the archive (a link, say), what it is instead.
Member = tuple[str, int, int, bytes, str | None]

SPARSE = "a sparse file"
ANNOUNCED = "still to be read"
RUN = "many samples"  # in the place of its data, the member has a `Run`

_READ = MiB
_BRIDGE = 32 << 10
_ZEROS = bytes(512)
_MOST_PADDING = MiB + 1024  # tar pads to a whole record, and records are at most 1 MiB in practice
_ONLY_MTIME = re.compile(rb"\d\d mtime=[\d.]+\n").fullmatch  # what webdataset writes before every member
_REGULAR = frozenset(b"07\0")
_PAX = frozenset(b"xX")
_GLOBAL = ord("g")
_LONG_NAME = ord("L")
_LONG_LINK = ord("K")
_EXTENDED = _PAX | {_GLOBAL, _LONG_NAME, _LONG_LINK}
_WITHOUT_DATA = frozenset(b"123456")
_NOT_FILES = frozenset(b"5DV")  # folders and volume labels
_SPECIAL = {ord("1"): "a hard link", ord("2"): "a symbolic link", ord("S"): SPARSE}


class Readable(Protocol):
    """All that the walk needs of a stream. A read may give fewer bytes than asked, and gives none at the end."""

    def read(self, count: int, /) -> bytes: ...


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError
    return int(digits or b"0", 8)


def is_header(header: bytes) -> bool:
    """Whether the checksum holds. Some old archivers summed signed bytes."""
    if len(header) != 512:
        return False
    try:
        stored = _number(header[148:156])
    except ValueError:
        return False
    rest = header[:148] + header[156:]
    return stored - 256 in (sum(rest), sum(rest) - 256 * sum(byte > 127 for byte in rest))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at, at + 20)
        end = at + int(data[at:space])
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not equals or end <= space or data[end - 1 : end] != b"\n":
            raise ValueError
        records[key] = value
        at = end
    if not records.get(b"size", b"0").isdigit() or b"\0" in records.get(b"path", b""):
        raise ValueError
    return records


class _Input:
    """Fills the walk's buffer. For a small member that lies across two reads, only the start of the second is copied.

    The buffer then ends with the first `_BRIDGE` bytes of `bridged`, to which the walk can change over.
    """

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.bridged = b""

    def fill(self, held: bytes, count: int, padding: int = 0) -> bytes:
        """At least `count` bytes that start with `held`, which is the buffer's end, unless the stream ends.

        Damage in the last `padding` of them is left for the next read to raise.
        """
        parts = [part for part in (held, self.bridged[_BRIDGE:]) if part]
        self.bridged = b""
        missing = count - sum(map(len, parts))
        try:
            while missing > 0 and (part := self._stream.read(max(min(missing, 64 * MiB), _READ))):
                if parts and count <= _BRIDGE < len(part):
                    self.bridged = part
                    part = part[:_BRIDGE]
                parts.append(part)
                missing -= len(part)
        except ShardError:
            if missing > padding:
                raise
        return b"".join(parts)


def _path(header: bytes, overrides: dict[bytes, bytes]) -> bytes:
    path = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        path = header[345:500].partition(b"\0")[0] + b"/" + path
    return overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or path


def _name(path: bytes) -> str:
    return path.rstrip(b"/").decode("utf-8", "surrogateescape")


def walk(
    stream: Readable, shard: str, limits: Limits, offset: int = 0, announce: bool = False, runs: bool = False
) -> Iterator[Member]:
    """The files of a TAR whose `stream` stands at byte `offset`, the start of a member.

    With `announce`, a large file is first given without its data, and with its end in the place of the data's start.
    Whoever waits for the end of a sample then need not hold the next one's bytes too. With `runs`, small
    samples may come many at once.
    """

    def error(position: int, cause: str) -> ShardError:
        return ShardError(f"{shard}: at byte {position:,}: {cause}")

    buffer = b""
    base = offset  # where buffer[0] lies in the shard
    at = 0  # the next header, in the buffer
    start = offset  # where the next member begins in the shard, with its extended headers
    overrides: dict[bytes, bytes] = {}
    source = _Input(stream)
    while True:
        if source.bridged and (left := len(buffer) - at) <= _BRIDGE:
            base += len(buffer) - _BRIDGE
            at = _BRIDGE - left
            buffer = source.bridged
            source.bridged = b""
        if native.extension and start == base + at and limits.header >= 512:
            if runs and limits.member >= MiB and (run := Run.find(buffer, at, base)):
                first = int(run.starts[0])
                yield from native.extension.members(buffer[at : first - base], 0, base + at, MiB)[0]
                yield "", first, first, cast(bytes, run), RUN
                at = (int(run.ends[-1]) + 511 & ~511) - base
            plain, at = native.extension.members(buffer, at, base, min(limits.member, 2**62))
            yield from plain
            start = base + at
        if len(buffer) - at < 512:
            buffer = source.fill(buffer[at:], 512)
            base += at
            at = 0
        header = buffer[at : at + 512]
        try:
            # Adler-32's low half is one plus the byte sum, modulo 65521, and ten times as fast as sum().
            field = header[148:156]
            sound = ((adler32(header) & 0xFFFF) - sum(field) + 255) % 65521 == int(field[:6], 8) and len(header) == 512
        except ValueError:
            sound = False
        if not sound and not is_header(header):
            if header != _ZEROS or start != base + at:
                raise error(base + at, _diagnose(header, base + at))
            tail = source.fill(buffer[at:], _MOST_PADDING + 1)
            if tail.count(0) != len(tail):
                raise error(start, "data follows the end marker: a header was wiped, or two TARs were concatenated")
            if len(tail) > _MOST_PADDING:
                raise error(start, "only zeros follow, as in a download that did not finish")
            return

        kind = header[156]
        try:
            size = int(header[124:135], 8) if not header[135] and header[124] == 48 else _number(header[124:136])
        except ValueError:
            raise error(base + at, "the header's size is not a number") from None
        if kind in _EXTENDED:
            if size > limits.header:
                raise error(base + at, refusal(limits, "header", f"an extended header has {size:,} bytes"))
        else:
            if overrides:
                size = int(overrides.get(b"size", size))
            if kind in _WITHOUT_DATA:
                size = 0
            if size > limits.member:
                raise error(base + at, refusal(limits, "member", f"a member has {size:,} bytes"))

        length = 512 + (size + 511 & ~511)
        if len(buffer) - at < length:
            data = b""
            if announce and size >= _READ and kind in _REGULAR:
                yield _name(_path(header, overrides)), start, base + at + 512 + size, data, ANNOUNCED
            buffer = source.fill(buffer[at:], length, -size % 512)
            base += at
            at = 0
            if len(buffer) < 512 + size:
                name = header[:100].partition(b"\0")[0].decode(errors="replace")
                raise error(base + len(buffer), f'the shard is cut short, inside "{name}"')
            buffer = buffer.ljust(length, b"\0")  # a member cut in its padding is whole; the next header fails
        data = buffer[at + 512 : at + 512 + size]
        at += length
        if size >= _READ:  # or the file would be held twice until the next read
            buffer = buffer[at:]
            base += at
            at = 0

        if kind in _EXTENDED:
            if kind == _LONG_NAME:
                overrides[b"path"] = data.partition(b"\0")[0]
            elif kind != _LONG_LINK and not _ONLY_MTIME(data):
                try:
                    records = _pax_records(data)
                except ValueError:
                    raise error(base + at - length, "an extended header is damaged") from None
                if kind != _GLOBAL:
                    overrides |= records
                elif records.keys() & {b"path", b"size"}:
                    raise error(base + at - length, "a global header gives every member one name or size")
            if kind == _GLOBAL and start == base + at - length:
                start = base + at
            continue

        path = _path(header, overrides)
        special = None if kind in _REGULAR else _SPECIAL.get(kind, "a special file")
        if overrides:
            if any(key.startswith(b"GNU.sparse.") for key in overrides):
                special = SPARSE
            overrides = {}
        # Old archivers mark a folder only by a final slash. With data, it is a file all the same.
        if kind not in _NOT_FILES and (data or not path.endswith(b"/")):
            yield _name(path), start, base + at - length + 512, data, special
        start = base + at


def _diagnose(header: bytes, position: int) -> str:
    if position == 0 and not header:
        return "it is empty, not a TAR"
    if position == 0 and (content := other_content(header)):
        return f"this is not a TAR; {content}"
    if len(header) < 512:
        return "the shard ends without its end marker: it was cut short, or its writer was not closed"
    if position == 0:
        return "this is not a TAR (plain, gzip, bzip2, xz or zstd), or its first header is damaged"
    return "a header is damaged (its checksum is wrong)"
