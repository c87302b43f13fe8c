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
import tempfile
import time
from pathlib import Path

import psutil

# The folder that a contender reads, by the first of these words in its name.
_FORMS = {
    "files": "files",
    "spdl": "files",
    "lmdb": "lmdb",
    "litdata's pipeline": "litdata documents",
    "litdata": "litdata",
    "memmap": "flat",
}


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
    from tools.bench import (
        contenders,
        data,
        decoder_contenders,
        lane_contenders,
        language_contenders,
        storage_contenders,
        view_contenders,
        work,
    )

    cases = contenders.CASES | view_contenders.CASES | lane_contenders.CASES | language_contenders.CASES
    workload, entrants = (cases | decoder_contenders.CASES | storage_contenders.CASES)[case]
    started, cpu = time.perf_counter(), _cpu_seconds()
    one_pass = entrants[name](workload, root / workload)
    while True:
        count, total, first = 0, 0, None
        for batch in one_pass():
            first = first or time.perf_counter() - started
            samples, numbers = batch if isinstance(batch, contenders.Done) else work.WORK[workload].check(batch)
            count, total = count + samples, None if numbers is None else total + numbers
            seconds = time.perf_counter() - started
        cpu_so_far = _cpu_seconds()
        result = {"rate": count / seconds, "cpu": (cpu_so_far - cpu) / count, "first": first}
        expected = getattr(one_pass, "expected", None) or data.expected(workload)
        assert case == "writing" or count == expected[0], f"{name} gave {count} samples"
        assert total in (None, expected[1]), f"{name} gave other samples"
        cpu = cpu_so_far
        _each(_family(psutil.Process())[1:], psutil.Process.suspend)
        report.write_text(json.dumps(result))
        # A loader prefetches during this bookkeeping, which can take seconds beside threads that hold the GIL.
        since_last_batch = time.perf_counter() - started - seconds
        os.kill(os.getpid(), signal.SIGSTOP)
        started = time.perf_counter() - since_last_batch


def _proc_bytes(process, file, *names):
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(names))
    return 0


class _Contender:
    """One loader on one package. It owns the process, and keeps the figures of its passes."""

    def __init__(self, case, workload, name, package, root, report):
        self.name = name
        self.package = package
        self.passes = []
        self._folder = root / workload
        self._report = report
        self._arguments = [case, name, root, report]
        self._process = None
        self._memory = 0
        self._workers_memory = 0

    def _look_at_memory(self):
        family = _family(self._process)
        sizes = _each(family, lambda process: process.memory_full_info().pss)
        self._memory = max(self._memory, sum(sizes))
        workers = sum(_proc_bytes(worker, "smaps_rollup", "Pss_Anon:", "Pss_Shmem:") for worker in family[1:])
        self._workers_memory = max(self._workers_memory, workers)

    def take_turn(self):
        warm(self._folder / next((form for word, form in _FORMS.items() if word in self.name.lower()), "shards"))
        if self._process:
            _each(_family(self._process)[::-1], psutil.Process.resume)
        else:
            self._process = self.package.start(__spec__.name, *self._arguments, stdout=subprocess.DEVNULL)
        while self._process.status() != psutil.STATUS_STOPPED:
            if self._process.poll() is not None:
                sys.exit(f"{self.name} failed on {self.package.name}")
            if not self.passes:  # only in the warm pass, since asking costs time
                self._look_at_memory()
            time.sleep(0.2)
        self.passes.append(json.loads(self._report.read_text()))

    def check_package(self):
        self.package.check(_family(self._process))

    def summary(self):
        first, *timed = self.passes
        medians = {figure: statistics.median(each[figure] for each in timed) for figure in ("rate", "cpu")}
        return medians | {
            "first": first["first"],
            "memory": self._memory,
            # For comparing packages. PSS shares out the libraries, so it favours whichever starts later.
            "resident": _proc_bytes(self._process, "status", "VmHWM:") + self._workers_memory,
            "rates": [each["rate"] for each in timed],
        }

    def close(self):
        if self._process and self._process.poll() is None:
            _each(_family(self._process), psutil.Process.kill)
            self._process.wait()


def run_case(case, workload, entries, root, passes):
    """Each entry is a contender's name and a package. Gives the figures by package's name, and then by contender."""
    from tools.bench import contenders

    with contextlib.ExitStack() as stack:
        reports = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        entrants = []
        for number, (name, package) in enumerate(entries):
            entrant = _Contender(case, workload, name, package, root, reports / f"{number}.json")
            entrants.append(stack.enter_context(contextlib.closing(entrant)))
        for number in range(passes + 1):
            for entrant in entrants:
                entrant.take_turn()
                is_own = entrant.name in contenders.OWN or case not in contenders.CASES
                if is_own:
                    entrant.check_package()
                who = f"{entrant.name} ({entrant.package.name})" if is_own else entrant.name
                print(f"{case}, pass {number}: {who}: {entrant.passes[-1]['rate']:,.0f}/s", file=sys.stderr)
        results = {}
        for entrant in entrants:
            results.setdefault(entrant.package.name, {})[entrant.name] = entrant.summary()
        return results


if __name__ == "__main__":
    _contend(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
