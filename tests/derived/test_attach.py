"""Side sets from tables and shards: every value with its own sample, also in parts and after a kill."""

import os
import signal

import numpy as np
import pytest
import webdataset as wds

import shardflow as sf
from shardflow.writer.side_set import SideShard
from tests.support.data import contents, damage, numbered, write_tar
from tests.support.ranks import cli, run_ranks
from tests.support.views import captions, described, grow, key, write_table

KINDS = ["parquet", "csv", "jsonl"]
SHUFFLED = np.random.RandomState(0).permutation(30).tolist()
NEW = [f"new {i}" for i in range(30)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return described(tmp_path_factory.mktemp("source"), 30)


def joined(source, join, field="txt", **options):
    return [sample.get(field) for sample in sf.shards(source, join=join, **options).decode()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_in_any_order(source, tmp_path, kind):
    text = 'é, "007"\nnext line'
    rows = [{"id": key(i), "caption": f"{text} {i}", "a": i, "b": 0.5, "label": i % 2} for i in SHUFFLED]
    fields = {"txt": "caption", "ab.npy": "a,b", "cls": "label"}
    attached = sf.attach(source, tmp_path / "side", write_table(tmp_path / f"t.{kind}", rows), on="id", fields=fields)
    assert (attached.samples, attached.missing, attached.shards, attached.finished) == (30, 0, 3, True)
    assert attached.matches == (30, 0, 0, 0)
    for i, sample in enumerate(sf.shards(source, join=tmp_path / "side").decode()):
        assert list(sample) == ["__key__", "__url__", "cls", "bin", "txt", "json", "ab.npy"]
        assert (sample["txt"], sample["ab.npy"].tolist(), sample["cls"]) == (f"{text} {i}", [i, 0.5], i % 2)
    assert len(contents(tmp_path / "side")) == 7


def test_other_shards_in_any_order_and_without_an_index(source, tmp_path):
    for shard in range(4):
        members = [(f"{key(i)}.{field}", f"new {i}".encode()) for i in SHUFFLED[shard::4] for field in ("cap.txt", "x")]
        write_tar(tmp_path / f"delivery/{shard}.tar", members)
    sf.attach(source, tmp_path / "all", tmp_path / "delivery")
    sf.attach(source, tmp_path / "renamed", f"{tmp_path}/delivery/*.tar", fields={"txt": "cap.txt"})
    assert joined(source, tmp_path / "all", "cap.txt") == joined(source, tmp_path / "renamed") == NEW
    assert joined(source, tmp_path / "renamed", "x") == [None] * 30
    with pytest.raises(sf.ShardflowError, match='has the field "png"'):
        sf.attach(source, tmp_path / "none", tmp_path / "delivery", fields=["png"])


def test_a_bad_sample_among_the_values_is_an_error(source, tmp_path):
    damage(numbered(tmp_path / "delivery", 30, txt=lambda i: f"new {i}."), b"new 7.")
    with pytest.raises(sf.ShardflowError, match='sample "000007"'):
        sf.attach(source, tmp_path / "side", tmp_path / "delivery")


def test_missing_samples_are_refused_before_anything_is_written_or_keep_what_they_had(source, tmp_path):
    table = captions(tmp_path / "t.parquet", range(5, 25))
    with pytest.raises(sf.ShardflowError, match=r"nothing for 10 of 30 samples, such as '000000'.*missing=\"keep\""):
        sf.attach(source, tmp_path / "side", table)
    assert not (tmp_path / "side").exists()
    attached = sf.attach(source, tmp_path / "side", table, fields={"txt": "txt", "new.txt": "txt"}, missing="keep")
    assert (attached.samples, attached.missing) == (20, 10)
    expected = [f"{'new' if 5 <= i < 25 else 'old'} {i}" for i in range(30)]
    assert joined(source, tmp_path / "side") == joined(source, tmp_path / "side", fields="txt") == expected
    assert [len(sample) for sample in sf.shards(source, join=tmp_path / "side")] == [6] * 5 + [7] * 20 + [6] * 5


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_cell_is_a_missing_value(source, tmp_path, kind):
    table = write_table(tmp_path / f"t.{kind}", ({"key": key(i), "cls": None if i == 17 else -i} for i in range(30)))
    with pytest.raises(sf.ShardflowError, match="no value of \"cls\" for the sample '000017'"):
        sf.attach(source, tmp_path / "side", table)
    assert sf.attach(source, tmp_path / "side", table, missing="keep").missing == 1
    assert joined(source, tmp_path / "side", "cls") == [17 if i == 17 else -i for i in range(30)]


def test_it_reports_unused_keys_and_takes_the_first_of_two(source, tmp_path, caplog):
    captions(tmp_path / "tables/0.csv", range(33))
    captions(tmp_path / "tables/1.csv", [4, 5], "later")
    assert sf.attach(source, tmp_path / "side", tmp_path / "tables").matches == (30, 0, 3, 2)
    assert joined(source, tmp_path / "side") == NEW
    assert "came twice: 2" in caplog.text


@pytest.mark.parametrize("missing", ["raise", "keep"])
def test_keys_that_match_nothing_are_an_error(source, tmp_path, missing):
    table = write_table(tmp_path / "t.parquet", ({"key": i, "txt": f"new {i}"} for i in range(30)))
    with pytest.raises(sf.ShardflowError, match=r"key 29 .*'000029'"):
        sf.attach(source, tmp_path / "side", table, missing=missing)
    sf.attach(source, tmp_path / "side", table, digits=6)
    assert joined(source, tmp_path / "side") == NEW


def test_a_later_set_replaces_an_earlier_ones_field(source, tmp_path):
    sf.attach(source, tmp_path / "a", captions(tmp_path / "a.csv", range(20), "a"), missing="keep")
    sf.attach(source, tmp_path / "b", captions(tmp_path / "b.csv", range(5, 15), "b"), missing="keep")
    words = [text.split()[0] for text in joined(source, [tmp_path / "a", tmp_path / "b"])]
    assert words == ["a"] * 5 + ["b"] * 10 + ["a"] * 5 + ["old"] * 10
    assert joined(source, [tmp_path / "b", tmp_path / "a"]) == joined(source, tmp_path / "a")


def test_new_labels_bring_their_names(source, tmp_path):
    table = write_table(tmp_path / "t.csv", ({"key": key(i), "kind": ["odd", "even"][i % 2 == 0]} for i in range(30)))
    sf.attach(source, tmp_path / "side", table, fields={"cls": "kind"})
    assert sf.shards(source, join=tmp_path / "side").classes == ["even", "odd"]
    assert joined(source, tmp_path / "side", "cls") == [0, 1] * 15


def test_through_a_view_only_its_samples_need_values(source, tmp_path):
    sf.select(source, tmp_path / "view", where="score = 3")
    attached = sf.attach(source, tmp_path / "side", captions(tmp_path / "t.csv", [23, 3, 13]), view=tmp_path / "view")
    assert (attached.samples, attached.missing) == (3, 27)
    assert joined(source, tmp_path / "side", view=tmp_path / "view") == ["new 3", "new 13", "new 23"]


def test_webdataset_reads_a_side_set_in_step_with_its_source(source, tmp_path):
    sf.attach(source, tmp_path / "side", captions(tmp_path / "t.csv", range(1, 30, 2)), missing="keep")
    both = [
        list(wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False).decode())
        for folder in (source, tmp_path / "side")
    ]
    assert [sample["__key__"] for sample in both[0]] == [sample["__key__"] for sample in both[1]]
    assert [sample.get("txt") for sample in both[1]] == [f"new {i}" if i % 2 else None for i in range(30)]


def test_parts_workers_and_a_kill_all_give_the_same_bytes(source, tmp_path):
    table = captions(tmp_path / "t.parquet", SHUFFLED)
    sf.attach(source, tmp_path / "whole", table, workers=2)

    first = sf.attach(source, tmp_path / "parts", table, part=(1, 2))
    assert (first.samples, first.finished) == (10, False)
    with pytest.raises(sf.ShardflowError, match="did not finish"):
        sf.shards(source, join=tmp_path / "parts")
    assert "2 of 3 shards have not been written: 0, 2" in cli("merge", tmp_path / "parts", ok=False).stderr
    assert sf.attach(source, tmp_path / "parts", table, part=(0, 2)).finished
    assert "merged 30 samples" in cli("merge", tmp_path / "parts").stdout

    def killed(rank):
        publish = SideShard.publish
        calls = []

        def dying(shard, *arguments):
            calls.append(1)
            return publish(shard, *arguments) if len(calls) < 2 else os.kill(os.getpid(), signal.SIGKILL)

        SideShard.publish = dying
        return sf.attach(source, tmp_path / "killed", table)

    assert run_ranks(killed, 1) == [None]
    with pytest.raises(sf.ShardflowError, match="unfinished side set"):
        sf.attach(source, tmp_path / "killed", captions(tmp_path / "other.csv", SHUFFLED, "other"))
    before = (tmp_path / "killed/shard-000000.tar").stat().st_ino
    sf.attach(source, tmp_path / "killed", table)
    assert (tmp_path / "killed/shard-000000.tar").stat().st_ino == before
    assert contents(tmp_path / "whole") == contents(tmp_path / "parts") == contents(tmp_path / "killed")


def test_a_rerun_does_nothing_and_other_input_needs_overwrite(source, tmp_path):
    table = captions(tmp_path / "t.csv", SHUFFLED)
    sf.attach(source, tmp_path / "side", table)
    again = sf.attach(source, tmp_path / "side", table)
    assert (again.already_done, again.samples) == (True, 30)
    captions(table, SHUFFLED, "now")
    with pytest.raises(sf.ShardflowError, match=r"other input.*overwrite"):
        sf.attach(source, tmp_path / "side", table)
    with pytest.raises(sf.ShardflowError, match="nothing for"):
        sf.attach(source, tmp_path / "side", captions(tmp_path / "few.csv", [1]), overwrite=True)
    assert joined(source, tmp_path / "side") == NEW
    sf.attach(source, tmp_path / "side", table, overwrite=True)
    assert joined(source, tmp_path / "side")[3] == "now 3"


def test_it_never_writes_over_what_it_reads_or_over_other_data(source, tmp_path):
    delivery = numbered(tmp_path / "delivery", 30, txt=str)
    other = numbered(tmp_path / "other", 30)
    before = [contents(folder) for folder in (source, delivery, other)]
    for dest in (source, delivery):
        with pytest.raises(sf.ShardflowError, match="another folder"):
            sf.attach(source, dest, delivery, overwrite=True)
    with pytest.raises(sf.ShardflowError, match="other data"):
        sf.attach(source, other, delivery)
    assert before == [contents(folder) for folder in (source, delivery, other)]


def test_after_the_source_grew_only_the_new_shards_are_written(tmp_path):
    source = described(tmp_path / "data", 20)
    everything = captions(tmp_path / "all.csv", range(30))
    sf.attach(source, tmp_path / "a", everything)
    sf.attach(source, tmp_path / "b", captions(tmp_path / "first.csv", range(20)))
    grow(source, 20, 10)
    with pytest.raises(sf.ShardflowError, match=r"grew by 1 of its 3 shards; run the `shardflow attach`.* again"):
        sf.shards(source, join=tmp_path / "a")
    before = (tmp_path / "a/shard-000001.tar").stat().st_ino
    sf.attach(source, tmp_path / "a", everything)
    assert (tmp_path / "a/shard-000001.tar").stat().st_ino == before
    rest = captions(tmp_path / "rest.csv", range(20, 30))
    with pytest.raises(sf.ShardflowError, match="--append"):
        sf.attach(source, tmp_path / "b", rest)
    sf.attach(source, tmp_path / "b", rest, append=True)
    assert joined(source, tmp_path / "a") == joined(source, tmp_path / "b") == NEW


def test_everything_may_be_remote(source, minio, tmp_path):
    captions(tmp_path / "tables/new.parquet", SHUFFLED)
    url = minio.upload(source)
    tables = minio.upload(tmp_path / "tables")
    for part in range(2):
        sf.attach(url, f"{url}-side", tables, part=(part, 2), storage_options=minio.options)
    assert joined(url, f"{url}-side", storage_options=minio.options) == NEW
    assert len(minio.fs.ls(f"{url}-side")) == 7


def test_a_field_that_some_or_all_side_samples_lack_is_not_passed_over(source, tmp_path):
    members = [(f"{key(i)}.{field}", b"new") for i in range(30) for field in ("x", "txt") if (i, field) != (0, "txt")]
    write_tar(tmp_path / "delivery/0.tar", members)
    with pytest.raises(sf.ShardflowError, match="no value of \"txt\" for the sample '000000'"):
        sf.attach(source, tmp_path / "side", tmp_path / "delivery")
    with pytest.raises(sf.ShardflowError, match='has the field "txet"; they have x, txt'):
        sf.attach(source, tmp_path / "side", tmp_path / "delivery", fields="txet", missing="keep")


def test_late_columns_twin_names_and_nan(source, tmp_path):
    rows = [{"key": f"other {i}", "txt": "x"} for i in range(1500)]
    rows += [{"key": key(i), "txt": float("nan") if i == 1 else "new", "late.txt": "late"} for i in range(30)]
    sf.attach(source, tmp_path / "side", write_table(tmp_path / "t.jsonl", rows), missing="keep")
    assert joined(source, tmp_path / "side")[:3] == ["new", "old 1", "new"]
    assert joined(source, tmp_path / "side", "late.txt") == ["late"] * 30
    with pytest.raises(ValueError, match="each once"):
        sf.attach(source, tmp_path / "twins", write_table(tmp_path / "t.csv", [{"key": "a", "txt": 1, "TXT": 2}]))


def test_a_rerun_that_allows_no_gaps_does_not_accept_a_set_with_gaps(source, tmp_path):
    table = captions(tmp_path / "t.csv", range(20))
    sf.attach(source, tmp_path / "side", table, missing="keep")
    with pytest.raises(sf.ShardflowError, match="nothing for 10 samples"):
        sf.attach(source, tmp_path / "side", table)


def test_a_forgotten_view_and_a_mistyped_field_are_pointed_out(source, tmp_path, caplog):
    sf.select(source, tmp_path / "view", where="score = 3")
    table = captions(tmp_path / "t.csv", range(30))
    sf.attach(source, tmp_path / "side", table, fields={"new.txt": "txt"}, view=tmp_path / "view")
    assert not caplog.text
    with pytest.raises(sf.ShardflowError, match="if it was made for a view"):
        list(sf.shards(source, join=tmp_path / "side").to_tuple("new.txt"))
    list(sf.shards(source, join=tmp_path / "side", fields=["new.txt", "png;bin"]))
    assert not caplog.text
    list(sf.shards(source, join=tmp_path / "side", fields="new"))
    assert 'fields= names "new"' in caplog.text


def test_corrected_labels_keep_the_sources_numbers_and_other_names_need_every_sample(tmp_path):
    def labelled(name, labels):
        return write_table(tmp_path / name, ({"key": key(i), "cls": label} for i, label in labels.items()))

    source = tmp_path / "data"
    sf.write(labelled("all.csv", dict(enumerate(["bird", "cat", "dog"]))), source, key="key", fields={"cls": "cls"})
    sf.attach(source, tmp_path / "mended", labelled("mend.csv", {1: "dog"}), missing="keep")
    assert joined(source, tmp_path / "mended", "cls") == [0, 2, 2]
    assert sf.shards(source, join=tmp_path / "mended").classes == ["bird", "cat", "dog"]
    with pytest.raises(sf.ShardflowError, match="numbered differently"):
        sf.attach(source, tmp_path / "side", labelled("new.csv", {1: "fox"}), missing="keep")
    sf.select(source, tmp_path / "view", keys=[key(1)])
    sf.attach(source, tmp_path / "side", tmp_path / "new.csv", view=tmp_path / "view")
    assert sf.shards(source, view=tmp_path / "view", join=tmp_path / "side").classes == ["fox"]
    with pytest.raises(sf.ShardflowError, match="labels for only some samples"):
        sf.shards(source, join=tmp_path / "side")


def test_append_with_no_new_shards_is_refused(source, tmp_path):
    sf.attach(source, tmp_path / "side", captions(tmp_path / "a.csv", range(9)), missing="keep")
    with pytest.raises(sf.ShardflowError, match="only for new shards"):
        sf.attach(source, tmp_path / "side", captions(tmp_path / "b.csv", range(9, 20)), missing="keep", append=True)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_text_replaces_a_caption_with_a_warning(source, tmp_path, caplog, kind):
    rows = [{"key": key(i), "txt": f"new {i}" if i % 10 else ""} for i in range(30)]
    sf.attach(source, tmp_path / "side", write_table(tmp_path / f"t.{kind}", rows))
    assert joined(source, tmp_path / "side") == [row["txt"] for row in rows]
    assert "the column 'txt' has empty text in 3 of its rows" in caplog.text
