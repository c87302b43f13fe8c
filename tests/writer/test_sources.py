"""Each kind of source, read back through shardflow and webdataset."""

import datetime
import gzip
import io
import sys

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardflow as sf
from tests.support.data import damage, ids, jpeg, numbered, picture, saved, tar_bytes, write_tar
from tests.support.trees import files, layout


def test_a_folder_is_grouped_by_stem(convert, tmp_path):
    files(
        tmp_path,
        "a.JPEG",
        "a.txt",
        "a.seg.png",
        "x/take 2.0.mp3",
        "x/take 2.1.mp3",
        "b.jpg",
        "b.jpeg",
        "README",
        ".DS_Store",
    )
    assert layout(convert(tmp_path, decode=False)) == {
        "a": ["jpg", "seg.png", "txt"],
        "b": ["jpg"],
        "b~2": ["jpg"],
        "x/take 2_0": ["mp3"],
        "x/take 2_1": ["mp3"],
    }
    assert sorted(convert.skipped) == [".DS_Store", "README"]


def test_class_folders_are_labelled_and_shuffled(convert, tmp_path):
    files(tmp_path, *(f"{kind}/{i}.jpeg" for kind in ("dog", "cat/young") for i in range(20)), "dog/0.png", "dog/0.txt")
    files(tmp_path, "dog/notes.md", "labels.csv", "__MACOSX/dog/._0.jpeg")
    samples = convert(tmp_path, decode=False, labels="folders")
    labels = [int(sample["cls"]) for sample in samples]
    assert convert.classes == ["cat", "dog"] and len(samples) == 41 and labels != sorted(labels)
    assert all(sample["__key__"].startswith(convert.classes[label]) for sample, label in zip(samples, labels))
    assert sorted(convert.skipped) == ["__MACOSX", "dog/notes.md", "labels.csv"]


def test_shards_may_be_written_inside_their_source(tmp_path):
    files(tmp_path, "cat/a.jpg")
    results = [sf.write(tmp_path, tmp_path / "shards", labels="folders") for _ in range(2)]
    assert [(result.samples, result.already_done) for result in results] == [(1, False), (1, True)]


def test_images_are_shrunk_and_bad_ones_listed(convert, tmp_path):
    inputs = {
        "big.jpg": jpeg(0, (400, 200)),
        "small.jpg": jpeg(),
        "mask.png": saved(picture(0, (200, 400), "P"), "PNG"),
        "bad.jpg": b"no",
    }
    for name, data in inputs.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(sf.ShardflowError, match=r'"bad", field "jpg".*--errors skip'):
        convert(tmp_path, max_side=100)
    big, mask, small = convert(tmp_path, decode=False, max_side=100, errors="skip", shuffle=False)
    opened = [Image.open(io.BytesIO(data)) for data in (big["jpg"], mask["png"])]
    assert [(image.size, image.mode) for image in opened] == [((100, 50), "RGB"), ((50, 100), "P")]
    assert small["jpg"] == inputs["small.jpg"] and convert.skipped == ["bad"]


CSV = 'id,caption,x,y,label\na.1,"one, ""two""\nthree",1,2.5,dog\n007,é,3,4,cat\n'
AS_SAVED = {
    "clean": CSV.encode(),
    "excel": b"\xef\xbb\xbf"
    + CSV.replace("dog\n", "dog\r\n").replace("label\n", "label\r\n").encode()
    + b",,,,\r\n\r\n",
    "semicolons": CSV.replace(",", ";").replace("one;", "one,").encode(),
    "spaced": CSV.replace(",", ", ").replace("one,  ", "one, ").encode(),
    "sep line": b"sep=|\n" + CSV.replace(",", "|").replace("one|", "one,").encode(),
    "empty columns": CSV.replace("label\n", "label,,\n").replace("dog\n", "dog,,\n").replace("cat\n", "cat,,").encode(),
}


@pytest.mark.parametrize("variant", AS_SAVED)
def test_csv_as_people_save_it(convert, tmp_path, variant):
    (path := tmp_path / "a.csv").write_bytes(AS_SAVED[variant])
    assert convert(path)[1] == {
        "__key__": "000000001",
        "json": {"id": "007", "caption": "é", "x": "3", "y": "4", "label": "cat"},
    }
    assert convert(path, key="id", fields={"txt": "caption", "npy": "x..y", "cls": "label"}) == [
        {"__key__": "a_1", "txt": 'one, "two"\nthree', "npy": [1, 2.5], "cls": 1},
        {"__key__": "007", "txt": "é", "npy": [3, 4], "cls": 0},
    ]
    assert convert.classes == ["cat", "dog"]


