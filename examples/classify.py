"""Image classification that survives pre-emption. Run it again, on any number of GPUs, and it goes on.

shardflow write photos/train s3://bucket/train --labels folders
shardflow write photos/val s3://bucket/val --labels folders
torchrun --nproc-per-node 8 examples/classify.py s3://bucket/train s3://bucket/val --checkpoint s3://bucket/last.pt
"""

import argparse
import signal
import sys
import threading

import torch
import torch.distributed as dist
from common import Checkpoint, ranks, say
from torch import nn

import shardflow as sf


def small_cnn(classes):
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def validate(model, loader, device):
    """Exact on any number of ranks: padding is masked out, and all ranks use the same running statistics."""
    for buffer in model.eval().buffers():
        dist.broadcast(buffer, 0)
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for (images, labels), valid in loader:
        counts += torch.stack([((model(images).argmax(1) == labels) & valid).sum(), valid.sum()])
    dist.all_reduce(counts)
    model.train()
    return counts.tolist()


def run(options, device):
    def loader(pipe, crop):
        batches = pipe.decode(jpg=crop).to_tuple("jpg", "cls").batch(options.batch_size)
        return sf.Loader(batches, device=device, normalize=sf.image.Normalize())

    source = sf.shards(options.train)
    train = loader(source.shuffle(), sf.image.RandomResizedCrop(options.size, scale=(0.6, 1), flip=True))
    val = loader(sf.shards(options.val, uneven="mask"), sf.image.CenterCrop(options.size, resize=options.size * 8 // 7))
    model = small_cnn(len(source.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint = Checkpoint(options.checkpoint, model=model, optimizer=optimizer, loader=train)
    if checkpoint.load():
        say(f"resumed in epoch {train.epoch} on {dist.get_world_size()} ranks")
    parallel, stopping = nn.parallel.DistributedDataParallel(model), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())

    for epoch in range(train.epoch, options.epochs):
        optimizer.param_groups[0]["lr"] = 6e-3 * (1 - epoch / options.epochs) ** 2
        for step, (images, labels) in enumerate(train, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images), labels).backward()
            optimizer.step()
            # The signal reaches the ranks at different moments, so they agree on the step at which to stop.
            dist.all_reduce(stop := torch.tensor(int(stopping.is_set()), device=device))
            if stop or step % options.save_every == 0:
                checkpoint.save()
            if stop:
                say(f"saved in epoch {epoch}, and stopping")
                return False
        checkpoint.save()
        right, total = validate(model, val, device)
        say(f"epoch {epoch}: accuracy {right / total:.1%} of {total}")
    return True


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--save-every", type=int, default=500)
    options = parser.parse_args(arguments)
    with ranks() as device:
        finished = run(options, device)
    if not finished:
        sys.exit(128 + signal.SIGTERM)  # so that the scheduler starts the job again


if __name__ == "__main__":
    main()
