"""What `shardflow show` draws on: choosing samples, and three ways to display them."""

import contextlib
import itertools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shardflow.archive.grouping import find_field
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.lookup import Lookup
from shardflow.catalog.reader import Reader
from shardflow.cli.common import shorten
from shardflow.errors import SampleError, ShardflowError, printable
from shardflow.fields import base, pillow, video
from shardflow.fields.decode import decoder_for
from shardflow.limits import format_size
from shardflow.storage import urls

Shown = tuple[int, dict[str, Any]]  # a position and its sample

_CELL = 200
_CAPTION = 34
_MOST_ON_SHEET = 1000


def _stream(shards: ShardSet) -> Iterator[dict[str, Any]]:
    for number, shard in enumerate(shards.table.shards):
        for sample in Reader(shards).stream(number):
            yield {"__key__": sample.key, "__url__": urls.redact(shard.url), **sample.fields}


def first(shards: ShardSet, count: int) -> list[Shown]:
    if shards.table.indexed:
        return choose(shards, list(range(min(count, int(shards.item_counts.sum())))))
    return list(itertools.islice(enumerate(_stream(shards)), count))


def choose(shards: ShardSet, wanted: list[str | int]) -> list[Shown]:
    """Text is a key. Failing that, if it is a number, it is a position."""
    numbers = {one: int(one) for one in wanted if re.fullmatch(r"-?\d+", str(one))}
    found: dict[str | int, list[Shown]] = {}
    if shards.table.indexed:
        lookup = Lookup(shards)
        for one in wanted:
            samples = lookup.with_key(one) if isinstance(one, str) else []
            if not samples and abs(numbers.get(one, math.inf) + 0.5) < lookup.total:
                samples = [lookup.at(numbers[one])]
            found[one] = [(sample.position, lookup.read(sample).row(0)) for sample in samples]
    else:
        for shown in enumerate(_stream(shards)):
            found |= {
                one: [shown] for one in (shown[0], shown[1]["__key__"]) if one in wanted or one in numbers.values()
            }
            if found.keys() >= set(wanted):
                break
        found = {one: found.get(one) or found.get(numbers.get(one, -1), []) for one in wanted}
    if absent := [one for one in wanted if not found[one]]:
        raise ShardflowError(f"{shards.name}: there is no sample {absent[0]!r}")
    return [shown for one in wanted for shown in found[one]]


def in_shard(shards: ShardSet, url: str, keys: set[str]) -> Iterator[dict[str, Any]]:
    """The samples that have these keys, damaged or not."""
    number = next(number for number, shard in enumerate(shards.table.shards) if urls.redact(shard.url) == url)
    if not shards.table.indexed:
        yield from ({"__key__": each.key, **each.fields} for each in Reader(shards).stream(number) if each.key in keys)
        return
    fetcher = Fetcher(shards)
    index = fetcher.index(number)
    for row, key in enumerate(index.keys(0, len(index))):
        if key in keys:
            yield fetcher.request(number, np.array([row]), 1).read()[0].row(0)


def _fields(sample: dict[str, Any]) -> list[str]:
    return [name for name in sample if name not in ("__key__", "__url__")]


def _describe(field: str, data: bytes, shards: ShardSet) -> str:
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
        for field in _fields(sample):
            text = _describe(field, sample[field], shards)
            print(printable(f"  {field:<8} {format_size(len(sample[field])):>10}  {shorten(text, 200)}"))


def write_raw(samples: list[Shown], spec: str) -> None:
    for _, sample in samples:
        if not (field := find_field(spec, _fields(sample))):
            raise SampleError(
                f'sample "{sample["__key__"]}" has no field "{spec}"; it has {", ".join(_fields(sample))}'
            )
        if sys.stdout.isatty() and not sample[field].decode(errors="surrogateescape").replace("\n", "").isprintable():
            raise ShardflowError(f'the field "{field}" is not plain text; redirect the output to a file')
        sys.stdout.buffer.write(sample[field])


def refuse_large_sheet(samples: int) -> None:
    if samples > _MOST_ON_SHEET:
        raise ShardflowError(f"these are {samples:,} samples, and a sheet holds {_MOST_ON_SHEET:,}; choose a --rank")


def _picture(field: str, data: bytes, shards: ShardSet) -> Any:
    """For a video, four frames in a square."""
    if base.extension(field) in base.IMAGE:
        return pillow.to_8_bits(pillow.open_image(data, shards.limits), "RGB")
    frames, _ = video.overview(data, 4, _CELL // 2, shards.limits)
    return Image.fromarray(np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])]))


def draw_sheet(samples: list[tuple[dict[str, Any], ShardSet]], path: str) -> None:
    cells = [
        (sample, field, shards)
        for sample, shards in samples
        for field in _fields(sample)
        if base.extension(field) in (*base.IMAGE, *base.VIDEO)
    ]
    if not 0 < len(cells) <= _MOST_ON_SHEET:
        raise ShardflowError(f"these samples have {len(cells):,} images, and a sheet holds 1 to {_MOST_ON_SHEET:,}")
    if any(base.extension(field) in base.VIDEO for _, field, _ in cells):
        base.extra("av", "video", "drawing a video")
    across = math.ceil(math.sqrt(len(cells) * 1.5))
    sheet = Image.new(
        "RGB", (min(across, len(cells)) * _CELL, math.ceil(len(cells) / across) * (_CELL + _CAPTION)), "white"
    )
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    side = _CELL - 8
    for number, (sample, field, shards) in enumerate(cells):
        left = number % across * _CELL + 4
        top = number // across * (_CELL + _CAPTION) + 4
        caption = next(
            (_describe(name, sample[name], shards) for name in ("txt", "text", "cls", "json") if name in sample), ""
        )
        colour = "red"
        with contextlib.suppress(Exception):  # a bad image is worth seeing too
            image = _picture(field, sample[field], shards)
            image = image.resize([max(1, length * side // max(image.size)) for length in image.size])
            sheet.paste(image, (left + (side - image.width) // 2, top + side - image.height))
            colour = "black"
        for row, text in enumerate((sample["__key__"], caption if colour == "black" else "cannot be decoded")):
            text = printable(text)[:80]
            while draw.textlength(text, font) > side:
                text = text[:-4] + "..."
            draw.text((left, top + side + 3 + 15 * row), text, colour, font)
    sheet.save(path)
    print(f"drew {len(cells)} images into {printable(path)}")
