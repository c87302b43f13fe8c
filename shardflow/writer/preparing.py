"""The part of a write that workers do: from a source's items to packed samples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.archive.pack import Packed
from shardflow.errors import SampleError, annotate
from shardflow.limits import Limits
from shardflow.pools.threads import Report
from shardflow.writer.encoding import pack_sample
from shardflow.writer.shrinking import Shrinker
from shardflow.writer.sources.base import Item, Skip


def skipped_or_raised(name: str, error: SampleError, skip_errors: bool) -> Skip:
    if not skip_errors:
        raise SampleError(f'{error}. With --errors skip (errors="skip") such samples are listed and left out') from None
    return Skip(name, str(error))


@dataclass
class Prepare:
    """Loads items, passes them through `fn`, shrinks their images, and packs the samples."""

    load: Callable[[Any], Any] | None
    fn: Callable[[Any], Any] | None
    max_side: int | None
    quality: int
    skip_errors: bool
    limits: Limits

    def __call__(self, items: list[Item], report: Report) -> list[list[Packed | Skip]]:
        return [self._outputs(*item) for item in items]

    def _outputs(self, number: int, payload: Any) -> list[Packed | Skip]:
        if isinstance(payload, Skip):
            return [payload]
        name = f"item {number}"
        try:
            value = self.load(payload) if self.load else payload
            key = value.get("__key__") if isinstance(value, Mapping) else None
            if key is None:
                key = f"{number:09d}"
            else:
                name = str(key)
            samples = self._apply(value, name)
            keys = [key] if len(samples) == 1 else [f"{key}_{i}" for i in range(len(samples))]
            packed: list[Packed | Skip] = [self._pack(sample, key) for sample, key in zip(samples, keys)]
            return packed or [Skip(name, "fn returned nothing")]
        except SampleError as error:
            return [skipped_or_raised(name, error, self.skip_errors)]

    def _apply(self, value: Any, name: str) -> list[Any]:
        if not self.fn:
            return [value]
        try:
            result = self.fn(value)
            if result is None:
                return []
            return list(result) if isinstance(result, (list, Iterator)) else [result]
        except Exception as error:
            annotate(error, f'in fn, for "{name}"')
            raise

    def _pack(self, sample: Any, key: Any) -> Packed:
        if not isinstance(sample, Mapping):
            raise TypeError(f"samples must be dicts of fields, not {type(sample).__name__}; pass an fn that makes one")
        sample = {"__key__": key, **sample}
        if self.max_side:
            Shrinker(self.max_side, self.quality, self.limits).shrink_sample(sample)
        return pack_sample(sample)
