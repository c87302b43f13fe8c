"""The one-rank run of a scenario with lanes. The oracle checks it, and other sizes must give its global batches."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import shardflow as sf
from tests.model import oracle
from tests.model.check import leaves_in
from tests.model.data import Batch, read
from tests.model.drivers import open_loader
from tests.model.oracle import require
from tests.model.stream_stages import Take
from tests.model.unbroken import take_leaves


def joined(batches):
    """As one batch, in an order that does not depend on theirs."""
    return Batch(*(sorted(value for batch in batches for value in batch[part]) for part in range(len(Batch._fields))))


def global_batches(ranks, accumulation):
    steps = range(0, max(map(len, ranks)), accumulation)
    return [joined([batch for own in ranks for batch in own[step : step + accumulation]]) for step in steps]


def _items_of_lane(loader, epoch):
    loader.set_epoch(epoch)
    try:
        return [read(item, False) for item in loader]
    except sf.ShardflowError as error:
        if "the pass is empty" not in str(error):
            raise
        return []


class OneRank:
    """It is run only as far as it is asked for. `stack` closes its loaders."""

    def __init__(self, scenario, root, stack):
        self._scenario = scenario
        self._root = root
        self._stack = stack
        self._job = scenario.job(1)
        self._loader = self._open(scenario, self._job, 0)
        self._endless = self._follow(self._loader)
        self._read = []
        self._epochs = {}
        self._full = {}

    def _open(self, scenario, job, rank):
        return self._stack.enter_context(open_loader(scenario, job, rank, self._root))

    def _follow(self, loader):
        while True:
            yield from (read(item, self._scenario.uneven == "mask") for item in loader)

    def _each_lane(self, scenario):
        """A loader for each lane, which gives its items one by one."""
        tail = tuple(stage for stage in scenario.tail if not isinstance(stage, Take))
        tail = tail and (replace(tail[0], drop_last=False), *tail[1:])
        alone = replace(scenario, tail=tail, global_batch=scenario.lanes)
        return [self._open(alone, alone.job(alone.lanes), lane) for lane in range(alone.lanes)]

    def stream(self, start, stop):
        """Global batches of an endless stream."""
        steps = self._job.accumulation
        self._read += itertools.islice(self._endless, max(0, stop * steps - len(self._read)))
        return global_batches([self._read[start * steps : stop * steps]], steps)

    def first_leaves(self, count):
        """Of an endless stream, padding included."""
        leaves = []
        for number in itertools.count():
            if len(leaves) >= count:
                return leaves
            batch = self.stream(number, number + 1)[0]
            leaves += batch.leaves + batch.fillers

    def check_stream(self):
        scenario = self._scenario
        stream = scenario.expect_lanes()
        lanes = [self._follow(loader) for loader in self._each_lane(scenario)]
        readers = [take_leaves(lane, 2.3 * stream.size / scenario.lanes) for lane in lanes]
        oracle.check_known(stream, leaves_in(readers))
        oracle.check_rounds(stream, [leaves_in([batches]) for batches in readers])
        oracle.check_not_ahead(stream, [readers])
        by_lane = global_batches(readers, scenario.global_batch // scenario.lanes)
        whole = min(scenario.most_batches, min(map(len, readers)) * scenario.lanes // scenario.global_batch)
        require(
            by_lane[:whole] == self.stream(0, whole), "differs: one rank's batches are not its lanes' items in turn"
        )

    def epoch(self, epoch):
        """The global batches of a finite epoch."""
        if epoch not in self._epochs:
            self._loader.set_epoch(epoch)
            batches = [read(item, self._scenario.uneven == "mask") for item in self._loader]
            self._epochs[epoch] = global_batches([batches], self._job.accumulation)
            self._check_epoch(epoch, self._epochs[epoch])
        return self._epochs[epoch]

    def full_batches(self, epoch):
        """Those before a lane runs dry under "keep". Then an empty step is left out, and later ones move forward."""
        self.epoch(epoch)
        return self._full.get(epoch, math.inf)

    def _check_epoch(self, epoch, batches):
        scenario = self._scenario
        stream = scenario.expect_lanes()
        require(len(batches) <= scenario.most_batches, f"length: {len(batches)} global batches came through a take")
        taken = len(batches) == scenario.most_batches
        if stream.endless:
            require(taken, f"length: a take of an endless stream gave {len(batches)} global batches")
            oracle.check_known(stream, leaves_in([batches]))
            return
        for group in stream.groups:
            group.lost += scenario.drop_last * (scenario.global_batch - 1) * stream.width
            if scenario.uneven == "pad" and not stream.fixed:
                group.added = math.inf
        oracle.check_epoch(stream, leaves_in([batches]), taken or (scenario.uneven == "drop" and not stream.fixed))
        if not stream.fixed:
            self._compare_with_lanes(epoch, batches, stream)

    def _compare_with_lanes(self, epoch, batches, stream):
        """The epoch ends with the first lane that runs dry, or with the last."""
        scenario = self._scenario
        lanes = []
        for loader in self._each_lane(replace(scenario, uneven="keep")):
            with loader:
                lanes.append(_items_of_lane(loader, epoch))
        turns_in_batch = scenario.global_batch // scenario.lanes
        if scenario.uneven == "keep":
            self._full[epoch] = min(map(len, lanes)) // turns_in_batch
        # With "mask", stand-ins may take up room in a packed row or not.
        if scenario.uneven == "mask" and any(group.added for group in stream.groups):
            return
        turns = (min if scenario.uneven == "drop" else max)(map(len, lanes))
        rounded = math.floor if scenario.drop_last else math.ceil
        count = min(scenario.most_batches, rounded(turns / turns_in_batch))
        moved = scenario.uneven == "keep" and self._job.accumulation > 1  # see `full_batches`
        require(
            moved or len(batches) == count, f"steps: lanes of {list(map(len, lanes))} items made {len(batches)} batches"
        )
        wanted = global_batches([lane[:turns] for lane in lanes], turns_in_batch)
        if moved:
            wanted = wanted[: self._full[epoch]]
        for number, (batch, real) in enumerate(zip(batches, wanted)):
            missing = Counter(real.leaves) - Counter(batch.leaves)
            padded = scenario.uneven == "pad" or len(batch.leaves) == len(real.leaves)
            require(padded and not missing, f"differs: global batch {number} is {batch}, and its lanes gave {real}")
