"""The picture that `--sheet` draws: a grid of images, each with its key and caption."""

import contextlib
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shardflow.catalog.dataset import ShardSet
from shardflow.cli.sample_text import describe, fields_of
from shardflow.errors import ShardflowError, printable
from shardflow.fields import base, pillow, video

_CELL = 200
_CAPTION = 34
_MOST_ON_SHEET = 1000


def refuse_too_many(samples: int) -> None:
    if samples > _MOST_ON_SHEET:
        raise ShardflowError(f"these are {samples:,} samples, and a sheet holds {_MOST_ON_SHEET:,}; choose a --rank")


def _picture(field: str, data: bytes, shards: ShardSet) -> Any:
    """For a video, four frames in a square."""
    if base.extension(field) in base.IMAGE:
        return pillow.to_8_bits(pillow.open_image(data, shards.limits), "RGB")
    frames, _ = video.overview(data, 4, _CELL // 2, shards.limits)
    return Image.fromarray(np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])]))


def draw(samples: list[tuple[dict[str, Any], ShardSet]], path: str) -> None:
    cells = [
        (sample, field, shards)
        for sample, shards in samples
        for field in fields_of(sample)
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
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    side = _CELL - 8
    for number, (sample, field, shards) in enumerate(cells):
        left = number % across * _CELL + 4
        top = number // across * (_CELL + _CAPTION) + 4
        caption = next(
            (describe(name, sample[name], shards) for name in ("txt", "text", "cls", "json") if name in sample), ""
        )
        colour = "red"
        with contextlib.suppress(Exception):  # a bad image is worth seeing too
            image = _picture(field, sample[field], shards)
            image = image.resize([max(1, length * side // max(image.size)) for length in image.size])
            sheet.paste(image, (left + (side - image.width) // 2, top + side - image.height))
            colour = "black"
        for row, text in enumerate((sample["__key__"], caption if colour == "black" else "cannot be decoded")):
            text = printable(text)[:80]
            while pen.textlength(text, font) > side:
                text = text[:-4] + "..."
            pen.text((left, top + side + 3 + 15 * row), text, colour, font)
    sheet.save(path)
    print(f"drew {len(cells)} images into {printable(path)}")
