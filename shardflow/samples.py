"""Map-style access to indexed shards."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch.utils.data

from shardflow.batches import columns
from shardflow.catalog.dataset import IndexOption, JoinOption, Location, ShardSet, say_once
from shardflow.catalog.lookup import Lookup
from shardflow.catalog.patterns import Source
from shardflow.errors import SampleError
from shardflow.graph.segment import Context
from shardflow.limits import DEFAULT_LIMITS, Limits
from shardflow.stages.decode import Decode
from shardflow.storage import urls
from shardflow.storage.store import RETRY_DEADLINE


class Samples(torch.utils.data.Dataset[Any]):
    """Samples by position or by key, each with one ranged read. It has `len()` and `in`, and suits torch's samplers.

        samples = sf.Samples("s3://bucket/val", decode=True)
        samples[0], samples["cat/001"], len(samples)

    The first look-up by key reads every index, and keeps 16 bytes a sample. Under a view with weights, it holds the
    copies of epoch 0. The options that are not listed here are those of `shards`.

    Args:
        decode: True to decode by extension, or a dict of decoders by field as for `Pipeline.decode`. Random crops draw
            on torch's generator, as torchvision's do.
        transform: A function that is then applied to each sample.
    """

    def __init__(
        self,
        source: Source,
        *,
        decode: bool | Mapping[str, Any] = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        index: IndexOption = True,
        view: Location | None = None,
        join: JoinOption = None,
        fields: str | Iterable[str] | None = None,
        missing: str = "raise",
        verify: bool = True,
        storage_options: dict[str, Any] | None = None,
        retry_deadline: float = RETRY_DEADLINE,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        if index is False:
            raise ValueError("Samples needs an index; sf.shards streams without one")
        self._decode = (
            Decode.build([] if decode is True else [decode], {}, None, False, None) if decode is not False else None
        )
        self._transform = transform
        self._shards = ShardSet(
            source,
            index=True if index == "auto" else index,
            view=view,
            join=join,
            fields=fields,
            missing=missing,
            verify=verify,
            storage_options=storage_options,
            retry_deadline=retry_deadline,
            cache_dir=cache_dir,
            cache_size=cache_size,
            limits=limits,
        )
        if self._shards.view and self._shards.view.drawn:
            say_once(
                f"{self._shards.view.name}: Samples has no epochs, so this view's fractional weights are drawn only "
                "once; sf.shards draws them anew for each epoch"
            )
        self._lookups: dict[int, Lookup] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lookups": {}}

    def __repr__(self) -> str:
        return f"Samples({self._shards.name!r})"

    def __len__(self) -> int:
        return int(self._shards.item_counts.sum())

    @property
    def classes(self) -> list[str] | None:
        """The class names in the manifest, if it has any."""
        return self._shards.classes

    @property
    def _lookup(self) -> Lookup:
        if os.getpid() not in self._lookups:  # a parent's locks may have been held when it forked
            self._lookups = {os.getpid(): Lookup(self._shards)}
        return self._lookups[os.getpid()]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._lookup.with_key(key))

    def keys(self) -> Iterator[str]:
        """The key at each position. Only the indexes are read."""
        return self._lookup.keys()

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, len(self), 32):
            yield from self.__getitems__(range(first, min(first + 32, len(self))))

    def __getitem__(self, which: int | str) -> Any:
        return self.__getitems__([which])[0]

    def __getitems__(self, which: Sequence[int | str]) -> list[Any]:
        lookup = self._lookup
        found = [lookup.find(one if isinstance(one, str) else operator.index(one)) for one in which]
        if len(found) > 1 and urls.scheme(self._shards.table.shards[0].url) != "file":
            with ThreadPoolExecutor(16, "shardflow-io") as pool:
                blocks = list(pool.map(lookup.read, found))
        else:
            blocks = list(map(lookup.read, found))
        samples: list[Any] = [block.row(0) for block in blocks]
        if self._decode and samples:
            random = self._decode.draws
            seeds = (
                torch.randint(2**63 - 1, (len(samples),), device="cpu").numpy() if random else np.zeros(len(samples))
            )
            context = Context(seeds.astype(np.uint64), [block.keys[0] for block in blocks], self._shards.limits, False)
            decoded, failed = self._decode.apply(samples, context)
            for i, bad in failed.items():
                assert bad
                raise SampleError(str(blocks[i].failure(0, *bad)))
            samples = columns.rows(decoded)
        return list(map(self._transform, samples)) if self._transform else samples
