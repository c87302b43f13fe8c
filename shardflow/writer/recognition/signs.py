"""Signs, in samples' keys and fields, that files were taken for something that they are not."""

import re
from collections import Counter
from collections.abc import Iterable

from shardflow.writer.recognition import names, splits

Fields = tuple[str, ...]

_FEW = 20
_VERY_MANY_FIELDS = 1000
_MOST_MARKS = 100_000  # enough to tell, in bounded memory
# Words for a file that goes with another one.
_COMPANION = re.compile(
    r"(?<![a-z])(?:(?:segmentation|annotation|ground_?truth|gtfine|gtcoarse|trimap|labelids)[a-z]*"
    r"|(?:mask|label|gt|seg|depth|disparity|target|lr|lq|low|noisy|blur|hazy|right|matte|alpha)s?(?![a-z]))"
)
_WHOLE_SET = re.compile(r"(?<![a-z])(images|labels|features|targets|data|batch|embeddings|x|y)(?![a-z])")
_NUMBER = re.compile(r"\d+")


def is_companion_word(word: str) -> bool:
    return bool(_COMPANION.fullmatch(word))


def _has_media(fields: Fields) -> bool:
    return any(map(names.media_kind, fields))


def _is_paperwork(key: str, fields: Fields) -> bool:
    return names.is_paperwork(f"{key.rpartition('/')[2]}.{fields[0]}")


def _general(field: str) -> str:
    """The same for "jpg" and "png", since data sets mix such formats."""
    return field.rpartition(".")[0] + "." + (names.media_kind(field) or field.rpartition(".")[2])


