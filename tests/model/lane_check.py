"""Judging a scenario with lanes.

As without lanes, the disturbed run of each layout must equal its unbroken one. That in turn must have the global
batches of the one-rank run, or after a restart in the middle of a global batch, at least its leaves.
"""

import functools
import math
from collections import Counter
from dataclasses import replace

from tests.model import oracle
from tests.model.check import LoaderCheck, Refusal, plain
from tests.model.drivers import open_loader
from tests.model.locating import check_locate
from tests.model.one_rank import OneRank, global_batches, joined
from tests.model.oracle import require
from tests.model.script import Script, Step, epochs_ended_by
from tests.model.unbroken import UnbrokenEpochs, UnbrokenStream

_BATCHES_COMPARED = 4  # of an endless stream, beyond those that the job hands out


def _all_leaves(batches):
    return Counter(leaf for batch in batches for leaf in batch.leaves + batch.fillers)


class LaneCheck(LoaderCheck):
    """`_start` counts the global batches before the present layout, and is None once that is no whole number."""

    def _run_jobs(self):
        scenario = self._scenario
        self._stream = scenario.expect()
        self._one_rank = OneRank(scenario, self._root, self._exit)
        self._start = 0
        self._before = []  # the batches of this epoch or endless stream that earlier layouts handed out
        self._forced = False  # a rank has said that the epoch's last global batch differs
        if scenario.expect_lanes().endless:
            self._one_rank.check_stream()
            self._one_rank = OneRank(scenario, self._root, self._exit)
        previous = None
        outcomes = None
        for job in scenario.jobs:
            states = self._states_for(job, previous, outcomes)
            if not previous or (job.world_size, job.batch_size) != (previous.world_size, previous.batch_size):
                unbroken = self._begin_layout(job, states)
            outcomes = self._run_and_compare(job, states)
            if self._stream.endless:
                self._check_stream(job, unbroken)
            previous = job
        if self._stream.endless:
            last = scenario.job(1)
            self._check_stream(last, self._begin_layout(last, self._states_for(last, previous, outcomes)))

    def _judge_refusal(self, message):
        if self._scenario.uneven == "keep" and "some ranks had finished" in message:
            raise Refusal("lanes of which some ranks had finished")
        super()._judge_refusal(message)

    def _leave_layout(self):
        old = self._script
        job = self._layouts[-1]
        if not self._stream.endless and old.epoch > old.first_epoch:
            self._start = 0
            self._before = []
        ranks = old.handed_out()
        self._before += [batch for own in ranks for batch in own]
        whole, rest = divmod(max(map(len, ranks)), job.accumulation)
        if self._start is not None and not rest and not self._has_gaps(job, old.epoch, self._start + whole):
            self._start += whole
        else:
            self._start = None

    def _has_gaps(self, job, epoch, count):
        accumulates = job.accumulation > 1 or not self._scenario.tail
        return not self._stream.endless and accumulates and count > self._one_rank.full_batches(epoch)

    def _begin_layout(self, job, states):
        old = self._script
        epoch = old.epoch if old else 0
        begun = {old.mid_epoch(rank) for rank in old.ranks} if old else {False}
        if old:
            self._leave_layout()
        self._layouts.append(job)
        self.log.append(f"unbroken from epoch {epoch}, global batch {self._start}, as {job.world_size} ranks")
        if self._stream.endless:
            unbroken = self._open_stream(job, states, epoch)
        else:
            run_epochs = functools.partial(self._run_epochs, job, states, epoch)
            unbroken = UnbrokenEpochs(job.world_size, epoch, run_epochs, 1 + epochs_ended_by(job))
        if not self._agree(job):
            state = states[-1] if self._start is not None and len(self._layouts) == 2 else None
            check_locate(self._scenario, plain(job), self._root, state, self._loader_class)
        self._script = Script(unbroken, self._stream, epoch, begun.pop() if len(begun) == 1 else None)
        self._script.skips_by_running = True
        return unbroken

    def _open_stream(self, job, states, epoch):
        scenario = self._scenario
        loaders = []
        for rank, state in enumerate(states):
            loader = open_loader(scenario, plain(job), rank, self._root, self._loader_class)
            loaders.append(self._exit.enter_context(loader))
            if state is not None:
                loader.load_state_dict(state)
        steps = scenario.loader_options(job)["steps_per_epoch"]
        unbroken = UnbrokenStream(replace(scenario, steps_per_epoch=steps), loaders, epoch)
        require(len(set(unbroken.first_lengths)) == 1, f"steps: the ranks took {unbroken.first_lengths}")
        return unbroken

    def _check_stream(self, job, unbroken):
        count = len(self._script.handed_out()[0]) // job.accumulation + _BATCHES_COMPARED
        ranks = [unbroken.batches(rank, None, 0, count * job.accumulation) for rank in range(job.world_size)]
        found = global_batches(ranks, job.accumulation)
        if self._start is not None:
            self._compare(found, self._one_rank.stream(self._start, self._start + count), self._start)
        elif job.world_size == 1:
            self._check_levels_out(unbroken)

    def _check_levels_out(self, unbroken):
        """One rank first makes up for those that were behind, and so comes to have given whole global batches."""
        steps = _BATCHES_COMPARED * self._layouts[-1].accumulation
        seen = _all_leaves(self._before + unbroken.batches(0, None, 0, steps))
        # It may stand within a global batch, so it is between the two ends of that.
        most = Counter(self._one_rank.first_leaves(seen.total()))
        widest = self._scenario.global_batch * self._stream.width
        least = Counter(self._one_rank.first_leaves(seen.total() - widest))
        require(not seen - most, f"repeated: {sorted(seen - most)[:8]}, after a restart within a global batch")
        require(not least - seen, f"lost: {sorted(least - seen)[:8]}, after a restart within a global batch")

    def _run_epochs(self, job, states, first, count):
        steps = [Step("loop", first + number, may_be_over=not number) for number in range(count)]
        outcomes = self._run_ranks(plain(job), states, [steps] * job.world_size, gathers=False)
        self._forced |= any("last global batch" in text for outcome in outcomes for text in outcome.warnings)
        for number in range(count):
            ranks = [outcome.batches[number] for outcome in outcomes]
            taken = list(map(len, ranks))
            if self._scenario.uneven != "keep":
                require(len(set(taken)) == 1, f"steps: the ranks took {taken} in epoch {first + number}")
            if number or not self._before:
                for outcome, own in zip(outcomes, taken):
                    if own or self._scenario.uneven != "keep":
                        oracle.check_length(self._stream, outcome.length, own)
                self._check_pass(job, first + number, ranks, 0, [])
            else:
                self._check_pass(job, first, ranks, self._start, self._before)
        return [outcome.batches for outcome in outcomes]

    def _check_pass(self, job, epoch, ranks, start, before):
        wanted = self._one_rank.epoch(epoch)
        found = global_batches(ranks, job.accumulation)
        if start is not None:
            same = len(wanted)
            if self._has_gaps(job, epoch, same):
                same = self._one_rank.full_batches(epoch)
            elif self._forced:
                same -= 1
            elif self._scenario.drop_last:
                steps = max(0, same - start) * job.accumulation
                require(0 <= len(ranks[0]) - steps < job.accumulation, f"steps: {len(ranks[0])}, and not {steps}")
            else:
                require(len(found) == max(0, same - start), f"differs: {len(found)} global batches from {start} on")
            self._compare(found[: max(0, same - start)], wanted[start:same], start)
        self._compare_leaves(joined(before + found), joined(wanted), start is None)

    def _compare(self, found, wanted, start):
        for number, (batch, own) in enumerate(zip(found, wanted), start):
            require(batch == own, f"differs: global batch {number} is {batch}, and on one rank {own}")
        require(len(found) == len(wanted), f"differs: {len(found)} global batches, and on one rank {len(wanted)}")

    def _compare_leaves(self, found, wanted, shifted):
        """Of a whole epoch. If its global batches have `shifted`, another part of its end may be cut off."""
        scenario = self._scenario
        if shifted and scenario.most_batches < math.inf:
            return
        batch = scenario.global_batch * self._stream.width
        may_lose = batch * ((self._forced and scenario.uneven == "drop") or (shifted and scenario.drop_last))
        may_add = batch * ((self._forced and scenario.uneven == "pad") or scenario.drop_last)
        missing = Counter(wanted.leaves) - Counter(found.leaves)
        extra = Counter(found.leaves) - Counter(wanted.leaves)
        require(missing.total() <= may_lose, f"lost: {sorted(missing)[:8]}, which one rank gives")
        require(extra.total() <= may_add, f"repeated: {sorted(extra)[:8]}, more often than on one rank")

    def _is_certain(self, job, step):
        """A peek cannot ask the others how the epoch's last batches are cut."""
        return not (self._agree(job) and step.action == "peek" and step.rest <= 2)

    def _run_and_compare(self, job, states):
        outcomes = super()._run_and_compare(job, states)
        said = any("does not divide" in text for outcome in outcomes for text in outcome.warnings)
        needed = job.world_size * job.batch_size % self._scenario.lanes != 0
        ran = any(batches for outcome in outcomes for batches in outcome.batches)
        require(said == needed or not ran, f"warning: of accumulation there was {'one' if said else 'none'}")
        return outcomes
