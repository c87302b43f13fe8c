"""From a CSV with no header and a label in its last column to an MLP, by feature vectors and one-hot targets.

python examples/tabular.py iris.csv shards/iris --features 4
"""

import argparse

import torch
import torch.distributed as dist
from common import ranks, train
from torch import nn

import shardflow as sf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("table")
parser.add_argument("shards")
parser.add_argument("--features", type=int, required=True, help="how many columns stand before the label")
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

with ranks() as device:
    if dist.get_rank() == 0:  # a second run finds the shards finished
        columns = {"npy": list(range(options.features)), "cls": options.features}
        sf.write(options.table, options.shards, header=False, fields=columns, labels="names", shuffle=True)
    dist.barrier()

    source = sf.shards(options.shards)
    targets = torch.eye(len(source.classes))
    pipe = source.shuffle().decode().to_tuple("npy", "cls").batch(32).map(lambda batch: (batch[0], targets[batch[1]]))
    model = nn.Sequential(nn.Linear(options.features, 32), nn.ReLU(), nn.Linear(32, len(targets)))
    with sf.Loader(pipe, device=device, mode="thread") as loader:
        train(
            model,
            device,
            loader,
            lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
            options.epochs,
        )
