"""Fine-tuning on chats, packed whole into rows, with a loss only on the assistant's turns.

torchrun --nproc-per-node 8 examples/chat.py chats.jsonl tokens/chats

Each line is like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}.
It needs transformers, and a model whose chat template does not rewrite earlier turns.
"""

import argparse
import functools

import torch.distributed as dist
import transformers
from common import packed_loss, ranks, say, train

import shardflow as sf


@functools.cache
def tokenizer_of(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def encode(model, row):
    def ids(messages, **options):
        return tokenizer_of(model).apply_chat_template(messages, return_dict=False, **options)

    messages = row["messages"]
    input_ids = ids(messages)
    loss_mask = [0] * len(input_ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:turn], add_generation_prompt=True))
            stop = len(ids(messages[: turn + 1]))
            loss_mask[start:stop] = [1] * (stop - start)
    return {"input_ids": input_ids, "loss_mask": loss_mask}


def run(options, device):
    if dist.get_rank() == 0:  # a second run finds this done
        sf.tokenize(options.chats, options.out, functools.partial(encode, options.model), shuffle=True)
    dist.barrier()

    rows = sf.tokens(options.out, options.length, overflow="fit", too_long="drop").shuffle()
    with sf.Loader(rows.batch(options.batch_size, collate=sf.packed_collate()), device=device) as loader:
        say(f"{len(loader):,} steps an epoch; {loader.stats()['too_long_documents']:,} chats are too long")
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        train(model.train(), device, loader, packed_loss, options.epochs, options.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", help="in any form that `shardflow write` reads")
    parser.add_argument("out", help="a folder for the token set")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-5)
    with ranks() as device:
        run(parser.parse_args(), device)
