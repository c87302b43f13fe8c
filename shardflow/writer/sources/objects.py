"""Python objects as sources: a map-style dataset, or any iterable."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.sources import pipelines
from shardflow.writer.sources.base import Context, Item, Source

log = logging.getLogger("shardflow")

_PROBES = 32


def is_map_style(source: Any) -> bool:
    iterable = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)  # torch stays unimported
    return (
        hasattr(source, "__getitem__")
        and hasattr(source, "__len__")
        and not iterable
        and not isinstance(source, Mapping)
    )


def _warn_of_other_order(own: Any, given: list[str] | None) -> None:
    """Other names altogether are only new words for the same numbers."""
    if isinstance(own, (list, tuple)) and given and own != given:
        moved = [name for number, name in enumerate(map(str, own)) if given[number : number + 1] != [name]]
        if shared := set(moved).intersection(given):
            log.warning("the source has another number for %r than classes= has; fn must renumber cls", min(shared))


class Dataset(Source):
    """Anything with a length and items by number. Workers fetch the items."""

    heavy = True

    def __init__(self, source: Any, context: Context, *, classes: list[str] | None = None) -> None:
        self._dataset = source
        self.count = len(source)
        names = getattr(source, "classes", None) if classes is None else classes  # as torchvision's datasets have
        self.classes = [str(name) for name in names] if isinstance(names, (list, tuple)) else None
        _warn_of_other_order(getattr(source, "classes", None), self.classes)
        self._in_memory = isinstance(source, (list, tuple))
        if not self._in_memory:
            self.load = source.__getitem__

    def items(self) -> Iterator[Any]:
        return iter(self._dataset if self._in_memory else range(len(self._dataset)))

    def describe(self, fingerprint: Fingerprint) -> None:
        if self._in_memory:
            fingerprint.add(self._dataset)
            return
        count = len(self._dataset)
        fingerprint.add(count)
        for i in range(0, count, max(1, count // _PROBES)):
            fingerprint.add(self._dataset[i])


class Stream(Source):
    """Can be read only once, so it is recognized by its first item and checked against the rest as they pass."""

    def __init__(self, source: Any, context: Context, *, classes: list[str] | None = None) -> None:
        if isinstance(source, Mapping) or not hasattr(source, "__iter__"):
            raise TypeError(
                f"the source must be a path, a dataset or an iterable of samples, not a {type(source).__name__}"
            )
        if getattr(source, "_endless", False):
            raise ValueError("the pipeline is endless; end it with take(n)")
        self.classes = None if classes is None else [str(name) for name in classes]
        _warn_of_other_order(getattr(source, "classes", None), self.classes)
        self._rest = pipelines.items(source, context)
        self._content = Fingerprint()
        self._head = list(map(_own, itertools.islice(self._rest, 1)))

    def items(self) -> Iterator[Any]:
        for item in itertools.chain(self._head, map(_own, self._rest)):
            self._content.add(_placeless(item))
            yield item

    def describe(self, fingerprint: Fingerprint) -> None:
        fingerprint.add(list(map(_placeless, self._head)))

    def content(self) -> str:
        return self._content.hexdigest()

    def outline(self) -> str:
        return self._content.outline()

    def opaque(self) -> set[str]:
        return self._content.opaque

    def part(self, part: int, parts: int, spread: bool) -> Iterator[Item]:
        return super().part(part, parts, spread=True)


def _own(item: Any) -> Any:
    """Items are read ahead, and a generator may fill one dict again and again."""
    return dict(item) if type(item) is dict else item


def _placeless(item: Any) -> Any:
    return {name: value for name, value in item.items() if name != "__url__"} if type(item) is dict else item
