"""Each guide leads from the files that it names to a run that resumes exactly."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardflow.archive.zstandard import zstd
from tests.support.data import jpeg, write_tar
from tests.support.docs import blocks, code, titled
from tests.support.media import sound, video
from tests.support.ranks import run, run_ranks
from tests.support.tokens import chat_model, text, tokenizer_folder
from tests.support.trees import lines, parquet, tree

SAVE_EVERY = 2
STOP_AT = 3


def photos(root):
    counts = {"train": 48, "val": 9}
    tree(root, {f"photos/{split}/{i % 3}/{i}.jpg": jpeg(i) for split, count in counts.items() for i in range(count)})


def pairs(root):
    keys = [f"{i:09d}" for i in range(60)]
    for shard in range(2):
        own = keys[30 * shard :][:30]
        members = [{f"{key}.jpg": jpeg(int(key)), f"{key}.json": b"{}", f"{key}.txt": b"old"} for key in own]
        members[15][f"{own[15]}.jpg"] = jpeg(0)[:200]
        write_tar(root / f"pairs/{shard:05d}.tar", [member for sample in members for member in sample.items()])
        tree(root, {f"pairs/{shard:05d}.parquet": parquet(key=own, width=[40 * int(key) for key in own])})
    captions = "".join(f"{key},picture {key}\n" for key in keys)
    tree(root, {"duplicates.txt": f"{keys[20]}\n", "recaptions.csv": f"key,caption\n{captions}"})


def corpus(root):
    tokenizer_folder(root / "model")
    (root / "model/config.json").write_text('{"model_type": "llama"}')
    programs = zstd.compress(lines(*({"content": f"print({i})"} for i in range(200))))
    tree(root / "corpus", {"web/0.parquet": parquet(text=list(map(text, range(300)))), "code.jsonl.zst": programs})


def chats(root):
    chat_model(root / "model")
    turns = [[{"role": "user", "content": text(i)}, {"role": "assistant", "content": f"row {i}"}] for i in range(40)]
    rows = [{"messages": messages} for messages in turns]
    tree(root / "chats", {"train.jsonl": lines(*rows), "val.jsonl": lines(*rows[:8])})


def recordings_and_videos(root):
    for i in range(24):
        recording = sound("FLAC", rate=8000, seconds=6 + i % 3, channels=1)
        tree(root / "recordings", {f"{i}.flac": recording, f"{i}.txt": "word " * (1 + i)})
    tree(root, {f"videos/{i % 2}/{i}.mp4": video(20 + i % 3) for i in range(12)})


class Stopped(Exception):
    """Stands for a kill."""


def train(script, stop_at=None):
    """The weights after each step of one run."""
    weights = []

    def note(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        weights.append(torch.nn.utils.parameters_to_vector(parameters).detach().clone())
        if len(weights) == stop_at:
            raise Stopped

    torch.manual_seed(0)
    with register_optimizer_step_post_hook(note):
        try:
            runpy.run_path(script, run_name="__main__")
        except Stopped:
            assert stop_at
    dist.barrier()
    return weights


def remove_checkpoints():
    if dist.get_rank() == 0:
        shutil.rmtree("tuned", ignore_errors=True)
        for path in Path().glob("*.pt"):
            path.unlink()
    dist.barrier()


def check_resuming(script):
    unbroken = train(script)
    remove_checkpoints()
    assert len(train(script, STOP_AT)) == STOP_AT
    resumed = train(script)
    assert len(unbroken) - STOP_AT <= len(resumed) <= len(unbroken) - SAVE_EVERY
    torch.testing.assert_close(resumed, unbroken[-len(resumed) :])


@pytest.mark.parametrize(
    ("guide", "make_files", "scripts", "world_size"),
    [
        ("classification", photos, ["train.py"], 2),
        ("image-text", pairs, ["train.py"], 2),
        ("pretraining", corpus, ["train.py"], 2),
        ("fine-tuning", chats, ["train.py"], 1),
        ("speech-video", recordings_and_videos, ["speech.py", "video.py"], 2),
        ("cluster", photos, ["train.py"], 2),
    ],
)
def test_a_guide_ends_in_a_run_that_resumes(guide, make_files, scripts, world_size, tmp_path, request):
    page = f"docs/guides/{guide}.md"
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    if "s3://" in code(page, "sh"):
        minio = request.getfixturevalue("minio")
        minio.fs.makedirs("bucket", exist_ok=True)
        environment["AWS_ENDPOINT_URL"] = minio.endpoint
    make_files(tmp_path)
    sources = {title: source for _, title, source in blocks(page) if title}
    sources["loop.py"] = titled("docs/guides/classification.md", "loop.py")
    for name, source in sources.items():
        (tmp_path / name).write_text(re.sub(r"(SAVE_EVERY = |save_steps=)500", rf"\g<1>{SAVE_EVERY}", source))
    assert "Traceback" not in run(["sh", "-ec", code(page, "sh")], cwd=tmp_path, env=os.environ | environment).stderr

    def on_rank(rank):
        os.environ.update(environment, WORLD_SIZE=str(world_size))
        os.chdir(tmp_path)
        sys.path.insert(0, str(tmp_path))
        dist.init_process_group = lambda backend: None  # the ranks are joined already, and stay so from run to run
        exec(code(page, "python"), {"__name__": "__main__"})
        for script in scripts:
            check_resuming(script)
        return True

    assert run_ranks(on_rank, world_size) == [True] * world_size
