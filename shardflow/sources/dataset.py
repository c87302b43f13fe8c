"""A map-style dataset as a source."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardflow.graph.recipe import Options
from shardflow.graph.segment import Stage, own_key
from shardflow.sources.sized import SizedSource
from shardflow.stages.functions import Fetch


class DatasetSource(SizedSource):
    """Its items are fetched by the first stage, and so in the pool."""

    label = "the dataset"

    def __init__(self, dataset: Any, batched: bool = False) -> None:
        self._batched = batched
        self._dataset = dataset
        self.size = len(dataset)

    def describe_data(self) -> str:
        return f"a dataset of {self.size:,} items"

    def keys_of(self, numbers: list[int]) -> list[str]:
        """A sample's own `__key__` is known only by fetching it, which must not disturb the training's random draws."""
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                return list(map(self._key_of, numbers))
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _key_of(self, number: int) -> str:
        try:
            return own_key(self._dataset[number]) or str(number)
        except Exception:  # a bad sample is named by its number, as in the report of it
            return str(number)

    def first_stages(self, options: Options) -> Sequence[Stage]:
        many = self._dataset.__getitems__ if self._batched else None
        return [Fetch(self._dataset.__getitem__, options.errors, name="the dataset's __getitem__", many=many)]
