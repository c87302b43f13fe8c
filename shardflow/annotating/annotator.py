"""Calling a function on each batch of some shards, and storing each value with its own sample."""

import contextlib
import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch

from shardflow.batches.chunk import Address
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.catalog.manifest import Entry
from shardflow.catalog.reader import Reader
from shardflow.errors import SampleError, ShardflowError
from shardflow.errors import annotate as add_note
from shardflow.execute.failures import check_total
from shardflow.fields import base
from shardflow.fields.encode import encode
from shardflow.graph.addresses import first_sample
from shardflow.loader import Loader
from shardflow.passes.caller import Asked
from shardflow.passes.position import Position
from shardflow.plan.copies import Portions
from shardflow.plan.split import Layout
from shardflow.progress import progress
from shardflow.sources.indexed import IndexedSource
from shardflow.sources.lane import spot_of
from shardflow.storage.store import SCRATCH, as_storage_error
from shardflow.writer.side_set import Job, SideSet, SideShard, field_name

log = logging.getLogger("shardflow")

_ALONE = Layout(0, 1)


class _OneShard(IndexedSource):
    """One shard of a source, so that batches are the same however the shards are dealt."""

    def __init__(self, source: IndexedSource, number: int) -> None:
        vars(self).update(vars(source))
        self._number = number
        self.size = int(self.shards.item_counts[number])

    def portions(self, shard_count: int | None) -> Portions:
        size = self.size * self.shards.mean_sizes[self._number]
        return Portions(*(np.array([value]) for value in (self._number, 0, self.size, size)))


class Annotator:
    """Runs the pipeline over one shard after another, with the loader's workers."""

    def __init__(self, loader: Loader, fn: Callable[[Any], Any], max_errors: int | float) -> None:
        self._loader = loader
        self._cursor = loader._cursor
        self._program = loader._program
        assert isinstance(self._program.source, IndexedSource)
        self._source = self._program.source
        self._shards: ShardSet = self._source.shards
        self._fn = fn
        self._max_errors = max_errors
        self._warned = False

    def run(self, side_set: SideSet, waiting: list[int], jobs: list[Job]) -> list[Entry]:
        if waiting:
            side_set.begin()
        uploads: list[Future[Entry]] = []
        total = int(self._shards.row_counts[waiting].sum())
        with ThreadPoolExecutor(1, "shardflow-upload") as uploader, progress("Annotating", total) as advance:
            for number in waiting:
                if side_set.is_written(number):
                    continue
                with as_storage_error(SCRATCH):
                    spool = tempfile.TemporaryFile()  # noqa: SIM115
                with spool:
                    shard = SideShard(side_set.storage, side_set.folder, number, self._samples(number, spool, advance))
                if uploads:
                    uploads[-1].result()
                uploads.append(uploader.submit(shard.publish, self._shards.table.contents[number], jobs[number]))
        return [upload.result() for upload in uploads]

    def _samples(
        self, number: int, spool: IO[bytes], advance: Callable[[int], object]
    ) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Each key of the shard, with its values. Those wait in a file, since a bucket gives them in another order."""
        index = Reader(self._shards).index(number)
        keys = index.keys(0, len(index)).values()
        stored = Fetcher(self._shards).pick(number, np.arange(self._shards.row_counts[number])).numbers.tolist()
        places: dict[int, tuple[int, int]] = {}
        if stored:
            for batch, address in self._batches(number):
                samples = [stored[spot_of(first_sample(member)[1]).position] for member in address[1]]
                samples = self._in_order_of(batch, samples, keys)
                for sample, fields in zip(samples, self._apply(batch, samples, keys)):
                    with as_storage_error(SCRATCH):
                        places[sample] = spool.tell(), spool.write(pickle.dumps(fields))
                advance(len(samples))
        with as_storage_error(SCRATCH):
            spool.flush()
        return (
            (key, pickle.loads(os.pread(spool.fileno(), *places[sample][::-1])) if sample in places else {})
            for sample, key in enumerate(keys)
        )

    def _batches(self, number: int) -> Iterator[tuple[Any, Address]]:
        cursor = self._cursor
        cursor.use(replace(self._program, source=_OneShard(self._source, number)))
        cursor.move(Position().begun(Asked.OTHER))
        while cursor.look(_ALONE):
            batch, _ = cursor.take(self._loader._normalized if self._loader._normalize else None)
            taken = cursor.last_taken()
            assert taken
            yield batch, taken[0]
        check_total(cursor.record.failures, cursor.counts, self._max_errors)

    def _in_order_of(self, batch: Any, samples: list[int], keys: list[str]) -> list[int]:
        """The user's collate or map may have sorted the batch, or dropped some of it."""
        if not any(stage.user and not stage.filters for stage in self._program.segments()[-1].stages):
            return samples
        expected = [keys[sample] for sample in samples]
        by_key = dict(zip(expected, samples))
        named = _keys_in(batch, by_key)
        if named is None and not self._warned:
            self._warned = True
            log.warning(
                'annotate takes it that your collate or map keeps the order of a batch; if not, keep "__key__" in it'
            )
        if named is None or named == expected:
            return samples
        if len(by_key) < len(samples) or len(set(named)) < len(named) or not by_key.keys() >= set(named):
            raise ShardflowError(
                f"annotate cannot tell which samples a batch holds: after your collate or map its keys are "
                f'{named[:3]} and so on, where {expected[:3]} went in. Leave "__key__" as it is; where keys repeat, '
                "also keep the order"
            )
        return [by_key[key] for key in named]

    def _apply(self, batch: Any, samples: list[int], keys: list[str]) -> list[dict[str, bytes]]:
        """The encoded fields of each of the batch's samples."""
        names = [keys[sample] for sample in samples]
        if not names:
            return []
        try:
            result = self._fn(batch)
        except Exception as error:
            add_note(error, f'in fn, for the batch that starts with "{names[0]}"')
            raise
        rows: list[dict[str, bytes]] = [{} for _ in samples]
        for field, values in _columns(result, len(samples)).items():
            for row, sample, value in zip(rows, samples, values):
                if value is not None:
                    row[field] = _encoded(field, value, keys[sample])
        return rows


