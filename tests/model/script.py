"""The model of a loader's position: it turns a job's events into steps, each with the batches that it must give.

Those batches come from the unbroken run at the same layout, which the oracle checks by itself.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_ENDLESS_REST = 12  # the batches that "all" stands for in a pass without an end


class Event(NamedTuple):
    """Something in `EVENTS` that the training script does. Not all of them use the place and the rank."""

    name: str
    place: str | float
    rank: int

    def __repr__(self):
        return f"{self.name}({self.place}, rank {self.rank})"


@dataclass
class Step:
    """One call on one rank's loader. `drivers.Trainer` has a method for each action."""

    action: str
    epoch: int
    count: int | None = None  # for a loop, None means to its end
    may_be_over: bool = False  # nothing is left of this epoch, so the loader may stand at the next
    expected: list = field(default_factory=list)
    rest: float = math.inf  # the batches that the pass has left

    def __repr__(self):
        return f"{self.action}({'' if self.count is None else self.count}) in epoch {self.epoch}"


def epochs_ended_by(job):
    """A first guess at how far the unbroken run will be needed."""
    return sum(event.name in ("pass", "break", "next epoch") for event in job.events)


def _count_at(place, rest):
    rest = _ENDLESS_REST if rest == math.inf else rest
    named = {"none": 0, "one": 1, "two": 2, "all but one": rest - 1, "all": rest}
    return max(0, min(rest, named[place] if place in named else math.ceil(place * rest)))


