"""Labels that agree between splits."""

import gzip

import pytest

import shardflow as sf
from tests.support.ranks import cli
from tests.support.trees import files, tar, tree

ANIMALS = ["train/ant/1.jpg", "train/bee/1.jpg", "train/cow/1.jpg", "val/ant/2.jpg", "val/cow/2.jpg"]
ALL = ["ant", "bee", "cow"]


def labels(samples):
    return {sample["__key__"]: int(sample["cls"]) for sample in samples}


@pytest.fixture
def animals(tmp_path):
    files(tmp_path, *ANIMALS)
    for split in ("train", "val"):
        sf.write(tmp_path / split, tmp_path / f"{split}-shards", labels="folders")
    return tree(tmp_path, {"names.txt": "\ufeffant\r\nbee\r\ncow\r\n\r\n"})


@pytest.mark.parametrize(
    "given", [ALL, "ant, bee,cow", "train-shards", "train-shards/shardflow.json", "train", "names.txt"]
)
def test_classes_come_from_a_list_or_another_data_set(convert, animals, monkeypatch, given):
    monkeypatch.chdir(animals)
    assert labels(convert("val", decode=False, classes=given)) == {"ant/2": 0, "cow/2": 2}
    assert convert.classes == ALL


def test_the_cli_takes_classes_and_a_split(animals):
    source = files(animals / "both", *ANIMALS)
    cli("write", source, animals / "out", "--split", "val", "--classes", animals / "train-shards")
    assert labels(sf.shards(animals / "out")) == {"val/ant/2": 0, "val/cow/2": 2}


@pytest.mark.parametrize(
    ("given", "message"),
    [(["ant", "bee"], "'cow' is not among"), (["ant", "cow", "ant"], "twice"), ("nowhere", "no such data set")],
)
def test_classes_that_do_not_fit_are_refused(convert, animals, given, message):
    with pytest.raises(sf.ShardflowError, match=message):
        convert(animals / "val", classes=given)


def test_shards_and_tables_are_renumbered(convert, animals):
    assert labels(convert(animals / "val-shards", decode=False, classes=ALL)) == {"ant/2": 0, "cow/2": 2}
    path = tree(animals, {"a.csv": "k,name,number\na,cow,2\nb,ant,0\n"}) / "a.csv"
    for column in ("name", "number"):
        assert labels(convert(path, key="k", fields={"cls": column}, classes=ALL)) == {"a": 2, "b": 0}
        with pytest.raises(sf.ShardflowError, match=r"row 1.*is not among"):
            convert(path, fields={"cls": column}, classes=["ant", "bee"])


def test_a_shard_writer_takes_another_data_sets_classes(animals):
    with sf.ShardWriter(animals / "out", classes=animals / "train-shards") as out:
        out.write({"__key__": "a", "cls": 2})
    assert sf.shards(animals / "out").classes == ALL


def test_joining_or_mixing_sets_whose_lists_differ_warns(animals, caplog):
    train = animals / "train-shards"
    sf.write(animals / "val", animals / "agreeing", classes=train)
    sf.shards([train, animals / "agreeing"])
    sf.mix({"a": sf.shards(train), "b": sf.shards(animals / "agreeing")})
    assert "differ" not in caplog.text
    sf.shards([train, animals / "val-shards"])
    assert f"the label 1 is 'bee' in {train}, and 'cow' in" in caplog.text
    sf.mix({"first": sf.shards(train), "second": sf.shards(animals / "val-shards")})
    assert """'bee' in the source "first", and 'cow' in the source "second\"""" in caplog.text


def test_a_dataset_with_its_own_numbers_is_warned_of(convert, caplog):
    class Val(list):
        classes = ("ant", "cow")

    convert(Val([{"cls": 1}]), classes=ALL)
    assert "another number for 'cow'" in caplog.text