def _keys_in(batch: Any, known: Mapping[str, int]) -> list[str] | None:
    """The batch's "__key__", or in a tuple, which has no names, the part that holds known keys."""
    if isinstance(batch, Mapping):
        if "__key__" in batch:
            return list(map(str, batch["__key__"]))
        parts = list(batch.values())
    elif isinstance(batch, (list, tuple)):
        if batch and all(isinstance(item, Mapping) and "__key__" in item for item in batch):
            return [str(item["__key__"]) for item in batch]
        rows = batch if all(isinstance(item, tuple) for item in batch) else ()
        parts = [*batch, *zip(*rows)]
    else:
        return None
    for part in parts:
        is_sequence = isinstance(part, (list, tuple, np.ndarray)) and getattr(part, "ndim", 1) == 1 and len(part)
        if is_sequence and all(isinstance(key, str) and key in known for key in part):
            return list(map(str, part))
    return None


def _column(field: str, values: Any, count: int) -> Any:
    length = None
    if not isinstance(values, (str, bytes, Mapping)):
        with contextlib.suppress(TypeError):
            length = len(values)
    if length != count:
        given = f"a {type(values).__name__}" if length is None else f"{length:,} values"
        raise ShardflowError(
            f'fn gave {given} for "{field}", where the batch needs one for each of its {count:,} samples'
        )
    return values.detach().cpu() if isinstance(values, torch.Tensor) else values


def _columns(result: Any, count: int) -> dict[str, Sequence[Any]]:
    if not isinstance(result, Mapping) or not result:
        raise TypeError(f'fn must return a dict such as {{"latent.npy": values}}, not {result!r:.80}')
    columns: dict[str, Any] = {}
    for field, values in result.items():
        if isinstance(values, Mapping) and values and base.inner_extension(str(field)) in ("safetensors", "npz"):
            values = [
                dict(zip(values, each)) for each in zip(*(_column(field, part, count) for part in values.values()))
            ]
        columns[field_name(field)] = _column(field, values, count)
    if len(columns) < len(result):
        raise ShardflowError(f"two of fn's fields are the same in lower case: {', '.join(result)}")
    return columns


def _encoded(field: str, value: Any, key: str) -> bytes:
    if getattr(value, "ndim", None) == 0 and not field.endswith(("npy", "pth")):
        value = value.item()
    try:
        return encode(field, value)
    except ShardflowError:
        raise
    except Exception as error:
        raise SampleError(f'sample "{key}", field "{field}": {error}') from error
