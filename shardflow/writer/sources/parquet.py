"""Parquet as a source."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base
from shardflow.plan.split import bounds
from shardflow.storage import urls
from shardflow.writer.sources.base import Item
from shardflow.writer.sources.columns import Row, Unreadable
from shardflow.writer.sources.opening import open_file, unreadable
from shardflow.writer.sources.tables import BATCH_ROWS, Table


def _hub_classes(schema: Any) -> dict[str, list[str]]:
    """The class names that Hugging Face's `datasets` leaves in a file, by column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return {name: list(map(str, each["names"])) for name, each in labels.items() if each["_type"] == "ClassLabel"}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _value(cell: Any) -> Any:
    """Without pandas, pyarrow has no value for nanoseconds. A timestamp becomes the text that pandas would give."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError) as error:
        pyarrow = base.extra("pyarrow", "parquet", "reading Parquet")
        if not (pyarrow.types.is_timestamp(cell.type) and cell.type.unit == "ns"):
            return Unreadable(f"its {cell.type} has no Python value ({error}); name the other columns with --field")
        microseconds, nanoseconds = divmod(cell.value, 1000)
        text = (
            pyarrow.scalar(microseconds, pyarrow.timestamp("us", cell.type.tz)).as_py().isoformat("T", "microseconds")
        )
        return f"{text[:26]}{nanoseconds:03d}{text[26:]}"


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return list(map(_value, column))


class Parquet(Table):
    """It leaves unwanted columns unread."""

    kind = "Parquet"
    _own_classes = None

    @contextlib.contextmanager
    def open_parquet(self, url: str, needed: Sequence[str] = ()) -> Iterator[Any]:
        parquet = base.extra("pyarrow.parquet", "parquet", "reading Parquet")
        name = urls.redact(url)
        with open_file(self._context.storage, url) as file:
            try:
                opened = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                if absent := [column for column in needed if column not in opened.schema_arrow.names]:
                    raise ShardflowError(f"{name}: there is no column {absent[0]!r}, unlike in the files before it")
                yield opened
            except (ValueError, NotImplementedError, OSError) as error:
                if getattr(error, "errno", None):
                    raise
                raise unreadable(self._context.storage, url, "Parquet", error) from None

    def _stored_classes(self) -> dict[str, list[str]]:
        with self.open_parquet(self.urls[0]) as file:
            return _hub_classes(file.schema_arrow)

    def _rows(self, url: str, name: str) -> Iterator[Row | SampleError]:
        with self.open_parquet(url) as file:
            names = file.schema_arrow.names
            stored = _hub_classes(file.schema_arrow)
            if self._own_classes and stored and self._own_classes not in stored.values():
                raise ShardflowError(
                    f"{name}: its class names are not those of {urls.redact(self.urls[0])}, so the labels would not "
                    "agree; write each with the same --classes, the second with --append"
                )
            wanted = None if self._used is None else [column for column in names if column in self._used] or names[:1]
            number = 0
            for batch in file.iter_batches(256, columns=wanted):
                columns = batch.schema.names
                for cells in zip(*map(_values, batch.columns)):
                    number += 1
                    yield Row(name, f"row {number}", dict(zip(columns, cells)))

    def part(self, part: int, parts: int, spread: bool) -> Iterator[Item]:
        """A file's footer has its number of rows, so that no part need read the others' files."""
        if spread:
            yield from super().part(part, parts, spread)
            return
        counts = []
        for url in self.urls:
            with self.open_parquet(url) as file:
                counts.append(file.metadata.num_rows)
        start, stop = bounds(sum(counts), part, parts)
        for url, count, first in zip(self.urls, counts, itertools.accumulate(counts, initial=0)):
            if first < stop and start < first + count:
                yield from itertools.islice(enumerate(self.rows_of(url), first), max(0, start - first), stop - first)

    def batches(self, names: list[str]) -> Iterator[list[list[Any]]]:
        for url in self.urls:
            with self.open_parquet(url, names) as file:
                for batch in file.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False):
                    yield [_values(batch[name]) for name in names]
