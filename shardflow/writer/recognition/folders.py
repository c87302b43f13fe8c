"""Which folders of a tree are the chosen split, and which are classes."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from shardflow.writer.recognition import names, splits
from shardflow.writer.recognition.listing import Directory
from shardflow.writer.recognition.pairs import has_companion_word

log = logging.getLogger("shardflow")

Walk = Callable[[], Iterator[Directory]]

_NEVER_A_CLASS = re.compile(
    r"images|imgs|jpegimages|imagesets|annotations?|(fold|part|batch|chunk|shard|split|images)[-_ ]?\d+"
)
_SELDOM_A_CLASS = {"labels", "masks", "meta", "data", "audio", "wavs", "clips", "videos", "captions"}


def _parent_and_name(path: str) -> tuple[str, str]:
    parent, slash, name = path.rstrip("/").rpartition("/")
    return parent + slash, name


def _without_output(directories: Iterable[Directory]) -> dict[str, list[str]]:
    """Each folder's subfolders. Those that hold only what was written are neither splits nor classes."""
    below = {}
    for directory in reversed(
        [each._replace(files=[file for file in each.files if not file[1]][:1]) for each in directories]
    ):
        subfolders = [name for name in directory.subfolders if f"{directory.path}{name}/" in below]
        has_output = directory.has_output or subfolders != directory.subfolders
        if not has_output or subfolders or directory.files or not directory.path:
            below[directory.path] = subfolders
    return dict(reversed(below.items()))


class Folders:
    """The folders of a tree, by path. Paths end in a slash, and the root's is empty. Classes are in `home` or below."""

    def __init__(self, name: str, walk: Walk, split: str | None, labelled: bool, home: str = "") -> None:
        self._name = name
        self._below = _without_output(walk() if split or labelled else ())
        self.chosen = tuple(self._of_split(split, labelled)) if split else ("",)
        self._class_roots = self._find_class_roots(split or "", home) if labelled else ("",)

    def _of_split(self, split: str, labelled: bool) -> list[str]:
        # Below a split, "train" is likelier a class.
        outer = {
            path: parts[1] for path in self._below if path and not splits.keyword((parts := _parent_and_name(path))[0])
        }
        named = [path for path, name in outer.items() if splits.keyword(name)]
        if split == splits.ALL:
            parent = _parent_and_name(named[0])[0] if named else ""
            holds_splits = labelled and self.are_splits(self._below[parent])
            return [f"{parent}{name}/" for name in self._below[parent]] if holds_splits else [""]
        wanted = split.removeprefix("*/").strip("/")
        if f"{split.strip('/')}/" in self._below:
            return [f"{wanted}/"]
        found = [path for path in self._below if f"/{path}".endswith(f"/{wanted}/")]
        if found:
            return [path for path in found if path in outer] or found
        spellings = sorted({outer[path] for path in named if splits.keyword(outer[path]).startswith(wanted)})
        if not spellings:
            raise splits.no_such(self._name, split, [path.rstrip("/") for path in named])
        if len(spellings) > 1 and not split.startswith("*/"):
            raise splits.unclear(self._name, split, spellings)
        return [path for path in named if outer[path] in spellings]

    def _find_class_roots(self, split: str, home: str) -> tuple[str, ...]:
        chosen = tuple(path for path in self.chosen if path.startswith(home))
        if split == splits.ALL or split.startswith("*/") or len(chosen) < 2:
            return chosen or (home,)
        if any(len(self._below[path]) > 1 for path in chosen):
            raise splits.unclear(self._name, split, [path.rstrip("/") for path in chosen])
        return (home,)  # each class has a folder for the split

    @staticmethod
    def are_splits(folders: list[str]) -> bool:
        """Most names must differ only in that word, or all have one, since train and test_tube may be classes."""
        keywords = defaultdict(list)  # by the rest of the name
        for folder in filter(splits.keyword, folders):
            keywords[folder.lower().replace(splits.keyword(folder), "")].append(splits.keyword(folder))
        every = [keyword for each in keywords.values() for keyword in each]
        is_most = any(2 * len(each) > len(folders) for each in keywords.values())
        return len(set(every)) > 1 and (is_most or len(every) == len(folders))

    def left_companion(self) -> str | None:
        """A folder such as train_labels, beside the chosen train."""
        parent, name = _parent_and_name(self.chosen[0])
        others = [other for other in self._below.get(parent, ()) if name and name in other and other != name]
        return next((parent + other for other in others if has_companion_word(other.replace(name, ""))), None)

    def class_of(self, path: str) -> str:
        root = next((root for root in self._class_roots if path.startswith(root)), None)
        return "" if root is None else path.removeprefix(root).partition("/")[0]

    def class_folders(self) -> list[str]:
        return sorted({folder for root in self._class_roots for folder in self._below.get(root, ())})

    def classes_of_all_splits(self) -> list[str]:
        """So that a split which lacks a class has the numbers of the others."""
        own = set(self.class_folders())
        depth = self._class_roots[0].count("/")
        others = [folders for path, folders in self._below.items() if path.count("/") == depth]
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
        never = sum(bool(_NEVER_A_CLASS.fullmatch(folder.lower())) for folder in folders)
        seldom = sum(folder.lower() in _SELDOM_A_CLASS for folder in folders)
        are_kinds = 2 * (never + seldom) > len(folders) - bool(never)
        are_initials = all(inner) and all(
            name.startswith(folder) and name.replace("_", "").isalpha() and len(folder) == 1
            for folder, below in zip(folders, inner)
            for name in below
        )
        if wraps_classes or are_kinds or are_initials:
            return (
                f"its folders ({names.some(folders)}) do not look like classes; name the folder that holds the class "
                "folders, which in a TAR is done with --split FOLDER, or label the files in Python with "
                "sf.write(items, dest, fn)"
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
