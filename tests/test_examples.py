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
import yaml

import shardflow as sf
from tests.conftest import require
from tests.support.data import jpeg, numbered, write_tar
from tests.support.minio import ROOT, free_port
from tests.support.ranks import python, run, torchrun, torchrun_command


def losses(result):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]


def test_the_demo_learns():
    accuracies = re.findall(r"accuracy ([\d.]+)% of 200", python("examples/demo.py", 1000).stdout)
    assert len(accuracies) == 8 and float(accuracies[-1]) > 50


def test_classify_saves_on_sigterm_and_goes_on_at_another_size(tmp_path):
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
    output = python(*arguments, "--epochs", epoch + 2).stdout
    assert re.match(f"resumed in epoch ({epoch}|{epoch + 1}) on 1 ranks", output) and output.endswith("of 81\n")


def test_language_model(tmp_path, minio):
    web, code = (
        numbered(tmp_path / name, 50, txt=lambda i, name=name: f"some {name} text {i}. " * 9)
        for name in ("web", "code")
    )
    sources, environment = (
        [f"web=3={web}", f"code=1={minio.upload(code)}"],
        os.environ | {"AWS_ENDPOINT_URL": minio.endpoint},
    )
    result = python("examples/language_model.py", *sources, "--steps", 8, env=environment)
    assert losses(result)[-1] < losses(result)[0] and "mix/code/share 0.2" in result.stdout


def test_image_text(tmp_path):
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
    result = python("examples/image_text.py", f"{tmp_path}/{{00000..00002}}.tar", "--epochs", 5)
    assert losses(result)[-1] < losses(result)[0] and "['000000007', '000020007']" in result.stdout


def test_speech(tmp_path):
    numbered(
        tmp_path,
        40,
        flac=lambda i: (np.sin(np.arange(4000 + 300 * i) / (2 + i % 2)) / 2, 16000),
        txt=lambda i: "ab"[i % 2],
    )
    first, *_, last = losses(torchrun(2, "examples/speech.py", tmp_path, "--batch-seconds", 2))
    assert last < first


def test_tabular(tmp_path):
    rng = random.Random(0)
    (tmp_path / "a.csv").write_text(
        "".join(f"{rng.gauss(i % 3, 0.2)},{rng.random()},kind-{i % 3}\n" for i in range(300))
    )
    assert losses(python("examples/tabular.py", tmp_path / "a.csv", tmp_path / "shards", "--features", 2))[-1] < 0.4


def test_the_gpu_benchmark_runs_on_a_cpu():
    output = python("-m", "tools.bench.gpu", "--device", "cpu", "--batch-size", 2, "--steps", 1, "--depths", 1).stdout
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
