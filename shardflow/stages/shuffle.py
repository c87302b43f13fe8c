"""A shuffle buffer, for items that the plan cannot reach because a stage has made them."""

from dataclasses import dataclass

import numpy as np

from shardflow.plan import hashing
from shardflow.stages.chunk import Chunk, Item
from shardflow.stages.inlet import Inlet
from shardflow.stages.node import Node, Reshaping, Setting, State, Step


@dataclass(frozen=True)
class Buffer(Step):
    size: int

    def signature(self) -> str:
        return f"shuffle({self.size})"

    def open(self, upstream: Node, state: State | None, setting: Setting) -> Node:
        return _Buffering(self.size, upstream, state or {"held": [], "drawn": 0}, setting.key)


class _Buffering(Reshaping):
    def __init__(self, size: int, upstream: Node, state: State, key: int) -> None:
        self._size, self.upstream, self._key, self._drawn = size, upstream, key, state["drawn"]
        # Saved items come back in buffer order, so simply filling the buffer from them restores it.
        self._inlet = Inlet(upstream, state["held"])
        self._buffer: list[Item] = []

    def pull(self, most: int) -> Chunk | None:
        buffer, drawn = self._buffer, []
        for draw in hashing.keys(self._key, np.arange(self._drawn, self._drawn + most)).tolist():
            while len(buffer) < self._size and (item := self._inlet.next()):
                buffer.append(item)
            if not buffer:
                break
            slot = draw % len(buffer)
            drawn.append(buffer[slot])
            buffer[slot] = buffer[-1]
            buffer.pop()
        self._drawn += len(drawn)
        return Chunk.of(drawn) if drawn else None

    def state(self) -> list[State]:
        held = [item.address for item in self._buffer] + self._inlet.addresses()
        return [*self.upstream.state(), {"held": held, "drawn": self._drawn}]
