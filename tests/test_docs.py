"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import inspect
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import shardflow as sf
from shardflow.archive.zstandard import zstd
from tests.support.data import jpeg, numbered, numbered_tars, picture
from tests.support.docs import blocks
from tests.support.media import video
from tests.support.minio import ROOT
from tests.support.ranks import python, run
from tests.support.tokens import text, tokenizer_folder
from tests.support.trees import files, lines, parquet, tree
from tests.support.views import key, write_table

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, minio):
    """The files and the bucket that the manual speaks of."""
    root = tmp_path_factory.mktemp("docs")
    for i in range(48):
        (root / f"photos/train/{i % 3}").mkdir(parents=True, exist_ok=True)
        (root / f"photos/train/{i % 3}/{i}.jpg").write_bytes(jpeg(i))
    minio.fs.makedirs("bucket", exist_ok=True)
    for dest in (root / "shards/train", root / "shards/val", "s3://bucket/train"):
        sf.write(root / "photos/train", dest, labels="folders", max_samples=16, storage_options={"s3": minio.options})
    numbered(root / "shards/web", 20, jsonl=lambda i: [{"text": f"document {i} {j}"} for j in range(20)])
    numbered(root / "shards/code", 20, txt=lambda i: f"print({i})")
    numbered(root / "shards/speech", 20, flac=lambda i: (np.zeros((1, 800 + i)), 800), json=lambda i: {"seconds": 1})
    numbered(root / "shards/videos", 2, mp4=lambda i: video())
    numbered(root / "shards/scenes", 4, jpg=jpeg, png=lambda i: picture(i, mode="P"), json=lambda i: [[1, 2, 30, 20]])
    numbered_tars(root / "plain", [2, 3])
    (root / "pairs.csv").write_text("id,path,caption\na,photos/train/0/0.jpg,a picture\n")
    numbered(root / "shards/pairs", 30, jpg=jpeg, txt=str, json=lambda i: {"width": 100 * i, "caption": "a photo"})
    write_table(root / "shards/pairs/0.parquet", ({"key": key(i), "aesthetic": i / 2} for i in range(30)))
    write_table(root / "recaptions.csv", ({"key": key(i), "caption": f"picture {i}"} for i in range(30)))
    files(root, "street/images/1.jpg", "street/labels/1.txt", "places/a/abbey/1.jpg")
    tokenizer_folder(root / "model")
    corpus = {
        "web/0.parquet": parquet(text=list(map(text, range(200)))),
        "code.jsonl.zst": zstd.compress(lines(*({"content": f"print({i})"} for i in range(200)))),
        "chats.jsonl": lines(*({"prompt": text(i, 3), "answer": text(i)} for i in range(40))),
    }
    tree(root / "corpus", corpus)
    (root / "duplicates.txt").write_text("000020\n")
    (root / "iris.csv").write_text("5.1,3.5,1.4,0.2,setosa\n7.0,3.2,4.7,1.4,versicolor\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": root, "env": os.environ | {"AWS_ENDPOINT_URL": minio.endpoint, "PATH": path}}


def code(page, language):
    return "\n".join(text for kind, title, text in blocks(page) if kind == language and not title)


@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "python") or code(page, "sh")])
def test_code_blocks_run(page, workplace):
    assert "Traceback" not in run(["sh", "-ec", code(page, "sh")], **workplace).stderr
    assert "Traceback" not in python("-c", code(page, "python"), **workplace).stderr


def headings(path):
    """As in their anchors, which leave out punctuation."""
    return re.sub("[,:']", "", path.read_text().lower())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target
        assert path.exists() and (not anchor or f"# {anchor.replace('-', ' ')}\n" in headings(path))


def public_callables():
    for owner in (sf, sf.image, sf.video, sf.audio, sf.compat):
        for value in (getattr(owner, name) for name in owner.__all__):
            members = vars(value).items() if inspect.isclass(value) and owner is sf else ()
            yield from (member for name, member in members if inspect.isfunction(member) and not name.startswith("_"))
            if callable(value) and value not in (sf.Pipeline, sf.ShardflowError):
                yield value


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs/api.md").read_text()
    for function in public_callables():
        wanted = set(inspect.signature(function).parameters) - {"self"}
        entries = re.findall(rf"`[\w.]*\b{function.__name__}\((.*?)\)`", reference, re.S)
        assert any(wanted <= set(re.findall(r"\w+", entry)) for entry in entries), function
