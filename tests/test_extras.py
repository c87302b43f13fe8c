"""Without an extra, the rest works, and what needs it says so."""

import json
import re

import pytest

from tests.support.data import numbered
from tests.support.minio import ROOT
from tests.support.ranks import python
from tests.support.trees import parquet, tree

MODULES = "pyarrow duckdb lmdb h5py soundfile soxr av tokenizers cbor2 gcsfs adlfs azure google huggingface_hub"
MODULES += " transformers accelerate dask distributed"
# A missing package is no bad sample, so errors="skip" must not hide it.
USES = {
    "parquet": 'sf.write("rows.parquet", "out", errors="skip")',
    "sql": 'sf.select("shards", "view", where="cls > 0")',
    "lmdb": 'sf.write("database", "out", format="lmdb")',
    "hdf5": 'sf.write("arrays.h5", "out")',
    "audio": 'list(sf.shards("shards", errors="skip").decode(only="flac"))',
    "video": 'list(sf.shards("shards", errors="skip", fields="mp4").decode(mp4=sf.video.Clip(1)))',
    "cbor": 'list(sf.shards("shards", errors="skip").decode(only="cbor"))',
    "tokens": 'sf.tokenize([{"text": "a"}], "out", "tokenizer.json")',
    "gcs": 'sf.shards("gs://bucket/shards")',
    "azure": 'sf.shards("az://container/shards")',
    "hub": 'sf.shards("hf://datasets/user/name")',
    "hf": "sf.hf.Trainer",
    "dask": 'app(["write", "shards", "out", "--scheduler", "127.0.0.1:9"], standalone_mode=False)',
}
SCRIPT = f"""
import json, sys
sys.modules.update(dict.fromkeys({MODULES.split()}))
import shardflow as sf
from shardflow.cli import app

assert len(list(sf.Loader(sf.shards("shards").shuffle().decode(only="cls").batch(2)))) == 1
messages = {{}}
for extra, use in {USES}.items():
    try:
        eval(use)
    except sf.ShardflowError as error:
        messages[extra] = str(error)
print(json.dumps(messages))
"""


@pytest.fixture(scope="module")
def extras():
    table = re.search(r"optional-dependencies\]\n(.*?)\n\n", (ROOT / "pyproject.toml").read_text(), re.S)[1]
    return dict(re.findall(r"^(\w+) = (.*)", table, re.M))


def test_all_has_every_extra(extras):
    assert set(re.findall(r"\w+", extras["all"])) - {"shardflow"} == extras.keys() - {"all", "dev"} == USES.keys()


def test_each_missing_extra_is_named(tmp_path):
    numbered(tmp_path / "shards", 2, flac=lambda i: b"fLaC", mp4=lambda i: b"video", cbor=lambda i: b"\0")
    files = {"rows.parquet": parquet(a=[1]), "database/data.mdb": "x", "arrays.h5": "x", "tokenizer.json": "{}"}
    messages = json.loads(python("-c", SCRIPT, cwd=tree(tmp_path, files)).stdout.splitlines()[-1])
    assert {extra: messages.get(extra) for extra in USES if f"[{extra}] extra" not in messages.get(extra, "")} == {}
