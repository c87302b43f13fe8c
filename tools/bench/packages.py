"""The versions of shardflow that are measured: the working tree's, and another commit's."""

import compileall
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
_GUARD = ROOT / "tools/bench/guard"


@dataclass(frozen=True)
class Package:
    """A folder that holds a built `shardflow`. Whichever it is, the benchmark's own code is the working tree's."""

    name: str
    folder: Path
    guarded: Path  # a file in which each process that can import only this package writes its id

    def start(self, module, *arguments, **options):
        """Run `python -m module`, so that it and all its children import this package or fail."""
        paths = [_GUARD, self.folder, ROOT, os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "BENCH_PACKAGE": str(self.folder),
            "BENCH_GUARDED": str(self.guarded),
        }
        command = [sys.executable, "-m", module, *map(str, arguments)]
        # The current folder comes before PYTHONPATH.
        return psutil.Popen(command, cwd=self.folder, env=environment, **options)

    def check(self, processes):
        """Stop unless each of these processes was held to this package."""
        guarded = set(map(int, self.guarded.read_text().split()))
        if others := [process.pid for process in processes if process.pid not in guarded]:
            sys.exit(f"processes {others} may have imported another shardflow than that of {self.name}")


def _build(source):
    """The C extension is required here, since a package without it would be measured on its slow paths."""
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    environment = os.environ | {"SHARDFLOW_REQUIRE_EXTENSION": "1"}
    result = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}\nthe C extension in {source} did not build")


def working_tree(scratch):
    _build(ROOT)
    return Package("working tree", ROOT, scratch / "guarded-tree")


def _export(commit, folder):
    """Keeps only the package, or the commit's own tools and tests would be imported with it."""
    print(f"building {commit}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as source:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=source, input=archive, check=True)
        _build(source)
        Path(source, "shardflow").rename(folder / "shardflow")
    compileall.compile_dir(folder / "shardflow", quiet=1)  # or its first batch would wait for the compiler


def of_commit(revision, root, scratch):
    """Exports and builds it under `root`, unless an earlier run has."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
    commit = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not commit:
        sys.exit(f"--against {revision}: this repository has no such commit")
    folder = root / "commits" / commit
    if not (folder / "shardflow").exists():
        _export(commit, folder)
    return Package(commit[:7], folder.resolve(), scratch / "guarded-commit")
