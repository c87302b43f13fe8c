"""The node of a segment. It keeps tasks in flight, gives their results in order, and deals with bad samples."""

import contextlib
import math
from collections import deque
from collections.abc import Sequence

from shardflow.batches.chunk import Address, Chunk
from shardflow.errors import Failure, SampleError
from shardflow.execute import failures
from shardflow.execute.tasks import Flight, Landed, SegmentRunner
from shardflow.graph.addresses import BATCH, STAND_IN, is_kind, locate_members, unwrapped
from shardflow.graph.memory import Account, Allowance
from shardflow.graph.node import Count, Located, Lost, Node
from shardflow.graph.segment import Outcome
from shardflow.graph.snapshots import Snapshot
from shardflow.graph.step import Setting
from shardflow.pools.threads import Task
from shardflow.stages.drought import Drought

_DERIVED_AT_ONCE = 32
# Saved states pin the stand-ins. The first attempts replace all members of a batch blindly, and the rest pick each.
_BLIND_ATTEMPTS = 100
_ATTEMPTS = 110


class SegmentNode(Node):
    """It has no state of its own: it gives the upstream's as of the last chunk that it has given.

    It never cuts or joins chunks, so one that is a batch stays one.
    """

    def __init__(self, runner: SegmentRunner, upstream: Node, setting: Setting) -> None:
        self.upstream = upstream
        self._runner = runner
        self._segment = runner.segment
        self._resources = runner.resources
        self._drops = runner.program.drops(runner.segment)
        filters = " or ".join(repr(stage) for stage in runner.segment.stages if stage.filters)
        self._drought = Drought(filters or 'errors="skip"', setting)
        self._padding = setting.padding
        self._account = Account(setting.ledger)
        self._flights: deque[tuple[Flight, Snapshot | None]] = deque()
        self._snapshot: Snapshot | None = None
        self._pulled = 0
        self._places = runner.places()
        self._ended = False
        self._error: Exception | None = None

    def _upstream_snapshot(self) -> Snapshot | None:
        return self.upstream.snapshot() if self._resources.settings.snapshots else None

    def _wants_another(self, held: int, added: int) -> bool:
        if self._ended or not self._flights:
            return not self._ended
        first = self._flights[0][0].result
        if isinstance(first, Outcome) or (added >= 2 and first.done()):  # someone may be waiting for it
            return False
        expected = self._runner.size_of(self._flights[-1][0])
        return len(self._flights) < self._runner.depth and held + expected <= self._runner.task_bytes

    def _launch(self, allowance: Allowance) -> None:
        runner = self._runner
        self._snapshot = self._snapshot or self._upstream_snapshot()
        held = self._account.size
        added = 0
        while self._wants_another(held, added):
            pulled = self._places.dealt if self._places else self._pulled
            try:
                chunk = self.upstream.pull(runner.task_allowance(allowance.size, pulled))
                if not chunk:
                    self._ended = True
                    return
                flight = runner.launch(chunk, places=self._places)
            except Exception as error:  # it waits its turn, behind the good chunks before it
                self._ended = True
                self._error = error
                return
            self._flights.append((flight, self._upstream_snapshot()))
            self._pulled += len(chunk)
            if isinstance(flight.result, Outcome) and len(self._flights) == 1:
                return  # it ran in line, and lands at once
            added += 1
            held += runner.size_of(flight)
            self._account.set(held)

    def pull(self, allowance: Allowance) -> Chunk | None:
        while True:
            self._launch(allowance)
            if not self._flights:
                if self._error:
                    raise self._error
                return None
            flight, snapshot = self._flights.popleft()
            landed = self._runner.land(flight)
            if self._account.size:
                self._account.set(sum(self._runner.size_of(flight) for flight, _ in self._flights))
            chunk = self._settle(flight.labels, landed) if landed.bad else landed.chunk
            self._snapshot = snapshot
            if self._places and landed.bad:
                self._places.drop(len(flight.labels) - len(chunk))
            if chunk:
                self._drought.end()
                return chunk
            self._drought.dropped(flight.labels.addresses)

    def _settle(self, inputs: Chunk, landed: Landed) -> Chunk:
        """Apply each bad item's policy."""
        places = list(landed.kept or ())
        parts = [landed.chunk] if places else []
        for place, failure, policy in landed.bad:
            if policy == "raise":
                raise failures.refuse(failure, self._runner.program)
            if not self._padding:
                self._resources.failures.spend(failure, self._runner.program, inputs.addresses[place])
            if policy == "replace":
                parts.append(self._replacement(inputs.addresses[place], failure))
                places.append(place)
        if len(places) == len(landed.chunk):
            return landed.chunk
        return Chunk.join(parts).select(sorted(range(len(places)), key=places.__getitem__))

    def _replacement(self, address: Address, failure: Failure) -> Chunk:
        for attempt in range(_ATTEMPTS):
            with contextlib.suppress(Lost):
                return self.derive([[STAND_IN, self.stand_in(address, attempt)]], trial=True)
        raise SampleError(f"{failure}. None of the {_ATTEMPTS} samples tried in its place is any better")

    def stand_in(self, address: Address, attempt: int) -> Address:
        address = unwrapped(address)
        if not self._segment.collates:
            return self.upstream.stand_in(address, attempt)
        choose = self.upstream.stand_in if attempt < _BLIND_ATTEMPTS else self._passing_stand_in
        return [BATCH, [choose(member, attempt) for member in address[1]]]

    def _passing_stand_in(self, member: Address, attempt: int) -> Address:
        """After a filter, a whole batch of blind choices hardly ever passes."""
        for number in range(attempt * _ATTEMPTS, (attempt + 1) * _ATTEMPTS):
            with contextlib.suppress(Lost):
                candidate = self.upstream.stand_in(member, number)
                self.upstream.derive([candidate], trial=True)
                return candidate
        raise Lost.because("no replacement passes the stages before the batch")

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        plain = list(map(unwrapped, addresses))
        if self._segment.collates:
            inputs = self.upstream.derive([member for _, batch in plain for member in batch], trial)
            sizes = [len(batch) for _, batch in plain]
        else:
            inputs = self.upstream.derive(plain, trial)
            sizes = [_DERIVED_AT_ONCE] * math.ceil(len(plain) / _DERIVED_AT_ONCE)
        flights = []
        at = 0
        for size in sizes:
            flights.append(self._runner.launch(inputs.select(slice(at, at + size)), filters=trial))
            at += size
        parts = []
        for flight in flights:
            landed = self._runner.land(flight)
            if landed.kept is not None:
                raise Lost.because(str(landed.bad[0].failure) if landed.bad else "it was filtered out")
            parts.append(landed.chunk)
        chunk = Chunk.join(parts)
        chunk.addresses = list(addresses)
        return chunk

    def knows(self, address: Address) -> bool:
        address = unwrapped(address)
        if not self._segment.collates:
            return self.upstream.knows(address)
        return is_kind(address, BATCH) and len(address[1]) > 0 and all(map(self.upstream.knows, address[1]))

    def locate(self, addresses: Sequence[Address]) -> list[list[Located]]:
        plain = list(map(unwrapped, addresses))
        if not self._segment.collates:
            return self.upstream.locate(plain)
        return locate_members(self.upstream, [members for _, members in plain])

    def snapshot(self) -> Snapshot:
        return self._snapshot or self.upstream.snapshot()

    def left(self) -> Count:
        items = self.upstream.left()
        if items is None or items == math.inf:
            return items
        if self._drops or self._error:
            return None
        return items + sum(len(flight.labels) for flight, _ in self._flights)

    def close(self) -> None:
        for flight, _ in self._flights:
            if isinstance(flight.result, Task):
                flight.result.cancel()
        self._account.close()
        self.upstream.close()


class DrySegmentNode(SegmentNode):
    """Runs no stage, and only works out its outputs' addresses."""

    def pull(self, allowance: Allowance) -> Chunk | None:
        chunk = self.upstream.pull(allowance)
        return Chunk.of_addresses([[BATCH, chunk.addresses]]) if chunk and self._segment.collates else chunk

    def derive(self, addresses: Sequence[Address], trial: bool = False) -> Chunk:
        return Chunk.of_addresses(addresses)
