"""From what the user typed to URLs: lists, `::`, brace patterns and globs."""

import itertools
import math
import os
import re
from collections.abc import Iterable

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from shardflow.errors import NotFound, ShardflowError, StorageError
from shardflow.limits import Limits, refusal
from shardflow.storage import urls
from shardflow.storage.store import Storage

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$")
_BESIDE_SHARDS = (".sfi", ".json", ".parquet", ".partial")
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]*\])")  # not inside an IPv6 address


def is_tar_name(name: str) -> bool:
    return bool(_TAR.search(name)) and not name.rpartition("/")[2].startswith(".")


def _exists_as_typed(text: str) -> bool:
    return urls.scheme(text) == "file" and os.path.lexists(urls.normalize(text))


def expand(source: Source, limits: Limits) -> list[str]:
    """The URLs and globs that a source names, in its order."""
    found: list[str] = []
    for item in [source] if isinstance(source, (str, os.PathLike)) else source:
        text = os.fspath(item)
        for part in [text] if _exists_as_typed(text) else _SEPARATOR.split(text):
            found += map(urls.normalize, [part] if "{" not in part or _exists_as_typed(part) else _braces(part, limits))
    if not found:
        raise ShardflowError("the list of shards is empty")
    return found


def _braces(pattern: str, limits: Limits) -> list[str]:
    # Counted first, because braceexpand holds each range in memory.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", pattern)
    counts = [abs(int(high) - int(low)) // max(1, int(step or 1)) + 1 for low, high, step in ranges]
    nested = re.search(r"\{[^}]*\{", pattern)  # then ranges may be alternatives, and do not multiply
    if (max(counts, default=1) if nested else math.prod(counts)) <= limits.shards:
        try:
            names = list(itertools.islice(braceexpand(pattern, escape=False), limits.shards + 1))
        except ValueError:
            raise ShardflowError(f"{urls.redact(pattern)}: the braces do not match") from None
        if len(names) <= limits.shards:
            return names
    raise ShardflowError(f"{urls.redact(pattern)}: " + refusal(limits, "shards", "the pattern names too many shards"))


def is_glob(url: str) -> bool:
    if urls.is_http(url):
        return "*" in urls.split_query(url)[0]
    return urls.scheme(url) != "pipe" and bool(re.search(r"[*?]|\[.+\]", url)) and not _exists_as_typed(url)


def glob(storage: Storage, url: str, shards_only: bool = True) -> dict[str, int]:
    """The matching files with their sizes, sorted."""
    fixed = re.split(r"[*?\[]", url, maxsplit=1)[0]
    folder, _, prefix = fixed.rpartition("/")
    pattern = url[len(folder) + 1 :]
    listed = storage.list(folder or "/", prefix, deep="/" in pattern or "**" in pattern)
    if listed is None:
        raise StorageError(f"{urls.redact(url)}: HTTP cannot list files; use a brace pattern such as {{000..099}}.tar")
    matches = re.compile(glob_translate(pattern)).match
    names = sorted(name for name in listed if matches(name) and not name.rpartition("/")[2].startswith("."))
    if shards_only:
        names = list(filter(is_tar_name, names)) or [name for name in names if not name.endswith(_BESIDE_SHARDS)]
    if not names:
        raise NotFound(f"{urls.redact(url)}: nothing matches")
    return {f"{folder}/{name}": listed[name] for name in names}
