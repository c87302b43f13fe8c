def measure(data: bytes, /) -> tuple[int, int] | None:
    """Width and height of a complete JPEG that `decode` can turn into RGB, else None."""

Crop = tuple[tuple[float, float, float, float], bool, int, int, int, int]

def decode(jobs: tuple[tuple[bytes, tuple[Crop, ...]], ...], simd: bool = True, /) -> list[str]:
    """Run (data, crops) jobs. Each gives an error message, or "".

    A crop is (box, flip, width, height, filter, output address). The filters are bilinear, bicubic and nearest, from 0.
    """

def cut(buffers: list[bytes], spans: bytes, text: bool = False, /) -> list[bytes] | list[str]:
    """`buffers[i][low:high]` for each (i, low, high) of native int64 in `spans`; with `text`, decoded as UTF-8."""

def bodies(buffers: list[bytes], spans: bytes, header: bytes, length: int, /) -> bytearray | None:
    """What `cut` gives, joined without the `header` of each. None unless all have it, and are `length` long."""

def json_array(buffers: list[bytes], spans: bytes, most: int, /) -> bytes | None:
    """What `cut` gives, as one JSON array. None unless each is one pair of braces, and they fit `most` bytes."""

def widen(buffers: list[bytes], spans: bytes, width: int, length: int, pad: int, address: int, /) -> None:
    """Write each span's unsigned values of `width` bytes as a padded row of `length` int64, from `address` on."""

def condense(buffers: list[bytes], spans: bytes, /) -> tuple[list[bytes], bytes]:
    """The same values, in one buffer that holds nothing else."""

def spread(data: bytes, rows: bytes, table: bytearray, tiers: int, first: int, /) -> list[bytes]:
    """Copy each (slot, low, high) of `rows` to the buffer of its slot's tier, and note its span at `table[slot]`.

    The slots of `table` are cut into equal tiers, whose buffers are numbered from `first`. Consecutive rows of
    one slot are joined.
    """

def members(buffer: bytes, at: int, base: int, largest: int, /) -> tuple[list[tuple[str, int, int, bytes, None]], int]:
    """The plain TAR members from `buffer[at]` on, as `walk` gives them, and where they end."""

def run(buffer: bytes, at: int, base: int, /) -> tuple[list[str], list[str], bytes, bytes] | None:
    """The keys, fields, table and data of whole small samples with equal fields; None unless there are several.

    They start after the members that have the key of the one at `buffer[at]`. For each sample the table has its start,
    its end and each field's size, as native int64. The data is all their values, laid end to end.
    """

def checksums_hold(data: bytes, rows: bytes, /) -> bool:
    """True if each (start, end, XXH3-64) of native uint64 in `rows` is known to hold. False proves nothing."""

def has_long_integer(text: bytes, /) -> bool:
    """Whether there is a run of 19 digits or more that does not follow a point."""

def kernel() -> str:
    """The resize kernel in use on this CPU."""
