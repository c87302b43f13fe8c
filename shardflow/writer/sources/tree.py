"""From the names in a tree of folders to samples, labelled by their top folder on request."""

import logging
from collections.abc import Callable, Iterable, Iterator

from shardflow.errors import ShardflowError
from shardflow.fields.base import IMAGE
from shardflow.writer import classes as class_lists
from shardflow.writer.encoding import safe_key
from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.listing import Directory
from shardflow.writer.recognition.signs import Survey
from shardflow.writer.sources import stems
from shardflow.writer.sources.base import Context, Skip

log = logging.getLogger("shardflow")

Planned = tuple[str, str, stems.Files, int | None]  # a sample's key, folder, files and label

_NOT_CLASSES = {"images", "imgs", "jpegimages", "imagesets", "annotations", "annotation", "labels", "masks", "meta"}
_NOT_CLASSES |= {"data", "audio", "wavs", "clips", "videos", "captions"}


def refuse_or_warn(name: str, doubt: str | None, flag: str, context: Context) -> None:
    if doubt and not context.settled:
        raise ShardflowError(
            f"{name}: {doubt}. Pass {flag} to write the files as they are. Otherwise write a table that names them, "
            "with --file jpg=COLUMN, or build each sample in Python with sf.write(items, dest, fn)"
        )
    if doubt:
        log.warning("%s: %s", name, doubt)


class FileTree:
    """The samples that files form. It looks at all names once, and refuses a tree that it would misread."""

    def __init__(
        self,
        name: str,
        walk: Callable[[], Iterator[Directory]],
        labelled: bool,
        classes: list[str] | None,
        flag: str,
        context: Context,
    ) -> None:
        self._name = name
        self._split = context.split
        self._prefix = self._find_split(next(walk()).subfolders, labelled)
        self._survey = Survey()
        self._labels: dict[str, int] = {}
        self.classes = classes
        if labelled:
            self._number_classes(self._within_split(walk()), context.settled)
        self.samples = 0
        doubt = self._look_at_all(walk())
        refuse_or_warn(name, doubt, flag, context)
        if not doubt and (sign := self._survey.nothing_shared(without_strays=True, labelled=labelled)):
            log.warning("%s: %s", name, sign)

    def _find_split(self, folders: list[str], labelled: bool) -> str:
        """The path of the chosen split. "train" alone may be a class."""
        named = [folder for folder in folders if splits.keyword(folder)]
        if self._split in folders:
            return f"{self._split}/"
        if self._split == splits.ALL and labelled:
            raise ShardflowError(f"{self._name}: write one split, and then each other with --append and --classes")
        if self._split not in (None, splits.ALL):
            raise splits.no_such(self._name, str(self._split), named)
        if not self._split and 2 * len(named) > len(folders) > 1:
            if labelled:
                raise ShardflowError(
                    f"{self._name}: its folders are splits ({names.some(named)}), and not classes; choose one, as with "
                    f"--split {named[0]}"
                )
            splits.warn_of_merging(self._name, named)
        return ""

    def _within_split(self, directories: Iterable[Directory]) -> Iterator[Directory]:
        return (directory for directory in directories if directory.path.startswith(self._prefix))

    def _number_classes(self, directories: Iterator[Directory], settled: bool) -> None:
        folders = next(directories).subfolders
        if not folders:
            raise ShardflowError(f"{self._name}: --labels folders needs a subfolder for each class, and there are none")
        if self.classes is None:
            wraps_classes = len(folders) == 1 and len(next(directories).subfolders) > 1
            are_kinds = 2 * sum(folder.lower() in _NOT_CLASSES for folder in folders) >= len(folders)
            if (wraps_classes or are_kinds) and not settled:
                raise ShardflowError(
                    f"{self._name}: its folders ({names.some(folders)}) do not look like classes; name the folder "
                    "that holds the class folders, or if they are classes, list them with --classes"
                )
            self.classes = folders
            class_lists.note_numbers(self._name, folders)
        numbers = class_lists.numbers_of(self.classes)
        for folder in folders:
            name = folder.lstrip("0") or "0" if folder.isdigit() and folder not in numbers else folder
            if name not in numbers:
                raise ShardflowError(f"{self._name}: {class_lists.unknown_class(folder, self.classes)}")
            self._labels[folder] = numbers[name]

    def _class_of(self, path: str) -> str:
        return path.removeprefix(self._prefix).partition("/")[0] if self._labels else ""

    def _look_at_all(self, directories: Iterator[Directory]) -> str | None:
        """The first reason to doubt this reading."""
        survey = self._survey
        unnamed: list[str] = []
        for item in self._planned(directories):
            if isinstance(item, Skip):
                if item.reason.startswith("no extension") and not names.is_paperwork(item.name.rpartition("/")[2]):
                    unnamed.append(item.name)
                continue
            key, folder, files, _ = item
            survey.add(key, files)
            self.samples += 1
            if len(files) == 1 and names.media_kind(*files):
                survey.add_media_name(key, self._class_of(folder))
        labelled = bool(self._labels)
        if len(unnamed) > max(2, self.samples):
            return f"most files, such as {unnamed[0]}, have no extension to name their field"
        whole_sets = None if labelled else survey.whole_sets()
        return survey.many_fields() or survey.left_apart(labelled) or survey.halves() or whole_sets

    def items(self, directories: Iterable[Directory]) -> Iterator[Planned | Skip]:
        """Of the whole tree, or of a part of it."""
        for item in self._planned(directories):
            reason = None if isinstance(item, Skip) else self._survey.why_stray(item[0], item[2], bool(self._labels))
            if reason:
                assert not isinstance(item, Skip)
                yield from (Skip(item[1] + name, reason) for name in item[2].values())
            else:
                yield item

    def _planned(self, directories: Iterable[Directory]) -> Iterator[Planned | Skip]:
        for directory in directories:
            label = self._labels.get(self._class_of(directory.path))
            usable = []
            for name, problem in directory.files:
                if not directory.path.startswith(self._prefix):
                    problem = problem or "not in the chosen split"
                if not all(names.stem_and_field(name)):
                    problem = problem or "no extension to name its field"
                if self._labels and label is None:
                    problem = problem or "not in a class folder"
                if problem:
                    yield Skip(directory.path + name, problem)
                else:
                    usable.append(name)
            yield from _samples(directory.path, usable, label)


def _samples(folder: str, files: list[str], label: int | None) -> Iterator[Planned | Skip]:
    groups = stems.group(files, one_image_each=label is not None)
    photos = label is not None and 2 * sum(not IMAGE.keys().isdisjoint(group) for _, group in groups) >= len(groups)
    keys = set()
    for stem, group in groups:
        if photos and IMAGE.keys().isdisjoint(group):
            yield from (Skip(folder + name, "not an image, in a folder of images") for name in group.values())
            continue
        key = safe_key(folder + stem)
        number = 1
        while key in keys:
            number += 1
            key = f"{safe_key(folder + stem)}~{number}"
        keys.add(key)
        yield key, folder, group, label
