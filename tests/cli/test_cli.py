import gzip
import json
import os
import pty
import subprocess
import sys

import pytest
import torch
from PIL import Image

import shardflow as sf
from shardflow.cli.diagnosis import _verdict
from tests.support.data import damage, jpeg, numbered, write_tar
from tests.support.ranks import cli


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("cli") / "photos"
    for i in range(40):
        (root / f"class {i % 4}").mkdir(parents=True, exist_ok=True)
        (root / f"class {i % 4}/{i}.JPEG").write_bytes(jpeg(i, (200 + i, 150)))
    return root


@pytest.fixture(scope="module")
def shards(photos):
    result = cli("write", photos, photos.parent / "shards", "--labels", "folders", "--max-samples", 16)
    assert result.stdout.startswith("wrote 40 samples in 3 shards") and "note:" not in result.stderr
    return photos.parent / "shards"


def test_the_main_job_gives_the_same_batches_from_disk_and_s3(photos, shards, minio):
    url = minio.bucket() + "/train"
    cli("write", photos, url, "--labels", "folders", "--max-samples", 16, "--endpoint-url", minio.endpoint)
    passes = []
    for source in (sf.shards(shards), sf.shards(url, storage_options=minio.options)):
        pipe = source.shuffle().decode(jpg=sf.image.RandomResizedCrop(224, flip=True)).to_tuple("jpg", "cls").batch(16)
        passes.append([torch.cat(part) for part in zip(*sf.Loader(pipe, device="auto"))])
    assert all(map(torch.equal, *passes)) and passes[0][0].shape == (40, 3, 224, 224)
    assert passes[0][1].bincount().tolist() == [10] * 4


def test_info(shards, photos, tmp_path):
    found = json.loads(cli("info", shards, "--json").stdout)
    assert (found["samples"], found["shards"], found["fields"]["jpg"]["samples"], found["warnings"]) == (40, 3, 40, [])
    assert "4 classes: class 0, class 1" in cli("info", shards).stdout
    for shard, count in enumerate((60, 1, 60)):
        write_tar(tmp_path / f"{shard}.tar", [(f"{i}.cls", b"%d" % (i // 30)) for i in range(count)])
    text = cli("info", tmp_path).stdout
    assert all(f"warning: {what}" in text for what in ("uneven shards", "TAR overhead", "sorted labels"))


def test_verify_lists_everything_that_is_wrong(shards, tmp_path):
    assert "all sound" in cli("verify", shards, "--decode").stdout
    numbered(
        tmp_path, 50, txt=lambda i: f"text {i}.", json=lambda i: b"{" if i == 5 else b"1", pkl=lambda i: b"left alone"
    )
    for number in (1, *range(10, 18)):
        damage(tmp_path, b"text %d." % number)
    os.truncate(tmp_path / "shard-000002.tar", 5000)
    os.unlink(tmp_path / "shard-000003.tar")
    assert "9 bad samples, 2 bad shards" in cli("verify", tmp_path, ok=False).stdout
    found = json.loads(cli("verify", tmp_path, "--decode", "--json", ok=False).stdout)
    assert sorted(int(sample["key"]) for sample in found["bad_samples"]) == [1, 5, *range(10, 18)]


@pytest.mark.parametrize("streamed", [False, True])
def test_show(shards, photos, tmp_path, streamed):
    source = shards
    if streamed:
        source = tmp_path
        for path in shards.glob("*.tar"):
            (tmp_path / f"{path.stem}.tgz").write_bytes(gzip.compress(path.read_bytes()))
    text = cli("show", source, "class 3/7", "20", "-p", 39).stdout
    assert all(part in text for part in ("JPEG image, 207 x 150", "position 20", "position 39"))
    raw = subprocess.check_output([sys.executable, "-m", "shardflow", "show", source, "class 3/7", "--field", "jpg"])
    assert raw == (photos / "class 3/7.JPEG").read_bytes()
    cli("show", source, "--sheet", tmp_path / "sheet.png", "-n", 6)
    assert len(Image.open(tmp_path / "sheet.png").getcolors(1 << 24)) > 1000
    assert "no sample '40'" in cli("show", source, "40", ok=False).stderr


def test_text_from_shards_stays_text(tmp_path):
    write_tar(tmp_path / "a.tar", [("\x1b[2J[bold]a.txt", b"\x1b]0;title\x07")])
    text = cli("show", tmp_path).stdout
    assert "\x1b" not in text and r"\x1b[2J[bold]a" in text


@pytest.mark.parametrize(
    "arguments",
    [
        ["info", "nope"],
        ["write", "nope", "out"],
        ["write"],
        ["index", "a-{0..1"],
        ["write", ".", "o", "--max-bytes", "big"],
        ["merge", "."],
        ["bench", "a:b"],
    ],
)
def test_errors_are_one_line(tmp_path, arguments):
    result = cli(*arguments, ok=False, cwd=tmp_path)
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and not result.stdout


@pytest.mark.parametrize("command", ["write", "index", "merge", "info", "verify", "show", "bench"])
def test_help_has_examples_and_the_storage_flags(command):
    text = cli(command, "--help").stdout
    assert all(part in text for part in ("Example", "--endpoint-url", "--profile", "--anonymous"))


def test_version():
    assert cli("--version").stdout == f"shardflow {sf.__version__}\n"


def test_progress_shows_on_a_terminal_and_not_in_a_log(shards, tmp_path):
    source = f"pipe:sleep 1.2; cat {shards}/shard-000000.tar"
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "shardflow", "verify", source],
        stderr=theirs,
        check=True,
        env=os.environ | {"TERM": "xterm"},
    )
    assert b"Verifying" in os.read(ours, 4096) and not cli("verify", source).stderr
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("stage", "seconds", "advice"),
    [("decode()", 1, "crop while"), ("decode()", 0.001, "would not help"), ("collate", 1, "Assembling batches")],
)
def test_benchs_advice_fits_the_stage(shards, stage, seconds, advice):
    grown = {"seconds": 1, "samples_read": 1000, "storage_wait_seconds": 0, f"stage/{stage}/seconds": seconds}
    assert advice in _verdict(sf.Loader(sf.shards(shards).decode().batch(4)), grown)[1]


def test_bench_takes_samples_of_different_shapes(tmp_path):
    folder = numbered(tmp_path, 8, npy=lambda i: torch.zeros(i).numpy())
    assert "collate(list)" in cli("bench", folder, "--seconds", 0.1).stdout


def test_bench_names_the_limit(shards, relay, minio, tmp_path):
    def limit(*arguments, **options):
        return json.loads(cli("bench", *arguments, "--seconds", 1, "--json", **options).stdout)["limit"]

    (tmp_path / "mine.py").write_text(
        f"import time, shardflow as sf\npipe = sf.shards({str(shards)!r}).map(lambda s: time.sleep(0.02) or s).batch(4)"
    )
    assert limit("mine:pipe", "--mode", "thread", cwd=tmp_path) == "user code"
    assert limit(shards, "--workers", 1) == "decoding"
    relay.latency = 0.3
    assert limit(minio.upload(shards), "--endpoint-url", relay.url) == "storage"