def test_tsv_without_a_header_compressed_and_in_another_encoding(convert, tmp_path):
    files(tmp_path, "img/a.jpg")
    (path := tmp_path / "a.tsv.gz").write_bytes(gzip.compress("img/a.jpg\tgrün, rot\t2.0\t7\n".encode("cp1252")))
    options = {"files": {"jpg": 0}, "fields": {"txt": 1, "cls": 2, "npy": [3]}, "dtype": "uint8"}
    (sample,) = convert(path, decode=False, header=False, encoding="cp1252", **options)
    assert (sample["jpg"], sample["txt"].decode(), sample["cls"]) == (b"img/a.jpg", "grün, rot", b"2")
    assert repr(np.load(io.BytesIO(sample["npy"]))) == "array([7], dtype=uint8)"


TABLE_ERRORS = [
    (b"a,b\n1,2\n3,x\n", {"fields": {"npy": "a,b"}}, r'row 2 \(line 3\), column "b": \'x\' is not a float32'),
    (b"a,b\n1,2\n3,x\n", {"fields": {"cls": "b"}}, r'row 2.*column "b".*--labels names'),
    (b"a,b\n1,dog\n2,Dog\n", {"fields": {"cls": "b"}}, "both 'Dog' and 'dog'"),
    (b"a,b\n1,\n", {"fields": {"cls": "b"}}, r'row 1.*column "b": it is empty'),
    (b"a;b\n1,5;2\n", {"fields": {"npy": "a"}}, "'1,5' is not"),
    (b"a\n300\n", {"fields": {"npy": "a"}, "dtype": "uint8"}, "not a uint8"),
    (b"a,b\nnope.jpg,2\n", {"files": {"jpg": "a"}}, r'row 1.*column "a".*nope.jpg: No such file'),
    (b"a,b\n1,2\n", {"key": "c"}, "no column 'c'; the columns are 'a', 'b'"),
    (b"a,b\n1,2\n3\n", {}, "row 2.*1 cells"),
    (b'a,b\n1,"2\n3,4\n', {}, "line 2: a quote"),
    (b"a,a\n1,2\n", {}, "name of its own"),
    (b"Report\na,b\n1,2\n", {}, "title above the header"),
    ("a,b\né,2\n".encode("cp1252"), {}, "--encoding"),
    ("a,b\n1,2\n".encode("utf-16"), {}, "--encoding"),
    (b"a,b\n", {}, "no rows"),
]


