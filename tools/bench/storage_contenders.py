"""The contenders of the storage case: raw passes over the photo shards on MinIO."""

import functools

from tools.bench import contenders, data

EPOCHS = 4  # in a pass, so that it meets about twenty stragglers
OURS = "shardflow"
BARE = "bare s3fs.cat_file ranges"
STRAGGLERS = "with stragglers"


def endpoint_variable(name):
    """Each has a relay of its own, which counts its requests."""
    return f"BENCH_ENDPOINT_{'STRAGGLING' if name == STRAGGLERS else 'EVEN'}"


def _epochs(name, workload, root):
    one_epoch = contenders.remote_ours(workload, root, endpoint_variable(name))

    def one_pass():
        for _ in range(EPOCHS):
            yield from one_epoch()

    one_pass.expected = tuple(EPOCHS * total for total in data.expected(workload))
    return one_pass


# As contenders.CASES
CASES = {
    "storage cpu": (
        "photos",
        {
            OURS: functools.partial(contenders.remote_ours, endpoint="BENCH_MINIO"),
            BARE: functools.partial(contenders.remote_ranges, endpoint="BENCH_MINIO"),
        },
    ),
    "storage stragglers": ("photos", {name: functools.partial(_epochs, name) for name in (OURS, STRAGGLERS)}),
}
