"""Files that form a sample across folders, by a pattern for each field."""

import re
from collections.abc import Iterable, Iterator, Mapping

from shardflow.errors import ShardflowError
from shardflow.writer.sources.base import Skip
from shardflow.writer.sources.stems import Files


def paired(name: str, paths: Iterable[str], patterns: Mapping[str, str]) -> Iterator[tuple[str, Files] | Skip]:
    """Each sample's stem and files. A file that is missing is named all the same, which makes a bad sample."""
    pieces = {field: str(pattern).removeprefix("./").split("*") for field, pattern in patterns.items()}
    if len(set(map(len, pieces.values()))) > 1 or any(len(each) == 1 or "" in each[1:-1] for each in pieces.values()):
        raise ValueError("for a folder, each --file has a * where its files differ, as in 'jpg=images/*.jpg'")
    # "*_mask.png" has the first claim on a file that "*.png" matches too.
    by_length = sorted(pieces, key=lambda field: -len("".join(pieces[field])))
    matchers = {field: re.compile("(.+?)".join(map(re.escape, pieces[field])), re.DOTALL) for field in by_length}
    unused = set(pieces)
    stems: set[tuple[str, ...]] = set()
    for path in paths:
        for field, matcher in matchers.items():
            if match := matcher.fullmatch(path):
                stems.add(match.groups())
                unused.discard(field)
                break
        else:
            yield Skip(path, "no --file matches it")
    if unused:
        raise ShardflowError(f"{name}: no file matches {patterns[min(unused)]!r}; patterns start at this folder")
    for stem in sorted(stems):
        files = {field: "".join(map("".join, zip(each, (*stem, "")))) for field, each in pieces.items()}
        yield "/".join(stem), files
