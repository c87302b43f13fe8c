"""An address says how to make an item again, so that a state holds no payload. Addresses are plain JSON.

A sample's address is an integer whose bits from 64 up are its epoch; its source owns the rest. Others are lists:

    [CHILD, parent, i]                       output i of a flat_map
    [BATCH, [member, ...]]
    [ROW, [[document, start, stop], ...]]    a row of pack
    [MIXED, name, address]
    [STAND_IN, address]                      padding, or in the place of a bad sample
"""

from typing import Any

Address = Any
Addresses = Any  # a list, or a range where they are consecutive and no state is recorded
CHILD, BATCH, ROW, MIXED, STAND_IN = "cbrms"
EPOCH_SHIFT = 64


def unwrapped(address: Address) -> Address:
    while type(address) is list and address[0] == STAND_IN:
        address = address[1]
    return address


def source_and_epoch(address: Address) -> tuple[tuple[str, ...], int]:
    """Where the item's first sample came from."""
    names: tuple[str, ...] = ()
    while type(address) is list:
        kind, inner = address[:2]
        if kind == MIXED:
            names, address = (*names, inner), address[2]
        else:
            address = inner[0] if kind == BATCH else inner[0][0] if kind == ROW else inner
    return names, address >> EPOCH_SHIFT


def validity(address: Address) -> Any:
    """False for padding and stand-ins; for a batch, a list with an entry for each member."""
    if type(address) is not list:
        return True
    kind, inner = address[:2]
    if kind == BATCH:
        return [validity(member) for member in inner]
    if kind == ROW:
        return all(_all(validity(piece[0])) for piece in inner)
    if kind == STAND_IN:
        return cleared(validity(inner))
    if kind == MIXED:
        return validity(address[2])
    parent = validity(inner)  # unbatching hands each member its own
    return parent[address[2]] if type(parent) is list and address[2] < len(parent) else _all(parent)


def cleared(valid: Any) -> Any:
    return list(map(cleared, valid)) if type(valid) is list else False


def _all(valid: Any) -> bool:
    return all(map(_all, valid)) if type(valid) is list else valid


def count_samples(address: Address) -> int:
    return sum(map(count_samples, address[1])) if type(address) is list and address[0] == BATCH else 1