def test_folders_named_by_numbers_get_a_note(convert, tmp_path, caplog):
    files(tmp_path, *(f"{number}/a.jpg" for number in range(11)))
    assert labels(convert(tmp_path, decode=False, labels="folders"))["10/a"] == 2
    assert "the folder 10 gets the label 2; --classes 0..10" in caplog.text
    assert labels(convert(tmp_path, decode=False, classes="0..10"))["10/a"] == 10


def test_system_folders_and_annotations_are_no_classes_or_samples(convert, tmp_path):
    strays = ["@eaDir/a.jpg", "__pycache__/a.pyc", "ant/@eaDir/1.jpg/thumb.jpg", "ant/ant_boxes.txt"]
    files(tmp_path, "ant/images/1.jpg", "cow/images/1.jpg", *strays)
    assert labels(convert(tmp_path, decode=False, labels="folders")) == {"ant/images/1": 0, "cow/images/1": 1}
    assert sorted(convert.skipped) == ["@eaDir", "__pycache__", "ant/@eaDir", "ant/ant_boxes.txt"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (ANIMALS, "splits.*--split train"),
        (["flowers/rose/1.jpg", "flowers/tulip/1.jpg"], "do not look like classes"),
        (["images/pie/1.jpg", "meta/classes.txt"], "do not look like classes"),
        (["fold1/1.wav", "fold2/2.wav"], "do not look like classes"),
        (["a/abbey/1.jpg", "b/barn/2.jpg"], "do not look like classes"),
        (["trainA/1.jpg", "testA/2.jpg"], "splits.*--split trainA"),
        (["ill/1.png", "ill/1_mask.png", "well/2.png", "well/2_mask.png"], "parts of one sample"),
    ],
)
def test_folders_that_are_not_classes_are_refused(convert, tmp_path, names, message):
    with pytest.raises(sf.ShardflowError, match=message):
        convert(files(tmp_path, *names), labels="folders")


@pytest.mark.parametrize("wrapper", ["", "set/set/"])
def test_the_splits_of_one_tree_agree(convert, tmp_path, wrapper):
    files(tmp_path, *(wrapper + name for name in (*ANIMALS, "test/unknown/3.jpg")))
    found = labels(convert(tmp_path, decode=False, labels="folders", split="val"))
    assert found == {f"{wrapper}val/ant/2": 0, f"{wrapper}val/cow/2": 2}
    assert sorted(labels(convert(tmp_path, decode=False, labels="folders", split="all")).values()) == [0, 0, 1, 2, 2, 3]


def test_the_class_names_of_a_tables_splits_agree(convert, tmp_path):
    tree(tmp_path, {"train.csv": "y\nant\nbee\n", "val.csv": "y\nbee\n", "test.csv": "y\nhidden\n"})
    assert [sample["cls"] for sample in convert(tmp_path, split="val", fields={"cls": "y"})] == [1]


def test_a_tar_for_each_split_gets_a_note(convert, tmp_path, caplog):
    tree(tmp_path, {"train.tar": tar("ant/1.jpg", "bee/2.jpg", "cow/3.jpg"), "val.tar": tar("bee/4.jpg", "cow/5.jpg")})
    convert(tmp_path, decode=False, labels="folders", split="val")
    assert "found in this split alone" in caplog.text


def test_subsets_are_not_taken_for_classes(convert, tmp_path):
    files(
        tmp_path, *(f"{subset}/train/{name}/{subset}.jpg" for subset in ("real", "sketch") for name in ("cat", "dog"))
    )
    with pytest.raises(sf.ShardflowError, match="real/train, sketch/train"):
        convert(tmp_path, labels="folders", split="train")
    assert len(convert(tmp_path, decode=False, labels="folders", split="*/train")) == 4
    assert convert.classes == ["cat", "dog"]


def test_earlier_output_is_neither_a_split_nor_a_class(convert, tmp_path):
    files(tmp_path, *(f"photos/{name}" for name in ANIMALS))
    sf.write(tmp_path, tmp_path / "shards/train", labels="folders", split="train")
    assert len(convert(tmp_path, decode=False, labels="folders", split="train")) == 3
    assert convert.classes == ALL


