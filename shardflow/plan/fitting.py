"""Packing whole documents into rows, from their lengths alone. Saved states pin this."""

from collections import deque
from typing import NamedTuple

import numpy as np

from shardflow.plan.order import cut

VERSION = 1  # names the results in a cache
# A row's documents come from this many rows' worth of waiting ones, so they lie close together in their shard.
_ROWS_AHEAD = 32


class Fitted(NamedTuple):
    """Row r is made of the spans `edges[r]:edges[r + 1]`, each some consecutive tokens of one document."""

    edges: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    too_long: int  # the documents that are longer than a row
    lost_tokens: int


def fit(document_edges: np.ndarray, length: int, too_long: str) -> Fitted:
    """`too_long` is "split", "drop" or "truncate"."""
    starts = document_edges[:-1]
    lengths = np.diff(document_edges)
    total = int(lengths.sum())
    are_long = lengths > length
    if too_long == "drop":
        starts = starts[~are_long]
        lengths = lengths[~are_long]
    elif too_long == "truncate":
        lengths = np.minimum(lengths, length)
    else:
        owners, firsts, stops = cut(np.zeros_like(lengths), lengths, length)
        starts = starts[owners] + firsts
        lengths = stops - firsts
    order, edges = _rows(lengths.tolist(), length)
    return Fitted(np.array(edges), starts[order], lengths[order], int(are_long.sum()), total - int(lengths.sum()))


def _rows(lengths: list[int], length: int) -> tuple[list[int], list[int]]:
    """Each row has the oldest span, so that none waits long, and the others that fill it best."""
    waiting = deque(range(len(lengths)))
    order: list[int] = []
    edges = [0]
    while waiting:
        oldest = waiting.popleft()
        order.append(oldest)
        order += _best_filling(waiting, lengths, length - lengths[oldest], _ROWS_AHEAD * length)
        edges.append(len(order))
    return order, edges


def _best_filling(waiting: deque[int], lengths: list[int], room: int, most_tokens: int) -> list[int]:
    """Takes them out of `waiting`. Bit n of `sums[i]` says whether some of the first i have n tokens together."""
    mask = (2 << room) - 1
    sums = [1]
    seen = []
    while waiting and most_tokens > 0 and not sums[-1] >> room:
        seen.append(waiting.popleft())
        length = lengths[seen[-1]]
        most_tokens -= length
        more = (sums[-1] | sums[-1] << length) & mask if length <= room else sums[-1]
        sums.append(sums[-1] if more == sums[-1] else more)  # equal ones share their memory
    wanted = sums.pop().bit_length() - 1
    chosen = []
    for span, earlier in zip(reversed(seen), reversed(sums)):
        if earlier >> wanted & 1:
            waiting.appendleft(span)
        else:
            chosen.append(span)
            wanted -= lengths[span]
    return chosen[::-1]
