"""Saying what a source was taken for, before the work starts."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardflow.archive.pack import Packed
from shardflow.errors import ShardflowError
from shardflow.limits import format_size
from shardflow.writer.recognition.names import some
from shardflow.writer.sources.base import Item, Skip, Source

_MOST_TRIED = 100


def preview(reader: Source, items: Iterator[Item], prepare: Any, strict: bool) -> tuple[list[str], Iterator[Item]]:
    """Lines to show, and the same items again: a source may be one that can be read only once.

    If `strict`, a bad first sample is the error that it would be in the write.
    """
    lines = [f"reading {reader.reading}"] if reader.reading else []
    if reader.classes:
        lines.append(f"{len(reader.classes):,} classes: {some(reader.classes)}")
    if prepare is None:
        return lines, items
    attempt = prepare if strict else replace(prepare, skip_errors=True)
    head: list[Item] = []
    skips = list(reader.left_out)
    first = None
    tried = 0
    for item in items:
        head.append(item)
        tried += not isinstance(item[1], Skip)
        (outputs,) = attempt([item], lambda step: None)
        skips += [output for output in outputs if isinstance(output, Skip)]
        first = next((output for output in outputs if not isinstance(output, Skip)), None)
        if first or tried == _MOST_TRIED:
            break
    if skips and strict:
        lines.append(f"skipping {some([skip.name for skip in skips[:7]])}")
    if isinstance(first, Packed):
        fields = [f"{field} ({format_size(size)})" for field, size in zip(first.fields, first.sizes)]
        lines.append(f'the first sample is "{first.key}", with {some(fields, 12)}')
    elif first:
        lines.append(first.describe())
    elif strict:
        cause = f": {skips[-1].name}: {skips[-1].reason}" if skips else ""
        raise ShardflowError(f"no sample was found among the first {len(head):,} items{cause}")
    return lines, itertools.chain(head, items)
