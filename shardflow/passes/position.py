"""Where a loader stands, as a frozen value. Every change to it is one of the methods here, and none does any I/O."""

from dataclasses import dataclass, replace

from shardflow.execute.outputs import Point
from shardflow.graph.snapshots import Snapshot
from shardflow.passes.caller import Asked


@dataclass(frozen=True)
class Pass:
    """One iteration over a loader, as far as it has got."""

    before: "Position"
    asked: Asked
    handed: int = 0
    finished: bool = False
    dropped: bool = False  # its iterator was let go, or the loader closed, before StopIteration

    @property
    def is_peek(self) -> bool:
        """Whether the caller only looked at the first batch, as `next(iter(loader))` does.

        Such a pass does not use up its epoch. In mid-epoch, though, one turn of a loop that can go on is a step like
        any other: the unbroken run would have been many batches into its pass.
        """
        if self.handed > 1:
            return False
        if self.asked.only_looks:
            return True
        mid_epoch = self.before.step > 0
        if self.finished:
            return self.dropped and not mid_epoch
        return not (mid_epoch and self.handed and self.asked is Asked.LOOP)


@dataclass(frozen=True)
class Position:
    """The epoch, the step in it, and the point of the stream that comes next."""

    endless: bool = False  # the stream goes on from pass to pass
    epoch: int = 0
    step: int = 0  # batches handed out in this epoch
    point: Point = Point()
    follows: bool = False  # this is the start of an epoch, reached by finishing the one before
    latest: Pass | None = None  # until it is settled what became of it
    loaded: bool = False  # it is as a saved state gave it
    started: bool = False  # batches were handed out or skipped since then, so it holds for this layout only
    spent: bool = False  # the next pass is the epoch before, of which nothing is left

    @property
    def running(self) -> "Position | None":
        """Identifies the pass that may go on, by where it began."""
        return self.latest.before if self.latest and not self.latest.dropped else None

    @property
    def visible_epoch(self) -> int:
        """The epoch that is running, or else the one that the next pass runs."""
        position = self.settled() if self.latest and self.latest.dropped else self
        return position.epoch - 1 if position.spent else position.epoch

    def _next_epoch(self, follows: bool = False) -> "Position":
        point = self.point if self.endless else Point(self.epoch + 1)
        return replace(self, epoch=self.epoch + 1, step=0, point=point, follows=follows)

    def _with_pass(self, **changes: bool) -> "Position":
        assert self.latest
        return replace(self, latest=replace(self.latest, **changes))  # type: ignore[arg-type]

    def settled(self) -> "Position":
        """Where the next pass starts: back after a peek, and on to the next epoch after a `break`."""
        if not self.latest:
            return self
        if self.latest.is_peek:
            return self.latest.before
        return replace(self if self.latest.finished else self._next_epoch(), latest=None)

    def iterated(self) -> "Position":
        """`iter()` was called. A finished pass whose iterator is still held, as Lightning holds it, was no peek."""
        if self.latest and self.latest.finished and not self.latest.dropped:
            return self.settled()
        return self

    def begun(self, asked: Asked) -> "Position":
        """The first batch of a pass was asked for. The pass is finished at once if its epoch is spent."""
        before = self.settled()
        if before.spent and asked.only_looks:
            return before
        latest = Pass(before, asked, finished=before.spent)
        return replace(before, latest=latest, loaded=False, started=True, spent=False)

    def advanced(self, batches: int, point: Point) -> "Position":
        """The running pass handed out that many more, and the stream stands at `point`."""
        assert self.latest
        latest = replace(self.latest, handed=self.latest.handed + batches)
        return replace(self, step=self.step + batches, point=point, follows=False, latest=latest)

    def padding(self) -> "Position":
        """The rank has run dry before the others."""
        return replace(self, point=replace(self.point, padding=True))

    def told(self, nodes: Snapshot) -> "Position":
        """The stream stands where it stood, and its nodes have learned where the epoch ends."""
        return replace(self, point=replace(self.point, nodes=nodes))

    def finished(self) -> "Position":
        assert self.latest
        if self.latest.asked.only_looks and not self.latest.handed:
            return self.latest.before
        return self._next_epoch(follows=True)._with_pass(finished=True)

    def dropped(self) -> "Position":
        """A glance is undone at once. Any other pass may be a last step before a save, so it stands until settled."""
        assert self.latest
        if self.latest.asked is Asked.GLANCE and self.latest.is_peek:
            return self.latest.before
        return self._with_pass(dropped=True)

    def closed(self) -> "Position":
        """Closing the loader in mid-pass is a `break`."""
        return self.dropped() if self.latest and not self.latest.finished else self

    def abandoned(self) -> "Position":
        """The pass was cut short on purpose, and so is no peek, however few batches it had."""
        if self.latest and not self.latest.finished:
            return replace(self._next_epoch(), latest=None)
        return replace(self, latest=None)

    def failed(self) -> "Position":
        """The next pass goes on from here, so that trying again loses nothing."""
        assert self.latest
        if not self.latest.handed and not self.latest.finished:
            return self.latest.before
        return replace(self, latest=None)

    def paused(self) -> "Position":
        """The pass only ran on for `skip`, and the next goes on from here."""
        return replace(self, latest=None)

    def continues_with(self, epoch: int) -> bool:
        """Whether `at_epoch` keeps what a settled position knows, and does not start that epoch afresh."""
        just_finished = self.loaded and self.follows and epoch == self.epoch - 1
        stream_goes_on = self.loaded and self.endless and self.step > 0 and epoch == self.epoch + 1
        return epoch == self.epoch or just_finished or stream_goes_on

    def at_epoch(self, epoch: int, fixed_steps: int | None) -> "Position":
        """`set_epoch`. With `fixed_steps`, each pass is that many batches of one stream whose count is fixed."""
        position = replace(self.settled(), spent=False)
        if not position.continues_with(epoch):
            point = Point(skip=epoch * fixed_steps) if fixed_steps else Point(epoch)
            return Position(self.endless, epoch, point=point, started=position.started)
        if epoch > position.epoch:
            return replace(position._next_epoch(), loaded=False)  # as after a `break` in the unbroken run
        return replace(position, spent=epoch < position.epoch)

    def skipped(self, batches: int, left: int | float, length: int) -> "Position":
        """`skip`, from a settled position with `left` batches to go in its epoch, and `length` in each later one."""
        epoch = self.epoch
        step = self.step + batches
        point = replace(self.point, skip=self.point.skip + batches)
        if batches >= left:
            epochs, step = divmod(batches - int(left), max(1, length))
            epoch += 1 + epochs
            if not self.endless:
                point = Point(epoch, skip=step)
        return Position(self.endless, epoch, step, point, started=True)
