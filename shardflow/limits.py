"""Sizes and counts as users give them, and the limits past which input is refused."""

import operator
import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

KiB = 2**10
MiB = 2**20
GiB = 2**30


def parse_size(value: int | float | str, name: str) -> int:
    """Bytes from a number or from text such as "256MiB" (binary) or "1.5 GB" (decimal)."""
    match = re.fullmatch(r"([\d_]+\.?\d*(?:e\+?\d\d?)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        number, unit, binary = match.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))
        if size > 0:
            return size
    raise ValueError(f'{name}={value!r} is not a size; give a positive number of bytes, or text such as "256MiB"')


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def check_int(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


@dataclass(frozen=True)
class Limits:
    """Input past these is refused before the memory is taken. Sizes may be text: `Limits(member="8GiB")`.

    Args:
        header: A TAR's extended header or long name.
        member: One file in a TAR, and all files of one sample when streaming or indexing.
        unpacked: A `.gz`, `.zst` or `.npz` field, a compressed `.pth`, a video clip, or compressed audio as float32.
            Unless you lower it, audio that grows at most 512 times, as recordings do, may be of any length.
        pixels: One image or frame.
        shards: The names that a source's brace patterns expand to.
        index: One manifest or `.sfi` file.
        scan: The local shards that `index="auto"` indexes unasked.
    """

    header: int = MiB
    member: int = 2 * GiB
    unpacked: int = GiB
    pixels: int = 200_000_000
    shards: int = 2_000_000
    index: int = GiB
    scan: int = 32 * GiB

    def __post_init__(self) -> None:
        for limit in fields(self):
            object.__setattr__(self, limit.name, parse_size(getattr(self, limit.name), limit.name))


DEFAULT_LIMITS = Limits()


def refusal(limits: Limits, name: str, what: str) -> str:
    return f"{what}, over the limit of {getattr(limits, name):,}; sf.Limits({name}=...) or --limit raises it"


def check_unpacked(size: int, limits: Limits) -> None:
    if size > limits.unpacked:
        raise ValueError(refusal(limits, "unpacked", f"it unpacks to {size:,} bytes"))
