"""The examples on small data, and the container files as far as they go without an engine."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import yaml

import shardflow as sf
from shardflow.archive.zstandard import zstd
from tests.conftest import require
from tests.support.data import jpeg, numbered, write_tar
from tests.support.launcher import Launcher
from tests.support.media import video
from tests.support.minio import ROOT, free_port
from tests.support.ranks import cli, python, run, torchrun_command
from tests.support.tokens import EOS, chat_model, text, tokenizer_folder, trained
from tests.support.trees import lines, parquet, tree

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def losses(result):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]


def test_the_demo_learns():
    accuracies = re.findall(r"accuracy ([\d.]+)% of 200", python("examples/demo.py", 1000).stdout)
    assert len(accuracies) == 8 and float(accuracies[-1]) > 50


def test_classify_saves_on_sigterm_and_goes_on_at_another_size(tmp_path, launcher):
    python("examples/shapes.py", tmp_path, 405)
    for split in ("train", "val"):
        sf.write(tmp_path / split, tmp_path / f"{split}-shards", labels="folders")
    arguments = [
        "examples/classify.py",
        tmp_path / "train-shards",
        tmp_path / "val-shards",
        "--checkpoint",
        tmp_path / "last.pt",
    ]
    with subprocess.Popen(
        torchrun_command(2, *arguments, "--epochs", 999), cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as job:
        assert job.stdout.readline().endswith("of 81\n")
        job.send_signal(signal.SIGTERM)
        epoch = int(re.search(r"saved in epoch (\d+)", job.communicate(timeout=60)[0])[1])
    output = launcher.python(*arguments, "--epochs", epoch + 2).stdout
    assert re.match(f"resumed in epoch ({epoch}|{epoch + 1}) on 1 ranks", output) and output.endswith("of 81\n")


# Runs language_model.py, notes each step's rows, and is killed before the step that it is told.
WATCHED_LANGUAGE_MODEL = """
import json, os, signal, sys
sys.path.insert(0, "examples")
import language_model

packed_loss = language_model.packed_loss
steps_left = int(os.environ["STEPS"])

def watched(model, batch):
    global steps_left
    if not steps_left:
        language_model.dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    steps_left -= 1
    with open(f"{sys.argv[3]}/rows-{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}", "a") as file:
        print(json.dumps(batch["input_ids"].tolist()), file=file)
    return packed_loss(model, batch)

language_model.packed_loss = watched
language_model.main()
"""


@pytest.fixture(scope="module")
def llama_launcher():
    with Launcher("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto") as launcher:
        yield launcher


def test_language_model(tmp_path, llama_launcher):
    web = {f"web/{part}.parquet": parquet(text=[text(i) for i in range(part, 1500, 2)]) for part in range(2)}
    code = zstd.compress(lines(*({"text": f"print({i} * {i % 7})"} for i in range(3000))))
    tree(tmp_path, web | {"code.jsonl.zst": code, "watched.py": WATCHED_LANGUAGE_MODEL})
    sizes = ["--tokens", 40 * 480 * 8, "--length", 8, "--global-batch", 480, "--save-every", 10]
    flags = ["--tokenizer", tokenizer_folder(tmp_path / "model"), *sizes]

    def job(name, world_size, steps):
        arguments = [tmp_path / each for each in ("watched.py", "web", "code.jsonl.zst", name)]
        environment = os.environ | OFFLINE | {"STEPS": str(steps)}
        result = llama_launcher.ranks(world_size, *arguments, *flags, ok=steps < 0, env=environment)
        ranks = [
            (tmp_path / f"{name}/rows-{rank}-of-{world_size}").read_text().splitlines() for rank in range(world_size)
        ]
        return result, [sorted(row for line in step for row in json.loads(line)) for step in zip(*ranks)]

    unbroken, batches = job("unbroken", 1, -1)
    killed, before = job("resumed", 2, 13)
    resumed, after = job("resumed", 3, -1)
    assert unbroken.stdout.startswith("40 steps") and "resumed after step 10 on 3 ranks" in resumed.stdout
    assert before == batches[:13] and after == batches[10:] and len(batches) == 40
    assert losses(killed) + losses(resumed) == pytest.approx(losses(unbroken), abs=2e-3)
    assert losses(unbroken)[-1] < losses(unbroken)[0]
    shares = [float(share) for share in re.findall(r"([\d.]+)%", resumed.stdout)]
    assert shares == pytest.approx([80, 20, 50, 50], abs=0.1)


def test_chat(tmp_path, llama_launcher):
    model = chat_model(tmp_path / "model")
    turns = [[("user", text(i, 200 if i == 5 else 2)), ("assistant", f"row {i}")] * (1 + i % 2) for i in range(40)]
    chats = [{"messages": [{"role": role, "content": content} for role, content in chat]} for chat in turns]
    source = tree(tmp_path, {"chats.jsonl": lines(*chats)}) / "chats.jsonl"
    flags = ["--model", model, "--length", 128, "--lr", 0.01]
    result = llama_launcher.python("examples/chat.py", source, tmp_path / "tokens", *flags, env=os.environ | OFFLINE)
    assert "1 chats are too long" in result.stdout and losses(result)[-1] < losses(result)[0]
    (batch,) = sf.tokens(tmp_path / "tokens", 10_000, overflow="fit").batch(1, collate=sf.packed_collate())
    learnt = trained().decode(batch["labels"][batch["labels"] >= 0].tolist(), skip_special_tokens=False)
    assert sorted(learnt.split(EOS)[:-1]) == sorted(content for chat in turns for _, content in chat[1::2])


def test_image_text(tmp_path, launcher):
    for shard in (0, 2):
        samples = {
            f"{shard:05d}{i:04d}": {"jpg": jpeg(i)[: 300 if i == 7 else None], "txt": b"picture %d" % i, "json": b"{}"}
            for i in range(32)
        }
        write_tar(
            tmp_path / f"{shard:05d}.tar",
            [(f"{key}.{f}", data) for key, each in samples.items() for f, data in each.items()],
        )
        (tmp_path / f"{shard:05d}_stats.json").write_text("{}")
    result = launcher.python("examples/image_text.py", f"{tmp_path}/{{00000..00002}}.tar", "--epochs", 5)
    assert losses(result)[-1] < losses(result)[0] and "['000000007', '000020007']" in result.stdout


# Runs curate.py, and notes what each rank computes its loss on.
WATCHED_CURATE = """
import os, sys
sys.path.insert(0, "examples")
import curate, torch

