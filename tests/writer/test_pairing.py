"""Pairing a folder's files by a pattern for each field."""

import pytest

import shardflow as sf
from tests.support.ranks import cli
from tests.support.trees import files


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("images/*.png", "masks/*.png"),
        ("*.png", "*_mask.png"),
        ("*/noisy.png", "*/clean.png"),
        ("rain-*.png", "norain-*.png"),
        ("img (old)/*_left.png", "gt/*_ids"),
    ],
)
def test_patterns_pair_files(convert, tmp_path, first, second):
    stems = ("a.rf.1", "b")
    files(tmp_path, "notes.txt", *(pattern.replace("*", stem) for stem in stems for pattern in (first, second)))
    samples = convert(tmp_path, decode=False, shuffle=False, files={"png": first, "mask.png": second})
    assert [(s["__key__"], s["png"].decode(), s["mask.png"].decode()) for s in samples] == [
        (stem.replace(".", "_"), first.replace("*", stem), second.replace("*", stem)) for stem in stems
    ]
    assert convert.skipped == ["notes.txt"]


def test_pairs_take_a_split_and_labels(tmp_path):
    names = [f"{folder}/1{end}.png" for folder in ("train/ill", "train/well", "val/well") for end in ("", "_mask")]
    flags = ("--file", "png=*.png", "--file", "mask.png=*_mask.png", "--labels", "folders", "--split", "val")
    cli("write", files(tmp_path / "in", *names), tmp_path / "out", *flags)
    (sample,) = sf.shards(tmp_path / "out")
    assert (sample["mask.png"], sample["cls"]) == (b"val/well/1_mask.png", b"1")


def test_a_file_without_its_partner_is_a_bad_sample(convert, tmp_path):
    files(tmp_path, "images/1.jpg", "images/2.jpg", "labels/1.txt")
    patterns = {"jpg": "images/*.jpg", "txt": "labels/*.txt"}
    with pytest.raises(sf.ShardflowError, match=r"labels/2\.txt: No such file"):
        convert(tmp_path, files=patterns)
    assert len(convert(tmp_path, decode=False, files=patterns, errors="skip")) == len(convert.skipped) == 1


def test_patterns_that_cannot_pair_are_refused(convert, tmp_path):
    files(tmp_path, "images/1.jpg")
    with pytest.raises(sf.ShardflowError, match=r"no file matches 'label/\*\.txt'"):
        convert(tmp_path, files={"jpg": "images/*.jpg", "txt": "label/*.txt"})
    with pytest.raises(ValueError, match=r"each --file has a \*"):
        convert(tmp_path, files={"jpg": "images/*.jpg", "txt": "caption"})


def test_folders_that_are_numbered_alike_get_a_note(convert, tmp_path, caplog):
    files(tmp_path, *(f"image_{camera}/{number:06d}.png" for camera in (2, 3) for number in range(3)))
    assert len(convert(tmp_path, decode=False)) == 6
    assert "numbered alike" in caplog.text


def test_classes_are_where_the_first_pattern_starts(convert, tmp_path):
    files(tmp_path, *(f"{kind}/{name}/1.png" for kind in ("colour", "cut") for name in ("apple", "corn")))
    samples = convert(tmp_path, decode=False, labels="folders", files={"png": "colour/*.png", "mask.png": "cut/*.png"})
    assert {sample["__key__"]: sample["cls"] for sample in samples} == {"apple/1": b"0", "corn/1": b"1"}


def test_a_partner_may_lie_outside_the_split(convert, tmp_path):
    files(tmp_path, "train/1.png", "train_labels/1.png", "val/2.png")
    patterns = {"png": "train/*.png", "mask.png": "train_labels/*.png"}
    assert len(convert(tmp_path, decode=False, split="train", files=patterns, classes=["road", "sky"])) == 1


def test_a_missing_partner_is_found_before_anything_is_overwritten(tmp_path):
    sf.write([{"txt": "old"}], tmp_path / "out")
    source = files(tmp_path / "in", "images/1.jpg", "images/2.jpg", "labels/1.txt")
    with pytest.raises(sf.ShardflowError, match="No such file"):
        sf.write(source, tmp_path / "out", files={"jpg": "images/*.jpg", "txt": "labels/*.txt"}, overwrite=True)
    assert len(sf.shards(tmp_path / "out")) == 1
