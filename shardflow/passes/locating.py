"""Which samples a batch holds, from its address."""

import contextlib
from dataclasses import replace

from shardflow.batches.chunk import Address
from shardflow.execute.chain import Chain
from shardflow.execute.outputs import Point
from shardflow.execute.resources import Resources
from shardflow.execute.settings import Settings
from shardflow.graph.addresses import unwrapped
from shardflow.graph.memory import Allowance
from shardflow.graph.node import Located, Node
from shardflow.graph.program import Program
from shardflow.graph.states import encode
from shardflow.passes.position import Position
from shardflow.passes.saving import open_at
from shardflow.plan.split import Layout

_KEPT_STARTS = 1000


class Starts(dict[int, Position]):
    """By epoch, where a loader stood in the latest of those that a fresh loader would not have in the same way."""

    def note(self, position: Position) -> None:
        if position.endless or position.point.nodes:
            self[position.epoch] = position
        else:
            self.pop(position.epoch, None)
        if len(self) > _KEPT_STARTS:
            del self[next(iter(self))]


class Locator:
    """For one program and layout. It starts no thread that lasts, and keeps the indexes that it has read."""

    def __init__(self, program: Program, layout: Layout, steps_per_epoch: int | None) -> None:
        self.program = program
        self.layout = layout
        self._steps = steps_per_epoch
        self._chain = Chain(program, Resources(program, layout, Settings()))

    @staticmethod
    def _open(chain: Chain, point: Point) -> Node:
        return chain.open_with_tail(point.origin, point.nodes.states() if point.nodes else None)

    def samples(self, address: Address, point: Point) -> list[Located]:
        """`point` is any in the chain that gave the address."""
        with contextlib.closing(self._open(self._chain, point)) as node:
            return node.locate([unwrapped(address)])[0]

    def samples_at(self, position: Position, starts: Starts, epoch: int, step: int) -> list[Located]:
        """`position` is the loader's own. The count must be fixed."""
        if self._steps and step >= self._steps:
            raise _outside(step, epoch, self._steps)
        point = self._point_of(position, starts, epoch, step)
        dry = Chain(self.program, Resources(self.program, self.layout, Settings(dry=True)))
        with contextlib.closing(self._open(dry, point)) as node:
            left = node.left() or 0
            if point.skip >= left:
                raise _outside(step, epoch, step - point.skip + int(left))
            node.skip(point.skip)
            chunk = node.pull(Allowance(1, 1))
        assert chunk
        return self.samples(chunk.addresses[0], point)

    def _unbroken(self, epoch: int, step: int) -> Point:
        return Point(skip=epoch * self._steps + step) if self._steps else Point(epoch, skip=step)

    def _point_of(self, position: Position, starts: Starts, epoch: int, step: int) -> Point:
        """Counted from where the loader stood in that epoch, as far as that reaches, or else as in an unbroken run."""
        is_ahead = epoch == position.epoch or (self._steps and epoch > position.epoch)
        known = position if is_ahead else starts.get(epoch)
        if known:
            offset = (epoch - known.epoch) * (self._steps or 0) + step - known.step
            if offset >= -min(known.point.skip, known.step):
                return replace(known.point, skip=known.point.skip + offset)
        elif not position.endless:
            return self._unbroken(epoch, step)
        elif not self._steps:
            raise ValueError(
                f"this loader has not been in epoch {epoch}, and in an endless stream that starts anywhere"
            )
        known = known or position
        if not self._are_same(known.point, self._unbroken(known.epoch, known.step)):
            raise ValueError(
                f"step {step:,} of epoch {epoch} lies before a `break`, or before a restart with another world size, "
                "batch size or weights. Ask a loader that is built as that job's was, and has loaded what it loaded"
            )
        return self._unbroken(epoch, step)

    def _are_same(self, *points: Point) -> bool:
        states = [(point.origin, open_at(point, self.program, self.layout).snapshot().states()) for point in points]
        return len(set(map(encode, states))) == 1


def _outside(step: int, epoch: int, length: int) -> ValueError:
    return ValueError(
        f"epoch {epoch} has {length:,} steps, so there is no step {step:,}; "
        "for a step of the whole run, `epoch, step = divmod(step, len(loader))`"
    )
