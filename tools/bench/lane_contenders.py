"""The contenders of the lanes case: one rank with all of 64 lanes, and with none."""

import shardflow as sf
from tools.bench import contenders

LANES = 64
WITH = f"{LANES} lanes"
WITHOUT = "no lanes"


def with_lanes(workload, root):
    """With "keep", since a pass is checked for each sample once."""
    return sf.Loader(contenders.pipeline(workload, root / "shards", uneven="keep"), lanes=LANES).__iter__


# As contenders.CASES
CASES = {
    f"lanes, {workload}": (workload, {WITHOUT: contenders.ours, WITH: with_lanes})
    for workload in ("photos", "records", "tokens")
}
