"""The task that the manual's recipes train. It logs each batch, and rank 1 dies at step KILL_AT."""

import json
import os
import signal
from pathlib import Path

import torch

import shardflow as sf

EPOCHS, SAVE_EVERY = 2, 3
FILTERED = bool(os.environ.get("FILTERED"))
STEPS_PER_EPOCH = 6 if FILTERED else None
GLOBAL_BATCH = 12
steps = 0


def make_pipeline(source=None, filtered=FILTERED, **layout):
    pipe = sf.shards(source or os.environ["SHARDS"], **layout).shuffle().decode().to_tuple("cls")
    return (pipe.filter(lambda sample: sample[0] % 3) if filtered else pipe).batch(4)


def make_rows():
    """A filter, a mix and packing. The rows' numbers stand where the other pipeline has its labels."""
    source = sf.shards(os.environ["SHARDS"]).shuffle().decode().to_tuple("cls")
    sources = {"some": source.filter(lambda sample: sample[0] % 3), "all": source}
    blend = sf.mix(sources, {"some": 2, "all": 1}, schedule={60: {"some": 1, "all": 1}}, max_epochs=2)
    documents = blend.map(lambda sample: [sample[0]] * (1 + sample[0] % 5))
    return documents.pack(3).map(lambda row, rng: (row["tokens"].sum().item() + rng.random(),), rng=True)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 1)


def make_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"  # as newer models say, so that the Trainer counts their labels rightly
    return model


def compute_loss(model, batch):
    global steps
    steps += 1
    killed = Path(f"{os.environ['LOG']}-killed")  # Ray starts the ranks again by itself
    if os.environ["RANK"] == "1" and str(steps) == os.environ.get("KILL_AT") and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = batch[0][:, None].float() / 50
    loss = ((model(inputs) - inputs.sin()) ** 2).mean()
    for suffix, value in (("", batch[0]), ("-loss", loss)):
        with open(f"{os.environ['LOG']}-{os.environ['RANK']}{suffix}", "a") as log:
            print(json.dumps(value.tolist()), file=log)
    return loss
