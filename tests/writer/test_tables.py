"""Tables as corpora ship them."""

import csv
import io
import json

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.archive.zstandard import zstd
from tests.support.data import jpeg, picture, saved
from tests.support.trees import layout, lines, parquet, tree


def cells(samples, column):
    return [sample["json"][column] for sample in samples]


def test_partitions_become_columns(convert, tmp_path):
    folders = ["lang=de/year=2023", "lang=fr%2Fca/year=2024", "lang=__HIVE_DEFAULT_PARTITION__/year=0"]
    tree(tmp_path, {f"{folder}/0.parquet": parquet(text=["a"]) for folder in folders})
    for source in (tmp_path, tmp_path / "**/*.parquet"):
        samples = convert(source)
        assert (cells(samples, "lang"), cells(samples, "year")) == ([None, "de", "fr/ca"], [0, 2023, 2024])
    assert convert(tmp_path / folders[0])[0]["json"] == {"text": "a"}
    assert [sample["cls"] for sample in convert(tmp_path, fields={"cls": "year"})] == [0, 2023, 2024]


AS_TYPED = [
    ['"Stop here, she said', "quietly", 'and that was all"'],
    ['"Really?" he asked.', "No."],
    ['"Never closed', "No."],
    ['"Hello."', "No."],
    ['"Well, no."', 'He said "no".'],
]


@pytest.mark.parametrize("sentences", AS_TYPED)
@pytest.mark.parametrize("header", [False, True])
def test_a_tsv_without_quoting_is_read_as_typed(convert, tmp_path, sentences, header):
    text = "id\t1\n" * header + "".join(f"{number}\t{sentence}\n" for number, sentence in enumerate(sentences))
    assert cells(convert(tree(tmp_path, {"a.tsv": text}) / "a.tsv", header=header), "1") == sentences


def test_quotes_that_could_also_enclose_cells_get_a_note(convert, tmp_path, caplog):
    convert(tree(tmp_path, {"a.tsv": 'id\ttext\n1\t"a\n2\tb"\n'}) / "a.tsv")
    assert "line 2 and elsewhere are taken for part of the text" in caplog.text


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@given(st.lists(st.text('ab ,"\n', min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_a_tsv_that_was_quoted_gives_its_cells(scratch, quoting, sentences):
    folder = scratch()
    with open(folder / "a.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([("id", "text"), *enumerate(sentences)])
    sf.write(folder / "a.tsv", folder / "out", fields={"txt": "text"})
    assert [sample["txt"].decode() for sample in sf.shards(folder / "out")] == sentences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('id\ttext\n1\t"def f():\n\treturn"\n', ["def f():\n\treturn"]),
        ('id\ttext\n1\t"Good"\n2\t\n3\t"Bad"\n', ["Good", "", "Bad"]),
    ],
)
def test_quotes_that_a_program_left_enclose_cells(convert, tmp_path, text, expected):
    assert cells(convert(tree(tmp_path, {"a.tsv": text}) / "a.tsv"), "text") == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", 'de\ten\nder Hund\t"the dog\ndie Katze\tthe cat"\n', "a cell of several lines.*--no-quoting"),
        ("a.tsv", 'id\ttext\n1\t"a \\"b\\" c"\n', "line 2 .*escapechar"),
        ("a.tsv", '"Hi."\t"Hallo."\nOh no\t"Nein\nOh yes\tJa"\n', "a cell of several lines"),
        ("a.tsv", 'id\ttext\n1\t"a\nshort\n3\tb"\n', "a cell of several lines"),
        ("a.csv", 'id,text\n1,"a \\"b\\" c"\n', "line 2 .*escapechar"),
    ],
)
def test_other_quoting_is_refused_with_its_cause(convert, tmp_path, name, text, message):
    with pytest.raises(sf.ShardflowError, match=message):
        convert(tree(tmp_path, {name: text}) / name)


def test_unclear_quotes_are_settled_by_the_option(convert, tmp_path):
    path = tree(tmp_path, {"a.tsv": 'id\ttext\n1\t"Well, no."\n'}) / "a.tsv"
    with pytest.raises(sf.ShardflowError, match=r"line 2.*--no-quoting.*--quoting"):
        convert(path)
    assert cells(convert(path, quoting=True), "text") == ["Well, no."]
    assert cells(convert(path, quoting=False), "text") == ['"Well, no."']
    path.write_text('id\ttext\n1\t"a ""b"""\n2\t"c" d\n')
    with pytest.raises(sf.ShardflowError, match="line 2 is quoted as in CSV, but line 3 is not"):
        convert(path)


