"""Two ranks read from MinIO for a long time, through faults and kills. Every sample must be accounted for.

python -m tools.soak [SECONDS]

In the first half the job is killed every so often, and the server once. The second half is one unbroken run, in
which memory, threads and file descriptors must stay flat. Faults come all the time.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.data import jpeg, numbered
from tests.support.minio import ENVIRONMENT, Minio
from tests.support.ranks import torchrun_command
from tests.support.servers import Relay

SAMPLES = 3001
FAULTS = [None] * 170 + ["cut"] * 14 + [500, (503, "SlowDown")] * 7 + [(400, "ExpiredToken"), "stall"]


def train(folder, url):
    dist.init_process_group("gloo")
    pipe = sf.shards(url, uneven="mask", block_size="256KiB", window_size="4MiB", retry_deadline=30).shuffle()
    pipe = pipe.decode(jpg=sf.image.RandomResizedCrop(32)).map(lambda sample: (sample["jpg"], sample["cls"])).batch(32)
    loader, checkpoint = sf.Loader(pipe, workers=1), folder / "state.json"
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    with open(folder / f"log-{dist.get_rank()}-{os.getpid()}", "w", buffering=1) as log:
        while True:
            epoch = loader.epoch
            for step, ((images, numbers), valid) in enumerate(loader):
                print(json.dumps([epoch, int(images.sum()), numbers[valid].tolist()]), file=log)
                dist.all_reduce(torch.ones(1))
                time.sleep(0.02)
                if step % 7 == 0 and dist.get_rank() == 0:
                    checkpoint.with_suffix(".new").write_text(json.dumps(loader.state_dict()))
                    checkpoint.with_suffix(".new").replace(checkpoint)


def run_job(folder, url, seconds, midway=None):
    """Gives (memory, threads, descriptors) of the ranks and their workers for each second, and then kills them."""
    job, usage = (
        psutil.Popen(torchrun_command(2, "-m", "tools.soak", "train", folder, url), stdout=subprocess.DEVNULL),
        [],
    )
    try:
        for second in range(int(seconds)):
            time.sleep(1)
            assert job.poll() is None, "the job failed"
            figures = [
                (p.memory_info().rss / 2**20, p.num_threads(), p.num_fds()) for p in job.children(recursive=True)
            ]
            usage.append([sum(column) for column in zip(*figures)])
            if midway and second == int(seconds) // 2:
                midway()
    finally:
        for process in [job, *job.children()]:  # the workers must notice by themselves
            process.kill()
        job.wait()
    return usage


def account(folder):
    """A batch that is run again after a kill must come out the same, pixels included, and so counts once."""
    batches, lines = defaultdict(set), 0
    for path in folder.glob("log-*"):
        for line in path.read_text().split("\n")[:-1]:
            epoch, pixels, numbers = json.loads(line)
            batches[epoch].add((pixels, *numbers))
            lines += 1
    for epoch in range(max(batches)):
        numbers = sorted(number for _, *batch in batches[epoch] for number in batch)
        assert numbers == list(range(SAMPLES)), (
            f"epoch {epoch} has {len(numbers)} samples, {len(set(numbers))} different"
        )
    replayed = lines - sum(map(len, batches.values()))
    print(f"{max(batches)} epochs of {SAMPLES} samples, each sample once; {replayed} batches replayed after kills")


def main(seconds=660.0):
    os.environ.update(ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name, Minio(name) as server, Relay(server.port) as relay:
        folder, deadline, kills = Path(name), time.monotonic() + seconds / 2, 0
        url = server.upload(numbered(folder / "shards", SAMPLES, 250, jpg=lambda i: jpeg(i, (256, 192))))
        os.environ["AWS_ENDPOINT_URL"], relay.fault = relay.url, lambda request: rng.choice(FAULTS)
        while time.monotonic() < deadline:
            run_job(folder, url, rng.uniform(20, 45), None if kills else lambda: (server.stop(), server.start()))
            kills += 1
        usage = run_job(folder, url, seconds / 2)
        print(f"{kills + 1} kills, 1 server restart, {len(relay.requests):,} requests, 15% of them faulty")
        account(folder)
    quarter = len(usage) // 4
    for column, what in enumerate(("MiB", "threads", "file descriptors")):
        early, late = (
            statistics.median(row[column] for row in rows) for rows in (usage[quarter : 2 * quarter], usage[-quarter:])
        )
        print(f"{what}: {early:.0f} in the last run's second quarter, {late:.0f} in its fourth")
        assert late <= 1.03 * early + 4, f"{what} grow"


if __name__ == "__main__":
    train(Path(sys.argv[2]), sys.argv[3]) if sys.argv[1:2] == ["train"] else main(*map(float, sys.argv[1:]))
