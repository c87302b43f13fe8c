"""Writing token sets, and looking at them."""

import functools
import gzip
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import webdataset as wds
from tokenizers import Tokenizer, processors

import shardflow as sf
from shardflow.archive.zstandard import zstd
from tests.conftest import require
from tests.support.data import contents, damage, numbered
from tests.support.minio import ROOT
from tests.support.ranks import cli, python
from tests.support.tokens import EOS, counting, pieces, text, token_set, tokenizer_folder, trained
from tests.support.trees import lines, parquet, tree

TEXTS = [text(number) for number in range(6)]
ROWS = [{"text": each, "id": f"d{number}"} for number, each in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_folder(tmp_path_factory.mktemp("model"))


def documents(folder):
    return [piece for row in sf.tokens(folder, 1 << 18) for piece in pieces(row)]


def encoded(texts, end=(0,)):
    return [[*trained().encode(each).ids, *end] for each in texts]


SOURCES = {
    "parquet": {
        "data/0.parquet": parquet(text=TEXTS[:2], other=[b"1", b"2"]),
        "data/1.parquet": parquet(text=TEXTS[2:], other=[b""] * 4),
    },
    "zstd": {"a.jsonl.zst": zstd.compress(lines(*ROWS))},
    "csv": {"a.csv": "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in ROWS)},
    "files": {f"{number}.txt": each for number, each in enumerate(TEXTS)},
    "json files": {f"{number}.json": json.dumps(row) for number, row in enumerate(ROWS)},
    "compressed files": {f"{number}.txt.gz": gzip.compress(each.encode()) for number, each in enumerate(TEXTS)},
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_source_gives_the_tokenizers_ids(tmp_path, tokenizer, name):
    made = sf.tokenize(tree(tmp_path / "in", SOURCES[name]), tmp_path / "out", tokenizer)
    assert documents(tmp_path / "out") == encoded(TEXTS)
    assert (made.tokens, made.documents) == (sum(map(len, encoded(TEXTS))), 6)


def test_shards_pipelines_and_python_objects(tmp_path, tokenizer):
    shards = numbered(tmp_path / "shards", 3, jsonl=lambda number: ROWS[2 * number : 2 * number + 2])
    for number, source in enumerate([shards, sf.shards(shards).decode(), TEXTS, ROWS, iter(TEXTS)]):
        sf.tokenize(source, tmp_path / str(number), tokenizer)
        assert documents(tmp_path / str(number)) == encoded(TEXTS)


def test_another_column_and_keys(tmp_path, tokenizer):
    source = (
        tree(tmp_path, {"a.jsonl": lines(*({"content": row["text"], "id": row["id"]} for row in ROWS))}) / "a.jsonl"
    )
    with pytest.raises(sf.ShardflowError, match=r"no column 'text'; the columns are 'content', 'id'\. --text"):
        sf.tokenize(source, tmp_path / "out", tokenizer)
    sf.tokenize(source, tmp_path / "out", tokenizer, text="content", key="id")
    assert [each.key for each in sf.Loader(sf.tokens(tmp_path / "out", 999)).locate(0)] == [row["id"] for row in ROWS]


@pytest.mark.parametrize(("eos", "end"), [(None, [0]), (False, []), (7, [7]), (EOS, [0])])
def test_eos(tmp_path, tokenizer, eos, end):
    sf.tokenize(ROWS, tmp_path, tokenizer / "tokenizer.json", eos=eos)
    assert documents(tmp_path) == encoded(TEXTS, end)


def test_a_tokenizer_neither_cuts_nor_pads_nor_ends_twice(tmp_path, caplog):
    own = Tokenizer.from_str(trained().to_str())
    own.enable_truncation(3)
    own.enable_padding(length=99)
    own.post_processor = processors.TemplateProcessing(single=f"$A {EOS}", special_tokens=[(EOS, 0)])
    own.save(str(tmp_path / "own.json"))
    for name, given, eos in (("a", own, EOS), ("b", tmp_path / "own.json", None)):
        sf.tokenize(ROWS, tmp_path / name, given, eos=eos)
        assert documents(tmp_path / name) == encoded(TEXTS)
    assert own.truncation and "names no token for a document's end" in caplog.text


def test_a_name_is_looked_up_as_the_hub_does(tmp_path, tokenizer):
    model = tmp_path / "hub/models--own--tiny"
    tree(model, {"refs/main": "0" * 40})
    tree(model / "snapshots" / ("0" * 40), {"tokenizer.json": trained().to_str(), "config.json": '{"eos_token_id": 5}'})
    source = tree(tmp_path, {"a.jsonl": lines(*ROWS)}) / "a.jsonl"
    offline = {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}}
    cli("tokenize", source, tmp_path / "out", "--tokenizer", "own/tiny", **offline)
    assert documents(tmp_path / "out") == encoded(TEXTS, [5])
    failed = cli("tokenize", source, tmp_path / "out", "--tokenizer", "own/none", ok=False, **offline)
    assert "own/none: this is no local file" in failed.stderr and "Traceback" not in failed.stderr


LOADED_IN_VERSION_1 = """
import sys, tokenizers, shardflow as sf
assert tokenizers.__version__.startswith("1.")
source, folder, path = sys.argv[1:]
own = tokenizers.Tokenizer.from_file(path)
own.truncation = tokenizers.Truncation(max_length=3)
for name, given, workers in (("file", path, 1), ("loaded", own, 0), ("compiled", own.compile(), 0)):
    sf.tokenize(source, f"{folder}/{name}", given, eos=0, workers=workers)
"""


def test_version_1_of_the_library_gives_the_same_set(tmp_path, tokenizer):
    library = ROOT / ".cache/tokenizers-1.0.1"
    require(library.exists(), "`make test` fetches version 1 of tokenizers")
    source = tree(tmp_path, {"a.jsonl": lines(*ROWS)}) / "a.jsonl"
    newest = {"env": os.environ | {"PYTHONPATH": f"{library}{os.pathsep}{ROOT}"}}
    python("-c", LOADED_IN_VERSION_1, source, tmp_path, tokenizer / "tokenizer.json", **newest)
    sf.tokenize(source, tmp_path / "older", tokenizer)
    for name in ("file", "loaded", "compiled"):
        assert documents([tmp_path / name, tmp_path / "older"]) == encoded(TEXTS) * 2
    again = ["tokenize", source, tmp_path / "older", "--tokenizer", tokenizer, "--append"]
    assert "nothing to do" in cli(*again, **newest).stdout
    assert TEXTS[0] in cli("show", tmp_path / "older", "--tokenizer", tokenizer, **newest).stdout


def test_a_function_gives_fields_several_documents_or_none(tmp_path):
    def chat(row):
        return [{"input_ids": [row["n"]], "labels": np.array([-100])}] * row["n"] or None

    source = tree(tmp_path, {"a.jsonl": lines({"n": 0}, {"n": 2}, {"n": 1})}) / "a.jsonl"
    assert sf.tokenize(source, tmp_path / "out", chat).skipped == 1
    assert documents(tmp_path / "out") == [[2], [2], [1]]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"input_ids": [1, 2], "labels": [1]}, "fields of one length"),
        ({"input_ids": [1.5]}, "integers"),
        ({"input_ids": [-1]}, "ids from 0"),
        ({"input_ids": [[1]]}, "flat sequence"),
        ({"ids": [1]}, '"input_ids" among'),
        ({"input_ids": [1], "position_ids": [0]}, "none of position_ids"),
    ],
)
def test_a_bad_document_is_named_and_can_be_skipped(tmp_path, document, cause):
    source = [{"input_ids": [1]}, document | {"__key__": "odd"}]
    with pytest.raises(sf.ShardflowError, match=f'"odd".*{cause}'):
        token_set(tmp_path, source)
    assert documents(token_set(tmp_path, source, errors="skip")) == [[1]]


