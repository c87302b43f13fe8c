"""Values that are made when they are first looked at."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached(Generic[T]):
    """`functools.cached_property` without its lock, which before Python 3.12 a forked worker may inherit held."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self.__doc__ = make.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self._make.__name__, self._make(instance))


class Deferred(Sequence[Any]):
    """A list. Most pipelines never look at keys."""

    def __init__(self, make: Callable[[], list[Any]], count: int) -> None:
        self._make = make
        self._count = count
        self._values: list[Any] | None = None

    def values(self) -> list[Any]:
        if self._values is None:
            self._values = self._make()
        return self._values

    def section(self, where: slice) -> "Deferred":
        return _Section(self, range(self._count)[where])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, where: Any) -> Any:
        return self.values()[where]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.values(),)


class _Section(Deferred):
    """A slice of a `Deferred`, which leaves the whole unmade until it is itself looked at."""

    def __init__(self, whole: Deferred, span: range) -> None:
        super().__init__(lambda: whole[span.start : span.stop], len(span))
        self._whole = whole
        self._span = span

    def section(self, where: slice) -> Deferred:
        """Of the whole, since sections of sections would nest as deep as a chunk is long."""
        return _Section(self._whole, self._span[where])
