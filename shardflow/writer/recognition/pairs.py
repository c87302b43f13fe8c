"""Signs that images or sounds which are each taken for a sample belong together, as an image and its mask do."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from shardflow.writer.recognition import names, splits

_MOST_KEPT = 100_000  # enough to tell, in bounded memory
# Words for a file that goes with another one.
_COMPANION = re.compile(
    r"(?<![a-z])(?:(?:segmentation|annot|ground_?truth|gtfine|gtcoarse|trimap|labelids)[a-z]*"
    r"|(?:mask|label|gt|seg|depth|disparity|target|lr|lq|low|noisy|blur|hazy|right|matte|alpha)s?(?![a-z]))"
)
_NUMBER = re.compile(r"\d+")


def is_companion_word(word: str) -> bool:
    return bool(_COMPANION.fullmatch(word))


def has_companion_word(text: str) -> bool:
    return bool(_COMPANION.search(text.lower()))


@dataclass
class _Series:
    """Files that are told apart by a mark, such as a stem or a number. Two with the same ends are twins."""

    first: tuple[int, str]  # a mark after its length, so that numbers sort by value
    last: tuple[int, str]
    example: str  # the file with the first mark
    count: int = 0

    def is_counted(self) -> bool:
        """Whether the marks only count the files, so that unrelated series have them too."""
        ends = [_NUMBER.findall(mark) for _, mark in (self.first, self.last)]
        if not all(ends):
            return self.last[0] == 1
        first, last = (int(numbers[-1][-18:]) for numbers in ends)
        return last > first and (last - first) % (self.count - 1) == 0 and first <= (last - first) // (self.count - 1)


class Pairs:
    """A tally of the samples that are one file each."""

    def __init__(self) -> None:
        self._files = 0
        self._companions: dict[str, str] = {}  # paths, by their marks
        self._principals: dict[str, str] = {}
        self._series: dict[tuple[Hashable, str], _Series] = {}  # by where a twin would be, and then by its own name

    def add(self, path: str, label: str = "") -> None:
        """Files of different classes are not compared."""
        folder, _, name = path.rpartition("/")
        stem = names.stem_and_field(name)[0]
        self._add_by_words(path, f"{folder}/{stem}".lower().replace(label.lower(), ""))
        if len(self._series) < _MOST_KEPT:
            self._files += 1
            self._extend(((label, splits.keyword(folder)), folder), stem, path)
            if numbers := _NUMBER.findall(stem):
                self._extend((folder, names.shape(stem)), " ".join(numbers), path)

    def _add_by_words(self, path: str, text: str) -> None:
        kept = self._companions if _COMPANION.search(text) else self._principals
        if len(kept) < _MOST_KEPT:
            name = text.rpartition("/")[2]
            number = _NUMBER.search(name)
            kept.setdefault(number[0] if number else _COMPANION.sub("", name).strip("-_ ."), path)

    def _extend(self, name: tuple[Hashable, str], mark: str, path: str) -> None:
        place = len(mark), mark
        series = self._series.get(name) or self._series.setdefault(name, _Series(place, place, path))
        series.count += 1
        series.last = max(series.last, place)
        if place < series.first:
            series.first = place
            series.example = path

    def _twins(self) -> list[list[_Series]]:
        """Empty unless most files are in one."""
        by_ends: dict[Hashable, list[_Series]] = defaultdict(list)
        for (place, _), series in self._series.items():
            if series.first != series.last:
                by_ends[place, series.first, series.last].append(series)
        twins = [found for found in by_ends.values() if len(found) > 1]
        twins = [found for found in twins if 10 * abs(found[0].count - found[1].count) <= found[0].count]
        return twins if 2 * sum(series.count for found in twins for series in found) >= self._files else []

    def strong_sign(self) -> str | None:
        paired = [mark for mark in self._companions if mark in self._principals]
        if paired and 2 * len(paired) >= max(len(self._companions), len(self._principals) // 4):
            return f"{self._companions[paired[0]]} and {self._principals[paired[0]]} look like parts of one sample"
        for first, second, *_ in self._twins():
            if not first.is_counted():
                return f"the names of {first.example} and {second.example} recur, as do those of a sample's parts"
        return None

    def weak_sign(self) -> str | None:
        for first, second, *_ in self._twins():
            return f"{first.example} and {second.example} are numbered alike, and are each a sample of its own"
        return None
