"""From the names in a tree of folders to samples, labelled by their top folder on request."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping

from shardflow.errors import ShardflowError
from shardflow.fields.base import IMAGE
from shardflow.writer import classes as class_lists
from shardflow.writer.encoding import safe_key
from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.folders import Folders, Walk
from shardflow.writer.recognition.listing import WRITTEN, Directory, common_folder
from shardflow.writer.recognition.signs import PAIRING, Survey
from shardflow.writer.sources import pairing, stems
from shardflow.writer.sources.base import Context, Skip

log = logging.getLogger("shardflow")

Planned = tuple[str, str, stems.Files, int | None]  # a sample's key, folder, files and label

_NO_EXTENSION = "no extension to name its field"
_OTHER_SPLIT = "not in the chosen split"


def refuse_or_warn(name: str, doubt: str | None, flag: str, context: Context) -> None:
    if doubt and not context.settled:
        raise ShardflowError(f"{name}: {doubt}. To go on all the same, pass {flag}")
    if doubt:
        log.warning("%s: %s", name, doubt)


class FileTree:
    """The samples that files form. It looks at all names once, and refuses a tree that it would misread."""

    def __init__(
        self,
        name: str,
        walk: Walk,
        labelled: bool,
        classes: list[str] | None,
        flag: str,
        context: Context,
        patterns: Mapping[str, str] | None = None,
    ) -> None:
        self._name = name
        self._patterns = patterns
        home = (
            common_folder([str(next(iter(patterns.values()))).removeprefix("./").partition("*")[0]]) if patterns else ""
        )
        self._folders = Folders(name, walk, context.split, labelled, home)
        self._left_out: dict[str, str] = {}  # files and folders that are no part of the job, with the reason
        self._survey = Survey(labelled, context.settled)
        self._labels: dict[str, int] = {}
        self.classes = classes
        if labelled:
            self._number_classes(flag, context)
        merged = self._look_at_all(walk())
        if not context.split:
            splits.warn_of_merging(name, merged)
        if patterns:
            return
        doubt = self._survey.doubt()
        if companion := self._folders.left_companion():
            doubt = f"{companion} seems to go with the split {context.split}, and would be left out; {PAIRING}"
        refuse_or_warn(name, doubt, flag, context)
        if not doubt and (note := self._survey.note()):
            log.warning("%s: %s", name, note)

    def _number_classes(self, flag: str, context: Context) -> None:
        folders = self._folders.class_folders()
        if not folders:
            raise ShardflowError(f"{self._name}: --labels folders needs a subfolder for each class, and there are none")
        if self.classes is None or set(folders).isdisjoint(self.classes):
            refuse_or_warn(self._name, self._folders.why_not_classes(), flag, context)
        if self.classes is None:
            self.classes = self._folders.classes_of_all_splits()
            self._folders.note_inner_classes()
            class_lists.note_numbers(self._name, self.classes)
        numbers = class_lists.numbers_of(self.classes)
        for folder in folders:
            name = folder.lstrip("0") or "0" if folder.isdigit() and folder not in numbers else folder
            if name not in numbers:
                raise ShardflowError(f"{self._name}: {class_lists.unknown_class(folder, self.classes)}")
            self._labels[folder] = numbers[name]

    @property
    def left_out(self) -> list[Skip]:
        """They may change between two runs of one job."""
        return [Skip(*each) for each in self._left_out.items()]

    def _leave_out(self, path: str, reason: str) -> None:
        """A folder that has nothing of the split stands for all its files."""
        if reason == _OTHER_SPLIT:
            folders = (path[: match.end()] for match in re.finditer("/", path))
            apart = (folder for folder in folders if not any(each.startswith(folder) for each in self._folders.chosen))
            path = path if self._patterns else next(apart, path)
        self._left_out[path] = reason

    def _class_of(self, path: str) -> str:
        return self._folders.class_of(path) if self._labels else ""

    def _look_at_all(self, directories: Iterator[Directory]) -> set[str]:
        """Fills the survey, and gives the splits that the samples are of."""
        folders = set()
        for item in self.planned(directories):
            if isinstance(item, Skip):
                if item.reason == _NO_EXTENSION:
                    self._survey.add_unnamed(item.name)
                continue
            key, folder, files, _ = item
            path = folder + next(iter(files.values()))
            self._survey.add_files(key, files, path, self._class_of(path))
            folders.add(path.rpartition("/")[0].removeprefix(self._class_of(path)))
        return splits.named_in(folders)

    def items(self, directories: Iterable[Directory]) -> Iterator[Planned | Skip]:
        """Of the whole tree, or of a part of it."""
        for item in self.planned(directories):
            if not isinstance(item, Skip) and (reason := self.why_stray(item)):
                yield from (Skip(item[1] + name, reason) for name in item[2].values())
            else:
                yield item

    def why_stray(self, planned: Planned) -> str | None:
        key, folder, files, _ = planned
        return None if self._patterns else self._survey.why_stray(key, files, self._class_of(folder))

    def planned(self, directories: Iterable[Directory]) -> Iterator[Planned | Skip]:
        """With the strays among them."""
        paths: list[str] = []
        for directory in directories:
            label = self._labels.get(self._class_of(directory.path))
            usable = []
            is_chosen = bool(self._patterns) or directory.path.startswith(self._folders.chosen)
            for name, problem in directory.files:
                if problem == WRITTEN or not is_chosen:
                    self._leave_out(directory.path + name, WRITTEN if is_chosen else _OTHER_SPLIT)
                    continue
                if not self._patterns and not all(names.stem_and_field(name)):
                    problem = problem or _NO_EXTENSION
                if not self._patterns and self._labels and label is None:
                    problem = problem or "not in a class folder"
                if problem and self._patterns:
                    self._leave_out(directory.path + name, problem)
                elif problem:
                    yield Skip(directory.path + name, problem)
                else:
                    usable.append(name)
            if self._patterns:
                paths += (directory.path + name for name in usable)
            else:
                yield from _samples(directory.path, usable, label)
        if self._patterns:
            yield from self._paired(paths, self._patterns)

    def _paired(self, paths: list[str], patterns: Mapping[str, str]) -> Iterator[Planned | Skip]:
        keys: set[str] = set()
        for found in pairing.paired(self._name, paths, patterns):
            if isinstance(found, Skip):
                self._leave_out(*found)
                continue
            stem, files = found
            first = next(iter(files.values()))
            label = self._labels.get(self._class_of(first))
            if not first.startswith(self._folders.chosen):
                for path in files.values():
                    self._leave_out(path, _OTHER_SPLIT)
            elif self._labels and label is None:
                yield from (Skip(path, "not in a class folder") for path in files.values())
            else:
                yield _new_key(stem, keys), "", files, label


def _new_key(stem: str, keys: set[str]) -> str:
    key = safe_key(stem)
    number = 1
    while key in keys:
        number += 1
        key = f"{safe_key(stem)}~{number}"
    keys.add(key)
    return key


def _samples(folder: str, files: list[str], label: int | None) -> Iterator[Planned | Skip]:
    groups = stems.group(files, one_image_each=label is not None)
    photos = label is not None and 2 * sum(not IMAGE.keys().isdisjoint(group) for _, group in groups) >= len(groups)
    keys: set[str] = set()
    for stem, group in groups:
        if photos and IMAGE.keys().isdisjoint(group):
            yield from (Skip(folder + name, "not an image, in a folder of images") for name in group.values())
        else:
            yield _new_key(folder + stem, keys), folder, group, label