def test_all_splits_include_one_with_another_name(convert, tmp_path):
    files(tmp_path, *ANIMALS, "extra/ant/3.jpg")
    assert len(convert(tmp_path, decode=False, labels="folders", split="all")) == 6


def test_a_split_inside_each_class(convert, tmp_path):
    files(tmp_path, "ant/train/1.jpg", "ant/test/2.jpg", "cow/train/3.jpg", "cow/test/4.jpg")
    assert labels(convert(tmp_path, decode=False, labels="folders", split="test")) == {"ant/test/2": 0, "cow/test/4": 1}


def test_a_split_that_is_named_alone_is_compared_with_train(convert, tmp_path, caplog):
    convert(files(tmp_path, *ANIMALS) / "val", decode=False, labels="folders")
    assert "its classes are not those of" in caplog.text


def test_labels_that_count_from_1_are_not_skipped(convert, tmp_path):
    path = tree(tmp_path, {"a.csv": "y\n1\n2\n"}) / "a.csv"
    with pytest.raises(sf.ShardflowError, match="count from 1"):
        convert(path, fields={"cls": "y"}, classes="ant,bee", errors="skip")
    assert len(convert(path, fields={"cls": "y"}, classes="none,ant,bee")) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("bullet_train/1.jpg", "freight_train/2.jpg"),
        ("a/1.wav", "a/2.wav", "b/3.pdf"),
        ("masks/1.jpg", "no_masks/2.jpg"),
        ("car/1.jpg", "test_tube/2.jpg", "train/3.jpg"),
    ],
)
def test_odd_classes_are_written_whole(convert, tmp_path, names):
    assert len(convert(files(tmp_path, *names), decode=False, labels="folders")) == len(names)


def test_the_name_of_a_class_tar_may_have_dots(convert, tmp_path):
    convert(
        tree(tmp_path, {"st.bernard.tar": tar("1.jpg"), "st.john.tar": tar("2.jpg")}), decode=False, labels="folders"
    )
    assert convert.classes == ["st.bernard", "st.john"]


def test_train_and_mask_may_be_classes(convert, tmp_path):
    files(tmp_path, "train/1.jpg", "mask/mask_1.jpg", "car/1.jpg")
    assert len(convert(tmp_path, decode=False, labels="folders")) == 3


TARS_OF_CLASSES = {
    "plain": {"a.tar": tar("cow/cow.1.JPEG", "ant/ant.1.jpg", "cow/._x.jpg")},
    "wrapped": {"a.tgz": gzip.compress(tar("./set/cow/cow.1.jpg", "./set/LICENSE.txt", "./set/ant/ant.1.jpg"))},
    "one for each class": {"ant.tar": tar("ant.1.jpg", "notes"), "cow.tar": tar("cow.1.jpg")},
    "in class folders": {"ant/0.tar": tar("ant.1.jpg", "notes"), "cow/0.tar": tar("cow.1.jpg")},
}


@pytest.mark.parametrize("name", TARS_OF_CLASSES)
def test_class_folders_inside_tars_give_labels(convert, tmp_path, name):
    samples = convert(tree(tmp_path, TARS_OF_CLASSES[name]), decode=False, labels="folders")
    assert labels(samples) == {"ant/ant_1": 0, "cow/cow_1": 1}
    assert all("jpg" in sample for sample in samples)
    assert convert.classes == ["ant", "cow"] and len(convert.skipped) == 1


def test_splits_inside_a_tar(convert, tmp_path):
    path = tree(tmp_path, {"a.tar": tar(*(f"set/{name}" for name in ANIMALS))}) / "a.tar"
    with pytest.raises(sf.ShardflowError, match="--split train"):
        convert(path, labels="folders")
    samples = convert(path, decode=False, labels="folders", split="val", classes=ALL)
    assert labels(samples) == {"val/ant/2": 0, "val/cow/2": 2}
    assert len(convert.skipped) == 3
