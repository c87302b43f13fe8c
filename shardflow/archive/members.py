"""Checksums of single members, which let a reader leave a sample's other members unread."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

SKIPPABLE = 8 << 10  # fewer unwanted bytes than this are cheaper to read than to go around


def member_checksums(sample: bytes | memoryview, offsets: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    """Each covers a member's data and the headers before it. None where the sample has nothing worth skipping."""
    if len(offsets) < 2 or offsets[-1] + sizes[-1] < SKIPPABLE:
        return None
    view = memoryview(sample)
    checksums = []
    start = 0
    for offset, size in zip(offsets, sizes):
        checksums.append(xxh3_64_intdigest(view[start : offset + size]))
        start = offset + size + 511 & ~511
    return checksums
