"""An address says how to make an item again, so that a state holds no payload. Addresses are plain JSON.

A sample's address is an integer whose bits from 64 up are its epoch; its source owns the rest. Others are lists:

    [CHILD, parent, i]                       output i of a flat_map
    [BATCH, [member, ...]]
    [ROW, [[document, start, stop], ...]]    a row of pack
    [MIXED, name, address]
    [STAND_IN, address]                      padding, or in the place of a bad sample
"""

from collections.abc import Sequence
from typing import Any

from shardflow.batches.chunk import Address
from shardflow.graph.node import Located, Node

CHILD = "c"
BATCH = "b"
ROW = "r"
MIXED = "m"
STAND_IN = "s"
EPOCH_SHIFT = 64


def is_kind(address: Address, kind: str, length: int = 2) -> bool:
    return type(address) is list and len(address) == length and address[0] == kind


def unwrapped(address: Address) -> Address:
    while type(address) is list and address[0] == STAND_IN:
        address = address[1]
    return address


def locate_members(node: Node, groups: Sequence[Sequence[Address]]) -> list[list[Located]]:
    """For each group of that node's outputs, all their samples."""
    members = [unwrapped(member) for group in groups for member in group]
    found = iter(node.locate(members) if members else ())
    return [[sample for _ in group for sample in next(found)] for group in groups]


def member_alone(address: Address, number: int) -> Address:
    """A batch of just that member. Anything else stays as it is."""
    address = unwrapped(address)
    if is_kind(address, MIXED, 3):
        return [MIXED, address[1], member_alone(address[2], number)]
    return [BATCH, [address[1][number]]] if is_kind(address, BATCH) and number < len(address[1]) else address


def first_sample(address: Address) -> tuple[tuple[str, ...], int]:
    """The item's first sample: its source's name in each mix, outermost first, and its address there."""
    names: tuple[str, ...] = ()
    while type(address) is list:
        kind = address[0]
        if kind == MIXED:
            names = (*names, address[1])
            address = address[2]
        elif kind == BATCH:
            address = address[1][0]
        elif kind == ROW:
            address = address[1][0][0]
        else:
            address = address[1]
    return names, address


def source_and_epoch(address: Address) -> tuple[tuple[str, ...], int]:
    names, sample = first_sample(address)
    return names, sample >> EPOCH_SHIFT


def validity(address: Address) -> Any:
    """False for padding and stand-ins; for a batch, a list with an entry for each member."""
    if type(address) is not list:
        return True
    kind, inner = address[:2]
    if kind == BATCH:
        return [validity(member) for member in inner]
    if kind == ROW:  # pack makes padding of the documents that are not valid
        return any(is_valid(piece[0]) for piece in inner)
    if kind == STAND_IN:
        return cleared(validity(inner))
    if kind == MIXED:
        return validity(address[2])
    parent = validity(inner)
    if type(parent) is list and address[2] < len(parent):  # unbatching hands each member its own
        return parent[address[2]]
    return _all(parent)


def is_valid(address: Address) -> bool:
    """Whether no part of the item is padding or a stand-in."""
    return _all(validity(address))


def cleared(valid: Any) -> Any:
    return list(map(cleared, valid)) if type(valid) is list else False


def _all(valid: Any) -> bool:
    return all(map(_all, valid)) if type(valid) is list else valid


def count_samples(address: Address) -> int:
    return sum(map(count_samples, address[1])) if is_kind(address, BATCH) else 1
