"""What indexed and streamed shards have in common as sources."""

import math
from dataclasses import replace

from shardflow.catalog.dataset import ShardSet
from shardflow.graph.source import Source, SourceSetting
from shardflow.limits import MiB
from shardflow.plan.order import Shuffling
from shardflow.storage import urls

NEARBY_ATTEMPTS = 3  # stand-ins that are taken from near the bad sample. Saved states pin this


class ShardSource(Source):
    """A set of shards, with the sizes that decide its order."""

    has_window = True

    def __init__(self, shards: ShardSet, block_bytes: int, window_bytes: int | None) -> None:
        """Without `window_bytes` it has the default window, which the sources of a mix divide."""
        self.shards = shards
        self.limits = shards.limits
        self.classes = shards.classes
        self.shuffling = Shuffling(block_bytes, window_bytes or Shuffling.window_bytes)
        lists = [each.table.shards for each in (shards, *shards.sides)]
        ends = [shard for listed in lists for shard in listed[:: len(listed) - 1 or 1]]
        self.local = all(urls.scheme(shard.url) == "file" for shard in ends)
        self._own_window = window_bytes is not None

    def describe_data(self) -> str:
        return self.shards.identity()

    def describe_sizes(self, shuffling: Shuffling) -> list[str]:
        parts = [f"block_size {shuffling.block_bytes}", f"window_size {shuffling.window_bytes}"]
        if shuffling.window_samples > 1:
            parts.append(f"shuffle({shuffling.window_samples})")
        return parts

    def divided_shuffling(self, setting: SourceSetting) -> Shuffling:
        """Sources of a mix, and DataLoader workers, divide the window. Smaller blocks keep it as well mixed."""
        whole = setting.program.shuffling
        parts = setting.resources.worker[1] * (1 if self._own_window else setting.seat.sharers)
        block_bytes = max(whole.block_bytes // parts, min(whole.block_bytes, MiB))
        return replace(whole, block_bytes=block_bytes, window_bytes=math.ceil(whole.window_bytes / parts))
