"""Lets a process import shardflow only from the folder in BENCH_PACKAGE.

Python runs this file at start when its folder is on PYTHONPATH, so it also reaches a loader's worker processes.
"""

import os
import sys
from importlib.machinery import PathFinder

_PACKAGE = os.path.join(os.environ["BENCH_PACKAGE"], "shardflow", "")


class _Guard:
    """Refuses a module of shardflow from elsewhere, as an editable install would supply for one that is missing."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] != "shardflow":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{_PACKAGE} has no module {name}", name=name)
        if not os.path.realpath(spec.origin).startswith(_PACKAGE):
            raise RuntimeError(f"{name} would come from {spec.origin}, and not from {_PACKAGE}")
        return spec


def _sign():
    """Lets the benchmark check that no worker was started in a way that skips this file."""
    with open(os.environ["BENCH_GUARDED"], "a") as file:
        print(os.getpid(), file=file)


sys.meta_path.insert(0, _Guard)
os.register_at_fork(after_in_child=_sign)
_sign()
