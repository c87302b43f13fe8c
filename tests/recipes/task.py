"""The task that the manual's recipes train. It logs each batch, and rank 1 dies at step KILL_AT."""

import json
import os
import signal

import torch

import shardflow as sf

EPOCHS, SAVE_EVERY = 2, 3
FILTERED = bool(os.environ.get("FILTERED"))
STEPS_PER_EPOCH = 6 if FILTERED else None
steps = 0


def make_pipeline(source=None, filtered=FILTERED, **layout):
    pipe = sf.shards(source or os.environ["SHARDS"], **layout).shuffle().decode().to_tuple("cls")
    return (pipe.filter(lambda sample: sample[0] % 3) if filtered else pipe).batch(4)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 1)


def compute_loss(model, batch):
    global steps
    steps += 1
    if os.environ["RANK"] == "1" and str(steps) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{os.environ['LOG']}-{os.environ['RANK']}", "a") as log:
        print(json.dumps(batch[0].tolist()), file=log)
    inputs = batch[0][:, None] / 50
    return ((model(inputs) - inputs.sin()) ** 2).mean()
