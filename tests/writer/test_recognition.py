"""What a path is taken for, and the refusals where it would be a guess."""

import gzip
import json
import os

import pytest

import shardflow as sf
from shardflow.archive.zstandard import zstd
from tests.support.data import jpeg
from tests.support.ranks import cli
from tests.support.trees import files, layout, lines, named, parquet, tar, texts, tree

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"
HUB = {
    "README.md": "# Reviews",
    ".gitattributes": "",
    "data/train-00000-of-00002.parquet": parquet(text=["a", "b"]),
    "data/train-00001-of-00002.parquet": parquet(text=["c"]),
}
WITH_TEST = HUB | {"data/test-00000-of-00001.parquet": parquet(text=["t"])}


def test_the_hubs_layout_gives_its_rows(convert, tmp_path):
    assert texts(convert(tree(tmp_path, HUB))) == "abc"
    assert sorted(convert.skipped) == [".gitattributes", "README.md"]


def test_files_that_are_left_out_change_no_shard(tmp_path):
    sf.write(tree(tmp_path / "hub", HUB), tmp_path / "a", shuffle=True)
    sf.write(tmp_path / "hub/data/*.parquet", tmp_path / "b", shuffle=True)
    for name in ("shard-000000.tar", "shardflow.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_parts_list_what_is_left_out_once(tmp_path):
    source = tree(tmp_path / "hub", HUB)
    results = [sf.write(source, tmp_path / "out", part=(number, 2)) for number in range(2)]
    assert sum(result.samples for result in results) == 3
    assert sum(result.skipped for result in results) == 2


def test_splits_are_named_and_not_merged(convert, tmp_path, caplog):
    tree(tmp_path, WITH_TEST)
    with pytest.raises(sf.ShardflowError, match=r"several splits \(test, train\).*--split train"):
        convert(tmp_path)
    with pytest.raises(sf.ShardflowError, match="no split 'val'; it has test, train"):
        convert(tmp_path, split="val")
    assert texts(convert(tmp_path, split="train")) == "abc"
    assert "data/test-00000-of-00001.parquet" in convert.skipped
    assert texts(convert(tmp_path, split="all")) == "tabc"
    assert texts(convert(tmp_path / "data/*.parquet", split="test")) == "t"
    assert "merged" not in caplog.text
    assert texts(convert(tmp_path / "data/*.parquet")) == "tabc"
    assert "the splits test, train are merged" in caplog.text


def test_a_partial_download_is_noted(convert, tmp_path, caplog):
    convert(tree(tmp_path, {"train-00001-of-00003.parquet": parquet(text=["a"])}))
    assert "only 1 of the 3 files of train" in caplog.text


def test_a_prefix_on_s3_is_read_as_a_folder_is(convert, minio):
    from shardflow.storage.store import Storage

    url = minio.bucket() + "/hub"
    for name, content in WITH_TEST.items():
        Storage(minio.options).write(f"{url}/{name}", content.encode() if isinstance(content, str) else content)
    with pytest.raises(sf.ShardflowError, match="several splits"):
        convert(url, storage_options=minio.options)
    assert texts(convert(url, split="train", storage_options=minio.options)) == "abc"
    assert "README.md" in convert.skipped


ROWS = lines({"text": "a"}, {"text": "b"})
FOLDERS_OF_ROWS = {
    "nested": {"2023/000.parquet": parquet(text=["a"]), "2024/000.parquet": parquet(text=["b"]), "LICENSE": ""},
    "spark": {"part-0.parquet": parquet(text=["a", "b"]), "_SUCCESS": "", "_temporary/0.parquet": parquet(text=["x"])},
    "zstd": {"a.jsonl.zst": zstd.compress(ROWS), "load.py": ""},
    "named json": {"c4.00000.json.gz": gzip.compress(ROWS), "dataset_infos.json": "{}"},
    "one short": {"0.json": ROWS, "1.json": b""},
    "array": {"alpaca.json": json.dumps([{"text": "a"}, {"text": "b"}], indent=2)},
    "csv pieces": {"part-0.csv": "text\na\n", "part-1.csv": "text\nb\n"},
    "a script of one name": {"squad.jsonl": ROWS, "squad.py": "", "squad.jsonl.idx": ""},
    "an index each": {f"{n}.jsonl{end}": ROWS * (n == 0) for n in range(30) for end in ("", ".idx")},
    "named like paperwork": {"citation-0.parquet": parquet(text=["a"]), "license.parquet": parquet(text=["b"])},
    "earlier shards": {"a.jsonl": ROWS, "out/shardflow.json": "{}", "out/shard-000000.tar": tar("x.txt")},
    "a teaser": {"0.jsonl": ROWS[:14], "1.jsonl": ROWS[14:], "assets/teaser.png": ""},
}


@pytest.mark.parametrize("name", FOLDERS_OF_ROWS)
def test_folders_of_tables_give_their_rows(convert, tmp_path, name):
    assert texts(convert(tree(tmp_path, FOLDERS_OF_ROWS[name]))) == "ab"


def test_tars_in_subfolders_give_their_samples(convert, tmp_path):
    tree(
        tmp_path, {"0/0.tar": tar("a.txt", "b.txt"), "1/1.tar.zst": zstd.compress(tar("c.txt")), "0/0_stats.json": "{}"}
    )
    assert [sample["__key__"] for sample in convert(tmp_path)] == ["a", "b", "c"]
    assert convert.skipped == ["0/0_stats.json"]
    with pytest.raises(sf.ShardflowError, match=r"/\*\*"):
        sf.shards(tmp_path)
    assert len(list(sf.shards(tmp_path / "**"))) == 3


def test_what_is_shipped_beside_tars_is_listed(convert, tmp_path):
    beside = named("0.parquet", "0.npz", "0_stats.json", "manifests/manifest_0.json", "metadata.yaml", "classes.txt")
    assert len(convert(tree(tmp_path, beside | {"0.tar": tar("a.txt")}))) == 1
    assert sorted(convert.skipped) == sorted(beside)


def test_a_stray_tar_is_settled_by_the_format(convert, tmp_path):
    tree(tmp_path, named("1.jpg", "2.jpg", "3.jpg", "README.md") | {"notes.tar": tar("a.txt")})
    with pytest.raises(sf.ShardflowError, match=r"3 \.jpg, notes\.tar.*--format tar.*--format folder"):
        convert(tmp_path)
    assert sorted(layout(convert(tmp_path, decode=False, format="folder"))) == ["1", "2", "3"]
    assert sorted(convert.skipped) == ["README.md", "notes.tar"]
    assert list(layout(convert(tmp_path, format="tar"))) == ["a"]
    assert len(convert.skipped) == 4


GUESSES = {
    "labels beside images": (named("a.jpg", "b.jpg") | {"labels.csv": "id,y\na,1\n"}, "--format folder.*--file"),
    "captions": (named("images/a.jpg", "images/b.jpg", "captions.txt"), r"captions\.txt may describe"),
    "annotations": (named("a.jpg", "b.jpg") | {"annotations/all.json": "{}"}, r"all\.json may describe"),
    "labels in a twin folder": (named("images/1.jpg", "images/2.jpg", "labels/1.txt", "labels/2.txt"), "may describe"),
    "masks in a twin folder": (named("img/1.png", "img/2.png", "masks/1.png", "masks/2.png"), "parts of one sample"),
    "masks with a suffix": (named("a.jpg", "a_mask.png", "b.jpg", "b_mask.png"), "parts of one sample"),
    "a table or a recording each": ({"a.csv": "x\n1\n", "b.csv": "x\n2\n"}, "--format csv.*--format folder"),
    "two formats": ({"a.jsonl": ROWS, "a.parquet": parquet(text=["a"])}, "--format jsonl.*--format parquet"),
    "two tables": ({"corpus.jsonl": ROWS, "queries.jsonl": lines({"query": "q"})}, "different tables"),
    "whole splits": (named("wiki.train.tokens", "wiki.valid.tokens"), "whole splits"),
    "whole columns": (named("images.npy", "labels.npy"), "whole splits or columns"),
    "no extensions": (named("data_batch_1", "data_batch_2", "test_batch", "batches.meta"), "no extension"),
    "arrow": (named("data-00000-of-00001.arrow", "state.json"), "no reader"),
    "tfrecord": (named("set-train.tfrecord-00000-of-00001"), "no reader"),
    "delta": ({"part-0.parquet": parquet(text=["a"]), "_delta_log/0.json": "{}"}, "Delta"),
    "tars of splits": ({"train-0.tar": tar("a.txt"), "val-0.tar": tar("b.txt")}, "several splits"),
    "tars in a tar": ({"all.tar": tar("n01.tar", "n02.tar")}, r"n01\.tar is one field.*--format tar"),
    "tables in a tar": ({"all.tar": tar("set/train.jsonl", "set/test.jsonl")}, "is one field"),
    "dotted names in a tar": ({"all.tar": tar(*(f"cat.{i}.jpg" for i in range(30)))}, '"cat" has 30 fields'),
    "twin folders in a tar": ({"all.tar": tar("JPEGImages/1.jpg", "Annotations/1.xml")}, "may describe"),
    "a table among logs": (named(*(f"logs/{n}.log" for n in range(50))) | {"data/a.jsonl": ROWS}, "--format jsonl"),
    "parquet among notes": (named(*(f"n/{n}.txt" for n in range(50)), "data/0.parquet"), "--format parquet"),
    "pieces with arrays": (named("part-0.jsonl", "part-0.npy", "part-1.jsonl", "part-1.npy"), "--format jsonl"),
    "a table with an array": (named("corpus.jsonl", "corpus.npy"), "is one field"),
    "a column fewer": ({"corpus.jsonl": lines({"a": 1, "b": 2}), "queries.jsonl": lines({"a": 1})}, "different tables"),
    "twin names": (named(*(f"{s}/{n}.wav" for s in ("mix", "s1") for n in ("x7", "y3"))), "recur.*--file"),
    "a folder each": (named(*(f"{s}/{n}.wav" for s in ("one", "two") for n in ("bass", "vocals"))), "recur"),
    "twin prefixes": (named(*(f"{s}_{n}.png" for s in ("day", "night") for n in (17, 40, 41))), "recur"),
    "two languages": (named("europarl.de-en.de", "europarl.de-en.en"), "a whole data set"),
    "one npz": (named("mnist.npz"), "a whole data set"),
    "no extensions in a tar": ({"all.tar": tar("batch_1", "batch_2", "batch_3", "a.meta")}, "no extension"),
    "shards and their copy": (named("raw/0.tar", "out/shardflow.json", "out/0.tar"), "made from the other"),
    "twin tars": ({"images.tar": tar("1.jpg"), "texts.tar": tar("1.txt")}, "may describe"),
}


@pytest.mark.parametrize("name", GUESSES)
def test_a_guess_is_refused(tmp_path, name):
    contents, message = GUESSES[name]
    with pytest.raises(sf.ShardflowError, match=message):
        sf.write(tree(tmp_path / "in", contents), tmp_path / "out")
    assert not (tmp_path / "out/shardflow.json").exists()


def test_a_refusal_comes_before_anything_is_overwritten(tmp_path):
    sf.write(files(tmp_path / "in", "a.txt"), tmp_path / "out")
    tree(tmp_path, {"all.tar": tar("n01.tar")})
    with pytest.raises(sf.ShardflowError, match="is one field"):
        sf.write(tmp_path / "all.tar", tmp_path / "out", overwrite=True)
    assert len(sf.shards(tmp_path / "out")) == 1


@pytest.mark.parametrize("option", ["overwrite", "dry_run"])
def test_so_does_one_that_only_a_later_tar_shows(tmp_path, option):
    sf.write(files(tmp_path / "in", "a.txt"), tmp_path / "out")
    source = tree(tmp_path / "tars", {"images.tar": tar("1.jpg"), "texts.tar": tar("1.txt")})
    with pytest.raises(sf.ShardflowError, match="may describe"):
        sf.write(source, tmp_path / "out", **{option: True})
    assert len(sf.shards(tmp_path / "out")) == 1


def test_the_format_keeps_strays_but_not_paperwork(convert, tmp_path):
    files(tmp_path, "a.jpg", "b.jpg", "c.pdf", "README.md")
    assert sorted(layout(convert(tmp_path, decode=False))) == ["a", "b"]
    assert sorted(layout(convert(tmp_path, decode=False, format="folder"))) == ["a", "b", "c"]


def test_the_format_covers_pieces_with_other_extensions(convert, tmp_path):
    tree(tmp_path, {"part-0.csv": "text\na\n", "part-1.txt": "text\nb\n", "classes.txt": "x\n"})
    assert texts(convert(tmp_path, format="csv")) == "ab"


def test_data_sets_in_subfolders_are_read_once(convert, tmp_path):
    for name in "ab":
        sf.write([{"txt": name}], tmp_path / name)
    (tmp_path / "_latest").symlink_to("b")
    assert [sample["txt"] for sample in convert(tmp_path)] == ["a", "b"]


def test_names_in_a_bucket_are_not_patterns(convert, minio):
    from shardflow.storage.store import Storage

    url = minio.bucket()
    contents = {"rows/a[1].json": ROWS, "rows/a1.json": lines({"text": "c"}) * 2, "tars/0.tar": tar("a.txt")}
    for name, content in (contents | {"tars/sizes.json": b'{"0.tar": 1}'}).items():
        Storage(minio.options).write(f"{url}/{name}", content)
    assert texts(convert(f"{url}/rows", storage_options=minio.options)) == "ccab"
    assert len(convert(f"{url}/tars", storage_options=minio.options)) == 1


def test_a_few_large_texts_get_a_note(convert, tmp_path, caplog):
    convert(tree(tmp_path, {"corpus.txt": "a line\n" * 700_000}))
    assert "are one field of one sample" in caplog.text


def test_the_format_turns_a_doubt_into_a_note(convert, tmp_path, caplog):
    files(tmp_path, "img/1.png", "masks/1.png")
    assert len(convert(tmp_path, decode=False, format="folder")) == 2
    assert "parts of one sample" in caplog.text


SAMPLES_OF_FILES = {
    "two views": (["0.left.png", "0.right.png", "1.left.png", "1.right.png"], {"0": 2, "1": 2}),
    "one lacks a view": (["a.rgb.png", "a.z.npy", "b.rgb.png", "b.z.npy", "c.rgb.png"], {"a": 2, "b": 2, "c": 1}),
    "a folder for each pair": (["x/0.a.png", "x/0.b.png", "y/0.a.png", "y/0.b.png"], {"x/0": 2, "y/0": 2}),
    "dotted names": (["jo.doe.jpg", "jo.roe.jpg", "al.poe.jpg"], {"jo_doe": 1, "jo_roe": 1, "al_poe": 1}),
    "people": (
        [f"{a}.{b}.jpg" for a in ("Al", "Jo") for b in ("Doe", "Roe")],
        dict.fromkeys(("Al_Doe", "Al_Roe", "Jo_Doe", "Jo_Roe"), 1),
    ),
    "numbered notices": (["notice_1.txt", "notice_2.txt", "LICENSE-2.0.md"], {"notice_1": 1, "notice_2": 1}),
    "hashes": (["a.rf.x1.jpg", "a.rf.x1.txt", "a.rf.y2.jpg", "a.rf.y2.txt"], {"a_rf_x1": 2, "a_rf_y2": 2}),
    "tables as fields": (["a.wav", "a.csv", "b.wav", "b.csv", "b.jsonl"], {"a": 2, "b": 3}),
    "documents": (["1.json", "2.json", "README.md"], {"1": 1, "2": 1}),
    "compressed fields": (["a.jpg", "a.json.zst"], {"a": 2}),
    "mixed formats": (["a.jpg", "b.png", "LICENSE.txt", "get.sh"], {"a": 1, "b": 1}),
}


@pytest.mark.parametrize("name", SAMPLES_OF_FILES)
def test_files_form_samples(convert, tmp_path, name):
    names, expected = SAMPLES_OF_FILES[name]
    found = layout(convert(files(tmp_path, *names), decode=False))
    assert {key: len(fields) for key, fields in found.items()} == expected
    assert sum(expected.values()) + len(convert.skipped) == len(names)


METADATA = {
    "metadata.csv": "file_name,text\na.jpg,one\nmore/b.JPEG,two\n",
    "metadata.jsonl": lines({"file_name": "a.jpg", "text": "one"}, {"file_name": "./more/b.JPEG", "text": "two"}),
    "metadata.parquet": parquet(file_name=["a.jpg", "more\\b.JPEG"], text=["one", "two"]),
}


@pytest.mark.parametrize("name", METADATA)
def test_metadata_is_joined_to_its_files(convert, tmp_path, name):
    tree(tmp_path, {"a.jpg": jpeg(1), "more/b.JPEG": jpeg(2), "c.jpg": jpeg(3), name: METADATA[name]})
    samples = convert(tmp_path, decode=False, shuffle=False, workers=1)
    assert [(s["__key__"], s["jpg"], json.loads(s["json"])["text"]) for s in samples] == [
        ("a", jpeg(1), "one"),
        ("more/b", jpeg(2), "two"),
    ]
    assert convert.skipped == ["c.jpg"]
    assert layout(convert(tmp_path, decode=False, fields={"txt": "text"}))["a"] == ["jpg", "txt"]


def test_metadata_may_name_several_files_in_each_split(convert, tmp_path):
    row = {"file_name": "a.jpg", "mask_file_name": "m/a.png", "page_file_names": ["0.png", "1.png"]}
    for split in ("train", "test"):
        tree(tmp_path / split, named("a.jpg", "m/a.png", "0.png", "1.png") | {"metadata.jsonl": lines(row)})
    with pytest.raises(sf.ShardflowError, match="several splits"):
        convert(tmp_path)
    assert layout(convert(tmp_path, decode=False, split="train")) == {
        "train/a": ["jpg", "json", "mask.png", "page.0.png", "page.1.png"]
    }
    assert len(convert.skipped) == 5


@pytest.mark.parametrize(("cell", "message"), [("gone.jpg", "No such file"), ("../x.jpg", "outside"), (" ", "no file")])
def test_a_row_without_its_file_is_a_bad_sample(convert, tmp_path, cell, message):
    files(tmp_path, "x.jpg", "set/a.jpg")
    tree(tmp_path, {"set/metadata.csv": f"file_name,text\na.jpg,one\n{cell},two\n"})
    with pytest.raises(sf.ShardflowError, match=f"row 2.*{message}"):
        convert(tmp_path / "set", decode=False)
    assert len(convert(tmp_path / "set", decode=False, errors="skip")) == 1


def test_a_path_may_be_built_from_cells(convert, tmp_path):
    tree(tmp_path, named("wavs/S-1.wav", "wavs/S-2.wav") | {"metadata.csv": 'S-1|"Go, he said\nS-2|and left"\n'})
    with pytest.raises(sf.ShardflowError, match="--no-header"):
        convert(tmp_path)
    with pytest.raises(sf.ShardflowError, match=r"no column file_name.*--file"):
        convert(tmp_path, header=False)
    samples = convert(tmp_path, decode=False, header=False, files={"wav": "wavs/{0}.wav"}, fields={"txt": 1})
    assert [(s["wav"], s["txt"]) for s in samples] == [
        (b"wavs/S-1.wav", b'"Go, he said'),
        (b"wavs/S-2.wav", b'and left"'),
    ]
    assert not convert.skipped


CAUSES = {
    **dict.fromkeys(("a.tar", "a.parquet", "a.jsonl.gz", "a.csv", "a.h5", "a.mdb", "a.json"), (LFS, "Git LFS")),
    "b.parquet": ("<html>Not found</html>", "error page"),
    "c.parquet": ("", "it is empty"),
    "b.tar": (b"PK\3\4" + bytes(600), "ZIP"),
    "b.jsonl.gz": (gzip.compress(ROWS)[:-9], "cut short"),
    "c.jsonl.gz": (gzip.compress(ROWS)[:10] + b"\xff" * 30, "damaged"),
    "b.jsonl.zst": (zstd.compress(ROWS)[:-3], "cut short"),
    "c.jsonl.zst": (ROWS, "not compressed as its name says"),
    "b.jsonl.xz": (ROWS, "not compressed as its name says"),
    "b.tar.zst": (zstd.compress(tar("a.txt"))[:-5], "zstd data is cut"),
    "coco.json": ('{"images": []}', r"one JSON document.*sf\.write"),
    "all.zip": ("", "unpack it"),
    "README.md": ("", "--format"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name):
    content, message = CAUSES[name]
    with pytest.raises(sf.ShardflowError, match=f"{name}.*{message}"):
        sf.write(tree(tmp_path, {name: content}) / name, tmp_path / "out")


def test_lfs_pointers_are_not_taken_for_images_or_shards(tmp_path):
    with pytest.raises(sf.ShardflowError, match=r"a\.jpg.*Git LFS"):
        sf.write(tree(tmp_path / "in", {"a.jpg": LFS}), tmp_path / "out")
    with pytest.raises(sf.ShardflowError, match="Git LFS"):
        list(sf.shards(tree(tmp_path, {"a.tar": LFS}) / "a.tar"))


def test_nemos_ranges_are_expanded(convert, tmp_path):
    tree(tmp_path, {f"audio_{number}.tar": tar(f"{number}.txt") for number in range(12)})
    pattern = tmp_path / "audio__OP_0..10_CL_.tar"
    assert (
        [s["__key__"] for s in sf.shards(pattern)]
        == [s["__key__"] for s in convert(pattern)]
        == list(map(str, range(11)))
    )


def test_zstd_streams_under_any_name_and_in_several_frames(tmp_path):
    data = tar("a.txt", "b.txt")
    tree(tmp_path, {"0.tar": zstd.compress(data[:700]) + zstd.compress(data[700:])})
    assert [sample["txt"] for sample in sf.shards(tmp_path)] == [b"a.txt", b"b.txt"]


def test_a_pipe_is_read_once(convert, tmp_path):
    tree(tmp_path, {"a.tar": tar("a.txt", "b.txt")})
    assert len(convert(f"pipe:cat {tmp_path}/a.tar && rm {tmp_path}/a.tar")) == 2


def test_the_decision_is_printed_and_a_dry_run_stops_there(tmp_path):
    source = tree(tmp_path / "hub", HUB)
    dry = cli("write", source, tmp_path / "out", "--dry-run").stdout
    assert "as the rows of 2 Parquet files, with the columns text" in dry and "README.md" in dry
    assert 'the first sample is "000000000", with json' in dry
    assert not os.path.exists(tmp_path / "out")
    assert cli("write", source, tmp_path / "out").stderr.startswith(dry.splitlines()[0])


@pytest.mark.parametrize("indexed", [False, True])
def test_info_warns_of_the_signs_of_a_wrong_guess(tmp_path, indexed):
    members = ["README.txt", "a.jpg", "data/x.parquet", *(f"cat.{i}.png" for i in range(30))]
    tree(tmp_path, {"0.tar": tar(*members)})
    if indexed:
        cli("index", tmp_path)
    text = cli("info", tmp_path).stdout
    assert all(sign in text for sign in ("x.parquet is one field", '"cat" has 30 fields', "share no field"))


JOBS_OF_VERSION_0_1 = {
    "71cc1f512a864d4970fd01d105833400": ("", {"a.jpg": "a", "b.jpg": "b", "README.md": "c"}, True),
    "32acae4747fac0789557c26a4f8e6abe": ("a.tsv", {"a.tsv": 'id\tt\n1\t"a\n2\tb"\n'}, True),
    "5e6491f484dc9c3ffbd44c4043bb2f56": ("*/*.jsonl", {"x=1/a.jsonl": '{"t":1}\n'}, True),
    "e1583b151f2adcd63eb160721308419a": ("a.tsv", {"a.tsv": 'id\tt\n1\t5" disk\n'}, False),
    "dd74a0f81ad5af1ccc4de73e7a8f0040": ("", {"a.jpg": "a", "a.txt": "b"}, False),
}


@pytest.mark.parametrize("job", JOBS_OF_VERSION_0_1)
def test_what_an_earlier_version_wrote_is_not_appended_again(tmp_path, caplog, job):
    pattern, contents, was_misread = JOBS_OF_VERSION_0_1[job]
    source = tree(tmp_path / "in", contents) / pattern
    sf.write(source, tmp_path / "out")
    manifest = tmp_path / "out/shardflow.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"jobs": [job]}))
    assert sf.write(source, tmp_path / "out", append=True).already_done
    assert ("misread" in caplog.text) == was_misread
