"""Real ranks: processes joined in a gloo group, or under torchrun."""

import datetime
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import cloudpickle
import torch.distributed as dist

from tests.support.minio import ROOT, free_port

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["shardflow.loader", "shardflow.constructors", "tests.support.ranks", "tests.support.resuming"]
)


def _main(function, rank, world_size, port, folder):
    timeout = datetime.timedelta(seconds=60)
    store = dist.TCPStore("127.0.0.1", port, None, False, timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
    try:
        result = True, pickle.loads(function)(rank)
    except BaseException:
        result = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))


def run_ranks(function, world_size):
    """What `function(rank)` returns on each rank; None for a rank that died. The store outlives them."""
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(cloudpickle.dumps(function), rank, world_size, store.port, folder) for rank in range(world_size)]
        processes = [_context.Process(target=_main, args=each) for each in arguments]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(90)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder, str(rank)) for rank in range(world_size)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else (True, None) for path in paths]
    for succeeded, result in results:
        assert succeeded, result
    return [result for _, result in results]


def torchrun_command(world_size, *arguments):
    launch = ["--nproc-per-node", world_size, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*launch, *arguments])]


def run(command, ok=True, cwd=ROOT, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, timeout=170, **options)
    assert (result.returncode == 0) == ok, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def torchrun(world_size, *arguments, **options):
    return run(torchrun_command(world_size, *arguments), **options)


def python(*arguments, **options):
    return run([sys.executable, *arguments], **options)


def cli(*arguments, **options):
    return python("-m", "shardflow", *arguments, **options)