@pytest.mark.parametrize(
    "text",
    [
        "5.1,setosa\n4.9,virginica\n",
        "a dog,http://x/1\na cat,http://x/2\n",
        "ham,hi\nspam,win\nham,yo\nham,ok\n",
        "1,2\n3,4\n",
        "Es regnet.,It rains.\nEs schneit.,It snows.\n",
    ],
)
def test_a_first_line_of_data_is_not_taken_for_a_header(convert, tmp_path, text):
    path = tree(tmp_path, {"a.csv": text}) / "a.csv"
    with pytest.raises(sf.ShardflowError, match=r"looks like data.*--no-header.*--header"):
        convert(path)
    assert len(convert(path, header=False)) == len(convert(path, header=True)) + 1 == text.count("\n")


@pytest.mark.parametrize("text", ["land,2019\nde,5\n", "0,1\n5,6\n", ",x1,x2\n0,3,4\n", "label,1,2\n7,0,0\n"])
def test_numbers_may_name_columns(convert, tmp_path, text):
    assert len(convert(tree(tmp_path, {"a.csv": text}) / "a.csv")) == 1


@pytest.mark.parametrize(
    ("name", "data"), [("a.jsonl", b'{"t":"a"}\n{"t":"\xe9"}\n{"t":"c"}\n'), ("a.csv", b"t\n\xe9\na\nc\n")]
)
def test_a_byte_that_is_not_text_spoils_one_row(convert, tmp_path, name, data):
    path = tree(tmp_path, {name: data}) / name
    with pytest.raises(sf.ShardflowError, match=r"line 2\)? is not utf-8"):
        convert(path)
    assert cells(convert(path, errors="skip"), "t") == ["a", "c"]
    assert len(convert.skipped) == 1


