"""Pipelines as sources. A pipeline splits itself over ranks and pads its share, and a write wants neither."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from shardflow.plan.split import Layout
from shardflow.storage import urls
from shardflow.writer.sources.base import Context

log = logging.getLogger("shardflow")

_ALONE = Layout(0, 1)
_DATE_OR_TIME = re.compile(r"\d\d([_-])\d\d\1\d\d$")
_CHOICES = (
    "To share the work, pass part=(rank, world_size) and run `shardflow merge`; to write one rank's share, give the "
    "pipeline rank= and world_size=; to write all samples, give it rank=0, world_size=1"
)


def _is_pipeline(source: Any) -> bool:
    return hasattr(type(source), "_unpadded")  # the class is above the writer, and imports torch


def items(source: Any, context: Context) -> Iterator[Any]:
    """The items of an iterable. Those of a pipeline are the ones it gives on a single rank; `part` divides them."""
    if not _is_pipeline(source):
        _check_loader(source, context)
        return iter(source)
    source._count_own_epochs()
    layout = source._layout()
    part = context.part
    if layout.world_size == 1:
        return iter(source)
    if part:
        if source._has_own_rank and tuple(part) != layout:
            raise ValueError(
                f"the pipeline is rank {layout.rank} of {layout.world_size}, and part={part} would divide that share "
                "again; leave out its rank= and world_size="
            )
        return source._unpadded(_ALONE)
    if source._has_own_rank:
        return source._unpadded(layout)  # the caller asked for this share
    if _is_named_after(context.dest, layout.rank):
        log.warning("rank %d of %d writes only its share, since the folder is named after it. %s", *layout, _CHOICES)
        return source._unpadded(layout)
    # If every rank is writing a folder of its own, each would hold every sample. An append adds them only once.
    if layout.rank and not context.append:
        raise ValueError(
            f"cannot tell whether rank {layout.rank} of {layout.world_size} is to write its share or all. {_CHOICES}"
        )
    log.warning("rank %d writes the samples of all %d ranks. %s", *layout, _CHOICES)
    return source._unpadded(_ALONE)


def _is_named_after(dest: str, rank: int) -> bool:
    """Whether the folder is like "out/3", "out-03", "out3", "out/3-of-8" or "rank3/out", and unlike "v3" or a date."""
    path = urls.redact(dest).rstrip("/")
    ending = rf"[/_=-](?<!-of-)(out|part|r|rank|shard|worker|gpu)?0*{rank}(-of-\d+)?$"
    if re.search(rf"/rank[_=-]?0*{rank}/", path):
        return True
    return bool(re.search(ending, path)) and not _DATE_OR_TIME.search(path)


def _check_loader(source: Any, context: Context) -> None:
    """sf.Loader and torch's DataLoader run their pipeline themselves, as one rank."""
    pipe: Any = getattr(source, "_pipe", None)
    if not _is_pipeline(pipe):
        pipe = getattr(source, "dataset", None)
        if not _is_pipeline(pipe):
            return
        pipe._count_own_epochs()
    layout = pipe._layout()
    if pipe._has_own_rank or layout.world_size == 1:
        return
    share = f"this {type(source).__name__} gives only one rank's share of {layout.world_size}, with any padding"
    if context.part or not _is_named_after(context.dest, layout.rank):
        raise ValueError(f"{share}; write the pipeline itself, or build it with rank=0, world_size=1")
    log.warning("%s; to repeat no sample, write the pipeline itself", share)
