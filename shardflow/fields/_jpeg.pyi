def measure(data: bytes, /) -> tuple[int, int] | None:
    """Width and height of a complete JPEG that `decode` can turn into RGB, else None."""

def decode(
    jobs: tuple[tuple[bytes, tuple[float, float, float, float], bool, int, int, int], ...], simd: bool = True, /
) -> list[str]:
    """Run (data, box, flip, width, height, output address) jobs. Each gives an error message, or ""."""

def kernel() -> str:
    """The resize kernel in use on this CPU."""
