"""Worker processes give what threads give, and leave the trainer as it was."""

import contextlib
import enum
import io
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFile

import shardflow as sf
from shardflow.pools.processes import Processes
from tests.support.data import numbered, picture, saved


def in_process(pipe):
    with sf.Loader(pipe, workers=1, mode="process") as loader:
        yield from loader


def test_a_class_sent_by_value_is_not_overwritten_when_it_comes_back():
    weight = 1

    class Side(enum.Enum):
        LEFT = 0

    class Batch:
        seen = 0

        def __init__(self, items):
            self.side = Side.LEFT

        def weight(self):
            return weight

    for batch in in_process(sf.from_dataset(range(80)).batch(2, collate=Batch)):
        assert type(batch) is Batch and batch.side is Side.LEFT
        Batch.seen += 1
    weight = 99
    assert (Batch.seen, Batch([]).weight()) == (40, 99)


def test_pillows_switches_and_plugins_reach_the_workers(tmp_path, monkeypatch):
    def open_dot(file, name):
        return Image.new("L", (7, 1))

    Image.init()
    monkeypatch.setattr(Image, "ID", [*Image.ID, "DOT"])
    monkeypatch.setitem(Image.OPEN, "DOT", (open_dot, lambda head: head.startswith(b"DOT")))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    numbered(tmp_path, 1, png=lambda i: saved(picture(), "PNG")[:2000], dot=lambda i: b"DOT")
    (sample,) = in_process(sf.shards(tmp_path).decode(dot=lambda data: Image.open(io.BytesIO(data)).size))
    assert (sample["png"].shape, sample["dot"]) == ((3, 64, 96), (7, 1))


def test_deep_json_passes_in_both_directions(tmp_path):
    numbered(tmp_path, 2, json=lambda i: b'{"a":[' * 450 + b"7" + b"]}" * 450)
    (batch,) = in_process(sf.shards(tmp_path).decode().batch(2).map(lambda batch: batch))
    value = batch["json"][1]
    for _ in range(450):
        value = value["a"][0]
    assert value == 7


def test_an_executor_sees_a_class_change_between_writes(tmp_path):
    class Label:
        value = 0

        def __call__(self, item):
            return {"cls": self.value}

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for name, value in {"first": 1, "changed": 2, "changed back": 1}.items():
            Label.value = value
            sf.write([0], tmp_path / name, Label(), executor=executor)
            assert [sample["cls"] for sample in sf.shards(tmp_path / name).decode()] == [value]


def test_a_plugin_that_cannot_be_pickled_is_left_behind(monkeypatch, caplog):
    lock = threading.Lock()
    Image.init()
    monkeypatch.setattr(Image, "ID", [*Image.ID, "DOT"])
    monkeypatch.setitem(Image.OPEN, "DOT", (lambda file, name: lock, lambda head: False))
    assert list(in_process(sf.from_dataset([1]).map(lambda number: number + 1))) == [2]
    assert "plugin for DOT" in caplog.text


def pids(batches):
    return {pid for batch in batches for pid in batch.tolist()}


def test_the_workers_are_forked_from_one_process_and_outlast_a_break():
    with sf.Loader(sf.from_dataset(range(400)).map(lambda _: os.getpid()).batch(4), workers=3) as loader:
        first = pids(loader)
        (template,) = {psutil.Process(pid).parent() for pid in first}
        workers = template.children()
        assert len(workers) == 3 and template.ppid() == os.getpid()
        next(iter(loader))
        for step, _ in enumerate(loader):
            if step == 2:
                break
        assert pids(loader) <= {worker.pid for worker in workers} and template.children() == workers
    assert not template.is_running() and not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("fate", ["hangs", "dies"])
def test_a_worker_that_a_break_has_left_in_trouble_is_replaced(tmp_path, monkeypatch, fate):
    done = set()

    def work(number):
        done.add(number)
        if number > 1 and done >= {0, 1} and not (tmp_path / "met").exists():
            (tmp_path / "met").touch()
            if fate == "dies":
                os._exit(3)
            time.sleep(1000)
        return number

    monkeypatch.setattr("shardflow.execute.workers._PATIENCE", 0.2)
    with sf.Loader(sf.from_dataset(range(999)).map(work), workers=1) as loader:
        for number in loader:
            if number == 1:
                while not (tmp_path / "met").exists():
                    time.sleep(0.01)
                break
        assert list(loader) == list(range(999))


def test_forked_workers_draw_numbers_of_their_own():
    def draw(message, report):
        time.sleep(0.3)
        return os.getpid(), random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()

    with contextlib.closing(Processes(2, draw, ["numpy.random", "torch"])) as pool:
        draws = [task.result() for task in [pool.submit(None) for _ in range(4)]]
    assert [len(set(column)) for column in zip(*draws)] == [2, 4, 4, 4]
