"""Run the benchmark. Where peers take part, it runs in an environment of its own that holds them and this checkout."""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONTESTS = ["photos", "records", "tokens", "writing", "remote"]
CASES = [*CONTESTS, "behaviour", "runtime", "views", "lanes", "language", "decoders", "storage", "node"]
_NEEDED_WITHOUT_PEERS = ["torch", "webdataset", "psutil", "orjson", "msgpack", "s3fs", "setuptools"]
_NEEDED_FOR_VIEWS = ["duckdb", "pyarrow"]
_NEEDED_FOR_LANGUAGE = ["litdata", "pyarrow", "tokenizers"]
_NEEDED_FOR_DECODERS = ["torchvision", "av", "torchcodec", "decord"]


def _parse():
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "--photos", type=Path, help="a folder of JPEGs; until their shards are built, the cases with photos need it"
    )
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, help="by default all, or with --only, those that have contenders"
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="PATTERN",
        help="only the contenders whose name matches; of views, only such parts: bytes, local, remote, tables, "
        "opening; of lanes: rates, bytes, mixing, seeking; of language: size, rows, blend, tokenizing; "
        "of decoders: timm, dino, video; of storage: cpu, stragglers; of node: serial, starting",
    )
    parser.add_argument(
        "--keys",
        type=int,
        default=20_000_000,
        help="in the larger table of views; each takes 2 KiB of disk, half of it for good",
    )
    parser.add_argument("--against", metavar="COMMIT", help="also measure that commit's shardflow, and compare")
    parser.add_argument("--passes", type=int, default=3, help="timed passes, after a warm one")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".cache/bench", help="for about 20 GB of data and packages, and --keys"
    )
    options = parser.parse_args()
    options.cases = options.cases or (CONTESTS if options.only else CASES)
    options.folder = options.folder.resolve()  # contenders run in other folders
    return options


def _can_run_here(options):
    needed = _NEEDED_WITHOUT_PEERS + (_NEEDED_FOR_VIEWS if "views" in options.cases else [])
    needed += _NEEDED_FOR_LANGUAGE if "language" in options.cases else []
    needed += _NEEDED_FOR_DECODERS if "decoders" in options.cases else []
    if not all(map(importlib.util.find_spec, needed)):
        return False
    from tools.bench import contenders

    names = [name for case in options.cases if case in CONTESTS for name in contenders.chosen(case, options.only)]
    return contenders.OWN.issuperset(names)


def _restart_in(environment):
    python = environment / "bin/python"
    requirements = Path(__file__).with_name("requirements.txt")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements, "-e", ROOT], check=True)
    os.execv(python, [python, "-m", "tools.bench", *sys.argv[1:]])


def main():
    options = _parse()
    environment = options.folder / "env"
    if Path(sys.prefix).resolve() != environment.resolve() and not _can_run_here(options):
        _restart_in(environment)

    from tools.bench import suite

    suite.run(options)


if __name__ == "__main__":
    main()
