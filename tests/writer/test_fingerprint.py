"""A write is taken for a finished one only if it is the same."""

import contextlib
import dataclasses
import datetime
import functools
import json
import threading
from pathlib import Path

import numpy as np
import pytest

import shardflow as sf
from shardflow.storage.store import Storage
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.indexing import merge
from tests.support.ranks import python


@dataclasses.dataclass
class Row:
    value: object


def describe(item):
    return {"txt": "sample"}


def looped(number):
    row = Row(None)
    row.value = [row, number]
    return row


ITEMS = {
    "path": lambda i: Path(f"{i}.txt"),
    "object": lambda i: Row({"nested": Row(i)}),
    "cycle": looped,
    "set": lambda i: {"a", i},
    "date": lambda i: datetime.date(2020, 1, i + 1),
    "bytearray": lambda i: bytearray([i]),
    "object array": lambda i: np.array([i, "a"], object),
}


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("make", ITEMS.values(), ids=ITEMS)
def test_items_of_any_type_are_told_apart(tmp_path, make, container):
    done = [sf.write(container([make(i)]), tmp_path, describe, append=True).already_done for i in (0, 1, 0, 1)]
    assert done == [False, False, True, True]
    assert len(sf.Samples(tmp_path)) == 2


def test_another_process_recognizes_the_items(tmp_path, monkeypatch):
    program = "import sys, shardflow as sf; print(sf.write([set('abcdefg')], sys.argv[1], lambda s: {'cls': 1})[-1])"
    done = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        done.append(python("-c", program, tmp_path).stdout.strip())
    assert done == ["False", "True"]


def test_items_that_cannot_be_compared_are_not_dropped_from_an_append(tmp_path):
    sf.write([Row(threading.Lock())], tmp_path, describe, append=True)
    with pytest.raises(sf.ShardflowError, match=r"cannot tell.*lock"):
        sf.write([Row(threading.Lock())], tmp_path, describe, append=True)


def decorated(function):
    return lambda item: function(item)


def with_root(item, root):
    return {"txt": str(root)}


class Reader:
    def __init__(self, root):
        self.root = root
        self.calls = 0

    def read(self, item):
        self.calls += 1
        return {"txt": str(self.root)}


FUNCTIONS = {
    "generator": (
        lambda item: {"txt": "".join(c.upper() for c in item)},
        lambda item: {"txt": "".join(c.lower() for c in item)},
    ),
    "decorator": (decorated(lambda item: {"txt": "a"}), decorated(lambda item: {"txt": "b"})),
    "keyword default": (lambda item, *, text="a": {"txt": text}, lambda item, *, text="b": {"txt": text}),
    "set": (lambda item: {"cls": item in {"Ab", "c"}}, lambda item: {"cls": item in {"d", "c"}}),
    "bound path": (functools.partial(with_root, root=Path("a")), functools.partial(with_root, root=Path("b"))),
    "method": (Reader("a").read, Reader("b").read),
}


@pytest.mark.parametrize(("first", "second"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_changed_fn_is_another_job(tmp_path, first, second):
    sf.write(["Ab"], tmp_path, first)
    assert sf.write(["Ab"], tmp_path, first).already_done
    with pytest.raises(sf.ShardflowError, match="other data"):
        sf.write(["Ab"], tmp_path, second)


def test_each_part_may_bind_its_own_settings(tmp_path):
    written = [sf.write(range(4), tmp_path, Reader(f"cuda:{part}").read, part=(part, 2)) for part in range(2)]
    assert [each.samples for each in written] == [2, 2]


def test_an_append_that_adds_nothing_says_so(tmp_path, caplog):
    for _ in range(2):
        sf.write(range(2), tmp_path, describe, append=True)
    assert "nothing is appended" in caplog.text


def record_as(folder, job):
    path = folder / "shardflow.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"jobs": [job]}))


def test_a_write_that_version_0_1_finished_is_done(tmp_path, caplog):
    items = [{"txt": "a", "json": {"b": [1, 2.5, None]}, "npy": np.arange(3, dtype="<i8")}]
    sf.write(items, tmp_path)
    record_as(tmp_path, "90341dc013236e1473cd8fbccf30612f")
    assert sf.write(items, tmp_path, append=True).already_done
    assert not caplog.text


def test_what_version_0_1_could_not_see_is_doubted(tmp_path, caplog):
    items = [{"txt": bytearray(b"a")}]
    sf.write(items, tmp_path)
    record_as(tmp_path, "90e69550720febff40f2a7b938689fd5")
    assert sf.write(items, tmp_path).already_done
    assert "recorded too little" in caplog.text
    with pytest.raises(sf.ShardflowError, match="cannot tell"):
        sf.write(items, tmp_path, append=True)


@contextlib.contextmanager
def as_version_0_1():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fingerprint, "hexdigest", Fingerprint.outline)
        yield


PATHS = [Path(str(i)) for i in range(6)]


def named(path):
    return {"txt": path.name}


def texts(folder):
    return sorted(sample["txt"] for sample in sf.shards(folder).decode())


@pytest.mark.parametrize("items", [PATHS, ["plain", *PATHS]])
def test_a_stream_that_version_0_1_finished_is_done(tmp_path, items):
    with as_version_0_1():
        sf.write(iter(items), tmp_path, describe)
    assert sf.write(iter(items), tmp_path, describe).already_done
    with pytest.raises(sf.ShardflowError, match="cannot tell"):
        sf.write(iter(items), tmp_path, describe, append=True)


def test_items_that_version_0_1_appended_with_inner_code_are_done(tmp_path):
    function = FUNCTIONS["generator"][0]
    with as_version_0_1():
        sf.write(["a"], tmp_path, function, append=True)
    assert [sf.write([item], tmp_path, function, append=True).already_done for item in "ab"] == [True, False]


@pytest.mark.parametrize("container", [list, iter])
def test_a_write_that_version_0_1_began_goes_on(tmp_path, caplog, container):
    broken = {"4"}

    def sample(path):
        if path.name in broken:
            raise KeyboardInterrupt
        return named(path)

    with as_version_0_1(), pytest.raises(KeyboardInterrupt):
        sf.write(container(PATHS), tmp_path, sample, max_samples=1)
    broken.clear()
    sf.write(container(PATHS), tmp_path, sample, max_samples=1)
    assert "going on, though" in caplog.text
    assert texts(tmp_path) == list("012345")
    assert sf.write(container(PATHS), tmp_path, sample, max_samples=1).already_done


@pytest.mark.parametrize("container", [list, iter])
def test_parts_join_those_of_version_0_1(tmp_path, container):
    with as_version_0_1():
        sf.write(container(PATHS), tmp_path, named, part=(0, 2))
    sf.write(container(PATHS), tmp_path, named, part=(1, 2))
    merge(tmp_path, Storage())
    assert texts(tmp_path) == list("012345")
