"""The long form of the model check in tests/model: random pipelines and training scripts, against a plain oracle.

python -m tools.model_check --count 20000 --jobs 2
python -m tools.model_check --only-lanes     # only lanes and exact mixes, which otherwise get a quarter
python -m tools.model_check --seed 1234      # one scenario, printed in full
"""

import argparse
import sys

from tests.model.families import seeds
from tests.model.runner import headline, run_seeds, summary


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, nargs="+", help="run only these scenarios, and print them")
    parser.add_argument("--count", type=int, default=20_000, help="how many scenarios to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--only-lanes", action="store_true", help="run only the scenarios of lanes and exact mixes")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    results = []
    for result in run_seeds(
        arguments.seed or seeds(arguments.first, arguments.count, arguments.only_lanes), arguments.jobs
    ):
        results.append(result)
        if arguments.seed:
            print(f"{result}\n", flush=True)
        elif result.failure:
            print(headline(result), flush=True)
        if len(results) % 1000 == 0:
            print(f"{len(results):,} scenarios done", file=sys.stderr, flush=True)
    print(summary(results))
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