class Survey:
    """A tally of samples by their fields, and what it says of them."""

    def __init__(self) -> None:
        self._counts: Counter[Fields] = Counter()  # without paperwork
        self._examples: dict[Fields, str] = {}
        self._first_keys: list[str] = []
        self._fields: set[str] = set()
        self._beside_media: set[str] = set()
        self._media = 0
        self._apart: int | None = None  # the samples that have no media, and no field that is found beside media
        self._companions: dict[str, str] = {}  # keys, by their marks
        self._principals: dict[str, str] = {}

    def add(self, key: str, fields: Iterable[str], count: int = 1) -> None:
        layout = tuple(fields)
        if _has_media(layout):
            self._media += count
            self._beside_media.update(layout)
        elif _is_paperwork(key, layout):
            return
        if layout not in self._counts:
            self._examples[layout] = key
            self._fields.update(layout)
        if len(self._first_keys) < _FEW:
            self._first_keys.append(key)
        self._counts[layout] += count
        self._apart = None

    def add_media_name(self, key: str, label: str = "") -> None:
        """Note a sample that is one image or sound, to find its partner. The class `label` is in many keys."""
        text = key.lower().replace(label.lower(), "")
        kept = self._companions if _COMPANION.search(text) else self._principals
        if len(kept) < _MOST_MARKS:
            name = text.rpartition("/")[2]
            number = _NUMBER.search(name)
            kept.setdefault(number[0] if number else _COMPANION.sub("", name).strip("-_ ."), key)

    def _is_apart(self, fields: Fields) -> bool:
        return self._beside_media.isdisjoint(fields) and not _has_media(fields)

    def _few_are_apart(self, labelled: bool) -> bool:
        if self._apart is None:
            self._apart = sum(count for fields, count in self._counts.items() if self._is_apart(fields))
        is_rare = labelled or self._apart <= _FEW or 5 * self._apart <= self._media
        return is_rare and self._apart < self._media

    def why_stray(self, key: str, fields: Iterable[str], labelled: bool = False) -> str | None:
        """Why these files, which were added with all others, are not a sample."""
        layout = tuple(fields)
        if _has_media(layout):
            return None
        if _is_paperwork(key, layout) and (self._fields.isdisjoint(layout) or 2 * self._media >= self._counts.total()):
            return "about the data set, and not a sample"
        if self._is_apart(layout) and self._few_are_apart(labelled):
            return "it shares no field with the samples around it"
        return None

    def _example(self, fields: Fields) -> str:
        return f"{self._examples[fields]}.{fields[0]}"

    def containers(self, tables_too: bool = True) -> str | None:
        for fields, count in self._counts.items():
            for field in () if _has_media(fields) else fields:
                kind = names.container_kind(f"key.{field}")
                # Records are often stored many to a field on purpose, but then under numbers, or by the hundred.
                is_table = kind in (*names.TABLES, "hdf5") and tables_too
                is_whole = kind == "parquet" or (count <= _FEW and not self._examples[fields][-1:].isdigit())
                is_piece = splits.is_piece(self._examples[fields]) and count <= _FEW
                if kind in ("tar", "lmdb", names.FOREIGN) or (is_table and (is_whole or is_piece)):
                    return f"{self._examples[fields]}.{field} is one field, though such a file holds many samples"
        return None

    def many_fields(self) -> str | None:
        fields = max(self._counts, key=len, default=())
        if len(fields) >= _VERY_MANY_FIELDS or (len(fields) >= _FEW and self._counts.total() <= 3):
            return (
                f'the one sample "{self._examples[fields]}" has {len(fields):,} fields ({names.some(list(fields), 3)})'
            )
        return None

    def _groups(self, layouts: Iterable[Fields]) -> list[list[Fields]]:
        """No sample of a group shares a field with one of another. The largest comes first."""
        groups: list[tuple[set[str], list[Fields]]] = []
        for layout in layouts:
            fields = set(map(_general, layout))
            members = [layout]
            for other in [group for group in groups if not fields.isdisjoint(group[0])]:
                groups.remove(other)
                fields |= other[0]
                members = other[1] + members
            groups.append((fields, members))
        return sorted((members for _, members in groups), key=self._count, reverse=True)

    def _count(self, layouts: list[Fields]) -> int:
        return sum(self._counts[layout] for layout in layouts)

    def nothing_shared(self, without_strays: bool = False, labelled: bool = False) -> str | None:
        layouts = [layout for layout, _ in self._counts.most_common(1000)]
        if without_strays:
            layouts = [layout for layout in layouts if not self.why_stray(self._examples[layout], layout, labelled)]
        groups = self._groups(layouts)
        if len(groups) < 2:
            return None
        parts = [f"{self._count(group):,} with {names.some(list(group[0]), 3)}" for group in groups]
        return f"some samples share no field with the others ({'; '.join(parts[:4])})"

    def left_apart(self, labelled: bool) -> str | None:
        """Files among media that may be their labels or captions."""
        if not self._media or (labelled and self._few_are_apart(labelled)):
            return None
        for fields in self._counts:
            if self._is_apart(fields) and not all(map(names.is_tooling, fields)):
                media = self._example(next(filter(_has_media, self._counts)))
                return f"{self._example(fields)} may describe files such as {media}, but has no stem in common with one"
        return None

    def halves(self) -> str | None:
        """Images whose masks, say, are in another folder or have a longer stem."""
        paired = [mark for mark in self._companions if mark in self._principals]
        if paired and 2 * len(paired) >= max(len(self._companions), len(self._principals) // 4):
            return f"{self._companions[paired[0]]} and {self._principals[paired[0]]} look like parts of one sample"
        return None

    def whole_sets(self) -> str | None:
        """A few files with names such as train.txt or labels.npy."""
        is_recorded = any(names.media_kind(field) not in (None, "array") for field in self._fields)
        if is_recorded or self._counts.total() > _FEW:
            return None
        stems = [key.rpartition("/")[2].lower() for key in self._first_keys]
        named = [stem for stem in stems if splits.keyword(stem) or _WHOLE_SET.search(stem)]
        if len(set(map(names.shape, named))) > 1 and 2 * len(named) >= len(stems):
            return f"{names.some(named)} look like whole splits or columns, and not like one sample each"
        return None

    def signs(self) -> list[str]:
        """What `info` warns of."""
        return list(filter(None, [self.containers(), self.many_fields(), self.nothing_shared()]))
