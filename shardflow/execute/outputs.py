"""A chain's items as the loop gets them: masked, on the device, and with the state after each."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardflow.batches import columns
from shardflow.batches.chunk import Address, Chunk
from shardflow.errors import Failure
from shardflow.execute.chain import Chain
from shardflow.execute.device import Handoff
from shardflow.execute.resources import LARGEST_PULL, Resources
from shardflow.graph.addresses import cleared, validity
from shardflow.graph.memory import CHUNK, Allowance
from shardflow.graph.node import LaneEnds, Node
from shardflow.graph.program import Program
from shardflow.graph.snapshots import Snapshot
from shardflow.graph.step import Form


@dataclass(frozen=True)
class Point:
    """A place in a stream, from which a chain can be opened."""

    origin: int = 0  # the epoch with which the chain is opened; an endless stream keeps it from pass to pass
    nodes: Snapshot | None = None  # None at that epoch's start
    skip: int = 0  # items since `nodes`, where the count is fixed
    padding: bool = False  # the rank has run dry, and goes round its share again
    lap: Snapshot | None = None  # where it stands in that


@dataclass(slots=True)
class Output:
    """Items for the loop. One with no items says that the chain has ended."""

    items: list[Any]
    addresses: Sequence[Address]
    failures: Sequence[Failure]
    snapshot: Snapshot | None = None
    last: bool = False  # the chain is known to end with these items, so no empty Output follows
    size: int = 0
    receipt: Any = None
    lane_ends: LaneEnds | None = None

    def snapshot_after(self, count: int) -> Snapshot:
        """The chain's state once `count` of the items have been handed out."""
        tail = self.snapshot
        addresses = self.addresses
        assert tail
        return Snapshot(tail.before, lambda: {"held": [*addresses[count:], *tail.own()["held"]]})


def outputs(
    program: Program, resources: Resources, handoff: Handoff, start: Point, step: int
) -> Generator[Output, None, None]:
    """From `start`, which is at that `step` of its pass, on into the following epochs.

    When padding, it goes round the same epoch, and marks every item.
    """
    chain = Chain(program, resources)
    # Batches, and whatever goes to a device, are queued one by one, so that `prefetch` counts them.
    singly = handoff.moves or program.form is Form.BATCHES
    allowance = Allowance(1 if singly else CHUNK, min(LARGEST_PULL, resources.queue_bytes // 2))
    steps_per_epoch = resources.settings.steps_per_epoch
    masks = program.options.uneven == "mask"
    snapshot = start.lap if start.padding else start.nodes

    def output_of(chunk: Chunk, node: Node) -> Output:
        nonlocal step
        step += len(chunk)
        if steps_per_epoch and step >= steps_per_epoch:
            step %= steps_per_epoch
            resources.failures.reset_counts()
        items = columns.rows(chunk.items)
        if masks:
            items = [(item, _mask(address, start.padding)) for item, address in zip(items, chunk.addresses)]
        items, size_on_device, receipt = handoff.send(items)
        size = max(chunk.size, size_on_device)
        after = node.snapshot() if resources.settings.snapshots else None
        failures = resources.failures.collect()
        ends = node.lane_ends() if program.front else None
        return Output(items, chunk.addresses, failures, after, node.left() == 0, size, receipt, ends)

    for number in itertools.count():
        epoch = start.origin if start.padding else start.origin + number
        states = snapshot.states() if snapshot and not number else None
        resources.failures.reset()
        with contextlib.closing(chain.open_with_tail(epoch, states)) as node:
            if start.skip and not number:
                node.skip(start.skip)
            last = False
            while not last and (chunk := node.pull(allowance)):
                ready = [output_of(chunk, node)]
                last = ready[0].last
                del chunk
                yield ready.pop()  # no name here may keep it: the loop lets go of it long before the next is made
            if not last:
                yield Output([], [], resources.failures.collect(), lane_ends=node.lane_ends())


def _mask(address: Address, padding: bool) -> torch.Tensor:
    valid = validity(address)
    return _as_tensor(cleared(valid) if padding else valid)


def _as_tensor(valid: Any) -> torch.Tensor:
    lengths = {len(member) if type(member) is list else None for member in valid} if type(valid) is list else ()
    if len(lengths) > 1:  # ragged batches of batches
        return torch.cat([_as_tensor(member).flatten() for member in valid])
    return torch.tensor(valid)
