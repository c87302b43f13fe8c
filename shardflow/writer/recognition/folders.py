"""Which folders of a tree are the chosen split, and which are classes."""

import logging
import re
from collections.abc import Callable, Iterator

from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.listing import Directory
from shardflow.writer.recognition.pairs import has_companion_word

log = logging.getLogger("shardflow")

Walk = Callable[[], Iterator[Directory]]

_NOT_A_CLASS = re.compile(
    r"images|imgs|jpegimages|imagesets|annotations?|labels|masks|meta|data|audio|wavs|clips|videos|captions"
    r"|(fold|part|batch|chunk|shard|split|images)[-_ ]?\d+"
)


def _parent_and_name(path: str) -> tuple[str, str]:
    parent, slash, name = path.rstrip("/").rpartition("/")
    return parent + slash, name


def _shallowest(paths: list[str]) -> list[str]:
    """Further down, "train" is likelier a class."""
    depth = min((path.count("/") for path in paths), default=0)
    return [path for path in paths if path.count("/") == depth]


class Folders:
    """The folders of a tree, by path. Paths end in a slash, and the root's is empty."""

    def __init__(self, name: str, walk: Walk, split: str | None, labelled: bool) -> None:
        self._name = name
        tree = walk() if split or labelled else ()
        self._below = {directory.path: directory.subfolders for directory in tree}
        self.chosen = tuple(self._of_split(split, labelled)) if split else ("",)
        # Where each class has a folder for the split, the classes are at the top.
        are_siblings = len({_parent_and_name(path)[0] for path in self.chosen}) == 1
        self._class_roots = self.chosen if are_siblings else ("",)

    def _of_split(self, split: str, labelled: bool) -> list[str]:
        named = _shallowest([path for path in self._below if splits.keyword(_parent_and_name(path)[1])])
        if split == splits.ALL:
            return named if labelled and self.are_splits([_parent_and_name(path)[1] for path in named]) else [""]
        found = _shallowest([path for path in self._below if f"/{path}".endswith(f"/{split.strip('/')}/")])
        if not found:
            raise splits.no_such(self._name, split, [path.rstrip("/") for path in named])
        return found

    @staticmethod
    def are_splits(folders: list[str]) -> bool:
        """Of one keyword alone, such as train and freight_train, they may be classes."""
        keywords = list(filter(None, map(splits.keyword, folders)))
        return len(set(keywords)) > 1 and 2 * len(keywords) > len(folders)

    def left_companion(self) -> str | None:
        """A folder such as train_labels, beside the chosen train."""
        parent, name = _parent_and_name(self.chosen[0])
        others = [other for other in self._below.get(parent, ()) if name and name in other and other != name]
        return next((parent + other for other in others if has_companion_word(other.replace(name, ""))), None)

    def class_of(self, path: str) -> str:
        root = next((root for root in self._class_roots if path.startswith(root)), None)
        return "" if root is None else path.removeprefix(root).partition("/")[0]

    def class_folders(self) -> list[str]:
        return sorted({folder for root in self._class_roots for folder in self._below[root]})

    def classes_of_all_splits(self) -> list[str]:
        """So that a split which lacks a class has the numbers of the others."""
        own = set(self.class_folders())
        parent, name = _parent_and_name(self._class_roots[0])
        others = [self._below[f"{parent}{other}/"] for other in self._below[parent] if name and splits.keyword(other)]
        return sorted(own.union(*(folders for folders in others if not own.isdisjoint(folders))))

    def why_not_classes(self) -> str | None:
        folders = self.class_folders()
        if self.are_splits(folders):
            return (
                f"its folders are splits ({names.some(folders)}), and not classes; choose one, as with "
                f"--split {splits.example(folders)}"
            )
        inner = self._inner()
        wraps_classes = len(folders) == 1 and len(inner[0]) > 1
        are_kinds = 2 * sum(bool(_NOT_A_CLASS.fullmatch(folder.lower())) for folder in folders) >= len(folders)
        are_initials = all(inner) and all(
            name.startswith(folder) and name.replace("_", "").isalpha() and len(folder) == 1
            for folder, below in zip(folders, inner)
            for name in below
        )
        if wraps_classes or are_kinds or are_initials:
            return (
                f"its folders ({names.some(folders)}) do not look like classes; name the folder that holds the class "
                "folders, or label the files in Python with sf.write(items, dest, fn)"
            )
        return None

    def note_inner_classes(self) -> None:
        inner = self._inner()
        if len(inner[0]) > 1 and all(below == inner[0] for below in inner) and not self.are_splits(inner[0]):
            log.warning(
                "%s: the classes are the top folders (%s), and not the folders in each of them (%s)",
                self._name,
                names.some(self.class_folders()),
                names.some(inner[0]),
            )

    def _inner(self) -> list[list[str]]:
        return [self._below.get(f"{self._class_roots[0]}{folder}/", []) for folder in self.class_folders()]
