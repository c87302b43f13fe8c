"""Shards that were replaced, are unfinished or lead nowhere are never read as if all were well."""

import os
import shutil

import pytest

import shardflow as sf
from tests.support.data import damage, numbered, numbered_tars, write_tar
from tests.support.servers import Files

FIRST = "shard-000000.tar"


def texts(folder, count, word):
    return numbered(folder, count, txt=lambda i: f"{word} {i}.")


@pytest.mark.parametrize(("count", "block_size"), [(2, "4MiB"), (3, "4MiB"), (10, 1), (10, 5000)])
def test_a_replaced_shard_is_not_skipped_however_short_the_reads(tmp_path, count, block_size):
    folder = texts(tmp_path / "a", count, "old")
    shutil.copy(texts(tmp_path / "b", count, "new") / FIRST, folder)
    with pytest.raises(sf.ShardflowError, match="replaced after it was indexed"):
        list(sf.shards(folder, errors="skip", block_size=block_size).shuffle())


@pytest.mark.parametrize(("count", "bad"), [(2, [0]), (3, [0, 2]), (10, [3, 4, 5])])
def test_a_few_damaged_samples_are_still_skipped(tmp_path, count, bad):
    texts(tmp_path, count, "text")
    for number in bad:
        damage(tmp_path, b"text %d." % number)
    assert len(list(sf.shards(tmp_path, errors="skip", block_size=1).shuffle())) == count - len(bad)


def test_damage_at_even_distances_is_no_sign_of_a_replaced_shard(tmp_path):
    sf.write([{"txt": f"text {number}."} for number in range(120)], tmp_path)
    for number in range(0, 120, 10):
        damage(tmp_path, b"text %d." % number)
    assert len(list(sf.shards(tmp_path, errors="skip", max_errors=12, block_size=1).shuffle())) == 108


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/shard-00000{0..1}.tar", "/" + FIRST])
@pytest.mark.parametrize("place", ["disk", "s3", "s3 with a cache"])
def test_a_streamed_shard_replaced_before_it_is_opened(tmp_path, request, place, pattern):
    old = texts(tmp_path / "a", 20, "old")
    new = texts(tmp_path / "b", 20, "new") / FIRST
    if place == "disk":
        os.utime(old / FIRST, (0, 0))
        pipe = sf.shards(f"{old}{pattern}", index=False)
        shutil.copy(new, old)
    else:
        minio = request.getfixturevalue("minio")
        url = minio.upload(old)
        cache = None if place == "s3" else tmp_path / "cache"
        pipe = sf.shards(url + pattern, index=False, storage_options=minio.options, cache_dir=cache)
        minio.fs.put_file(str(new), f"{url}/{FIRST}")
    with pytest.raises(sf.ShardflowError, match=f"{FIRST}: the shard changed"):
        list(pipe)


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/" + FIRST])
@pytest.mark.parametrize("cached", [False, True])
def test_a_streamed_local_shard_may_be_touched(tmp_path, caplog, pattern, cached):
    folder = texts(tmp_path / "a", 10, "old")
    pipe = sf.shards(f"{folder}{pattern}", index=False, cache_dir=tmp_path / "cache" if cached else None)
    for time in range(2):
        os.utime(folder / FIRST, (time, time))
        assert len(list(pipe)) == 10
    assert "its time changed" in caplog.text


@pytest.mark.parametrize("change", ["overwritten", "touched", "renamed over"])
def test_a_streamed_local_shard_that_changes_while_it_is_open(tmp_path, change):
    numbers = range(600)
    path, other = (
        write_tar(tmp_path / name, [(f"{i:06d}.bin", bytes(20_000)) for i in order])
        for name, order in (("old.tar", numbers), ("new.tar", numbers[::-1]))
    )
    os.utime(path, (0, 0))
    samples = iter(sf.Loader(sf.shards(path, index=False), workers=0, memory="4MiB"))
    first = next(samples)
    if change == "overwritten":
        with open(path, "r+b") as file:
            file.write(other.read_bytes())
        with pytest.raises(sf.ShardflowError, match="the shard changed"):
            list(samples)
        return
    if change == "touched":
        path.touch()
    else:
        other.replace(path)
    assert [int(sample["__key__"]) for sample in (first, *samples)] == list(numbers)


def interrupt_write(folder, **options):
    with pytest.raises(KeyError), sf.ShardWriter(folder, max_samples=2, **options) as out:
        for i in range(5):
            out.write({"__key__": i, "cls": i})
        raise KeyError


@pytest.mark.parametrize("index", ["auto", False])
def test_an_unfinished_write_is_refused_however_it_is_named(tmp_path, index):
    interrupt_write(tmp_path)
    braces = "/shard-00000{0..1}.tar"
    with Files(tmp_path) as server:
        for source in (f"{tmp_path}/*.tar", f"{tmp_path}{braces}", list(tmp_path.glob("*.tar")), server.url + braces):
            with pytest.raises(sf.ShardflowError, match="did not finish"):
                sf.shards(source, index=index)
    assert len(list(sf.shards(tmp_path / FIRST, index=index))) == 2
    (tmp_path / "shardflow.unfinished").unlink()
    assert len(list(sf.shards(f"{tmp_path}/*.tar", index=index))) == 4


def test_an_unfinished_append_hides_only_its_own_shards(tmp_path):
    interrupt_write(numbered(tmp_path, 20), append=True)
    assert len(sf.shards(tmp_path)) == len(sf.shards(f"{tmp_path}/shard-00000{{0..1}}.tar")) == 20
    with pytest.raises(sf.ShardflowError, match="did not finish"):
        sf.shards(f"{tmp_path}/*.tar")


def test_parts_that_are_not_merged_are_refused(tmp_path):
    sf.write([{"cls": 1}, {"cls": 2}], tmp_path, part=(0, 2))
    with pytest.raises(sf.ShardflowError, match="shardflow merge"):
        sf.shards(f"{tmp_path}/*.tar")


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/{000..002}.tar"])
def test_a_link_to_nothing_is_a_missing_shard(tmp_path, pattern):
    (numbered_tars(tmp_path, [2, 3]) / "002.tar").symlink_to("gone.tar")
    with pytest.raises(sf.ShardflowError, match=r"not found: .*002\.tar"):
        sf.shards(f"{tmp_path}{pattern}")
    assert len(sf.shards(f"{tmp_path}{pattern}", missing="skip")) == 5
