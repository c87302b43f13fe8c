"""Telling a web server's replicas, which give equal bytes under different ETags, from a file that was replaced."""

import contextlib
from collections.abc import Callable

from shardflow.limits import KiB
from shardflow.storage.backend import Body
from shardflow.storage.waiting import Watch

_HEAD_BYTES = 64 * KiB
_ASKS = 48  # with eight replicas, all miss a certain one in 1 case of 600


def are_replicas(open_range: Callable[[int, int], Body], versions: set[str], watch: Watch) -> bool:
    """Whether both versions are still served, with the same size and first bytes. A replaced one never comes back."""
    found: dict[str, tuple[int | None, bytes]] = {}
    for _ in range(_ASKS):
        # An answer that is left unread ends its connection, so the next may reach another replica.
        with contextlib.closing(open_range(0, _HEAD_BYTES + 1)) as body:
            if body.version and body.version in versions - found.keys():
                found[body.version] = body.size, _read(body, watch)
        if len(found) == len(versions):
            return len(set(found.values())) == 1
    return False


def _read(body: Body, watch: Watch) -> bytes:
    data = b""
    while len(data) < _HEAD_BYTES and (part := body.read(_HEAD_BYTES - len(data), watch)):
        data += part
    return data
