"""Action recognition on random clips. Only the frames of a clip, and those that they lean on, are decoded.

shardflow write kinetics/train shards/kinetics --labels folders
torchrun --nproc-per-node 8 examples/video.py shards/kinetics
"""

import argparse

from common import ranks, train
from torch import nn

import shardflow as sf


def small_network(classes):
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 32)):
        layers += nn.Conv3d(before, after, 3, (1, 2, 2), 1), nn.BatchNorm3d(after), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, classes))


def compute_loss(model, batch):
    clips, labels = batch  # [batch, frames, 3, height, width]
    return nn.functional.cross_entropy(model(clips.transpose(1, 2)), labels)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("shards")
parser.add_argument("--frames", type=int, default=8)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

with ranks() as device:
    videos = "mp4;mkv;webm;avi;mov"
    clip = sf.video.Clip(options.frames, stride=2, size=sf.image.RandomResizedCrop(options.size, scale=(0.5, 1)))
    source = sf.shards(options.shards, errors="replace")  # downloaded videos are often cut
    pipe = source.shuffle().decode({videos: clip}).to_tuple(videos, "cls").batch(8)
    with sf.Loader(pipe, device=device, normalize=sf.image.Normalize()) as loader:
        train(small_network(len(source.classes)), device, loader, compute_loss, options.epochs)
