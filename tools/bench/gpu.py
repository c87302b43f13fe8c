"""The GPU benchmark. It needs only shardflow's own dependencies: python -m tools.bench.gpu [--photos FOLDER]"""

import argparse
import functools
import io
import itertools
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch import nn

import shardflow as sf
from tools.bench import data


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()

        def conv(a, b, size, stride=1):
            return [nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b)]

        layers = (
            *conv(before, width, 1),
            nn.ReLU(),
            *conv(width, width, 3, stride),
            nn.ReLU(),
            *conv(width, 4 * width, 1),
        )
        self.main = nn.Sequential(*layers)
        self.skip = nn.Sequential(*(conv(before, 4 * width, 1, stride) if before != 4 * width else ()))

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def resnet(depths):
    layers, before = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(Bottleneck(before, 64 << stage, 2 if stage and not number else 1))
            before = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


def drawn_photos(folder):
    """Stand-ins of ImageNet's usual size in pixels and bytes."""
    rng = np.random.RandomState(0)
    for i in range(50):
        smooth = Image.fromarray(rng.randint(0, 200, (30, 40, 3), np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        )
        Image.fromarray(np.asarray(smooth) + rng.randint(0, 40, (375, 500, 3), np.uint8)).save(
            folder / f"{i}.jpg", quality=93
        )
    return folder


def pillow_crop(sample):
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    area, aspect = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    width, height = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + width, top + height)))
    return torch.from_numpy(pixels[:, :: random.choice([1, -1])].transpose(2, 0, 1).copy()), int(sample["cls"])


def rate(batches, step, steps, device):
    """Steps a second: the median of three runs, after a warm one."""
    rates = []
    for _ in range(4):
        started = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize()
        rates.append(steps / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def copies(options, device):
    batch = torch.zeros(options.batch_size, 3, 224, 224, dtype=torch.uint8)
    pinned = batch.pin_memory() if device.type == "cuda" else batch
    bare = rate(itertools.repeat(pinned), lambda x: x.to(device, non_blocking=True, copy=True), options.steps, device)
    with sf.Loader(sf.from_dataset([batch]).repeat(), device=device, mode="thread") as loader:
        ours = rate(iter(loader), lambda x: None, options.steps, device)
    size = batch.numel() / 1e9
    print(f"host to device: a bare pinned copy {bare * size:.1f} GB/s; the loader, pinning too, {ours * size:.1f} GB/s")


def _rate_on(cores, pipe, device, steps):
    """In a process of its own, which is kept to so many cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with sf.Loader(pipe, device=device) as loader:
        return rate(endless(loader), lambda batch: None, steps, device)


def scaling(options, device, shards):
    pipe = photos(shards, options.batch_size)
    rates = {}
    for cores in (count for count in (1, 2, 4, 8, 16) if count <= data.CORES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            steps = max(2, options.steps * cores // 4)  # many times what is made ahead
            rates[cores] = process.submit(_rate_on, cores, pipe, device, steps).result() * options.batch_size
        print(f"the loader alone on {cores} cores: {rates[cores]:,.0f} photos/s, {rates[cores] / rates[1]:.1f}x")


def photos(shards, batch_size):
    pipe = sf.shards(shards).shuffle().decode(jpg=sf.image.RandomResizedCrop(224, flip=True)).to_tuple("jpg", "cls")
    return pipe.batch(batch_size, drop_last=True)


def training(options, device, shards):
    model = resnet(options.depths).to(device, memory_format=torch.channels_last)
    optimizer, normalize = torch.optim.SGD(model.parameters(), 0.01, 0.9), sf.image.Normalize()

    def step(batch):
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(normalize(images).contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores.float(), labels).backward()
        optimizer.step()

    pipe = photos(shards, options.batch_size)
    dataset = (
        wds.WebDataset(sorted(map(str, shards.glob("*.tar"))), resampled=True, shardshuffle=False)
        .shuffle(1000)
        .map(pillow_crop)
    )
    theirs = torch.utils.data.DataLoader(
        dataset, options.batch_size, num_workers=data.CORES, pin_memory=device.type == "cuda"
    )
    ceiling = rate(itertools.repeat([part.to(device) for part in next(iter(pipe))]), step, options.steps, device)
    print(f"training on a batch already on the device: {ceiling * options.batch_size:,.0f} samples/s")
    with sf.Loader(pipe, device=device) as loader:
        print(
            f"fed by shardflow: {rate(endless(loader), step, options.steps, device) / ceiling:.1%} of that (target 98%)"
        )
    with sf.Loader(pipe, device=device, mode="process") as loader:
        print(f"through worker processes: {rate(endless(loader), step, options.steps, device) / ceiling:.1%} of that")
    print(f"fed by webdataset: {rate(iter(theirs), step, options.steps, device) / ceiling:.1%} of that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default some are drawn")
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only shows that the script runs")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--depths", type=int, nargs="+", default=[3, 4, 6, 3], help="by default ResNet-50's")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA device\n")
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name() if options.device.type == "cuda" else "no GPU", f"with {data.CORES} cores")
    with tempfile.TemporaryDirectory() as name:
        files, shards = data.photo_files(options.photos or drawn_photos(Path(name))), Path(name, "shards")
        shards.mkdir()
        data.write_shards(shards, functools.partial(data.photo, files), 32 * options.batch_size, options.batch_size)
        copies(options, options.device)
        training(options, options.device, shards)
        scaling(options, options.device, shards)


if __name__ == "__main__":
    main()
