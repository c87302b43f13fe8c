"""Samples in the terminal: a line for each field, or one field's raw bytes."""

import sys
from typing import Any

import numpy as np

from shardflow.archive.grouping import find_field
from shardflow.catalog.dataset import ShardSet
from shardflow.cli.sample_lookup import Shown
from shardflow.cli.wording import shorten
from shardflow.errors import SampleError, ShardflowError, printable
from shardflow.fields import base, pillow, video
from shardflow.fields.decode import decoder_for
from shardflow.limits import format_size


def fields_of(sample: dict[str, Any]) -> list[str]:
    return [name for name in sample if name not in ("__key__", "__url__")]


def describe(field: str, data: bytes, shards: ShardSet) -> str:
    decoder = decoder_for(field)
    classes = shards.classes or []
    try:
        if base.extension(field) in base.IMAGE:
            image = pillow.open_image(data, shards.limits)
            return f"{image.format} image, {image.width} x {image.height}, {image.mode}"
        if base.extension(field) in base.VIDEO:
            return video.overview(data, 1, 1, shards.limits)[1]
        value: Any = decoder.one(data, 0, shards.limits) if decoder else data[:60]
    except Exception as error:
        return f"not decoded: {error}"
    if base.extension(field) in base.AUDIO:
        return f"audio, {value[0].shape[1] / value[1]:.2f} s, {value[1]} Hz, {value[0].shape[0]} channels"
    if field == "cls" and 0 <= value < len(classes):
        return f"{value} ({classes[value]})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} {' '.join(np.array2string(value.ravel(), threshold=8).split())}"
    return value if isinstance(value, str) else repr(value)


def print_samples(samples: list[Shown], shards: ShardSet) -> None:
    for position, sample in samples:
        print(printable(f"{sample['__key__']}  (position {position}, in {sample['__url__']})"))
        for field in fields_of(sample):
            text = describe(field, sample[field], shards)
            print(printable(f"  {field:<8} {format_size(len(sample[field])):>10}  {shorten(text, 200)}"))


def write_raw(samples: list[Shown], spec: str) -> None:
    for _, sample in samples:
        if not (field := find_field(spec, fields_of(sample))):
            raise SampleError(
                f'sample "{sample["__key__"]}" has no field "{spec}"; it has {", ".join(fields_of(sample))}'
            )
        if sys.stdout.isatty() and not sample[field].decode(errors="surrogateescape").replace("\n", "").isprintable():
            raise ShardflowError(f'the field "{field}" is not plain text; redirect the output to a file')
        sys.stdout.buffer.write(sample[field])