def test_zstd_with_a_long_window_into_zstd_fields(convert, tmp_path):
    buffer = io.BytesIO()
    with zstd.open(buffer, "w", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(lines({"t": "a"}))
    path = tree(tmp_path, {"a.jsonl.zst": buffer.getvalue()}) / "a.jsonl.zst"
    (sample,) = convert(path, fields={"json.zst": "*", "txt.zst": "t"})
    assert (sample["json.zst"], sample["txt.zst"]) == ({"t": "a"}, "a")


def file(data=None, path=None):
    return {"bytes": data, "path": path}


def test_the_hubs_images_and_classes_need_no_flags(convert, tmp_path):
    table = parquet(["cow", "ant"], image=[file(jpeg(1)), file(jpeg(2))], label=[1, 0], id=["a", "b"])
    samples = convert(tree(tmp_path, {"train.parquet": table}), decode=False)
    assert [(s["jpg"], s["cls"], json.loads(s["json"])) for s in samples] == [
        (jpeg(1), b"1", {"label": 1, "id": "a"}),
        (jpeg(2), b"0", {"label": 0, "id": "b"}),
    ]
    assert convert.classes == ["cow", "ant"]
    samples = convert(tmp_path, fields={"cls": "label"}, classes=["ant", "bee", "cow"])
    assert [sample["cls"] for sample in samples] == [0, 2]


def test_files_with_other_class_names_are_not_merged(convert, tmp_path):
    tree(tmp_path, {"0.parquet": parquet(["a", "b"], label=[0]), "1.parquet": parquet(["b"], label=[0])})
    with pytest.raises(sf.ShardflowError, match=r"1\.parquet: its class names are not those"):
        convert(tmp_path, fields={"cls": "label"})


def test_lists_of_images_and_several_columns_of_them(convert, tmp_path):
    mask = file(saved(picture(0, mode="L"), "PNG"))
    pages = [[file(jpeg(1)), file(jpeg(2))], []]
    tree(tmp_path, {"0.parquet": parquet(pages=pages, mask=[mask, None], text=["a", "b"])})
    assert list(layout(convert(tmp_path)).values()) == [["json", "mask.png", "pages.0.jpg", "pages.1.jpg"], ["json"]]
    first, second = convert(tmp_path, decode=False, fields={"jpg": "pages", "txt": "text"})
    assert (first["0.jpg"], first["1.jpg"], sorted(second)) == (jpeg(1), jpeg(2), ["__key__", "txt"])


def test_what_stands_beside_a_files_bytes_is_kept(convert, tmp_path):
    tree(tmp_path, {"0.parquet": parquet(image=[{"bytes": jpeg(1), "caption": "a"}])})
    assert convert(tmp_path)[0]["json"] == {"image": {"caption": "a"}}


def test_an_image_that_has_only_a_path_is_read(convert, tmp_path):
    images = [file(path="images/a.jpg"), file(path=str(tmp_path / "images/b.jpg")), file(jpeg(3), "c.jpg")]
    tree(tmp_path, {"data/0.parquet": parquet(image=images), "images/a.jpg": jpeg(1), "images/b.jpg": jpeg(2)})
    for source, options in [(tmp_path / "data/0.parquet", {}), (tmp_path, {"fields": {"jpg": "image"}})]:
        assert [s["jpg"] for s in convert(source, decode=False, **options)] == [jpeg(1), jpeg(2), jpeg(3)]
        assert not convert.skipped
    (tmp_path / "images/a.jpg").unlink()
    with pytest.raises(sf.ShardflowError, match=r'row 1, column "image".*a\.jpg: No such file'):
        convert(tmp_path / "data")


def test_nanoseconds_need_no_pandas(convert, tmp_path):
    at = pa.array([1_000_000_123], pa.timestamp("ns", "UTC"))
    tree(tmp_path, {"0.parquet": parquet(text=["a"], at=at, took=pa.array([5], pa.duration("ns")))})
    assert convert(tmp_path, fields={"txt": "text"})[0]["txt"] == "a"
    assert cells(convert(tmp_path, fields={"json": "text,at"}), "at") == ["1970-01-01T00:00:01.000000123+00:00"]


def test_an_lmdbs_named_database_gives_its_records(convert, tmp_path):
    def add(name):
        with lmdb.open(str(tmp_path), max_dbs=2) as store, store.begin(db=store.open_db(name), write=True) as writing:
            writing.put(b"a", name.ljust(48))
            writing.put(b"b", name)

    add(b"images")
    assert convert(tmp_path)[1] == {"__key__": "b", "bin": b"images"}
    add(b"labels")
    with pytest.raises(sf.ShardflowError, match="--dataset; it has images, labels"):
        convert(tmp_path)
    assert convert(tmp_path, datasets=["labels"])[1] == {"__key__": "b", "bin": b"labels"}
    assert convert.skipped == ["images"]


def test_an_lmdb_with_a_record_for_each_field_is_refused(convert, tmp_path):
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as writing:
        for key in (b"image-1", b"label-1", b"num-samples"):
            writing.put(key, bytes(48))
    with pytest.raises(sf.ShardflowError, match=r"num-samples.*--format lmdb"):
        convert(tmp_path)
    assert len(convert(tmp_path, format="lmdb")) == 3


def test_hdf5_links_are_followed(convert, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = np.eye(2)
        other["group/z"] = [7, 8]
    with h5py.File(path := tmp_path / "a.h5", "w") as main:
        main["y"] = [5, 6]
        main["alias"] = h5py.SoftLink("/y")
        main["x"] = h5py.ExternalLink("other.h5", "/x")
        main["more"] = h5py.ExternalLink("other.h5", "/group")
    assert convert(path)[1] == {"__key__": "000000001", "x.npy": [0, 1], "y.npy": 6, "more_z.npy": 8}
    (tmp_path / "other.h5").unlink()
    with pytest.raises(sf.ShardflowError, match=r"other\.h5, which is missing"):
        convert(path)


@pytest.mark.parametrize("names", [("train/x", "test/x"), ("x_train", "x_test"), ("0/image", "1/image")])
def test_hdf5_splits_and_samples_are_not_taken_for_fields(convert, tmp_path, names):
    with h5py.File(path := tmp_path / "a.h5", "w") as main:
        for name in names:
            main[name] = np.eye(2)
    with pytest.raises(sf.ShardflowError, match=r"splits or samples.*--dataset"):
        convert(path)
    assert len(convert(path, datasets=[names[0]])) == 2
    assert convert.skipped == [names[1]]


@pytest.mark.parametrize(
    ("text", "note"),
    [("x,y\ncm,kg\n1,2\n3,4\n", "header or units"), ("x,y\n1,2\n3,4\nTotal,6\n", "if it is a sum")],
)
def test_rows_that_spreadsheets_add_get_a_note(convert, tmp_path, caplog, text, note):
    assert len(convert(tree(tmp_path, {"a.csv": text}) / "a.csv")) == 3
    assert note in caplog.text
