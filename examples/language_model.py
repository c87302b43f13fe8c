"""Language-model pretraining on a blend of sources, tokenized and packed on the fly.

shardflow write web.jsonl shards/web --field txt=text
shardflow write code.jsonl shards/code --field txt=text
python examples/language_model.py web=3=shards/web code=1=shards/code
"""

import argparse

from common import ranks, say, train
from torch import nn

import shardflow as sf

EOS, VOCABULARY, LENGTH = 256, 257, 128


def tokenize(text):
    """Bytes, for want of a download. Any tokenizer can stand here: it is sent to each worker once."""
    return list(text.encode())


class Model(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.layer, self.head = (
            nn.TransformerEncoderLayer(width, 1, 4 * width, 0, batch_first=True),
            nn.Linear(width, VOCABULARY),
        )

    def forward(self, tokens, positions, segments):
        # A token sees only the earlier tokens of its own document.
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        return self.head(self.layer(self.tokens(tokens) + self.positions(positions), ~visible))


def compute_loss(model, batch):
    tokens, segments = batch["txt"], batch["segment_ids"]
    targets = tokens[:, 1:].masked_fill(segments[:, 1:] != segments[:, :-1], -100)
    return nn.functional.cross_entropy(model(tokens, batch["position_ids"], segments)[:, :-1].transpose(1, 2), targets)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("sources", nargs="+", metavar="NAME=WEIGHT=URL", type=lambda text: text.split("=", 2))
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

with ranks() as device:
    sources = {name: sf.shards(url, fields="txt").shuffle().decode() for name, _, url in options.sources}
    pipe = sf.mix(sources, {name: float(weight) for name, weight, _ in options.sources})
    pipe = pipe.map_dict(txt=tokenize).pack(LENGTH, "txt", eos=EOS).batch(16)
    with sf.Loader(pipe, device=device, steps_per_epoch=options.steps) as loader:
        train(Model(), device, loader, compute_loss, options.epochs)
        say(", ".join(f"{name} {value:.2f}" for name, value in loader.stats().items() if name.startswith("mix/")))
