"""Running many scenarios, in processes that are watched, so that a hang is a failure with its seed."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import torch

from tests.model.check import Refusal
from tests.model.families import family_of
from tests.model.oracle import Mismatch
from tests.model.ranks import RankPool
from tests.model.scenarios import MOST_REAL_RANKS

HANG_SECONDS = 60


class Result(NamedTuple):
    """How one scenario went. It has a refusal that the oracle accepts, or a failure, or neither."""

    seed: int
    driver: str
    seconds: float
    refusal: str | None = None
    failure: str | None = None
    log: tuple = ()

    def __str__(self):
        verdict = f"FAILED {self.failure}" if self.failure else f"passed, refusing {self.refusal or 'nothing'}"
        return "\n".join([str(family_of(self.seed).draw(self.seed)), *self.log, verdict])


def judge(seed, root, pool):
    started = time.monotonic()
    family = family_of(seed)
    scenario = family.draw(seed)
    check = family.check(scenario, root, pool)
    refusal = None
    failure = None
    try:
        check.run()
    except Refusal as error:
        refusal = str(error)
    except Mismatch as error:
        failure = str(error)
    except Exception as error:
        failure = f"error: {error!r}\n{traceback.format_exc()}"
    if scenario.torch_workers is None:
        driver = f"{family.name} on real ranks" if check.used_real_ranks else family.name
    else:
        driver = "DataLoader with workers" if scenario.torch_workers else "DataLoader"
    return Result(seed, driver, time.monotonic() - started, refusal, failure, tuple(check.log))


def _serve(connection, root):
    os.setpgrp()  # so that its ranks and workers can be ended with it
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    tempfile.tempdir = root  # what a killed process leaves is then removed with the data
    torch.set_num_threads(1)
    logging.getLogger("shardflow").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    gc.freeze()  # with torch's objects left out, collecting and forking are quick
    with contextlib.closing(RankPool(MOST_REAL_RANKS)) as pool, contextlib.suppress(EOFError):
        while True:
            result = judge(connection.recv(), root, pool)
            if "workers" in result.driver:
                gc.collect()  # or the next scenario's workers would inherit a dead DataLoader, and try to stop it
            connection.send(result)


class _Judge:
    """Owns a process that judges one seed at a time, and its folder of data."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="shardflow-model-", ignore_cleanup_errors=True)
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._folder.name))
        self._process.start()
        theirs.close()
        self.seed = None
        self._deadline = None

    def start(self, seed):
        self.seed = seed
        self._deadline = time.monotonic() + HANG_SECONDS
        self.connection.send(seed)

    def result(self):
        """None while it is still at work. After a result with the driver "none", it is of no more use."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
        if not self._process.is_alive():
            return Result(self.seed, "none", 0, failure=f"crash: exit code {self._process.exitcode}")
        if time.monotonic() > self._deadline:
            return Result(self.seed, "none", HANG_SECONDS, failure=f"hang: no end after {HANG_SECONDS} s")
        return None

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.connection.close()
        self._folder.cleanup()


def run_seeds(seeds, jobs=1):
    """Yields each seed's `Result` as it comes."""
    seeds = iter(seeds)
    judges = []
    try:
        for seed in seeds:
            judges.append(_Judge())
            judges[-1].start(seed)
            if len(judges) == jobs:
                break
        while judges:
            multiprocessing.connection.wait([each.connection for each in judges], timeout=1)
            for each in list(judges):
                if not (result := each.result()):
                    continue
                seed = next(seeds, None)
                if seed is None or result.driver == "none":
                    judges.remove(each)
                    each.close()
                if seed is not None and result.driver == "none":
                    judges.append(_Judge())
                    judges[-1].start(seed)
                elif seed is not None:
                    each.start(seed)
                yield result
    finally:
        for each in judges:
            each.close()


def summary(results):
    lines = [f"{'driver':<26}{'scenarios':>10}{'refused':>9}{'failed':>8}{'ms each':>9}"]
    for driver in [*sorted({result.driver for result in results}), "all"]:
        own = [result for result in results if driver in (result.driver, "all")]
        refused = sum(bool(result.refusal) for result in own)
        failed = sum(bool(result.failure) for result in own)
        milliseconds = 1000 * sum(result.seconds for result in own) / len(own)
        lines.append(f"{driver:<26}{len(own):>10}{refused:>9}{failed:>8}{milliseconds:>9.0f}")
    refusals = Counter(result.refusal for result in results if result.refusal)
    lines += [f"refused, as the oracle allows: {reason}: {count}" for reason, count in refusals.most_common()]
    return "\n".join(lines)


def headline(result):
    return f"seed {result.seed} ({result.driver}): {result.failure.splitlines()[0][:200]}"