def test_documents_must_have_the_same_fields(tmp_path):
    with pytest.raises(sf.ShardflowError, match="must have the same"):
        token_set(tmp_path, [{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}])


def test_texts_that_are_empty_or_none_are_listed(tmp_path, tokenizer):
    source = [{"text": "a"}, {"text": ""}, {"text": None}, {"text": "\ud800"}]
    with pytest.raises(sf.ShardflowError, match="its text is null"):
        sf.tokenize(source, tmp_path, tokenizer)
    assert sf.tokenize(source, tmp_path, tokenizer, errors="skip").skipped == 3


def test_other_tokenizers_do_not_mix(tmp_path, tokenizer):
    sf.tokenize(ROWS, tmp_path / "a", tokenizer)
    sf.tokenize(ROWS, tmp_path / "same", trained(), eos=0)
    sf.tokenize(ROWS, tmp_path / "b", trained(280), eos=0)
    a, same, b = (sf.tokens(tmp_path / name, 8) for name in ("a", "same", "b"))
    sf.mix({"a": a, "same": same})
    for refused in (
        lambda: sf.mix({"inner": sf.mix({"a": a}).shuffle(), "b": b}),
        lambda: sf.tokens([tmp_path / "a", tmp_path / "b"], 8),
        lambda: sf.tokenize(ROWS[:2], tmp_path / "a", trained(280), append=True),
        lambda: sf.mix({"a": a, "function": sf.tokens(token_set(tmp_path / "c", counting([3])), 8)}),
    ):
        with pytest.raises(sf.ShardflowError, match="two meanings"):
            refused()
    assert next(iter(sf.mix({name: sf.tokens(tmp_path / name, 8, tokenizer="mine") for name in "abc"})))
    with pytest.raises(sf.ShardflowError, match="this is a token set"):
        sf.write([{"txt": "a"}], tmp_path / "a", append=True)


