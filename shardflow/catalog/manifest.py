"""shardflow.json: a folder's shards, with each one's sample count, size and index hash."""

import codecs
from dataclasses import dataclass, field
from typing import Any, TypedDict

import orjson

from shardflow.archive.index import digest, without_member_checksums
from shardflow.errors import ShardError
from shardflow.limits import Limits
from shardflow.storage import urls
from shardflow.storage.store import Storage

NAME = "shardflow.json"
# Present from a write's start until its manifest is there, so that part of a data set is never taken for all of it.
UNFINISHED = "shardflow.unfinished"

_FORMAT = "shardflow-manifest"
_VERSION = 1
# Searched in all names at once, each between two newlines.
_ESCAPES = ("\n/", "\n../", "/../", "/..\n", "\n..\n", "\n\n", "\n~", "\npipe:", "://", "::", "\\", "\0", "\r")


class _Optional(TypedDict, total=False):
    """What only some shards have."""

    content: str  # the hash of the index without its members' checksums, where it has those
    source: str  # in a side set: the content of the shard that this one belongs to
    job: str  # in a side set: a hash of what made this shard
    missing: int  # in a side set: the samples that have no value
    tokens: dict[str, Any]  # in a token set: see catalog/tokens/format.py


class Entry(_Optional):
    """One shard in a manifest."""

    name: str
    samples: int
    size: int
    index: str


def make_entry(name: str, samples: int, size: int, index: bytes) -> Entry:
    entry = Entry(name=name, samples=samples, size=size, index=digest(index))
    if (plain := without_member_checksums(index)) is not index:
        entry["content"] = digest(plain)
    return entry


def content_of(entry: Entry) -> str:
    """Names the shard's samples. It stays the same when a later release indexes the shard again."""
    return entry.get("content") or entry["index"]


@dataclass
class Manifest:
    """What `shardflow.json` holds: an entry for each of a folder's shards, and the names of the classes."""

    shards: list[Entry] = field(default_factory=list)
    classes: list[str] | None = None
    jobs: list[str] = field(default_factory=list)  # hashes of the writes that made it, to recognize a rerun

    def dumps(self) -> bytes:
        content: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
        content |= {name: value for name, value in (("classes", self.classes), ("jobs", self.jobs)) if value}
        return orjson.dumps(content | {"shards": self.shards}, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_manifest(storage: Storage, url: str, limits: Limits) -> Manifest:
    return parse(storage.read(url, limits), urls.redact(url))


def parse(data: bytes, name: str) -> Manifest:
    try:
        content = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
        if content["format"] != _FORMAT:
            raise ValueError("wrong format name")
        if content["version"] != _VERSION:
            raise ShardError(f"{name}: manifest version {content['version']!r} needs a newer shardflow")
        manifest = Manifest(content["shards"], content.get("classes"), content.get("jobs", []))
        _check(manifest, name)
    except (ValueError, TypeError, KeyError) as error:
        raise ShardError(f"{name}: this is not a sound shardflow manifest ({type(error).__name__}: {error})") from None
    return manifest


def _check(manifest: Manifest, name: str) -> None:
    shards = manifest.shards
    for texts in (manifest.classes or [], manifest.jobs):
        if type(texts) is not list or not all(type(text) is str for text in texts):
            raise TypeError("classes and jobs must be lists of strings")
    if type(shards) is not list:
        raise TypeError("shards must be a list")
    for entry in shards:
        samples = entry["samples"]
        size = entry["size"]
        if type(samples) is not int or type(size) is not int or not 0 <= samples * 512 <= size < 2**44:
            raise ValueError(f"{entry['name']!r} has an impossible sample count or size")
        if "missing" in entry and (type(entry["missing"]) is not int or not 0 <= entry["missing"] <= samples):
            raise ValueError(f"{entry['name']!r} has an impossible count of missing samples")
    hashes = [entry["index"] for entry in shards]
    hashes += [entry.get(name, "") for entry in shards if len(entry) > 4 for name in ("content", "source")]  # type: ignore[misc]
    if "".join(hashes).encode().translate(None, b"0123456789abcdef"):
        raise ValueError("an index hash is not hexadecimal")
    names = [entry["name"] for entry in shards]
    if names and not are_safe(names):
        unsafe = next(shard for shard in names if not are_safe([shard]))
        raise ShardError(
            f"{name}: refusing the shard name {unsafe!r}: a manifest may only name files in its own folder"
        )
    if len(set(names)) != len(names):
        raise ValueError("a shard is listed twice")


def are_safe(names: list[str]) -> bool:
    text = "\n" + "\n".join(names) + "\n"
    return text.count("\n") == len(names) + 1 and not any(escape in text for escape in _ESCAPES)
