"""Contenders take turns, each in a process of its own.

Between its passes a contender is frozen with all its children, so that it neither disturbs the others nor
prefetches off the clock.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil


def _family(process):
    return [process, *process.children(recursive=True)]


def _each(processes, action):
    results = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            results.append(action(process))
    return results


def warm(folder):
    """Some systems drop idle pages, and the wait for a turn is long. Each starts with its files in the page cache."""
    for entry in os.scandir(folder):
        with contextlib.suppress(IsADirectoryError), open(entry, "rb", buffering=0) as file:
            while file.read(1 << 16):
                pass


def _cpu_seconds():
    return sum(_each(_family(psutil.Process()), lambda process: sum(process.cpu_times()[:4])))


def _contend(case, name, root, report):
    from tools.bench import contenders, data, work

    workload, entrants = contenders.CASES[case]
    started, cpu = time.perf_counter(), _cpu_seconds()
    one_pass = entrants[name](workload, root / workload)
    while True:
        count, total, first = 0, 0, None
        for batch in one_pass():
            first = first or time.perf_counter() - started
            samples, numbers = batch if isinstance(batch, contenders.Done) else work.WORK[workload].check(batch)
            count, total = count + samples, None if numbers is None else total + numbers
            seconds = time.perf_counter() - started
        result = {"rate": count / seconds, "cpu": (_cpu_seconds() - cpu) / count, "first": first}
        expected = data.expected(workload)
        assert case == "writing" or count == expected[0], f"{name} gave {count} samples"
        assert total in (None, expected[1]), f"{name} gave other samples"
        cpu = _cpu_seconds()
        _each(_family(psutil.Process())[1:], psutil.Process.suspend)
        report.write_text(json.dumps(result))
        os.kill(os.getpid(), signal.SIGSTOP)
        started = time.perf_counter()


class _Contender:
    def __init__(self, case, workload, name, root, number):
        self._folder = root / workload
        self.name, self._report, self.passes, self.memory = name, root / f"report-{number}.json", [], 0
        self._command = [sys.executable, "-m", __spec__.name, case, name, root, self._report]
        self._process = None

    def take_turn(self):
        form = next((form for form in ("files", "lmdb", "litdata") if form in self.name.lower()), "shards")
        warm(self._folder / ("files" if self.name == "SPDL" else form))
        if self._process:
            _each(_family(self._process)[::-1], psutil.Process.resume)
        else:
            self._process = psutil.Popen(self._command, stdout=subprocess.DEVNULL)
        while self._process.status() != psutil.STATUS_STOPPED:
            if self._process.poll() is not None:
                sys.exit(f"{self.name} failed")
            if not self.passes:  # only in the warm pass, since asking costs time
                sizes = _each(_family(self._process), lambda process: process.memory_full_info().pss)
                self.memory = max(self.memory, sum(sizes))
            time.sleep(0.2)
        self.passes.append(json.loads(self._report.read_text()))

    def summary(self):
        first, *timed = self.passes
        medians = {figure: statistics.median(each[figure] for each in timed) for figure in ("rate", "cpu")}
        return medians | {"first": first["first"], "memory": self.memory, "rates": [each["rate"] for each in timed]}

    def close(self):
        if self._process and self._process.poll() is None:
            _each(_family(self._process), psutil.Process.kill)
            self._process.wait()


def run_case(case, workload, names, root, passes):
    with contextlib.ExitStack() as stack:
        entrants = [
            stack.enter_context(contextlib.closing(_Contender(case, workload, n, root, i))) for i, n in enumerate(names)
        ]
        for number in range(passes + 1):
            for entrant in entrants:
                entrant.take_turn()
                print(f"{case}, pass {number}: {entrant.name}: {entrant.passes[-1]['rate']:,.0f}/s", file=sys.stderr)
        return {entrant.name: entrant.summary() for entrant in entrants}


if __name__ == "__main__":
    _contend(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
