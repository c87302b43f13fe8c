"""Pipelines as sources. A pipeline splits itself over ranks and pads its share, and a write wants neither."""

import logging
from collections.abc import Iterator
from typing import Any

from shardflow.plan.split import Layout

log = logging.getLogger("shardflow")

_ALONE = Layout(0, 1)


def _is_pipeline(source: Any) -> bool:
    return hasattr(type(source), "_unpadded")  # the class is above the writer, and imports torch


def items(source: Any, part: tuple[int, int] | None) -> Iterator[Any]:
    """The items of an iterable. Those of a pipeline are the ones it gives on a single rank; `part` divides them."""
    if not _is_pipeline(source):
        _refuse_loader(source)
        return iter(source)
    layout = source._layout()
    if layout.world_size == 1:
        return iter(source)
    if source._has_own_rank and not part:
        return source._unpadded(layout)  # the caller asked for this share
    if source._has_own_rank and part and tuple(part) != layout:
        raise ValueError(
            f"the pipeline is rank {layout.rank} of {layout.world_size}, and part={part} would divide that share "
            "again; leave out its rank= and world_size="
        )
    if not part:
        log.warning(
            "rank %d writes the samples of all %d ranks. To share the work, pass part=(rank, world_size) and run "
            "`shardflow merge`; to write only its own, give the pipeline rank= and world_size=",
            *layout,
        )
    return source._unpadded(_ALONE)


def _refuse_loader(source: Any) -> None:
    """sf.Loader and torch's DataLoader run their pipeline themselves, as one rank."""
    pipe: Any = getattr(source, "_pipe", None)
    if not _is_pipeline(pipe):
        pipe = getattr(source, "dataset", None)
    if _is_pipeline(pipe) and not pipe._has_own_rank and (count := pipe._layout().world_size) > 1:
        raise ValueError(
            f"this {type(source).__name__} gives only one rank's share of {count}, with padding; "
            "write the pipeline itself, or build it with rank=0, world_size=1"
        )
