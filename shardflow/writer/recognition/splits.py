"""Splits such as train and test, as the names of files and folders give them."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable

from shardflow.errors import ShardflowError
from shardflow.writer.recognition.names import some

log = logging.getLogger("shardflow")

ALL = "all"
_UNNAMED = "other"
_KEYWORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])")
_NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])")  # as in "trainA"
_NUMBERED = re.compile(r"(?P<name>.+?)[-._](?P<number>\d+)-of-(?P<count>\d+)")
_PARTITION = re.compile(r"[^/]*=[^/]*/")


def keyword(text: str) -> str:
    """Such as "train", or "" if there is none. Several give "test-dev", which is neither of the two."""
    return "-".join(dict.fromkeys(_KEYWORD.findall(_NEW_WORD.sub(" ", text).lower())))


def named_in(folders: Iterable[str]) -> set[str]:
    """The splits that the paths of folders start in. A word such as "test" may also occur in any name."""
    first_parts = (next(filter(keyword, folder.split("/")), "") for folder in folders)
    found = {part for part in first_parts if _KEYWORD.match(_NEW_WORD.sub(" ", part).lower()) or "=" in part}
    return found if len(set(map(keyword, found))) > 1 else set()


def is_piece(path: str) -> bool:
    """Whether the name is that of a split, or of a piece of a large table."""
    name = path.rpartition("/")[2]
    is_numbered = _NUMBERED.match(name) or re.match(r"(part|shard|chunk)[-._]?\d", name.lower())
    return bool(is_numbered or keyword(name) or _PARTITION.search(path))


def _split_of_file(name: str) -> str:
    numbered = _NUMBERED.match(name)
    return numbered["name"] if numbered and keyword(numbered["name"]) else keyword(name)


def _split_and_subset(path: str, has_several: bool) -> tuple[str, str]:
    """A folder's name counts before a file's, unless the folder `has_several` splits. A subset has a whole split."""
    *folders, name = path.split("/")
    place = next((place for place in reversed(range(len(folders))) if keyword(folders[place])), None)
    if place is not None and not (has_several and keyword(name)):
        return folders[place].rpartition("=")[2], _PARTITION.sub("", "".join(f"{each}/" for each in folders[:place]))
    subset = _PARTITION.sub("", path.removesuffix(name))
    if numbered := _NUMBERED.match(name):
        return numbered["name"], subset
    is_whole = _KEYWORD.fullmatch(name.partition(".")[0].lower())
    return keyword(name) or _UNNAMED, subset if is_whole else ""


def by_split(paths: list[str]) -> dict[str, list[str]]:
    """A split that several subsets have is named once for each, as in "en/train"."""
    in_folder: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        folder, _, name = path.rpartition("/")
        in_folder[folder].add(_split_of_file(name))
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        split, subset = _split_and_subset(path, len(in_folder[path.rpartition("/")[0]] - {""}) > 1)
        found[split][subset].append(path)
    return {
        subset + split if len(subsets) > 1 else split: members
        for split, subsets in sorted(found.items())
        for subset, members in sorted(subsets.items())
    }


def example(splits: list[str]) -> str:
    return next((name for name in splits if "train" in name.lower()), splits[0])


def no_such(source: str, split: str, splits: list[str]) -> ShardflowError:
    known = [name for name in splits if name != _UNNAMED]
    if known:
        return ShardflowError(f"{source}: there is no split {split!r}; it has {some(known, 20)}")
    return ShardflowError(
        f"{source}: no file or folder in it is named as a split, such as {split!r}; if it is one split already, leave "
        "out --split. Inside a TAR, --split goes only with --labels folders"
    )


def unclear(source: str, split: str, splits: list[str]) -> ShardflowError:
    return ShardflowError(
        f"{source}: {split} may be {some(splits, 20)}; choose one, or take them all with --split '*/{split}'"
    )


def warn_of_merging(source: str, splits: Iterable[str], advice: str = "--split chooses one") -> None:
    if len(names := sorted(splits)) > 1:
        log.warning("%s: the splits %s are merged into one data set; %s", source, some(names), advice)


def _named_by(source: str, split: str, splits: list[str]) -> list[str]:
    """The splits that the user means. Subsets often overlap, so all are taken only for "*/train"."""
    if split in splits:
        return [split]
    wanted = split.removeprefix("*/")
    found = [name for name in splits if name.rpartition("/")[2] == wanted]
    found = found or [
        name for name in splits if re.fullmatch(re.escape(wanted) + "[a-z]*", keyword(name.rpartition("/")[2]))
    ]
    if not found:
        raise no_such(source, split, splits)
    if len(found) > 1 and wanted == split:
        raise unclear(source, split, found)
    return found


def choose(source: str, paths: list[str], split: str | None, typed: bool) -> list[str]:
    """The paths of one split. Files that the user `typed`, or matched with a pattern, may be of several."""
    splits = by_split(paths)
    if split is None and len(splits) > 1:
        if not typed:
            raise ShardflowError(
                f"{source}: it holds several splits ({some(list(splits), 20)}); choose one, as with "
                f"--split {example(list(splits))}, or merge them with --split {ALL}"
            )
        warn_of_merging(source, splits)
    if split is not None and split != ALL:
        wanted = {path for name in _named_by(source, split, list(splits)) for path in splits[name]}
        paths = [path for path in paths if path in wanted]
    if not typed:
        _warn_of_gaps(source, paths)
    return paths


def _warn_of_gaps(source: str, paths: list[str]) -> None:
    present: dict[tuple[str, int], int] = defaultdict(int)
    for numbered in filter(None, map(_NUMBERED.match, paths)):
        present[numbered["name"], int(numbered["count"])] += 1
    for (name, count), found in present.items():
        if found < count:
            log.warning(
                "%s: only %d of the %d files of %s are here; is the download whole?", source, found, count, name
            )
