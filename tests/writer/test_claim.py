"""Of two writers on one folder, each either stores all its samples or raises."""

import pytest

import shardflow as sf
from shardflow.errors import Denied
from shardflow.storage.services.local import Local
from shardflow.storage.store import Storage
from tests.support.data import contents, flat, ids


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return tmp_path, {}
    minio = request.getfixturevalue("minio")
    return minio.bucket() + "/out", {"storage_options": minio.options}


def fill(writer, numbers):
    for number in numbers:
        writer.write({"__key__": number, "cls": number})


def after_first_listing(monkeypatch, action):
    """Runs `action` when the next writer has looked at the folder and not yet touched it."""
    original = Storage.list

    def listing(*arguments):
        listed = original(*arguments)
        monkeypatch.setattr(Storage, "list", original)
        action()
        return listed

    monkeypatch.setattr(Storage, "list", listing)


@pytest.mark.parametrize("loser_closes_first", [False, True])
def test_of_two_opened_together_one_fails(place, monkeypatch, loser_closes_first):
    dest, options = place
    early = []
    after_first_listing(monkeypatch, lambda: early.append(sf.ShardWriter(dest, append=True, **options)))
    late = sf.ShardWriter(dest, append=True, **options)
    fill(early[0], range(3))
    fill(late, range(10, 13))
    if not loser_closes_first:
        late.close()
    with pytest.raises(sf.ShardflowError, match="another writer"):
        early[0].close()
    late.close()
    assert sorted(flat(list(ids(dest, **options)))) == [10, 11, 12]


def test_a_write_that_finished_meanwhile_is_kept(place, monkeypatch):
    dest, options = place
    after_first_listing(monkeypatch, lambda: sf.write([{"cls": 1}], dest, **options))
    with pytest.raises(sf.ShardflowError, match="another writer"):
        sf.ShardWriter(dest, append=True, **options)
    assert flat(list(ids(dest, **options))) == [1]


def test_an_overwrite_stops_the_running_writer(tmp_path):
    first = sf.ShardWriter(tmp_path)
    fill(first, range(3))
    with sf.ShardWriter(tmp_path, overwrite=True) as second:
        fill(second, [9])
        with pytest.raises(sf.ShardflowError, match="another writer"):
            first.close()
    assert flat(list(ids(tmp_path))) == [9]
    assert list(contents(tmp_path)) == ["shard-000000.tar", "shard-000000.tar.sfi", "shardflow.json"]


def test_a_refused_writer_leaves_the_running_one_alone(tmp_path):
    with sf.ShardWriter(tmp_path) as first:
        with pytest.raises(sf.ShardflowError, match="unfinished"):
            sf.ShardWriter(tmp_path, append=True)
        fill(first, range(3))
    assert len(sf.shards(tmp_path)) == 3


def test_parts_run_side_by_side(place):
    dest, options = place
    others = [1]
    written = []

    def sample(number):
        if others:  # the other part starts and ends in the middle of this one
            written.append(sf.write(range(4), dest, sample, part=(others.pop(), 2), **options))
        return {"cls": number}

    written.append(sf.write(range(4), dest, sample, part=(0, 2), **options))
    assert [each.samples for each in written] == [2, 2]


def deny(*arguments):
    raise Denied("access denied")


def test_writing_needs_no_right_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr(Local, "open", deny)
    assert sf.write([{"cls": 1}, {"cls": 2}], tmp_path, max_samples=1).samples == 2
    monkeypatch.undo()
    assert sorted(flat(list(ids(tmp_path)))) == [1, 2]


def test_a_part_needs_no_right_to_delete(tmp_path, monkeypatch):
    monkeypatch.setattr(Local, "delete", deny)
    assert sf.write([{"cls": 1}, {"cls": 2}], tmp_path, part=(0, 2)).samples == 1
