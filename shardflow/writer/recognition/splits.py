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
_NUMBERED = re.compile(r"(?P<name>.+?)[-._](?P<number>\d+)-of-(?P<count>\d+)")
_PARTITION = re.compile(r"[^/]*=[^/]*/")


def keyword(path: str) -> str | None:
    found = _KEYWORD.findall(path.lower())
    return found[-1] if found else None


def is_piece(path: str) -> bool:
    """Whether the name is that of a split, or of a piece of a large table."""
    name = path.rpartition("/")[2].lower()
    is_numbered = _NUMBERED.match(name) or re.match(r"(part|shard|chunk)[-._]?\d", name)
    return bool(is_numbered or keyword(name) or _PARTITION.search(path))


def _split_and_subset(path: str) -> tuple[str, str]:
    """A subset is a folder that has a whole split of its own."""
    folder, slash, name = path.rpartition("/")
    subset = _PARTITION.sub("", folder + slash)
    if numbered := _NUMBERED.match(name):
        if keyword(numbered["name"]) or not keyword(folder):
            return numbered["name"], subset
    elif _KEYWORD.fullmatch(name.partition(".")[0].lower()):
        return name.partition(".")[0].lower(), subset
    return keyword(path) or _UNNAMED, ""


def by_split(paths: Iterable[str]) -> dict[str, list[str]]:
    """A split that several subsets have is named once for each, as in "en/train"."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        split, subset = _split_and_subset(path)
        found[split][subset].append(path)
    return {
        subset + split if len(subsets) > 1 else split: members
        for split, subsets in sorted(found.items())
        for subset, members in sorted(subsets.items())
    }


def refusal(source: str, splits: list[str]) -> ShardflowError:
    example = next((name for name in splits if "train" in name), splits[0])
    return ShardflowError(
        f"{source}: it holds several splits ({some(splits, 20)}); choose one, as with --split {example}, "
        f"or merge them with --split {ALL}"
    )


def no_such(source: str, split: str, splits: list[str]) -> ShardflowError:
    known = [name for name in splits if name != _UNNAMED]
    return ShardflowError(f"{source}: there is no split {split!r}; " + f"it has {some(known, 20) or 'none'}")


def warn_of_merging(source: str, splits: list[str]) -> None:
    if len(splits) > 1:
        log.warning("%s: the splits %s are merged into one data set; --split chooses one", source, some(splits))


def choose(source: str, paths: list[str], split: str | None, typed: bool) -> list[str]:
    """The paths of one split. Files that the user `typed`, or matched with a pattern, may be of several."""
    splits = by_split(paths)
    if split is None and len(splits) > 1:
        if not typed:
            raise refusal(source, list(splits))
        warn_of_merging(source, list(splits))
    if split not in (None, ALL):
        wanted = {path for name in splits if split in (name, name.rpartition("/")[2]) for path in splits[name]}
        if not wanted:
            raise no_such(source, str(split), list(splits))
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
