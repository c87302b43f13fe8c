"""A batch of packed rows, as transformers and variable-length attention take it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardflow.batches import columns
from shardflow.batches.columns import Column, Records, Stack
from shardflow.errors import ShardflowError
from shardflow.fields.aligned import IGNORED, aligned

_OF_A_SAMPLE = ("input_ids", "labels", "loss_mask", "attention_mask")
_NEEDS = 'packed_collate needs "input_ids"'


@dataclass(frozen=True)
class packed_collate:
    """A collate for the rows of `sf.tokens` and `pack`, and the lists of `pack_samples`.

    It gives "input_ids", "position_ids", and "labels" that are -100 at each document's start, in padding, and where
    "loss_mask" is 0. "cu_seqlens" has the edges of the documents in all rows laid end to end, and "max_seqlen" the
    longest; both are there under transformers' names too. An "attention_mask" is left out, since it
    would undo the packing. With `flatten`, the batch is one row.
    """

    flatten: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.flatten, bool):
            raise TypeError("packed_collate makes a collate, so call it: collate=sf.packed_collate()")

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        return packed_batch(list(samples), [f"number {i}" for i in range(len(samples))], self.flatten)


def packed_batch(items: Column, keys: Sequence[str], flatten: bool) -> dict[str, Any]:
    try:
        rows, rest = _rows(items)
    except ValueError as error:
        raise ShardflowError(f'the batch that starts with sample "{keys[0]}": {error}') from None
    segments = rows.pop("segment_ids")
    if "attention_mask" in rows:  # with one, transformers would let the documents see each other
        segments = np.where(rows.pop("attention_mask") == 0, 0, segments)
    are_starts = np.ones(segments.shape, bool)
    are_starts[:, 1:] = segments[:, 1:] != segments[:, :-1]
    ignored = are_starts | (segments == 0)
    if "loss_mask" in rows:
        ignored |= rows.pop("loss_mask") == 0
    rows["labels"] = np.where(ignored, IGNORED, rows.get("labels", rows["input_ids"]))
    edges = np.append(np.flatnonzero(are_starts), segments.size)
    lengths = np.diff(edges)
    # Padding counts up as a document does, so that masks made from positions and from edges agree.
    rows["position_ids"] = (np.arange(segments.size) - np.repeat(edges[:-1], lengths)).reshape(segments.shape)
    batch: dict[str, Any] = {
        name: torch.from_numpy(array.reshape(1, -1) if flatten else array) for name, array in rows.items()
    }
    batch |= dict.fromkeys(("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(edges.astype(np.int32)))
    batch |= dict.fromkeys(("max_seqlen", "max_length_q", "max_length_k"), int(lengths.max(initial=0)))
    return batch | {"use_cache": False} | rest  # as it would with a cache


def _rows(items: Column) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The fields that have a value for each token, and all else. Raises ValueError."""
    items = columns.as_records(items)
    if isinstance(items, Records) and "segment_ids" in (items.names or ()):
        return _stacked(items.by_name())
    values = columns.rows(items)
    if any(isinstance(value, Mapping) and "segment_ids" in value for value in values):
        filled = columns.as_records(_with_same_fields(values))
        if not isinstance(filled, Records):
            raise ValueError("its rows have different fields; give all sources the same fields=")
        return _stacked(filled.by_name())
    if any(isinstance(value, Mapping) and "position_ids" in value for value in values):
        raise ValueError('its rows have no "segment_ids", which tell documents from padding; add them to fields=')
    return _joined(values if all(isinstance(value, list) for value in values) else [values])


def _with_same_fields(rows: list[Any]) -> list[Any]:
    """In a blend of chats and plain text, only some rows have labels or masks."""
    if not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return rows
    names = dict.fromkeys(name for row in rows for name in row)
    filled = []
    for row in rows:
        ones = torch.ones(len(row["input_ids"]), dtype=torch.int64)
        whole = {"labels": row["input_ids"], "loss_mask": ones, "attention_mask": ones, **row}
        filled.append({name: whole[name] for name in names if name in whole})
    return filled


def _stacked(fields: dict[str, Column]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if "input_ids" not in fields:
        raise ValueError(f"{_NEEDS}, and its rows have {', '.join(fields)}; rename the field of tokens")
    compact = {name: columns.compact(column) for name, column in fields.items()}
    segments = compact["segment_ids"]
    if not isinstance(segments, Stack) or segments.array.ndim != 2:
        raise ValueError("its items are not rows of one length")
    rows = {}
    rest = {}
    for name, column in compact.items():
        if isinstance(column, Stack) and column.array.shape == segments.array.shape:
            is_whole = getattr(column.array.base, "nbytes", column.array.nbytes) == column.array.nbytes
            rows[name] = column.array if is_whole else column.array.copy()  # or it would keep a whole chunk alive
        elif name in _OF_A_SAMPLE:
            raise ValueError(f'its "{name}" are not as long as its rows')
        else:
            rest[name] = torch.from_numpy(column.array.copy()) if isinstance(column, Stack) else columns.rows(column)
    return rows, rest


def _joined(lists: list[list[Any]]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Each list of samples becomes a row, padded to the longest. Their other fields go into "samples"."""
    samples = [sample for samples in lists for sample in samples]
    if not all(isinstance(sample, Mapping) and "input_ids" in sample for sample in samples):
        raise ValueError(f'{_NEEDS} in each sample, and in rows "segment_ids" too')
    documents = [[_document(sample) for sample in samples] for samples in lists]
    shape = len(lists), max(sum(len(tokens) for tokens, _ in row) for row in documents)
    rows = {name: np.zeros(shape, np.int64) for name in ("input_ids", "labels", "segment_ids")}
    for number, row in enumerate(documents):
        at = 0
        for segment, (tokens, labels) in enumerate(row, 1):
            place = number, slice(at, at + len(tokens))
            at += len(tokens)
            rows["input_ids"][place] = tokens
            rows["labels"][place] = labels
            rows["segment_ids"][place] = segment
    rest = [{name: value for name, value in sample.items() if name not in _OF_A_SAMPLE} for sample in samples]
    return rows, {"samples": rest} if any(rest) else {}


def _document(sample: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    try:
        arrays = aligned({name: sample[name] for name in _OF_A_SAMPLE if name in sample}, None)
    except ValueError as error:
        raise ValueError(f"packed_collate needs {error}") from None
    labels = arrays.get("labels", arrays["input_ids"]).astype(np.int64)
    labels = np.where(arrays.get("loss_mask", 1) == 0, IGNORED, labels)
    are_real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else slice(None)
    return arrays["input_ids"][are_real], labels[are_real]