def test_a_token_set_is_plain_and_compact(tmp_path):
    lengths = [100 + number * 37 % 200 for number in range(5000)]
    source = [{"input_ids": np.arange(50_000, 50_000 + length)} for length in lengths]
    made = token_set(tmp_path, source, 1 << 16, shuffle=True)
    assert (made / "shard-000000.tar").stat().st_size <= 2.1 * sum(lengths)
    samples = list(
        wds.DataPipeline(wds.SimpleShardList([f"{made}/shard-000000.tar"]), wds.tarfile_to_samples(), wds.decode())
    )
    assert sum(len(sample["input_ids.npy"]) for sample in samples) == sum(lengths)
    assert sum(len(sample["starts.npy"]) for sample in samples) == 5000
    assert {key for sample in samples for key in sample["keys.json.gz"]} == {f"{number:09d}" for number in range(5000)}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    texts = [text(number, 150) for number in range(1500)]
    files = {f"{number}.parquet": parquet(text=texts[number * 500 : number * 500 + 500]) for number in range(3)}
    return tree(tmp_path_factory.mktemp("corpus"), files), encoded(texts)


def test_the_same_bytes_with_workers_on_dask_and_after_a_kill(corpus, tokenizer, tmp_path):
    import distributed

    source, expected = corpus
    sf.tokenize(source, tmp_path / "a", tokenizer, shuffle=True, max_bytes="8KiB")
    assert sorted(documents(tmp_path / "a")) == sorted(expected) != documents(tmp_path / "a")
    flags = ["--tokenizer", tokenizer, "--shuffle", "--max-bytes", "8KiB"]
    command = ["tokenize", source, tmp_path / "b", *flags, "--workers", "2"]
    with subprocess.Popen([sys.executable, "-m", "shardflow", *map(str, command)]) as job:
        while not (tmp_path / "b/shard-000003.tar").exists():
            assert job.poll() is None
            time.sleep(0.001)
        job.kill()
    with pytest.raises(sf.ShardflowError, match="did not finish"):
        sf.tokens(tmp_path / "b", 8)
    assert "other options" in cli(*command, "--eos", "none", ok=False).stderr
    cli(*command)
    assert "nothing to do" in cli(*command).stdout
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(
        n_workers=1, scheduler_kwargs=scheduler, local_directory=tmp_path, **options
    ) as cluster:
        cli("tokenize", source, tmp_path / "c", *flags, "--scheduler", cluster.scheduler_address)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


def test_parts(corpus, tokenizer, tmp_path):
    source, expected = corpus
    for part in range(4):
        sf.tokenize(source, tmp_path, tokenizer, part=(part, 4))
    assert "of 1,500 documents in 4 shards" in cli("merge", tmp_path).stdout
    cli("index", tmp_path)
    assert documents(tmp_path) == expected
    assert sf.Loader(sf.tokens(tmp_path, 1 << 18)).locate(3)[-1].key == "000001499"


