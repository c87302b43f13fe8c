"""Inputs for the tests."""

import io
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import shardflow as sf


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """Members are (name, data), or TarInfo objects for those without data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size, info.mtime = len(member[1]), 1.5 if format == tarfile.PAX_FORMAT else 1
                archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def write_tar(path, members, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar_bytes(members, **options))
    return path


def numbered_tars(folder, sizes, first=0, filler=0):
    """Plain TARs with these sample counts and no index. Sample i has key f"{i:06d}", cls i, and a txt."""
    for shard, size in enumerate(sizes):
        numbers, first = range(first, first + size), first + size
        fields = [(i, {"cls": b"%d" % i, "txt": b"text %d" % i + b"." * filler}) for i in numbers]
        write_tar(
            Path(folder) / f"{shard:03d}.tar", [(f"{i:06d}.{f}", v) for i, each in fields for f, v in each.items()]
        )
    return folder


def numbered(folder, count, per_shard=10, first=0, **makers):
    """Indexed shards. Sample i has key f"{i:06d}", cls i, and a field for each maker, which is called with i."""
    with sf.ShardWriter(folder, max_samples=per_shard) as out:
        for i in range(first, first + count):
            out.write({"__key__": f"{i:06d}", "cls": i, **{field: make(i) for field, make in makers.items()}})
    return folder


def picture(seed=0, size=(96, 64), mode="RGB"):
    """Smooth, like a photo."""
    coarse = np.random.RandomState(seed).randint(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).convert(mode)


def saved(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def jpeg(seed=0, size=(96, 64), **options):
    return saved(picture(seed, size), **options)


def flip_bit(path, offset, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1 << bit
    Path(path).write_bytes(data)


def damage(folder, marker):
    """Flip a bit in the one place where these bytes stand in a folder's shards."""
    (path,) = [path for path in Path(folder).glob("*.tar") if marker in path.read_bytes()]
    flip_bit(path, path.read_bytes().index(marker))
    return path


def plain(value):
    """A form that == can compare, without what depends on where the shards are."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items() if name != "__url__"}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def flat(value):
    value = plain(value)
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


def ids(source, **options):
    """A shuffled pipeline of 1-tuples of each sample's number."""
    return sf.shards(source, **options).shuffle().decode().to_tuple("cls")


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
