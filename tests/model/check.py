"""Judging a scenario under the Loader.

Each layout is run twice from the same saved states. The oracle checks the unbroken run, together with what earlier
layouts handed out. The run with peeks, breaks, failures and restarts must then equal it, batch for batch.
"""

import contextlib
import functools
from dataclasses import replace

import shardflow as sf
from tests.model import oracle
from tests.model.drivers import open_loader, run_rank, without_padding
from tests.model.oracle import Mismatch, require
from tests.model.script import Script, Step, epochs_ended_by
from tests.model.unbroken import UnbrokenEpochs, UnbrokenStream, compare, take_leaves


class Refusal(Exception):
    """The library refused to go on, where the oracle says that it may. It ends the scenario."""


def refuse_if_empty(stream, message):
    if not stream.least and ("empty" in message or "gave nothing" in message):
        raise Refusal("an empty pass")


def leaves_in(ranks):
    return [leaf for batches in ranks for batch in batches for leaf in batch.leaves]


def plain(job):
    return replace(job, options={"workers": 0}, counts_epochs=False)


def _layout(job):
    return job.world_size, job.batch_size


class LoaderCheck:
    """One scenario's run. It keeps what the layouts so far have handed out of the present epoch or endless stream."""

    def __init__(self, scenario, root, pool=None, loader_class=sf.Loader):
        self._scenario = scenario
        self._root = root
        self._pool = pool
        self._loader_class = loader_class
        self._exit = contextlib.ExitStack()
        self._layouts = []  # a job for each layout, the present one last
        self._handed_out = []  # for each earlier layout, each rank's batches
        self._script = None
        self._stream = None
        self._may_refuse = None  # why the states that are being loaded may be refused
        self.used_real_ranks = False
        self.log = []

    def run(self):
        with self._exit:
            try:
                self._run_jobs()
            except sf.ShardflowError as error:
                refuse_if_empty(self._stream, str(error))
                raise Mismatch(f"error: {error}") from error

    def _run_jobs(self):
        previous = None
        outcomes = None
        for job in self._scenario.jobs:
            states = self._states_for(job, previous, outcomes)
            if not previous or _layout(job) != _layout(previous):
                self._begin_layout(job, states)
            outcomes = self._run_and_compare(job, states)
            previous = job
        if not self._stream.endless:
            return
        # One rank takes over at the end, because only one reader's rounds can be seen exactly.
        last = replace(previous, world_size=1)
        if previous.world_size == 1 or not (self._stream.streamed or (self._stream.fixed and not self._script.in_step)):
            unbroken = self._begin_layout(last, self._states_for(last, previous, outcomes))
            before = [leaf for ranks in self._handed_out for leaf in leaves_in(ranks)]
            earlier = self._scenario.expect(self._layouts)
            oracle.check_levels_out(earlier, self._stream, before, unbroken.follow(0))

    def _states_for(self, job, previous, outcomes):
        """What each rank of `job` loads."""
        if not previous:
            return [None] * job.world_size
        stream = self._stream
        script = self._script
        resized = job.world_size != previous.world_size
        states = [outcome.state for outcome in outcomes]
        gathered = isinstance(states[0], list)
        own = previous.saves == "least" and not resized
        over = [not rest for rest in script.rests()]
        untouched = all(script.mid_epoch(rank) is False for rank in script.ranks)
        self._may_refuse = None
        if resized and stream.streamed and (stream.endless or not (script.ran_out or untouched)):
            self._may_refuse = "streams at another world size"
        elif stream.fixed and not script.in_step and (resized or not (gathered or own)):
            self._may_refuse = "a fixed count at unequal steps"
        elif resized and stream.cuts_endless and any(over) and not all(over):
            self._may_refuse = "a finished take of an endless stream"
        if self._may_refuse:
            self.log.append(f"the states may be refused: {self._may_refuse}")
        if own:
            return states
        if gathered:
            require(all(state == states[0] for state in states), "state: the ranks gathered different lists")
            return [states[0]] * job.world_size
        if previous.saves == "least" and stream.fixed and script.in_step and self._scenario.uneven != "keep":
            return [states[-1]] * job.world_size
        return [states] * job.world_size

    def _begin_layout(self, job, states):
        """Run the layout unbroken, and have the oracle check that."""
        old = self._script
        epoch = old.epoch if old else 0
        begun = {old.mid_epoch(rank) for rank in old.ranks} if old else {False}
        resized = not old or len(old.ranks) != job.world_size
        in_step = resized or old.in_step
        if old:
            if not self._stream.endless and epoch > old.first_epoch:
                self._layouts = self._layouts[-1:]
                self._handed_out = []
            self._handed_out.append(old.handed_out())
        self._layouts.append(job)
        self._stream = self._scenario.expect([job])
        self.log.append(f"unbroken from epoch {epoch}, as {job.world_size} ranks with batch size {job.batch_size}")
        if self._stream.endless:
            unbroken = self._open_stream(job, states, epoch, old.rests() if old else None, resized)
        else:
            run_epochs = functools.partial(self._run_epochs, job, states, epoch, in_step)
            unbroken = UnbrokenEpochs(job.world_size, epoch, run_epochs, 1 + epochs_ended_by(job))
        self._script = Script(unbroken, self._stream, epoch, begun.pop() if len(begun) == 1 else None)
        self._script.in_step = in_step
        return unbroken

    def _open_stream(self, job, states, epoch, old_rests, resized):
        scenario = self._scenario
        loaders = []
        for rank, state in enumerate(states):
            loader = open_loader(scenario, plain(job), rank, self._root, self._loader_class)
            loaders.append(self._exit.enter_context(loader))
            try:
                if state is not None:
                    loader.load_state_dict(state)
            except sf.ShardflowError as error:
                self._judge_refusal(str(error))
        unbroken = UnbrokenStream(scenario, loaders, epoch)
        if scenario.steps_per_epoch:
            rests = old_rests or [scenario.steps_per_epoch]
            lengths = unbroken.first_lengths
            fine = len(set(lengths)) == 1 and min(rests) <= lengths[0] <= max(rests) if resized else lengths == rests
            require(fine, f"steps: the ranks had {rests} steps of the pass left, and then took {lengths}")
        # A later layout is left to the one rank that takes over at the end, unless the states may not allow that.
        unchanged = all(other.world_size == job.world_size for other in self._layouts)
        if job.world_size > 1 and unchanged and (old_rests is None or self._stream.streamed or self._stream.fixed):
            self._check_rounds(unbroken)
        return unbroken

    def _check_rounds(self, unbroken):
        """While the world size stays the same, each rank's own rounds can be followed."""
        stream = self._scenario.expect(self._layouts)
        readers = []
        for rank in range(unbroken.world_size):
            earlier = [batch for ranks in self._handed_out for batch in ranks[rank]]
            readers.append(earlier + take_leaves(unbroken.follow(rank), 2.3 * stream.size / unbroken.world_size))
        oracle.check_known(stream, leaves_in(readers))
        oracle.check_rounds(stream, [leaves_in([batches]) for batches in readers])
        oracle.check_not_ahead(stream, [readers])

    def _run_epochs(self, job, states, first, in_step, count):
        steps = [Step("loop", first + number, may_be_over=not number) for number in range(count)]
        outcomes = self._run_ranks(plain(job), states, [steps] * job.world_size, gathers=False)
        for number in range(count):
            passes = [outcome.batches[number] for outcome in outcomes]
            resumed = not number and bool(self._handed_out)
            if self._agree(job) and self._scenario.uneven != "drop":
                padded = [outcome.padded[number] for outcome in outcomes]
                require(0 in padded, f"steps: every rank was padded, by {padded} batches")
                passes = list(map(without_padding, passes, padded))
                for outcome, batches in zip(outcomes, passes):
                    outcome.batches[number] = batches
            self._check_epoch(passes, resumed)
            taken = list(map(len, passes))
            if self._scenario.uneven != "keep" and (in_step or not resumed):
                require(len(set(taken)) == 1, f"steps: the ranks took {taken} in epoch {first + number}")
            if not resumed:
                for outcome, steps_taken in zip(outcomes, taken):
                    oracle.check_length(self._stream, outcome.length, steps_taken)
        if self._agree(job) and states[0] is None:
            self._compare_with_keep(job, steps[0], [outcome.batches[0] for outcome in outcomes])
        return [outcome.batches for outcome in outcomes]

    def _check_epoch(self, passes, resumed):
        layouts = [*self._handed_out, passes] if resumed else [passes]
        jobs = self._layouts if resumed else self._layouts[-1:]
        stream = self._scenario.expect(jobs) if resumed else self._stream
        cut_short = self._scenario.uneven == "drop" and any(map(self._agree, jobs))
        oracle.check_epoch(stream, [leaf for ranks in layouts for leaf in leaves_in(ranks)], cut_short)
        if stream.cuts_endless:
            oracle.check_not_ahead(stream, layouts)

    def _compare_with_keep(self, job, step, passes):
        """Agreeing ranks stop with the first that runs dry, or with the last."""
        if self._stream.cuts_endless:
            return  # the count may be fixed after all, and then the source evens out the ranks
        alone = replace(self._scenario, uneven="keep")
        outcomes = [run_rank(alone, plain(job), rank, self._root, None, [step]) for rank in range(job.world_size)]
        self._judge_errors(outcomes)
        # With "mask", stand-ins may take up room in a packed row or not.
        lengths = [len(outcome.batches[0]) for outcome in outcomes]
        expected = min(lengths) if self._scenario.uneven == "drop" else max(lengths)
        unsure = self._scenario.uneven == "mask" and any(group.added for group in self._stream.groups)
        require(unsure or len(passes[0]) == expected, f"steps: ranks with {lengths} batches took {len(passes[0])}")

    def _agree(self, job):
        return job.world_size > 1 and self._stream.needs_agreement

    def _run_ranks(self, job, states, steps, gathers):
        if self._agree(job) or gathers:
            self.used_real_ranks = True
            self._scenario.pipeline(self._root, job, 0)  # writes the shards, before the ranks race to
            bare = [[replace(step, expected=[]) for step in own] for own in steps]
            outcomes = self._pool.run(self._scenario, job, self._root, states, bare)
        else:
            outcomes = [
                run_rank(self._scenario, job, rank, self._root, states[rank], steps[rank], False, self._loader_class)
                for rank in range(job.world_size)
            ]
        self._judge_errors(outcomes)
        return outcomes

    def _judge_refusal(self, message):
        require(self._may_refuse, f"refused: {message}")
        raise Refusal(self._may_refuse)

    def _judge_errors(self, outcomes):
        failed = [(rank, outcome) for rank, outcome in enumerate(outcomes) if outcome.error]
        for _, outcome in failed:
            if outcome.error_kind == "refused":
                self._judge_refusal(outcome.error)
            if outcome.error_kind == "library":
                refuse_if_empty(self._stream, outcome.error)
        # One rank's error is often the cause of the others', whose connections it breaks.
        failed.sort(key=lambda pair: ["mismatch", "library", "other"].index(pair[1].error_kind))
        lines = [f"{outcome.error} (rank {rank}, in its step {len(outcome.batches)})" for rank, outcome in failed]
        if failed:
            raise Mismatch(("" if failed[0][1].error_kind == "mismatch" else "error: ") + "\n".join(lines))

    def _is_certain(self, job, step):
        """Whether the step must give what the unbroken run did."""
        return True

    def _run_and_compare(self, job, states):
        steps = self._script.write(job)
        self.log += [f"rank {rank}: {own}" for rank, own in enumerate(steps)]
        outcomes = self._run_ranks(job, states, steps, gathers=job.saves == "gathered" and job.world_size > 1)
        for rank, outcome in enumerate(outcomes):
            for step, batches in zip(steps[rank], outcome.batches):
                if self._is_certain(job, step):
                    compare(batches, step.expected, f"rank {rank}'s {step}", self._scenario.uneven == "pad")
        return outcomes