compute_loss = curate.compute_loss
batches = []

def watched(model, batch):
    batches.append(batch)
    return compute_loss(model, batch)

curate.compute_loss = watched
curate.main()
torch.save(batches, f"{__file__}.{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}")
"""


def write_like_img2dataset(folder, shards, per_shard):
    """Gives the score of each pair that was downloaded. The others have a row in the table, but no sample."""
    scores = {}
    for shard in range(shards):
        rows = []
        members = []
        for i in range(per_shard):
            key = f"{shard:05d}{i:04d}"
            failed = (shard + i) % 5 == 0
            rows.append(
                {"key": key, "status": "failed_to_download" if failed else "success", "aesthetic": i * 7 % 10 + 0.5}
            )
            if not failed:
                scores[key] = rows[-1]["aesthetic"]
                fields = {"jpg": jpeg(int(key)), "txt": b"alt text", "json": json.dumps(rows[-1]).encode()}
                members += [(f"{key}.{field}", data) for field, data in fields.items()]
        write_tar(folder / f"{shard:05d}.tar", members)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard:05d}.parquet")
        (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"count": per_shard}))
    return scores


def test_curate_from_downloads_to_resumed_training(tmp_path, launcher, minio, relay, monkeypatch):
    scores = write_like_img2dataset(tmp_path / "pairs", shards=6, per_shard=40)
    pairs = minio.upload(tmp_path / "pairs")
    out = minio.bucket()
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    cli("index", pairs)

    def shards_in_requests(method, pattern):
        found = (re.search(pattern, path) for each, path in relay.requests if each == method)
        return {int(match[1]) for match in found if match}

    duplicates = list(scores)[::9]
    chosen = sorted(key for key in scores if scores[key] > 5 and key not in duplicates)
    rows = [f"{key},picture {key}\n" for key in reversed(chosen)]
    (tmp_path / "captions.csv").write_text("key,caption\n" + "".join(rows))
    (tmp_path / "duplicates.txt").write_text("\n".join(duplicates))
    lists = ["--duplicates", tmp_path / "duplicates.txt", "--captions", tmp_path / "captions.csv"]
    assert (
        f"chose {len(chosen)} of {len(scores)}"
        in launcher.python("examples/curate.py", "choose", pairs, out, *lists).stdout
    )

    # Storage turns each rank's last shard away, and the ranks keep trying, so the kill comes with four finished.
    encode = ["examples/curate.py", "encode", pairs, out]
    relay.fault = lambda request: 503 if re.search(r"/latents/shard-00000[45]", request.path) else None
    killed = launcher.ranks(2, *encode, ok=False, kill_when=lambda: len(minio.fs.glob(f"{out}/latents/*.done")) == 4)
    assert killed.returncode == -signal.SIGKILL
    relay.fault = lambda request: None
    relay.requests.clear()
    assert f"{len(chosen)} samples have latents" in launcher.ranks(2, *encode).stdout
    source_tar = r"/data/(\d+)\.tar(\?|$)"
    assert shards_in_requests("GET", source_tar) == shards_in_requests("PUT", r"/latents/shard-(\d+)") == {4, 5}

    relay.requests.clear()
    (tmp_path / "watched.py").write_text(WATCHED_CURATE)
    train = [tmp_path / "watched.py", "train", pairs, out, "--epochs", 1, "--batch-size", 4]
    assert "saved in epoch 0" in launcher.ranks(2, *train, "--stop-after", 4).stdout
    assert launcher.ranks(3, *train).stdout == "resumed in epoch 0 on 3 ranks\nfinished epoch 0\n"
    assert shards_in_requests("GET", r"/latents/shard-(\d+)\.tar(\?|$)") and not shards_in_requests("GET", source_tar)

    def batches_on(world_size):
        paths = [tmp_path / f"watched.py.{rank}-of-{world_size}" for rank in range(world_size)]
        return [batch for path in paths for batch in torch.load(path, "cpu")]

    before = [key for batch in batches_on(2) for key in batch["__key__"]]
    after = [key for batch in batches_on(3) for key in batch["__key__"]]
    padding = -(len(chosen) - len(before)) % 3
    assert len(set(before)) == len(before) == 2 * 4 * 4
    assert sorted({*before, *after}) == chosen and len(before) + len(after) == len(chosen) + padding

    monkeypatch.syspath_prepend(ROOT / "examples")
    from curate import tokenize

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = torch.nn.Conv2d(3, 4, 8, stride=8)
    for batch in batches_on(2) + batches_on(3):
        for key, words, latent in zip(batch["__key__"], batch["txt"], batch["latent.npy"]):
            image = sf.image.Normalize()(sf.image.CenterCrop(64)(jpeg(int(key))))
            assert torch.allclose(latent.float(), encoder(image), atol=0.01)
            assert torch.equal(words, tokenize(f"picture {key}"))


def test_speech(tmp_path, launcher):
    numbered(
        tmp_path,
        40,
        flac=lambda i: (np.sin(np.arange(4000 + 300 * i) / (2 + i % 2)) / 2, 16000),
        txt=lambda i: "ab"[i % 2],
    )
    first, *_, last = losses(launcher.ranks(2, "examples/speech.py", tmp_path, "--batch-seconds", 2))
    assert last < first


def test_video(tmp_path, launcher):
    speeds = {"slow": video(20), "fast": video(20, size=(192, 128))}
    tree(tmp_path / "videos", {f"{name}/{i}.mp4": data for name, data in speeds.items() for i in range(8)})
    sf.write(tmp_path / "videos", tmp_path / "shards", labels="folders")
    first, *_, last = losses(launcher.python("examples/video.py", tmp_path / "shards", "--frames", 4, "--size", 24))
    assert last < first / 2


def test_segmentation(tmp_path, launcher):
    masks = [np.random.RandomState(i).randint(0, 3, (3, 4), np.uint8).repeat(16, 0).repeat(16, 1) for i in range(32)]
    sf.write([{"jpg": 255 * np.eye(3, dtype=np.uint8)[mask], "png": mask} for mask in masks], tmp_path)
    assert losses(launcher.python("examples/segmentation.py", tmp_path, "--classes", 3, "--size", 32))[-1] < 0.25


def test_tabular(tmp_path, launcher):
    rng = random.Random(0)
    (tmp_path / "a.csv").write_text(
        "".join(f"{rng.gauss(i % 3, 0.2)},{rng.random()},kind-{i % 3}\n" for i in range(300))
    )
    assert (
        losses(launcher.python("examples/tabular.py", tmp_path / "a.csv", tmp_path / "shards", "--features", 2))[-1]
        < 0.4
    )


def test_the_gpu_benchmark_runs_on_a_cpu(launcher):
    flags = ["--device", "cpu", "--batch-size", 2, "--steps", 1, "--depths", 1]
    output = launcher.python("-m", "tools.bench.gpu", *flags).stdout
    assert all(part in output for part in ("host to device", "fed by shardflow", "fed by webdataset"))


def test_the_compose_file_is_valid_and_its_commands_run(minio):
    path = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".cache/tools/bin"), os.environ["PATH"]])
    compose = shutil.which("docker-compose", path=path)
    require(compose, "docker-compose is not installed; `make test` fetches it with micromamba, mamba or conda")
    config = run(
        [compose, "-f", "docker/compose.yaml", "config", "--format", "json"],
        env=os.environ | {"S3_SECRET": "from-outside"},
    )
    services = json.loads(config.stdout)["services"]
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"]
    assert services["train"]["environment"]["AWS_SECRET_ACCESS_KEY"] == "from-outside"
    environment = os.environ | {"PATH": path, "AWS_ENDPOINT_URL": minio.endpoint, "PET_MASTER_PORT": str(free_port())}
    outputs = [run(services[name]["command"], env=environment).stdout for name in ("write", "train")]
    assert "wrote 2,000 samples" in outputs[0] and "epoch 2: accuracy" in outputs[1]


def test_the_other_deployment_files_hold_together():
    for sources in re.findall(r"^COPY (?!--)(.+) \S+$", (ROOT / "docker/Dockerfile").read_text(), re.M):
        for name in sources.split():
            assert (ROOT / name).exists() and f"!{name}" in (ROOT / ".dockerignore").read_text()
    (container,) = yaml.safe_load((ROOT / "docker/kubernetes.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]
    assert (ROOT / container["command"][-1]).exists()
    assert not run(["bash", "-n", "docker/slurm.sbatch"]).stderr
