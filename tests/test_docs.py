"""The manual's code runs, it builds as a site, and its reference is complete."""

import inspect
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import shardflow as sf
from tests.support.data import jpeg, numbered, numbered_tars, picture
from tests.support.docs import code
from tests.support.media import video
from tests.support.minio import ROOT
from tests.support.ranks import python, run
from tests.support.tokens import text, tokenizer_folder
from tests.support.trees import files, lines, parquet, tree
from tests.support.views import key, write_table

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
GUIDES = [f"docs/guides/{path.name}" for path in sorted((ROOT / "docs/guides").glob("*.md"))]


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
        "chats.jsonl": lines(*({"prompt": text(i, 3), "answer": text(i)} for i in range(40))),
    }
    tree(root / "corpus", corpus)
    (root / "iris.csv").write_text("5.1,3.5,1.4,0.2,setosa\n7.0,3.2,4.7,1.4,versicolor\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": root, "env": os.environ | {"AWS_ENDPOINT_URL": minio.endpoint, "PATH": path}}


@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "python") or code(page, "sh")])
def test_code_blocks_run(page, workplace):
    assert "Traceback" not in run(["sh", "-ec", code(page, "sh")], **workplace).stderr
    assert "Traceback" not in python("-c", code(page, "python"), **workplace).stderr


def test_the_site_builds_with_every_public_name(tmp_path):
    """That also checks the links between its pages, and the docstrings' arguments."""
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    reference = (tmp_path / "api/index.html").read_text()
    assert [name for name in public_callables() if f'id="{name}"' not in reference] == []


def test_the_readme_links_lead_somewhere():
    for target in re.findall(r"\]\(([\w./-]+)[#)]", (ROOT / "README.md").read_text()):
        assert (ROOT / target).exists()


@pytest.mark.parametrize("page", PAGES + GUIDES)
def test_named_files_exist(page):
    for name in re.findall(r"`((?:examples|docker|tests|tools)/[\w./-]+)`", (ROOT / page).read_text()):
        assert (ROOT / name).exists()


def public_callables():
    found = {}
    for module in (sf, sf.image, sf.video, sf.audio, sf.compat):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                found[f"{module.__name__}.{name}"] = value
            members = vars(value) if inspect.isclass(value) and module is sf else {}
            for member, method in members.items():
                if inspect.isfunction(method) and not member.startswith("_"):
                    found[f"shardflow.{name}.{member}"] = method
    return found


def description(function):
    """Its docstring, with those to which it refers for its other options."""
    text = inspect.getdoc(function)
    others = re.search(r"those\s+of\s+`(\w+)`(?:\s+and\s+`(\w+)`)?", text)
    for name in filter(None, others.groups() if others else ()):
        text += description(getattr(sf, name, None) or getattr(sf.image, name))
    return text


def test_the_docstrings_name_every_argument():
    unnamed = {}
    for name, function in public_callables().items():
        if function not in (sf.Pipeline, sf.ShardflowError):
            arguments = set(inspect.signature(function).parameters) - {"self"}
            shared = {"errors", "rng"} if name.startswith("shardflow.Pipeline.") else set()  # the class has these
            unnamed[name] = arguments - shared - set(re.findall(r"\w+", description(function)))
    assert {name: arguments for name, arguments in unnamed.items() if arguments} == {}
