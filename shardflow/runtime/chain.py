"""Opening a program as a chain of nodes, fresh or from a state, and dealing states to a new layout."""

import functools
import math
from dataclasses import replace

from shardflow.errors import StateError
from shardflow.limits import MiB
from shardflow.plan import hashing
from shardflow.plan.order import Shuffling
from shardflow.plan.split import Layout, bounds
from shardflow.runtime import lane
from shardflow.runtime.indexed import Indexed
from shardflow.runtime.pooled import Pooled
from shardflow.runtime.positions import Positions
from shardflow.runtime.program import Program
from shardflow.runtime.recipe import Dataset, Mix, Shards
from shardflow.runtime.runner import Runner
from shardflow.runtime.streamed import Streamed
from shardflow.stages.batch import Batch
from shardflow.stages.flow import Repeat, Repeating, Tail, worker_slice
from shardflow.stages.mix import Mixing
from shardflow.stages.node import Node, Setting, State
from shardflow.stages.segment import Segment

States = list[State] | None


def open_chain(program: Program, runner: Runner, epoch: int, states: States) -> Node:
    return Tail(
        _Builder(program, runner, 1).build(len(program.steps), epoch, states and states[:-1]),
        states[-1] if states else None,
    )


def length(program: Program, layout: Layout) -> int | float | None:
    return open_chain(program, Runner(program, layout), 0, None).left()


class _Builder:
    def __init__(self, program: Program, runner: Runner, sharers: int) -> None:
        """`sharers` is the number of sources that divide the default window."""
        self._program, self._runner, self._sharers = program, runner, sharers
        # DataLoader workers split the stream as late as its length is known, and so on batch boundaries.
        known = [
            depth
            for depth in range(len(program.steps) + 1)
            if program.counted[depth]
            and not program.endless[depth]
            and not (depth and isinstance(program.steps[depth - 1], Batch))
        ]
        self._split_at = max(known, default=-1)

    def build(self, depth: int, epoch: int, states: States) -> Node:
        worker, workers = self._runner.worker
        if workers == 1 or depth != self._split_at:
            return self._node(depth, epoch, states)
        if any(isinstance(step, Repeat) for step in self._program.steps[depth:]):
            worker = (worker + epoch) % workers  # or with little data, some worker would never get any
        total = int(self._node(depth, epoch, None).left() or 0)
        return worker_slice(
            self._node(depth, epoch, states and states[:-1]), states[-1] if states else None, total, worker, workers
        )

    def _node(self, depth: int, epoch: int, states: States) -> Node:
        program, runner = self._program, self._runner
        if not depth:
            return self._source(epoch, states[-1] if states else None)
        step, below = program.steps[depth - 1], functools.partial(self.build, depth - 1)
        if isinstance(step, Segment):
            following = program.steps[depth] if depth < len(program.steps) else None
            return Pooled(
                step, below(epoch, states), program, runner, following.size if isinstance(following, Batch) else 1
            )
        if isinstance(step, Repeat):
            return Repeating(
                step.times, below, epoch, states, runner.meter.counts, runner.layout.world_size * runner.worker[1]
            )
        # Only stateful steps are numbered, so that adding a `map` leaves a saved order as it is.
        number = sum(not isinstance(earlier, Segment) for earlier in program.steps[:depth])
        key = hashing.key(
            "step", program.options.seed, program.name, number, epoch, runner.layout.rank, runner.worker[0]
        )
        worker = runner.worker if depth > self._split_at else (0, 1)
        setting = Setting(key, program.counted[depth - 1], worker, runner.meter.counts)
        return step.open(below(epoch, states and states[:-1]), states[-1] if states else None, setting)

    def _source(self, epoch: int, state: State | None) -> Node:
        program, runner = self._program, self._runner
        if isinstance(program.source, Mix):
            return self._mix(program.source, epoch, state or {"drawn": 0, "sources": {}})
        if isinstance(program.source, Dataset):
            return Positions(program, runner, epoch, state)
        return (Streamed if program.streamed else Indexed)(
            program, runner, self._shuffling(program.source), epoch, state
        )

    def _shuffling(self, source: Shards) -> Shuffling:
        """Sources of a mix, and DataLoader workers, divide the window. Smaller blocks keep it as well mixed."""
        options = self._program.shuffling
        parts = self._runner.worker[1] * (1 if source.window_bytes else self._sharers)
        block_bytes = max(options.block_bytes // parts, min(options.block_bytes, MiB))
        return replace(options, block_bytes=block_bytes, window_bytes=math.ceil(options.window_bytes / parts))

    def _mix(self, source: Mix, epoch: int, state: State) -> Node:
        children, runner = self._program.children, self._runner
        # The window decides the order, so a source keeps the share that it started with when others are added.
        fresh: State = {"sharers": runner.sources, "nodes": None, "held": [], "given": 0}
        sources = {
            name: state["sources"].get(name) or fresh | {"signature": child.signature()}
            for name, child in children.items()
        }

        def open_source(name: str) -> Node:
            builder = _Builder(children[name], runner, sources[name]["sharers"])
            return builder.build(len(children[name].steps), epoch, sources[name]["nodes"])

        key = hashing.key(
            "mix", self._program.options.seed, self._program.name, epoch, runner.layout.rank, runner.worker[0]
        )
        return Mixing(source.weights, sources, state["drawn"], key, open_source)


def merge(program: Program, ranks: list[States], layout: Layout) -> list[State]:
    """This rank's states, from those of all ranks of an earlier layout. A rank that had finished has None."""
    if program.streamed:
        raise StateError(
            f"the state is from {len(ranks)} ranks and this job has {layout.world_size}, but streamed shards "
            "resume only at the same world size; `shardflow index` gives them an index, for the next run"
        )
    by_node = zip(*(states for states in ranks if states))
    merged = [_merge_node(states, layout) for states in list(by_node)[1:]]
    sources = [states[0] if states else None for states in ranks]
    if not isinstance(program.source, Mix):
        return [lane.merge(program, sources, layout), *merged]
    mixes = [state for state in sources if state]
    result: State = {"drawn": max(state["drawn"] for state in mixes), "sources": {}}
    for name, first in mixes[0]["sources"].items():
        counters = _merge_node(
            tuple({k: state["sources"][name][k] for k in ("held", "given")} for state in mixes), layout
        )
        nodes = merge(
            program.children[name], [state["sources"][name]["nodes"] if state else None for state in sources], layout
        )
        result["sources"][name] = first | counters | {"nodes": nodes}
    return [result, *merged]


def _merge_node(states: tuple[State, ...], layout: Layout) -> State:
    merged = {name: max(state[name] for state in states) for name in states[0] if name != "held"}
    if "held" in states[0]:
        held = [address for state in states for address in state["held"]]
        merged["held"] = held[slice(*bounds(len(held), *layout))]
    return merged
