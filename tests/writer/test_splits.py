"""Choosing one split of a data set."""

import pytest

import shardflow as sf
from tests.support.trees import files, layout, lines, tar, texts, tree


def tables(root, **paths):
    """Each has one row, whose text is its keyword."""
    return tree(root, {path: lines({"text": text}) for text, path in paths.items()})


def test_subsets_are_merged_only_on_request(convert, tmp_path):
    tables(tmp_path, de="de/train.jsonl", en="en/train.jsonl")
    for split in (None, "train"):
        with pytest.raises(sf.ShardflowError, match="de/train, en/train"):
            convert(tmp_path, split=split)
    assert texts(convert(tmp_path, split="en/train")) == "en"
    assert texts(convert(tmp_path, split="*/train")) == "deen"


@pytest.mark.parametrize(
    ("wanted", "other", "split"),
    [
        ("train/train-00000-of-00001.jsonl", "test/train-00000-of-00001.jsonl", "train"),
        ("train/0.jsonl", "test/from_train_model.jsonl", "train"),
        ("train.jsonl", "test_not_in_train.jsonl", "train"),
        ("test/train.jsonl", "test/dev.jsonl", "train"),
        ("c4-train.00000-of-00001.jsonl", "c4-validation.00000-of-00001.jsonl", "train"),
        ("all/train.clean.100/0.jsonl", "all/train.other.500/0.jsonl", "train.clean.100"),
        ("split=train/0.jsonl", "split=test/0.jsonl", "train"),
    ],
)
def test_a_split_has_no_row_of_another(convert, tmp_path, wanted, other, split):
    tables(tmp_path, a=wanted, b=other)
    with pytest.raises(sf.ShardflowError, match="several splits"):
        convert(tmp_path)
    assert texts(convert(tmp_path, split=split)) == "a"


def test_the_split_applies_to_folders_and_patterns_together(convert, tmp_path):
    tables(tmp_path, a="x/train.jsonl", b="x/test.jsonl", c="y/train.jsonl", d="y/test.jsonl")
    assert texts(convert([tmp_path / "x", tmp_path / "y/*.jsonl"], split="train")) == "ac"


def test_a_split_may_be_in_a_subfolder_of_tars(convert, tmp_path):
    tree(tmp_path, {"train-0.tar": tar("a.txt"), "val/0.tar": tar("b.txt")})
    assert list(layout(convert(tmp_path, split="all"))) == ["a", "b"]
    assert list(layout(convert(tmp_path, split="val"))) == ["b"]


def test_merged_splits_of_files_get_a_note(convert, tmp_path, caplog):
    names = ("set/train/pos/1.txt", "set/test/pos/2.txt")
    for source in (files(tmp_path / "a", *names), tree(tmp_path / "b", {"set.tar": tar(*names)})):
        caplog.clear()
        assert len(convert(source)) == 2
        assert "the splits test, train are merged" in caplog.text
    assert list(layout(convert(tmp_path / "a", split="train"))) == ["set/train/pos/1"]


def test_a_split_is_not_parted_from_its_masks(convert, tmp_path):
    files(tmp_path, "train/1.png", "train_labels/1_L.png", "val/2.png")
    with pytest.raises(sf.ShardflowError, match="train_labels seems to go with the split train"):
        convert(tmp_path, split="train")


def test_a_folder_is_found_by_its_word_and_at_any_depth(convert, tmp_path):
    files(tmp_path, "coco/train2017/1.txt", "voc/2012/train2017/2.txt", "coco/val2017/3.txt")
    assert len(convert(tmp_path, split="train")) == 2
    assert convert.skipped == ["coco/val2017/"]


def test_what_lies_outside_the_split_is_no_part_of_the_job(tmp_path):
    source = files(tmp_path / "in", "train/1.txt", "val/2.txt")
    sf.write(source, tmp_path / "out", split="train")
    sf.write(files(source, "val/3.txt"), source / "shards/val", split="val")
    assert sf.write(source, tmp_path / "out", split="train", append=True).already_done


def test_sources_that_overlap_or_are_splits_get_a_note(convert, tmp_path, caplog):
    tables(tmp_path, a="train/0.jsonl", b="test/0.jsonl")
    assert texts(convert([tmp_path / "train", tmp_path / "test", tmp_path / "train/*.jsonl"])) == "aba"
    assert "0.jsonl is named 2 times" in caplog.text and "test, train are merged" in caplog.text
