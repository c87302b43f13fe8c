"""From what the user typed to URLs: lists, `::`, brace patterns and globs."""

import os
import re
import string
import weakref
from collections.abc import Iterable

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from shardflow.errors import Denied, NotFound, ShardflowError, StorageError
from shardflow.limits import Limits, refusal
from shardflow.storage import urls
from shardflow.storage.backend import File
from shardflow.storage.store import Storage

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$")
_BESIDE_SHARDS = (".sfi", ".json", ".parquet", ".partial")
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]*\])")  # not inside an IPv6 address
_BRACE_TOKEN = re.compile(
    r"\{(?P<low>(?P<number>-?\d+)|[A-Za-z])\.\.(?P<high>(?(number)-?\d+|[A-Za-z]))(?:\.\.-?(?P<step>\d+))?\}|[{},]"
)
_NEMO_RANGE = re.compile(r"_OP_(\d+\.\.\d+)_CL_")  # braces, spelled so that they pass through job schedulers
_RANGE_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")

# Whether a folder holds files, since braces may name it a thousand times.
_folders: "weakref.WeakKeyDictionary[Storage, dict[tuple[str, bool], bool]]" = weakref.WeakKeyDictionary()


class Exact(str):
    """A URL that was found and not typed, so that no character in it is special."""


def without_tar_suffix(name: str) -> str:
    return _TAR.sub("", name)


def is_tar_name(name: str) -> bool:
    return bool(_TAR.search(name)) and not name.rpartition("/")[2].startswith(".")


def _exists_as_typed(text: str) -> bool:
    return urls.scheme(text) == "file" and os.path.lexists(urls.normalize(text))


def expand(source: Source, limits: Limits) -> list[str]:
    """The URLs and globs that a source names, in its order."""
    found: list[str] = []
    for item in [source] if isinstance(source, (str, os.PathLike)) else source:
        if isinstance(item, Exact):
            found.append(item)
            continue
        text = os.fspath(item)
        for part in [text] if _exists_as_typed(text) else _SEPARATOR.split(text):
            pattern = _NEMO_RANGE.sub(r"{\1}", part)
            names = [part] if "{" not in pattern or _exists_as_typed(part) else _braces(pattern, limits, len(found))
            found += map(urls.normalize, names)
    if not found:
        raise ShardflowError("the list of shards is empty")
    return found


def _count_names(pattern: str) -> int:
    """How many names the braces give, without making them. Raises ValueError if they do not match."""
    outer: list[tuple[int, int]] = []
    earlier = 0  # names of the finished alternatives in the innermost open brace
    current = 1  # names of the alternative that is being read
    for token in _BRACE_TOKEN.finditer(pattern):
        if token["low"]:
            low, high = (_RANGE_LETTERS.find(end) if end.isalpha() else int(end) for end in token.group("low", "high"))
            current *= abs(high - low) // max(1, int(token["step"] or 1)) + 1
        elif token[0] == "{":
            outer.append((earlier, current))
            earlier = 0
            current = 1
        elif token[0] == "," and outer:
            earlier += current
            current = 1
        elif token[0] == "}":
            if not outer:
                raise ValueError
            inside = earlier + current
            earlier, current = outer.pop()
            current *= inside
    if outer:
        raise ValueError
    return current


def _braces(pattern: str, limits: Limits, named: int) -> list[str]:
    """`named` is the count of names that the source has given before this pattern."""
    try:
        if named + _count_names(pattern) <= limits.shards:
            return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        raise ShardflowError(f"{urls.redact(pattern)}: the braces do not match, or are nested too deeply") from None
    raise ShardflowError(f"{urls.redact(pattern)}: " + refusal(limits, "shards", "the pattern names too many shards"))


def _holds_files(storage: Storage, folder: str, deep: bool) -> bool:
    if urls.scheme(folder) == "file":
        return os.path.isdir(folder)
    known = _folders.setdefault(storage, {})
    if (folder, deep) not in known:
        try:
            known[folder, deep] = bool(storage.files(folder, deep=deep))
        except Denied:  # then nothing could be matched either
            known[folder, deep] = True
    return known[folder, deep]


def _exists(storage: Storage, url: str) -> bool:
    if urls.scheme(url) == "file":
        return _exists_as_typed(url)
    try:
        storage.info(url)
    except (NotFound, Denied):
        return not is_tar_name(url) and _holds_files(storage, url, deep=True)
    return True


def fixed_part(storage: Storage, url: str) -> str:
    """All before the first wildcard. "?" and "[v2]" are none in the name of a file or folder that exists."""
    if isinstance(url, Exact) or urls.scheme(url) == "pipe":
        return url
    if urls.is_http(url):
        return url.partition("*")[0] if "*" in urls.split_query(url)[0] else url
    first = _WILDCARD.search(url)
    while first and (slash := url.find("/", first.start())) >= 0 and "*" not in url[:slash]:
        # Is the folder there, as far as the next name with a wildcard?
        later = _WILDCARD.search(url, slash)
        folder = url[: later.start() if later else None].rpartition("/")[0]
        deep = "/" in url[len(folder) + 1 :] or "**" in url
        if not _holds_files(storage, folder, deep):
            break
        first = later
    may_be_a_name = "*" not in url or urls.scheme(url) == "file"
    return url if not first or (may_be_a_name and _exists(storage, url)) else url[: first.start()]


def is_glob(storage: Storage, url: str) -> bool:
    return fixed_part(storage, url) != url


def glob(storage: Storage, url: str, shards_only: bool = True) -> dict[str, File]:
    """The matching files sorted by name. Empty only if the URL is no glob."""
    fixed = fixed_part(storage, url)
    if fixed == url:
        return {}
    folder, _, prefix = fixed.rpartition("/")
    pattern = url[len(folder) + 1 :]
    listed = storage.files(folder or "/", prefix, deep="/" in pattern or "**" in pattern)
    if listed is None:
        raise StorageError(f"{urls.redact(url)}: HTTP cannot list files; use a brace pattern such as {{000..099}}.tar")
    matches = re.compile(glob_translate(pattern)).match
    names = sorted(name for name in listed if matches(name) and not name.rpartition("/")[2].startswith("."))
    if shards_only:
        names = list(filter(is_tar_name, names)) or [name for name in names if not name.endswith(_BESIDE_SHARDS)]
    if not names:
        raise NotFound(f"{urls.redact(url)}: nothing matches; a pattern matches files, and not folders")
    return {f"{folder}/{name}": listed[name] for name in names}


def named_by(storage: Storage, url: str, shards_only: bool = False) -> list[str]:
    """A glob's matches, or any other URL itself."""
    return list(glob(storage, url, shards_only)) or [url]
