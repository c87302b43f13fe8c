"""A token set as a source of rows."""

from collections.abc import Sequence
from dataclasses import replace

from shardflow.catalog.tokens.rows import MADE_FIELDS, RowSet
from shardflow.fields.aligned import Pad, pad_values
from shardflow.graph.recipe import Options
from shardflow.graph.segment import Stage
from shardflow.graph.source import SourceSetting
from shardflow.graph.step import Form
from shardflow.plan import riffle
from shardflow.plan.order import Shuffling
from shardflow.sources.indexed import IndexedSource
from shardflow.stages.rows import RowField, Rows


class TokenSource(IndexedSource):
    """Rows are planned, read and resumed as the samples of indexed shards are."""

    form = Form.ROWS

    def __init__(self, rows: RowSet, pad: Pad, block_bytes: int, window_bytes: int | None, growing: bool) -> None:
        super().__init__(rows, block_bytes, window_bytes, growing)
        self.tokenizer = rows.tokenizer
        self.fixed_stats = rows.too_long_counts
        names = ["input_ids", *(name for name in rows.row_fields if name not in ("input_ids", *MADE_FIELDS))]
        pads = dict(zip(names, pad_values(pad, names)))
        fields: dict[str, RowField | None] = dict.fromkeys(rows.row_fields)
        for name in fields.keys() & pads.keys():
            dtype = rows.stored[rows.origin(name)]
            if dtype != "float32" and pads[name] % 1:
                raise ValueError(f'the field "{name}" has integers, so its pad cannot be {pads[name]}')
            fields[name] = RowField(rows.origin(name), dtype, pads[name])
        self.has_segments = "segment_ids" in fields
        self._stage = Rows(rows.layout.length, fields)

    def first_stages(self, options: Options) -> Sequence[Stage]:
        return [self._stage]

    def was_described_as(self, data: str) -> bool:
        return False

    def divided_shuffling(self, setting: SourceSetting) -> Shuffling:
        """A read takes whole samples of many rows, so a rank's streams together must not interleave many blocks."""
        shuffling = super().divided_shuffling(setting)
        if not shuffling.riffle or self._own_window:
            return shuffling
        streams = (setting.program.lanes or 1) * setting.seat.sharers
        return replace(shuffling, window_bytes=riffle.divided(setting.program.shuffling, streams, 1).window_bytes)
