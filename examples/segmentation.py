"""Semantic segmentation. Each mask is cropped and flipped with its photo, and keeps its labels.

shardflow write voc shards/voc --file 'jpg=JPEGImages/*.jpg' --file 'png=SegmentationClass/*.png' --errors skip
torchrun --nproc-per-node 8 examples/segmentation.py shards/voc --classes 21
"""

import argparse

from common import ranks, train
from torch import nn

import shardflow as sf

UNLABELLED = 255


def small_network(classes):
    layers = []
    for before, dilation in ((3, 1), (32, 2), (32, 4)):
        layers += nn.Conv2d(before, 32, 3, padding=dilation, dilation=dilation), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(32, classes, 1))


def compute_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["jpg"]), batch["png"][:, 0].long(), ignore_index=UNLABELLED)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("shards")
parser.add_argument("--classes", type=int, required=True)
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

with ranks() as device:
    crop = sf.image.RandomResizedCrop(options.size, scale=(0.3, 1), flip=True)
    pipe = sf.shards(options.shards).shuffle().decode(jpg=crop, png=sf.image.Mask("jpg")).batch(8)
    with sf.Loader(pipe, device=device, normalize=sf.image.Normalize(only="jpg")) as loader:
        train(small_network(options.classes), device, loader, compute_loss, options.epochs)
