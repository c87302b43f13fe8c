"""Run the benchmark, in an environment of its own that holds the peers and this checkout."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ["photos", "records", "tokens", "writing", "remote", "behaviour"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; without it, the cases with photos are left out")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--only", default="", metavar="PATTERN", help="only the contenders whose name matches")
    parser.add_argument("--passes", type=int, default=3, help="timed passes, after a warm one")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".cache/bench", help="for about 20 GB of data and packages"
    )
    options = parser.parse_args()

    environment = options.folder / "env"
    if Path(sys.prefix).resolve() != environment.resolve():
        python, requirements = environment / "bin/python", Path(__file__).with_name("requirements.txt")
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements, "-e", ROOT], check=True)
        os.execv(python, [python, "-m", "tools.bench", *sys.argv[1:]])

    from tools.bench import suite

    suite.run(options)


if __name__ == "__main__":
    main()
