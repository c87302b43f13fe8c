"""The optional C extension. Each use of it has a plain path in Python, and a test that the two agree."""

from typing import Any

extension: Any
try:
    import shardflow.native._c as extension
except ImportError:
    extension = None
