"""Judging a scenario under torch's DataLoader, and its resume under torchdata's StatefulDataLoader."""

import itertools
import random

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from tests.model import oracle
from tests.model.check import leaves_in, refuse_if_empty
from tests.model.data import read
from tests.model.drivers import length_of
from tests.model.oracle import Mismatch, require
from tests.model.unbroken import compare, take_leaves


class TorchCheck:
    """One scenario's run. Of the job it uses only the layout, `counts_epochs`, and whether it has a peek."""

    def __init__(self, scenario, root):
        self._scenario = scenario
        self._root = root
        self._job = scenario.jobs[0]
        self._stream = scenario.expect([self._job])
        self._rng = random.Random(scenario.seed)
        self._persistent = bool(scenario.torch_workers) and self._rng.random() < 0.8
        self.log = [f"persistent_workers={self._persistent}"]

    def run(self):
        try:
            ranks = [self._run_rank(rank) for rank in range(self._job.world_size)]
            if self._stream.endless:
                self._check_stream([passes[0] for passes in ranks])
            else:
                self._check_epochs(ranks)
            if not self._scenario.torch_workers or self._rng.random() < 0.4:  # forking workers again takes long
                rank = self._rng.randrange(len(ranks))
                self._check_resume(rank, ranks[rank])
        except sf.ShardflowError as error:
            refuse_if_empty(self._stream, str(error))
            raise Mismatch(f"error: {str(error).strip().splitlines()[-1]}") from error

    def _open(self, rank, loader_class):
        pipe = self._scenario.pipeline(self._root, self._job, rank)
        workers = self._scenario.torch_workers
        options = {"multiprocessing_context": "fork", "persistent_workers": self._persistent} if workers else {}
        return loader_class(pipe, batch_size=None, num_workers=workers, **options)

    def _batches(self, loader):
        return (read(item, self._scenario.uneven == "mask") for item in loader)

    def _run_rank(self, rank):
        """Two passes, or the start of an endless one."""
        loader = self._open(rank, DataLoader)
        if self._stream.endless:
            return [take_leaves(self._batches(loader), 3 * self._stream.size / self._job.world_size)]
        passes = []
        for epoch in range(2):
            # Workers cannot always tell a peek from a pass, so the manual asks for set_epoch there.
            safe = self._job.counts_epochs or not self._scenario.torch_workers
            if safe and any(event.name == "peek" and event.rank == rank for event in self._job.events):
                next(iter(loader))
            if self._job.counts_epochs:
                loader.dataset.set_epoch(epoch)
            passes.append(list(self._batches(loader)))
            oracle.check_length(self._stream, length_of(loader.dataset), len(passes[-1]))
        return passes

    def _check_epochs(self, ranks):
        for passes in zip(*ranks):
            oracle.check_epoch(self._stream, leaves_in(passes))
            steps = list(map(len, passes))
            require(self._scenario.uneven == "keep" or len(set(steps)) == 1, f"steps: the ranks took {steps}")

    def _check_stream(self, ranks):
        workers = self._scenario.torch_workers or 1  # they take turns, batch by batch
        oracle.check_known(self._stream, leaves_in(ranks))
        readers = [leaves_in([batches[worker::workers]]) for batches in ranks for worker in range(workers)]
        oracle.check_rounds(self._stream, readers)
        if workers == 1:
            oracle.check_not_ahead(self._stream, [ranks])

    def _check_resume(self, rank, passes):
        stop = self._rng.randint(1, len(passes[0]))
        self.log.append(f"rank {rank} is saved after {stop} of {len(passes[0])} batches")
        loader = self._open(rank, StatefulDataLoader)
        batches = self._batches(loader)
        compare(list(itertools.islice(batches, stop)), passes[0][:stop], "the StatefulDataLoader")
        resumed = self._open(rank, StatefulDataLoader)
        resumed.load_state_dict(loader.state_dict())
        most = len(passes[0]) - stop if self._stream.endless else None
        compare(list(itertools.islice(self._batches(resumed), most)), passes[0][stop:], "the resumed pass")
        for expected in passes[1:]:
            compare(list(self._batches(resumed)), expected, "the pass after the resumed one")
