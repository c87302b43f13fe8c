"""Speech recognition with CTC, on batches of similar duration. Needs the [audio] extra.

shardflow write clips/ shards/speech          # a.flac beside a.txt
python examples/speech.py shards/speech
"""

import argparse
import io

import soundfile
from common import ranks, train
from torch import nn

import shardflow as sf

LETTERS, HOP = " 'abcdefghijklmnopqrstuvwxyz", 320
AUDIO = "flac;wav;ogg;mp3"


def seconds(sample):
    """From the header alone. The audio is decoded later, by the workers."""
    return soundfile.info(io.BytesIO(sample["audio"])).duration


def waveform(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(1)


def letters(data):
    return [1 + LETTERS.index(letter) for letter in data.decode().lower() if letter in LETTERS]


def compute_loss(model, batch):
    (waves, frames), (targets, lengths) = batch["audio"], batch["txt"]
    scores = model(waves[:, None]).permute(2, 0, 1).log_softmax(2)
    return nn.functional.ctc_loss(scores, targets, frames // HOP, lengths, zero_infinity=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-seconds", type=float, default=60)
options = parser.parse_args()

with ranks() as device:
    pipe = sf.shards(options.source, fields=[AUDIO, "txt"]).shuffle().rename(audio=AUDIO)
    pipe = pipe.bucket(seconds, budget=options.batch_seconds, collate=sf.pad_collate()).decode(
        audio=waveform, txt=letters
    )
    model = nn.Sequential(nn.Conv1d(1, 64, HOP, HOP), nn.GELU(), nn.Conv1d(64, 1 + len(LETTERS), 5, padding=2))
    # The ranks get different numbers of batches, and the loader evens them out.
    with sf.Loader(pipe, device=device) as loader:
        train(model, device, loader, compute_loss, options.epochs)
