"""Language-model pretraining on a scheduled blend. Run it again, on any number of GPUs, and it is the same run.

torchrun --nproc-per-node 8 examples/language_model.py fineweb/ code.jsonl.zst s3://bucket/run

It needs transformers. For a large corpus, run `shardflow tokenize` beforehand, on many machines.
"""

import argparse
import functools

import torch
import torch.distributed as dist
import transformers
from common import Checkpoint, packed_loss, ranks, say

import shardflow as sf

WEIGHTS = {"web": 0.8, "code": 0.2}
LATE_WEIGHTS = {"web": 0.5, "code": 0.5}  # for the last quarter
LANES = 8


def with_count(number, row):
    """Only to check the shares: the row's tokens, in the place of its source."""
    counts = torch.zeros(len(WEIGHTS), dtype=torch.int64)
    counts[number] = row["segment_ids"].count_nonzero()
    return row | {"counts": counts}


def make_blend(options, late_step):
    sources = {}
    for number, name in enumerate(WEIGHTS):
        rows = sf.tokens(f"{options.out}/{name}", options.length).shuffle()
        sources[name] = rows.map(functools.partial(with_count, number))
    return sf.mix(sources, WEIGHTS, schedule={late_step * options.global_batch: LATE_WEIGHTS})


def small_model(tokenizer):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = len(transformers.AutoTokenizer.from_pretrained(tokenizer))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))


class Tally(torch.nn.Module):
    """The steps so far, and each source's tokens before and after the change of weights. It is saved with the model."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("tokens", torch.zeros(2, len(WEIGHTS), dtype=torch.int64))

    def add(self, counts, is_late):
        dist.all_reduce(counts)
        self.tokens[int(is_late)] += counts
        self.steps += 1

    def report(self):
        for when, tokens in zip(("early", "late"), self.tokens):
            shares = ", ".join(f"{name} {count / tokens.sum():.2%}" for name, count in zip(WEIGHTS, tokens))
            say(f"{when} tokens: {shares}")


def run(options, device):
    if options.global_batch % dist.get_world_size() or options.global_batch % LANES:
        raise SystemExit(f"--global-batch must be a multiple of {LANES}, and of the number of ranks")
    if dist.get_rank() == 0:  # a second run finds this done
        for name in WEIGHTS:
            sf.tokenize(getattr(options, name), f"{options.out}/{name}", options.tokenizer, shuffle=True)
    dist.barrier()

    steps = options.tokens // (options.global_batch * options.length)
    late_step = steps * 3 // 4
    blend = make_blend(options, late_step)
    batches = blend.batch(options.global_batch // dist.get_world_size(), collate=sf.packed_collate()).take(steps)
    loader = sf.Loader(batches, lanes=LANES, device=device, mode="thread")
    epochs = blend.epochs_after(steps * options.global_batch)
    say(f"{len(loader):,} steps: " + ", ".join(f"{count:.2f} epochs of {name}" for name, count in epochs.items()))

    model = small_model(options.tokenizer).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    tally = Tally().to(device)
    checkpoint = Checkpoint(f"{options.out}/last.pt", model=model, optimizer=optimizer, loader=loader, tally=tally)
    if checkpoint.load():
        say(f"resumed after step {tally.steps} on {dist.get_world_size()} ranks")
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    with loader:
        for batch in loader if tally.steps < steps else ():
            tally.add(batch.pop("counts").sum(0), is_late=tally.steps >= late_step)
            loss = packed_loss(parallel, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if tally.steps % options.save_every == 0 or tally.steps == steps:
                checkpoint.save()
                dist.all_reduce(loss := loss.detach())
                say(f"step {tally.steps}: loss {loss / dist.get_world_size():.4f}")
    tally.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("web", help="text in any form that `shardflow write` reads")
    parser.add_argument("code", help="the same")
    parser.add_argument("out", help="a folder for the token sets and the checkpoint")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=1 << 20, help="to train on")
    parser.add_argument("--length", type=int, default=64, help="the tokens in a row")
    parser.add_argument("--global-batch", type=int, default=24, help="the rows in a step, over all ranks")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    with ranks() as device:
        run(options, device)


if __name__ == "__main__":
    main()
