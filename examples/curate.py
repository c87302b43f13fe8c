"""From img2dataset's output to training on latents and new captions. The shards are never rewritten.

shardflow index s3://bucket/pairs
python examples/curate.py choose s3://bucket/pairs s3://bucket/curated --duplicates keys.txt --captions captions.csv
torchrun --nproc-per-node 8 examples/curate.py encode s3://bucket/pairs s3://bucket/curated
torchrun --nproc-per-node 8 examples/curate.py train s3://bucket/pairs s3://bucket/curated

After a kill, run the same command again, on any number of GPUs.
"""

import argparse
import zlib

import torch
import torch.distributed as dist
from classify import Checkpoint
from common import ranks, say
from torch import nn

import shardflow as sf

WORDS = 4096
LATENT = (4, 8, 8)


def choose(options, device):
    """Writes a view of the good pairs, and a side set with their new captions. One rank does it all."""
    if dist.get_rank() == 0:
        view = f"{options.out}/view"
        table = f"{options.pairs}/*.parquet"
        chosen = sf.select(options.pairs, view, table=table, where=options.where, exclude=options.duplicates)
        sf.attach(options.pairs, f"{options.out}/captions", options.captions, fields={"txt": "caption"}, view=view)
        say(f"chose {chosen.samples} of {chosen.of}")


def encode(options, device):
    """Writes a side set with the chosen images' latents. The ranks share the shards, and keep finished ones."""
    encoder = nn.Conv2d(3, LATENT[0], 8, stride=8).to(device)  # in the place of your autoencoder

    @torch.no_grad()
    def latents(batch):
        return {"latent.npy": encoder(batch["jpg"]).half()}

    pipe = sf.shards(options.pairs, view=f"{options.out}/view", fields=["jpg"])
    pipe = pipe.decode(jpg=sf.image.CenterCrop(64)).batch(64)
    done = sf.annotate(pipe, f"{options.out}/latents", latents, device=device, normalize=sf.image.Normalize())
    say(f"{done.samples} samples have latents")


def tokenize(caption):
    words = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in caption.lower().split()[:16]]
    return torch.tensor(words + [0] * (16 - len(words)))


def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch["txt"]), batch["latent.npy"].float())


def train(options, device):
    """The side sets have both fields, so no image is read."""
    sides = [f"{options.out}/captions", f"{options.out}/latents"]
    pipe = sf.shards(options.pairs, view=f"{options.out}/view", join=sides, fields=["txt", "latent.npy"])
    pipe = pipe.shuffle().decode().map_dict(txt=tokenize).batch(options.batch_size)
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 256, padding_idx=0), nn.Unflatten(1, LATENT)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    with sf.Loader(pipe, device=device) as loader:
        checkpoint = Checkpoint(f"{options.out}/last.pt", model=model, optimizer=optimizer, loader=loader)
        if checkpoint.load():
            say(f"resumed in epoch {loader.epoch} on {dist.get_world_size()} ranks")
        parallel = nn.parallel.DistributedDataParallel(model)
        steps = 0
        for epoch in range(loader.epoch, options.epochs):
            for batch in loader:
                loss = compute_loss(parallel, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                steps += 1
                if steps % options.save_every == 0 or steps == options.stop_after:
                    checkpoint.save()
                    say(f"saved in epoch {epoch}: loss {loss:.4f}")
                if steps == options.stop_after:
                    return
            checkpoint.save()
            say(f"finished epoch {epoch}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)

    def command(run):
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__)
        subparser.add_argument("pairs", help="indexed shards, with a Parquet file beside each")
        subparser.add_argument("out", help="a folder for the view, the side sets and the checkpoint")
        subparser.set_defaults(run=run)
        return subparser

    choosing = command(choose)
    choosing.add_argument("--where", default="aesthetic > 5", help="SQL over the Parquet files")
    choosing.add_argument("--duplicates", help="a text file with a key on each line")
    choosing.add_argument("--captions", required=True, help="a table with the columns key and caption")
    command(encode)
    training = command(train)
    training.add_argument("--epochs", type=int, default=3)
    training.add_argument("--batch-size", type=int, default=64)
    training.add_argument("--save-every", type=int, default=500)
    training.add_argument("--stop-after", type=int, metavar="STEPS", help="to fit into a scheduler's time limit")
    options = parser.parse_args()
    with ranks() as device:
        options.run(options, device)


if __name__ == "__main__":
    main()
