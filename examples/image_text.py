"""Contrastive training on image-text pairs as img2dataset leaves them: with gaps between shards, and some bad files.

shardflow index 'pairs/{00000..00099}.tar' --skip-missing
python examples/image_text.py 'pairs/{00000..00099}.tar'
"""

import argparse
import zlib

import torch
from classify import small_cnn
from common import ranks, say, train
from torch import nn

import shardflow as sf

WORDS = 4096


def tokenize(caption):
    words = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in caption.lower().split()[:16]]
    return torch.tensor(words + [0] * (16 - len(words)))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = small_cnn(32), nn.EmbeddingBag(WORDS, 32, padding_idx=0)

    def forward(self, images, words):
        return 10 * nn.functional.normalize(self.image(images)) @ nn.functional.normalize(self.text(words)).T


def compute_loss(model, batch):
    similarity = model(*batch)
    pairs = torch.arange(len(similarity), device=similarity.device)
    return (nn.functional.cross_entropy(similarity, pairs) + nn.functional.cross_entropy(similarity.T, pairs)) / 2


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

with ranks() as device:
    # Replacing a bad sample, unlike skipping it, keeps len() and one small state for all ranks.
    pipe = sf.shards(options.source, missing="skip", errors="replace", fields=["jpg;png;webp", "txt"]).shuffle()
    pipe = pipe.decode({"jpg;png;webp": sf.image.RandomResizedCrop(64, scale=(0.8, 1))}).map_dict(txt=tokenize)
    pipe = pipe.to_tuple("jpg;png;webp", "txt").batch(32, drop_last=True)
    with sf.Loader(pipe, device=device, normalize=sf.image.Normalize()) as loader:
        train(Towers(), device, loader, compute_loss, options.epochs)
        say(f"replaced on this rank: {sorted({failure.key for failure in loader.failures})[:20]}")
