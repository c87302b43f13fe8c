"""Running a built-in decoder over a column: into the batch's own memory, and on several threads, where it can."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from shardflow.fields.base import Decoder, Media
from shardflow.fields.crops import Crop
from shardflow.graph.segment import Context

_PARTS_A_THREAD = 2


def decode_column(
    decoder: Decoder, datas: Sequence[bytes], context: Context, name: Hashable
) -> tuple[Any, dict[int, str]]:
    """As `decoder.column`. `name` tells this field from the batch's others."""
    if not isinstance(decoder, Media):
        return decoder.column(datas, context.seeds, context.limits)
    datas = list(datas)
    seeds = context.seeds.tolist()
    stack = None
    if isinstance(decoder, Crop):
        stack = decoder.stack_for(len(datas), context.place.for_field(name) if context.place else np.empty)

    def decode(part: slice) -> tuple[Any, dict[int, str]]:
        if isinstance(decoder, Crop) and stack is not None:
            return None, decoder.fill([stack[part]], datas[part], seeds[part], context.limits)
        return decoder.column(datas[part], seeds[part], context.limits)

    crew = context.crew
    step = -(-len(datas) // (_PARTS_A_THREAD * (crew.helpers + 1))) if crew and crew.helpers else len(datas)
    parts = [slice(start, start + step) for start in range(0, len(datas), step)]
    results = crew.map(decode, parts) if crew else list(map(decode, parts))
    failed = {part.start + i: cause for part, (_, causes) in zip(parts, results) for i, cause in causes.items()}
    if stack is not None:
        return stack, failed
    return list(itertools.chain.from_iterable(values for values, _ in results)), failed
