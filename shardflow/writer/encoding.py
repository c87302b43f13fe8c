"""From a sample to its TAR bytes, with the checks that make it read back as it was written."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from shardflow.archive.grouping import DOT_RULE, split_name
from shardflow.archive.pack import Packed, pack
from shardflow.errors import SampleError, ShardflowError
from shardflow.fields.encode import encode

_NOT_STORED = frozenset({"__key__", "__url__", "__local_path__"})
_PLAIN_KEY = re.compile(r"[^\W_][\w-]*(/[^\W_][\w-]*)*").fullmatch


def safe_key(text: str) -> str:
    """The nearest key that `pack_sample` accepts."""
    *folders, stem = [part for part in text.replace("\0", "_").split("/") if part not in ("", ".")] or ["_"]
    key = "/".join([*("_" if part == ".." else part for part in folders), stem.replace(".", "_")])
    return key if split_name(key + ".x") else key.replace("__", "_-")


def _check_key(key: Any) -> str:
    if type(key) is not str:
        if not isinstance(key, str) and not hasattr(key, "__index__"):
            raise SampleError(f'a sample needs a "__key__" that is text, not {key!r}')
        key = str(key) if isinstance(key, str) else str(int(key))
    if not _PLAIN_KEY(key):
        if "." in key.rpartition("/")[2]:
            raise SampleError(f'the key "{key}" would not read back: {DOT_RULE}. Use "{safe_key(key)}"')
        if safe_key(key) != key.removeprefix("./") or not split_name(key + ".x"):
            raise SampleError(f"the key {key!r} is not a safe relative path, or is one that readers skip")
    return key


@functools.lru_cache(maxsize=4096)
def stored_name(field: Any) -> str:
    if not isinstance(field, str) or not field or "/" in field or "\0" in field or field.startswith("."):
        raise SampleError(f'{field!r} cannot name a field; use an extension such as "jpg" or "left.png"')
    return field.lower()


def pack_sample(sample: Mapping[str, Any]) -> Packed:
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise TypeError(f'a sample is a dict such as {{"__key__": "a", "txt": "..."}}, not a {type(sample).__name__}')
    key = _check_key(sample.get("__key__"))
    fields = {}
    for field, value in sample.items():
        if field in _NOT_STORED:
            continue
        name = stored_name(field)
        if name in fields:
            raise SampleError(f'sample "{key}": two fields are both "{name}" in lower case')
        try:
            fields[name] = value if type(value) is bytes else encode(name, value)
        except ShardflowError:
            raise
        except Exception as error:
            raise SampleError(f'sample "{key}", field "{field}": {error}') from error
    if not fields:
        raise SampleError(f'sample "{key}" has no fields')
    return pack(key, fields)


def rekey(packed: Packed, key: str) -> Packed:
    members = zip(packed.fields, packed.offsets, packed.sizes)
    return pack(key, {field: packed.data[offset : offset + size] for field, offset, size in members})