@pytest.mark.parametrize(("data", "options", "message"), TABLE_ERRORS)
def test_table_errors_name_the_place(tmp_path, data, options, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(sf.ShardflowError, match=message):
        sf.write(tmp_path / "a.csv", tmp_path / "out", **options)
    assert not list((tmp_path / "out").glob("*"))


def test_json_lines(convert, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '\ufeff{"t": "a\u2028b", "v": [1, 2]}\r\n\n{broken\n{"t": "c", "v": [3], "more": null}'
    )
    with pytest.raises(sf.ShardflowError, match="line 3 is not JSON"):
        convert(path)
    assert [s["json"] for s in convert(path, errors="skip")] == [
        {"t": "a\u2028b", "v": [1, 2]},
        {"t": "c", "v": [3], "more": None},
    ]
    assert [(s["txt"], s["npy"]) for s in convert(path, errors="skip", fields={"txt": "t", "npy": "v"})] == [
        ("a\u2028b", [1, 2]),
        ("c", [3]),
    ]


def test_parquet(convert, tmp_path):
    for i in range(2):
        table = pa.table({"image": [{"bytes": b"raw", "path": None}], "label": [i], "day": [datetime.date(2020, 1, 2)]})
        pq.write_table(table, tmp_path / f"part-{i}.parquet")
    with pytest.raises(sf.ShardflowError, match=r'row 1, column "image".*--field'):
        convert(tmp_path, fields={"json": "*"})
    samples = convert(tmp_path / "*.parquet", fields={"bin": "image", "cls": "label", "json": "label,day"})
    assert samples[1] == {"__key__": "000000001", "bin": b"raw", "cls": 1, "json": {"label": 1, "day": "2020-01-02"}}


def test_lmdb(convert, tmp_path):
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as writing:
        for key, value in {b"a.jpg": b"1", b"\x00\x01": b"2", b"__len__": b"2", b"__keys__": b""}.items():
            writing.put(key, value)
    assert convert(tmp_path) == [{"__key__": "0001", "bin": b"2"}, {"__key__": "a_jpg", "bin": b"1"}]
    assert sorted(convert.skipped) == ["__keys__", "__len__"]
    assert [s["cls"] for s in convert(tmp_path, value_field="cls")] == [2, 1]
    assert convert(tmp_path, lambda s: {"txt": s["bin"] * 2})[1] == {"__key__": "a_jpg", "txt": "11"}


def test_hdf5(convert, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"], file["meta/y"], file["name"], file["version"] = np.eye(2), [5, 6], ["a", "é"], 1
    assert convert(path)[1] == {"__key__": "000000001", "x.npy": [0, 1], "meta_y.npy": 6, "name.txt": "é"}
    with h5py.File(path, "a") as file:
        file["mean"] = np.ones(3)
    with pytest.raises(sf.ShardflowError, match=r"--dataset.*mean \(3,\)"):
        convert(path)
    assert layout(convert(path, datasets=["x"])) == {"000000000": ["x.npy"], "000000001": ["x.npy"]}


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(sf.ShardflowError, match=r"h5py.*\[hdf5\]"):
        sf.write(files(tmp_path, "a.h5") / "a.h5", tmp_path / "out")


def test_tars_are_unpacked_and_regrouped(convert, tmp_path):
    (tmp_path / "0.tgz").write_bytes(
        gzip.compress(tar_bytes([(n, n.encode()) for n in ("a.bin", "b.bin", "a.txt", "b.txt")]))
    )
    write_tar(tmp_path / "1.tar", [("b.txt", b"again"), ("LICENSE", b"")])
    assert convert(tmp_path) == [
        {"__key__": "a", "bin": b"a.bin", "txt": "a.txt"},
        {"__key__": "b", "bin": b"b.bin", "txt": "b.txt"},
        {"__key__": "b~2", "txt": "again"},
    ]
    assert len(convert.skipped) == 1
    with pytest.raises(sf.ShardflowError, match="another folder"):
        sf.write(tmp_path, tmp_path, overwrite=True)


def test_indexed_shards_are_reshuffled_and_checked(convert, tmp_path):
    numbered(tmp_path, 30, txt=lambda i: f"text {i}.")
    numbers = [sample["cls"] for sample in convert(tmp_path, shuffle=True, max_samples=7)]
    assert numbers != sorted(numbers) == list(range(30)) and convert.result.shards == 5
    damage(tmp_path, b"text 4.")
    with pytest.raises(sf.ShardflowError, match=r"000004.*checksum"):
        convert(tmp_path)


class Squares:
    classes = ("even", "odd")

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return np.full(1, i * i), i % 2


def test_datasets_iterables_and_pipelines(convert, tmp_path):
    samples = convert(Squares(), lambda pair: {"npy": pair[0], "cls": pair[1]}, workers=1)
    assert samples[3] == {"__key__": "000000003", "npy": [9], "cls": 1} and convert.classes == ["even", "odd"]
    with pytest.raises(TypeError, match="pass an fn"):
        convert(Squares())
    several = convert(iter(range(3)), lambda n: [{"cls": n}] * n or None)
    assert [s["__key__"] for s in several] == ["000000001", "000000002_0", "000000002_1"] and convert.skipped == [
        "item 0"
    ]
    pipe = sf.shards(numbered(tmp_path, 5)).decode().filter(lambda s: s["cls"] > 2)
    assert convert(pipe) == [{"__key__": "000003", "cls": 3}, {"__key__": "000004", "cls": 4}]
    with pytest.raises(ValueError, match="endless"):
        convert(ids(tmp_path).repeat())


def test_an_option_of_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'key' does not apply to a folder"):
        sf.write(files(tmp_path, "a.txt"), tmp_path / "out", key="id")
