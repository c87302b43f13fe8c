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
