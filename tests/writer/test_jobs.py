"""The same bytes at any worker count, after kills, in parts and on a cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from tests.support.data import contents, flat, ids, numbered_tars
from tests.support.ranks import cli


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "rows.csv"
    path.write_text("n,text\n" + "".join(f"{i},{'x' * (i % 700)}\n" for i in range(3000)))
    return path


OPTIONS = {"fields": {"cls": "n", "txt": "text"}, "shuffle": True, "max_bytes": "64KiB"}
FLAGS = ["--field", "cls=n", "--field", "txt=text", "--shuffle", "--max-bytes", "64KiB"]


@pytest.fixture(scope="module")
def expected(table):
    sf.write(table, table.parent / "expected", **OPTIONS)
    return contents(table.parent / "expected")


def test_the_same_bytes_however_the_work_is_done(table, expected, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        for name, pool in (("a", {"workers": 3}), ("b", {"executor": executor})):
            sf.write(table, tmp_path / name, **OPTIONS, **pool)
            assert contents(tmp_path / name) == expected


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_after_kills_the_same_command_ends_with_the_same_bytes(table, expected, tmp_path, place, request):
    import fsspec

    minio = request.getfixturevalue("minio") if place == "s3" else None
    fs, dest = (minio.fs, minio.bucket() + "/out") if minio else (fsspec.filesystem("file"), str(tmp_path / "out"))
    command = ["write", table, dest, *FLAGS, "--workers", "1", *(["--endpoint-url", minio.endpoint] if minio else [])]

    def stamp():
        info = fs.info(dest + "/shard-000000.tar")
        return info.get("LastModified") or info["mtime"]

    stamps = []
    for shards in (3, 30):
        with subprocess.Popen(
            [sys.executable, "-m", "shardflow", *map(str, command)], env=os.environ | {"TMPDIR": str(tmp_path)}
        ) as job:
            while not fs.exists(f"{dest}/shard-{shards:06d}.tar"):
                assert job.poll() is None
                time.sleep(0.001)
            job.kill()
        stamps.append(stamp())
        with pytest.raises(sf.ShardflowError, match="did not finish"):
            sf.shards(dest, storage_options=minio and minio.options)
    assert "other options" in cli(*command, "--seed", "1", ok=False).stderr
    cli(*command)
    assert "nothing to do" in cli(*command).stdout and stamps == [stamp()] * 2
    assert {name.rpartition("/")[2]: fs.cat_file(name) for name in fs.find(dest)} == expected


class Interrupt(BaseException):
    pass


@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=20).filter(any),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_going_on_from_any_point(scratch, outputs, per_shard, shuffle, one_shot, data):
    fuse, root = [], scratch()

    def fn(item):
        if fuse and fuse.pop():
            raise Interrupt
        return [{"cls": item[0]}] * item[1]

    def write(name):
        items = list(enumerate(outputs))
        return sf.write(iter(items) if one_shot else items, root / name, fn, max_samples=per_shard, shuffle=shuffle)

    whole = write("whole")
    fuse += [True] + [False] * data.draw(st.integers(0, len(outputs) - 1))
    with pytest.raises(Interrupt):
        write("broken")
    assert write("broken") == whole and contents(root / "broken") == contents(root / "whole")
    assert write("broken").already_done


def test_changed_input_is_never_taken_for_a_finished_job(tmp_path):
    (tmp_path / "in").mkdir()
    for text in ("old", "new"):
        (tmp_path / "in/a.txt").write_text(text)
        sources = {"folder": tmp_path / "in", "list": [{"txt": text}], "stream": iter([{"txt": "same"}, {"txt": text}])}
        for name, source in sources.items():
            if text == "old":
                sf.write(source, tmp_path / name)
                continue
            with pytest.raises(sf.ShardflowError, match="other data"):
                sf.write(source, tmp_path / name)
    for _ in range(2):
        sf.write(tmp_path / "in", tmp_path / "folder", append=True)
    assert [sample["txt"] for sample in sf.shards(tmp_path / "folder")] == [b"old", b"new"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_parts_and_their_merge(table, tmp_path, shuffle):
    options = OPTIONS | {"shuffle": shuffle}
    for part in (2, 0):
        sf.write(table, tmp_path, part=(part, 3), **options)
    assert "not finished: 1/3" in cli("merge", tmp_path, ok=False).stderr
    with pytest.raises(sf.ShardflowError, match="shardflow merge"):
        sf.shards(tmp_path)
    for part in (1, 0):
        sf.write(table, tmp_path, part=(part, 3), **options)
    assert cli("merge", tmp_path).stdout == cli("merge", tmp_path).stdout
    assert sf.write(table, tmp_path, part=(1, 3), **options).already_done
    numbers = [int(sample["cls"]) for sample in sf.shards(tmp_path)]
    assert sorted(numbers) == list(range(3000)) and (numbers == sorted(numbers)) != shuffle


def test_indexing_in_parts_equals_indexing_at_once(tmp_path):
    whole, parts = (numbered_tars(tmp_path / name, [3, 0, 4, 1]) for name in ("whole", "parts"))
    cli("index", whole)
    for part in range(2):
        cli("index", parts, "--part", f"{part}/2")
    cli("merge", parts)
    assert contents(parts) == contents(whole)


def test_dask_with_a_worker_killed_midway(table, expected, tmp_path):
    import distributed

    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
    }
    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, **options) as cluster:
        victim, killed_in_time = cluster.workers[0].pid, []

        def kill():
            while not (tmp_path / "out/shard-000001.tar").exists():
                time.sleep(0.001)
            os.kill(victim, signal.SIGKILL)
            killed_in_time.append(not (tmp_path / "out/shardflow.json").exists())

        threading.Thread(target=kill, daemon=True).start()
        cli("write", table, tmp_path / "out", *FLAGS, "--scheduler", cluster.scheduler_address)
        cli("index", numbered_tars(tmp_path / "tars", [2, 3]), "--scheduler", cluster.scheduler_address)
    assert killed_in_time == [True] and contents(tmp_path / "out") == expected
    assert sorted(flat(list(ids(tmp_path / "tars/shardflow.json")))) == list(range(5))


def test_memory_is_flat_at_ten_times_the_input(tmp_path):
    peaks = []
    for count in (5000, 50_000):
        tracemalloc.start()
        sf.write(({"bin": bytes(500)} for _ in range(count)), tmp_path / str(count), shuffle=True, max_samples=2000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
