"""Signs, in samples' keys and fields, that files were taken for something that they are not."""

import re
from collections import Counter
from collections.abc import Iterable

from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.pairs import Pairs

Fields = tuple[str, ...]

_FEW = 20
_VERY_MANY_FIELDS = 1000
_WHOLE_SET = re.compile(r"(?<![a-z])(images|labels|features|targets|data|batch|embeddings|x|y)(?![a-z])")
_HOLDS_SETS = {"npz", "mat", "pkl", "pickle"}
_LANGUAGES = {"en", "de", "fr", "es", "zh", "ru", "src", "tgt", "source", "target"}

IN_PYTHON = "read it in Python, and pass what you get to sf.write(items, dest, fn)"
PAIRING = "to pair a folder's files, name each kind, as with --file 'jpg=images/*.jpg' --file 'mask.png=masks/*.png'"


def _has_media(fields: Fields) -> bool:
    return any(map(names.media_kind, fields))


def _is_recorded(fields: Iterable[str]) -> bool:
    """An array, unlike an image or a sound, may be a whole data set's."""
    return any(names.media_kind(field) not in (None, "array") for field in fields)


def _is_paperwork(key: str, fields: Fields) -> bool:
    return names.is_paperwork(f"{key.rpartition('/')[2]}.{fields[0]}")


def _general(field: str) -> str:
    """The same for "jpg" and "png", since data sets mix such formats."""
    return field.rpartition(".")[0] + "." + (names.media_kind(field) or field.rpartition(".")[2])


