"""A job reads a view with joined captions from MinIO, in lanes, through faults and kills. No sample may go astray.

python -m tools.soak [SECONDS]

In the first half the job is killed every so often and goes on with another number of ranks, and the server is killed
once. The second half is one unbroken run, in which memory, threads and file descriptors must stay flat. Faults come all
the time.
"""

import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.data import jpeg, numbered
from tests.support.minio import ENVIRONMENT, Minio
from tests.support.ranks import torchrun_command
from tests.support.servers import Refuse, Relay

SAMPLES = 4001
CHOSEN = [number for number in range(SAMPLES) if number % 4 != 1 and number % 100 < 90]
GLOBAL_BATCH = 48
FAULTS = [
    *[None] * 850,
    *["cut"] * 70,
    *[500] * 60,
    *[(400, "ExpiredToken"), "stall", "drip", "mute"] * 4,
    (503, "SlowDown"),
    Refuse(429, "SlowDown", {"Retry-After": "1"}),
]


def prepare(folder, server):
    """Gives the URL of the folder with the shards, the view and the captions."""
    url = server.bucket()
    shards = f"{url}/shards"
    server.fs.put(f"{numbered(folder / 'shards', SAMPLES, 250, jpg=lambda i: jpeg(i, (256, 192)))}/", shards, True)
    with open(folder / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("key", "txt"), *((f"{i:06d}", f"photo {i}") for i in range(SAMPLES))])
    sf.select(shards, f"{url}/view", keys=[f"{i:06d}" for i in CHOSEN], storage_options=server.options)
    sf.attach(shards, f"{url}/captions", folder / "captions.csv", storage_options=server.options)
    return url


def describe(sample):
    assert sample["txt"] == f"photo {sample['cls']}", "a photo has another's caption"
    return sample["cls"], int(sample["jpg"].sum())


def train(folder, url):
    dist.init_process_group("gloo")
    options = {"uneven": "mask", "block_size": "256KiB", "window_size": "4MiB", "retry_deadline": 30}
    pipe = sf.shards(f"{url}/shards", view=f"{url}/view", join=f"{url}/captions", **options).shuffle()
    pipe = pipe.decode(jpg=sf.image.RandomResizedCrop(32)).map(describe)
    loader = sf.Loader(pipe.batch(GLOBAL_BATCH // dist.get_world_size()), lanes=6, workers=1)
    checkpoint = folder / "state.json"
    step = 0
    if checkpoint.exists():
        step, state = json.loads(checkpoint.read_text())
        loader.load_state_dict(state)
    with open(folder / f"log-{os.getpid()}", "w", buffering=1) as log:
        while True:
            epoch = loader.epoch
            for (numbers, pixels), valid in loader:
                step += 1
                samples = list(zip(numbers[valid].tolist(), pixels[valid].tolist()))
                job = os.getppid()
                print(json.dumps([job, epoch, step, samples, loader.stats()["hedges_won"]]), file=log)
                dist.all_reduce(torch.ones(1))
                time.sleep(0.02)
                if step % 7 == 0 and dist.get_rank() == 0:
                    checkpoint.with_suffix(".new").write_text(json.dumps([step, loader.state_dict()]))
                    checkpoint.with_suffix(".new").replace(checkpoint)


def run_job(folder, url, ranks, seconds, midway=None):
    """Gives (memory, threads, descriptors) of the ranks and their workers for each second, and then kills them."""
    job, usage = (
        psutil.Popen(torchrun_command(ranks, "-m", "tools.soak", "train", folder, url), stdout=subprocess.DEVNULL),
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
    """A step that is run again after a kill must hold the same samples and pixels on any number of ranks."""
    steps = defaultdict(lambda: defaultdict(Counter))  # by epoch and step, and then by job
    hedges = 0
    for path in folder.glob("log-*"):
        won = 0
        for line in path.read_text().split("\n")[:-1]:
            job, epoch, step, samples, won = json.loads(line)
            steps[epoch, step][job].update(map(tuple, samples))
        hedges += won
    epochs = defaultdict(list)
    for (epoch, step), runs in steps.items():
        fullest = max(runs.values(), key=len)  # a job that was killed in a step may have logged only part of it
        assert all(each <= fullest for each in runs.values()), f"step {step} came out differently"
        epochs[epoch] += [number for number, _ in fullest.elements()]
    for epoch in range(max(epochs)):
        numbers = sorted(epochs[epoch])
        assert numbers == CHOSEN, f"epoch {epoch} has {len(numbers)} samples, {len(set(numbers))} different"
    replayed = sum(len(runs) > 1 for runs in steps.values())
    print(f"{max(epochs)} epochs of {len(CHOSEN)} samples, each once; {replayed} steps replayed; {hedges} hedges won")


def main(seconds=660.0):
    os.environ.update(ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name, Minio(name) as server, Relay(server.port) as relay:
        folder, deadline, kills = Path(name), time.monotonic() + seconds / 2, 0
        url = prepare(folder, server)
        os.environ["AWS_ENDPOINT_URL"], relay.fault = relay.url, lambda request: rng.choice(FAULTS)
        while time.monotonic() < deadline:
            run_job(
                folder,
                url,
                (2, 3, 1)[kills % 3],
                rng.uniform(20, 45),
                None if kills else lambda: (server.stop(), server.start()),
            )
            kills += 1
        usage = run_job(folder, url, 2, seconds / 2)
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
