"""A map-style dataset as a source."""

from collections.abc import Sequence
from typing import Any

from shardflow.graph.recipe import Options
from shardflow.graph.segment import Stage
from shardflow.sources.sized import SizedSource
from shardflow.stages.functions import Fetch


class DatasetSource(SizedSource):
    """Its items are fetched by the first stage, and so in the pool."""

    label = "the dataset"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.size = len(dataset)

    def describe_data(self) -> str:
        return f"a dataset of {self.size:,} items"

    def first_stages(self, options: Options) -> Sequence[Stage]:
        return [Fetch(self._dataset.__getitem__, options.errors, name="the dataset's __getitem__")]
