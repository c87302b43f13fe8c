"""The one measurement that the public API cannot make. It has to follow the package when that changes."""

import time


def bookkeeping_for_a_batch():
    """A function that does somewhat more than the statistics do for a batch: 4 stages, 3 holders, 3 waits, 8 counts.

    Raises ImportError on a version of shardflow that keeps them elsewhere.
    """
    from shardflow.execute.stats import Meter
    from shardflow.graph.memory import Account, Ledger

    meter = Meter()
    account = Account(Ledger(1))

    def one_batch():
        for name in "abcd":
            started = time.perf_counter()
            meter.add_stage(name, 256, time.perf_counter() - started)
        for name in "abc":
            account.add(1)
            account.add(-1)
            meter.seconds[name] += time.perf_counter() - time.perf_counter()
        for name in "abcdefgh":
            meter.counts[name] += 1

    return one_batch