class Script:
    """Where each rank stands in the unbroken run of one layout, and the steps of the job that is being written.

    `unbroken` gives `length(rank, epoch)` and `batches(rank, epoch, start, stop)`. All ranks stay in one epoch.
    """

    skips_by_running = False  # it also skips where the count depends on the data

    def __init__(self, unbroken, stream, epoch, begun):
        """`begun` says whether the first pass starts in mid-epoch, or is None if it did on only some ranks."""
        self._unbroken = unbroken
        self._stream = stream
        self.ranks = range(unbroken.world_size)
        self.first_epoch = epoch
        self.epoch = epoch
        self.begun = begun
        self.done = [0 for _ in self.ranks]  # batches of this pass
        self._earlier = [0 for _ in self.ranks]  # batches of an endless stream's earlier passes
        self.in_step = True  # no rank has been saved at another step than the others
        self.ran_out = False  # the last job saved after all its loops had ended
        self._steps = []
        self._just_left = False  # a pass has been left, so a state would still describe that one

    def write(self, job):
        """Each rank's steps in this job."""
        self._steps = [[] for _ in self.ranks]
        self._just_left = False
        for event in job.events:
            if not any(self.rests()):
                self._loop(None)
            EVENTS[event.name][1](self, event)
        self._stop(job)
        return self._steps

    def rests(self):
        return [self._unbroken.length(rank, self.epoch) - self.done[rank] for rank in self.ranks]

    def handed_out(self):
        """Each rank's batches so far: of this epoch, or of the whole endless stream."""
        return [self._unbroken.batches(r, self.epoch, 0, self._earlier[r] + self.done[r]) for r in self.ranks]

    def mid_epoch(self, rank):
        return True if self.done[rank] else self.begun

    def _add(self, rank, action, count=None, gives=0):
        start = self._earlier[rank] + self.done[rank]
        expected = self._unbroken.batches(rank, self.epoch, start, start + gives)
        rest = self.rests()[rank]
        self._steps[rank].append(Step(action, self.epoch, count, not rest, expected, rest))

    def _add_for_all(self, action, count=None):
        for rank in self.ranks:
            self._add(rank, action, count)

    def _go_to(self, epoch):
        if self._stream.endless:
            self._earlier = [earlier + done for earlier, done in zip(self._earlier, self.done)]
        else:
            self.in_step = True
        self.epoch = epoch
        self.done = [0 for _ in self.ranks]
        self.begun = False

    def _loop(self, place):
        """A loop that breaks at `place`, or with None runs to its end."""
        rests = self.rests()
        # From step 0, a loop that is left after one batch would be a peek.
        least = 1 if all(map(self.mid_epoch, self.ranks)) else 2
        count = math.inf if place is None else max(least, _count_at(place, max(rests)))
        if len(set(rests)) > 1 and self._stream.endless:
            self.in_step = False
        for rank, rest in enumerate(rests):
            self._add(rank, "loop", count if count <= rest and place is not None else None, min(count, rest))
            self.done[rank] += min(count, rest)
        self._just_left = place is not None
        self._go_to(self.epoch + 1)

    def whole_pass(self, event):
        self._loop("all" if math.inf in self.rests() else None)

    def break_out(self, event):
        self._loop(event.place)

    def peek(self, event):
        """One rank calls next(iter(loader)) while the others wait."""
        if self.rests()[event.rank]:
            self._add(event.rank, "peek", gives=1)
            self._add_for_all("wait")
            self._just_left = True

    def look(self, event):
        """One rank leaves a loop from step 0 after one batch, which is a peek too."""
        if self.rests()[event.rank] and self.mid_epoch(event.rank) is False:
            self._add(event.rank, "loop", 1, gives=1)
            self._add_for_all("wait")
            self._just_left = True

    def skip(self, event):
        rests = self.rests()
        # A skip that runs on could meet the one-off failure, and the script would not know how far it had come.
        armed = any(step.action == "arm" for steps in self._steps for step in steps)
        if not (self._stream.fixed or (self.skips_by_running and not armed)) or not all(rests):
            return
        count = _count_at(event.place, min(rests))
        if count < min(rests):
            self._add_for_all("skip", count)
            self.done = [done + count for done in self.done]
            self._just_left = False
        elif len(set(rests)) == 1 and self._stream.fixed:
            beyond = min(event.rank, *(self._unbroken.length(rank, self.epoch + 1) - 1 for rank in self.ranks))
            self._add_for_all("skip", count + beyond)
            self.done = [done + count for done in self.done]
            self._go_to(self.epoch + 1)
            self.done = [beyond for _ in self.ranks]
            self._just_left = False

    def next_epoch(self, event):
        """set_epoch to the next. Of an endless stream, that is defined only after loading a state of mid-pass."""
        if not self._stream.endless or (not any(self._steps) and all(map(self.mid_epoch, self.ranks))):
            self._go_to(self.epoch + 1)
            self._add_for_all("set_epoch")
            self._just_left = False

    def same_epoch_again(self, event):
        """A whole pass, and then set_epoch back to it."""
        if not self._stream.endless and self.epoch > self.first_epoch and all(self.rests()):
            self._loop(None)
            self._go_to(self.epoch - 1)
            self._add_for_all("set_epoch")

    def fail_once(self, event):
        """The user's code will raise once, and the script iterates again. Agreeing ranks would fail together."""
        if not self._stream.needs_agreement or len(self.ranks) == 1:
            self._add(event.rank, "arm", _count_at(event.place, self._stream.size // len(self.ranks)))

    def close(self, event):
        self._add_for_all("close")

    def _stop(self, job):
        rests = self.rests()
        places = job.stops * len(rests) if len(job.stops) == 1 else job.stops
        goals = [max(int(self._just_left), _count_at(place, max(rests))) for place in places]
        if job.saves_whole:
            goals = [goal + -(self._earlier[0] + self.done[0] + goal) % job.accumulation for goal in goals]
        self.ran_out = True
        for rank, rest in enumerate(rests):
            count = min(goals[rank], rest)
            # A rank with nothing left falls through its loop, so it cannot save inside it.
            to_the_end = count == rest and (not job.saves_in_loop or goals[rank] > rest == 0)
            self._add(rank, "save", None if to_the_end else count, count)
            self.done[rank] += count
            self.ran_out = self.ran_out and to_the_end
        self.in_step = self.in_step and len(set(goals)) == 1


# name: (weight, what writes its steps)
EVENTS = {
    "pass": (2, Script.whole_pass),
    "break": (2, Script.break_out),
    "peek": (3, Script.peek),
    "look": (1, Script.look),
    "skip": (2, Script.skip),
    "next epoch": (1, Script.next_epoch),
    "same epoch again": (0.5, Script.same_epoch_again),
    "fail once": (3, Script.fail_once),
    "close": (0.5, Script.close),
}