class Survey:
    """A tally of samples by their fields, and what it says of them. `settled`: the caller has named the format."""

    def __init__(self, labelled: bool = False, settled: bool = False) -> None:
        self._labelled = labelled
        self._settled = settled
        self._counts: Counter[Fields] = Counter()  # without paperwork
        self._examples: dict[Fields, tuple[str, str]] = {}  # a key, and the path of one of its files
        self._first_keys: list[str] = []
        self._fields: set[str] = set()
        self._beside_media: set[str] = set()
        self._media = 0
        self._classes_of_media: set[str] = set()
        self._apart: int | None = None  # the samples that have no media, and no field that is found beside media
        self._unnamed = 0
        self._first_unnamed = ""
        self._pairs = Pairs()

    def add(self, key: str, fields: Iterable[str], count: int = 1, path: str = "") -> None:
        layout = tuple(fields)
        if _has_media(layout):
            self._media += count
            self._beside_media.update(layout)
        elif _is_paperwork(key, layout):
            return
        if layout not in self._counts:
            self._examples[layout] = key, path or f"{key}.{layout[0]}"
            self._fields.update(layout)
        if len(self._first_keys) < _FEW:
            self._first_keys.append(key)
        self._counts[layout] += count
        self._apart = None

    def add_files(self, key: str, fields: Iterable[str], path: str, label: str = "") -> None:
        """As `add`, for a sample that was made by a guess. `path` is its first file's, and `label` its class."""
        layout = tuple(fields)
        self.add(key, layout, path=path)
        if _has_media(layout):
            self._classes_of_media.add(label)
            if len(layout) == 1:
                self._pairs.add(path, label)

    def add_unnamed(self, path: str) -> None:
        """A file that has no extension."""
        name = path.rpartition("/")[2]
        if not names.is_paperwork(name) and not names.is_hidden(name):
            self._unnamed += 1
            self._first_unnamed = self._first_unnamed or path

    def _is_apart(self, fields: Fields) -> bool:
        return self._beside_media.isdisjoint(fields) and not _has_media(fields)

    def _few_are_apart(self) -> bool:
        if self._apart is None:
            self._apart = sum(count for fields, count in self._counts.items() if self._is_apart(fields))
        is_rare = self._labelled or self._apart <= _FEW or 5 * self._apart <= self._media
        return is_rare and self._apart < self._media

    def why_stray(self, key: str, fields: Iterable[str], label: str = "") -> str | None:
        """Why these files, which were added with all others, are not a sample."""
        layout = tuple(fields)
        if _has_media(layout):
            return None
        if _is_paperwork(key, layout) and (self._fields.isdisjoint(layout) or 2 * self._media >= self._counts.total()):
            return "about the data set, and not a sample"
        if not self._is_apart(layout) or not self._few_are_apart() or label not in self._classes_of_media:
            return None
        if names.container_kind(f"key.{layout[0]}") not in (None, names.JSON):
            return "a table or an archive among other files"
        return None if self._settled else "it shares no field with the samples around it; --format keeps it"

    def doubt(self) -> str | None:
        """The first strong sign of a wrong guess, with the way out."""
        if self._unnamed > max(2, self._counts.total()):
            return f"most files, such as {self._first_unnamed}, have no extension, so they are left out; {IN_PYTHON}"
        if sign := self.many_fields():
            return f"{sign}, since a key ends at the first dot"
        if sign := self._containers(among_media=False):
            return f"{sign}; write that file, unpacked if it is in a TAR, or {IN_PYTHON}"
        if sign := self._left_apart():
            return f"{sign}; write a table with --file FIELD=COLUMN, or {IN_PYTHON}; {PAIRING}"
        if sign := self._pairs.strong_sign():
            return f"{sign}; {PAIRING}"
        if sign := None if self._labelled else self._whole_sets():
            return f"{sign}; {IN_PYTHON}"
        return None

    def note(self) -> str | None:
        """The first sign that is also found in data that is read rightly."""
        if sign := self._pairs.weak_sign():
            return f"{sign}; {PAIRING}"
        return self._nothing_shared(without_strays=True)

    def _containers(self, among_media: bool = True) -> str | None:
        for fields, count in self._counts.items():
            key, path = self._examples[fields]
            is_stray = not among_media and (self._labelled or (self._is_apart(fields) and self._few_are_apart()))
            is_sample = _is_recorded(fields) or (_has_media(fields) and self._counts.total() > 1)
            if is_sample or is_stray:
                continue
            for field in fields:
                kind = names.container_kind(f"key.{field}")
                # Records are often stored many to a field on purpose, but then under numbers, or by the hundred.
                is_whole = kind == "parquet" or (count <= _FEW and (not key[-1:].isdigit() or splits.is_piece(key)))
                if kind in ("tar", "lmdb", names.FOREIGN) or (kind in (*names.TABLES, "hdf5") and is_whole):
                    name = path if len(fields) == 1 else f"{key}.{field}"
                    return f"{name} is one field, though such a file holds many samples"
        return None

    def many_fields(self) -> str | None:
        fields = max(self._counts, key=len, default=())
        if len(fields) >= _VERY_MANY_FIELDS or (len(fields) >= _FEW and self._counts.total() <= 3):
            key = self._examples[fields][0]
            return f'the one sample "{key}" has {len(fields):,} fields ({names.some(list(fields), 3)})'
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

    def _nothing_shared(self, without_strays: bool = False) -> str | None:
        layouts = [layout for layout, _ in self._counts.most_common(1000)]
        if without_strays:
            layouts = [layout for layout in layouts if not self._is_stray(layout)]
        groups = self._groups(layouts)
        if len(groups) < 2:
            return None
        parts = [f"{self._count(group):,} with {names.some(list(group[0]), 3)}" for group in groups]
        return f"some samples share no field with the others ({'; '.join(parts[:4])})"

    def _is_stray(self, fields: Fields) -> bool:
        key = self._examples[fields][0]
        return any(self.why_stray(key, fields, label) for label in self._classes_of_media if label in key)

    def _left_apart(self) -> str | None:
        """Files among media that may be their labels or captions."""
        if not self._media or (self._labelled and self._few_are_apart()):
            return None
        for fields in self._counts:
            if self._is_apart(fields) and not all(map(names.is_tooling, fields)):
                media = self._examples[next(filter(_has_media, self._counts))][1]
                return f"{self._examples[fields][1]} may describe files such as {media}, but is in no sample with one"
        return None

    def _whole_sets(self) -> str | None:
        """A few files with names such as train.txt or labels.npy."""
        if _is_recorded(self._fields) or not 0 < self._counts.total() <= _FEW:
            return None
        stems = [key.rpartition("/")[2].lower() for key in self._first_keys]
        named = [stem for stem in stems if splits.keyword(stem) or _WHOLE_SET.search(stem)]
        if len(set(map(names.shape, named))) > 1 and 2 * len(named) >= len(stems):
            return f"{names.some(named)} look like whole splits or columns, and not like one sample each"
        extensions = set(map(names.extension_of, self._fields))
        is_parallel = len(extensions) > 1 and not extensions.isdisjoint(_LANGUAGES)
        if (is_parallel and not stems[0].isdigit()) or (len(stems) == 1 and not extensions.isdisjoint(_HOLDS_SETS)):
            return f"{next(iter(self._examples.values()))[1]} looks like a whole data set, and not like one sample"
        return None

    def signs(self) -> list[str]:
        """What `info` warns of."""
        return list(filter(None, [self._containers(), self.many_fields(), self._nothing_shared()]))
