"""The nodes' saved states: reading them with care, and their compact text."""

import base64
import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.errors import StateError

State = dict[str, Any]  # one node's own part, as plain JSON
States = list[State]  # those of a chain's stateful nodes, the source's first

_LARGEST_TEXT = 64 << 20
_LARGEST_COUNT = 2**62
_DIFFERENCES = {"data": "other data", "order": "another order", "stages": "other stages"}


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turns whatever a state of the wrong shape raises into one plain error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, zlib.error) as error:
        raise StateError(f"this is not a sound shardflow loader state ({type(error).__name__}: {error})") from None


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST_COUNT


def read_count(state: State | None, name: str) -> int:
    """A counter of a state, or 0 for a fresh node."""
    if state is None:
        return 0
    if not is_count(state[name]):
        raise ValueError(f'its "{name}" is not a count')
    return state[name]


def read_list(state: State | None, name: str) -> list[Any]:
    """A list of a state, or an empty one for a fresh node."""
    if state is None:
        return []
    if type(state[name]) is not list:
        raise ValueError(f'its "{name}" is not a list')
    return state[name]


def require_same(saved: Mapping[str, Any], signature: Mapping[str, str], where: str = "") -> None:
    for name, ours in signature.items():
        if saved[name] != ours:
            raise StateError(
                f"the state is from {_DIFFERENCES[name]}{where}. "
                f"The state has: {saved[name]}. This pipeline has: {ours}"
            )


def encode(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), default=list)  # consecutive addresses may be a range
    return base64.b64encode(zlib.compress(text.encode())).decode()


def decode(text: str) -> Any:
    inflater = zlib.decompressobj()
    data = inflater.decompress(base64.b64decode(text), _LARGEST_TEXT)
    if not inflater.eof:
        raise ValueError(f"it is cut short, or over {_LARGEST_TEXT:,} bytes")
    return json.loads(data)
