def measure(data: bytes, /) -> tuple[int, int] | None:
    """Width and height of a complete JPEG that `decode` can turn into RGB, else None."""

def decode(
    jobs: tuple[tuple[bytes, tuple[float, float, float, float], bool, int, int, int], ...], simd: bool = True, /
) -> list[str]:
    """Run (data, box, flip, width, height, output address) jobs. Each gives an error message, or ""."""

def cut(buffers: list[bytes], spans: bytes, /) -> list[bytes]:
    """`buffers[i][low:high]` for each (i, low, high) of native int64 in `spans`."""

def members(buffer: bytes, at: int, base: int, largest: int, /) -> tuple[list[tuple[str, int, int, bytes, None]], int]:
    """The plain TAR members from `buffer[at]` on, as `walk` gives them, and where they end."""

def checksums_hold(data: bytes, rows: bytes, /) -> bool:
    """True if each (start, end, XXH3-64) of native uint64 in `rows` is known to hold. False proves nothing."""

def kernel() -> str:
    """The resize kernel in use on this CPU."""