def test_info_show_and_verify(tmp_path, tokenizer):
    sf.tokenize([row | {"__key__": row["id"]} for row in ROWS], tmp_path, tokenizer, max_samples=4)
    ids = encoded(TEXTS)
    lengths = sorted(map(len, ids))
    assert f"{sum(lengths)} tokens of 6 documents in 2 shards" in cli("info", tmp_path).stdout
    found = json.loads(cli("info", tmp_path, "--json").stdout)["tokens"]["lengths"]
    assert [found[name] for name in ("shortest", "median", "longest")] == [lengths[0], lengths[2], lengths[-1]]
    shown = cli("show", tmp_path, "d5", "-p", "1", "--tokenizer", tokenizer).stdout
    assert shown.index(f"{TEXTS[5]}{EOS}") < shown.index("d1  (document 1")
    assert cli("show", tmp_path, "d4", "--field", "input_ids").stdout.split() == list(map(str, ids[4]))
    verdict = cli("verify", tmp_path, "--decode").stdout
    assert verdict.startswith(f"{len(lengths)} documents in ") and f"all sound, with {sum(lengths)} tokens" in verdict
    assert "rows(2048)" in cli("bench", tmp_path, "--seconds", 0.1).stdout
    manifest = tmp_path / "shardflow.json"
    manifest.write_text(manifest.read_text().replace('"documents": 2', '"documents": 3'))
    damage(tmp_path, np.array(ids[0], "<u2").tobytes())
    assert "1 bad sample, 1 bad shard" in cli("verify", tmp_path, ok=False).stdout


class Holder:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, row):
        return self.tokenizer.encode(row["text"]).ids


def by_a_global(tokenizer):
    names = {"tokenizer": tokenizer}
    exec("def ids(text): return tokenizer.encode(text).ids\ndef encode(row): return ids(row['text'])", names)
    return names["encode"]


HOLDERS = {
    "closure": lambda tokenizer: lambda row: tokenizer.encode(row["text"]).ids,
    "global": by_a_global,
    "object": Holder,
    "method": lambda tokenizer: Holder(tokenizer).__call__,
    "partial": lambda tokenizer: functools.partial(lambda encode, row: encode(row["text"]).ids, tokenizer.encode),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_function_is_known_by_the_tokenizer_that_it_holds(tmp_path, tokenizer, name):
    hold = HOLDERS[name]
    sf.tokenize(ROWS, tmp_path / "a", hold(trained()))
    assert sf.tokenize(ROWS, tmp_path / "a", hold(trained())).already_done
    with pytest.raises(sf.ShardflowError):
        sf.tokenize(ROWS, tmp_path / "a", hold(trained(280)))
    with pytest.raises(sf.ShardflowError, match="two meanings"):
        sf.tokenize(ROWS, tmp_path / "a", hold(trained(280)), append=True)
    sf.tokenize(ROWS, tmp_path / "plain", tokenizer)
    assert len(documents([tmp_path / "a", tmp_path / "plain"])) == 12


def test_a_tokenizer_that_is_loaded_at_the_first_call_makes_no_new_job(tmp_path):
    names = {"tokenizer": None, "load": trained}
    exec("def encode(row):\n global tokenizer\n tokenizer = load()\n return tokenizer.encode(row['text']).ids", names)
    assert [sf.tokenize(ROWS, tmp_path, names["encode"], append=True).already_done for _ in range(2)] == [False, True]


def test_a_function_sees_each_row_once(tmp_path):
    seen = []
    sf.tokenize(tree(tmp_path / "in", SOURCES["zstd"]), tmp_path / "out", lambda row: seen.append(row["id"]) or [1])
    assert seen == [row["id"] for row in ROWS]


@pytest.mark.parametrize(("value", "cause"), [(None, "null"), (5, "of the type int")])
def test_a_cell_that_is_no_text_is_named(tmp_path, tokenizer, value, cause):
    source = tree(tmp_path, {"a.jsonl": lines({"text": "a"}, {"text": value})}) / "a.jsonl"
    with pytest.raises(sf.ShardflowError, match=f"its text is {cause}"):
        sf.tokenize(source, tmp_path / "out", tokenizer)


def test_what_would_spoil_a_token_set_or_misread_it_is_refused(tmp_path, tokenizer):
    folder = tmp_path / "set"
    sf.tokenize(ROWS, folder, tokenizer)
    with pytest.raises(sf.ShardflowError, match="end with eos=0"):
        sf.tokenize(ROWS[:2], folder, tokenizer, eos=False, append=True)
    for refused in (
        lambda: sf.ShardWriter(folder, append=True),
        lambda: sf.write(folder, tmp_path / "copy"),
        lambda: sf.select(folder, tmp_path / "view", fraction=0.5),
        lambda: sf.attach(folder, tmp_path / "side", numbered(tmp_path / "other", 1)),
    ):
        with pytest.raises(sf.ShardflowError, match="this is a token set"):
            refused()
    assert documents(folder) == encoded(TEXTS)
