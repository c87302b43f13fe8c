"""From a TAR's members to samples, by webdataset's rule: a run of members that share a key."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import cast

from shardflow.archive.runs import Run
from shardflow.archive.tar import ANNOUNCED, RUN, Member
from shardflow.errors import Failure, ShardError
from shardflow.limits import DEFAULT_LIMITS, Limits, refusal

DOT_RULE = 'a name splits at the first dot after its last slash, so "a.b.jpg" is key "a", field "b.jpg"'
RESERVED = ("__key__", "__url__")

_IGNORED = re.compile(r"^(\./)*__[^/]*__($|/)|(^|/)(__MACOSX/|\._[^/]*$|\.DS_Store$)").search


class Sample:
    """`start` is where its first header begins, and `end` where its last data ends."""

    __slots__ = ("end", "failure", "fields", "key", "offsets", "start")

    def __init__(self, key: str, start: int) -> None:
        self.key = key
        self.start = start
        self.end = start
        self.fields: dict[str, bytes] = {}
        self.offsets: list[int] = []
        self.failure: Failure | None = None


def find_field(spec: str, present: Container[str]) -> str | None:
    """The first of "jpg;png" that is present."""
    return next((name for name in spec.split(";") if name in present), None)


def split_name(name: str) -> tuple[str, str] | None:
    """The key and field of a member, or None where it is ignored by rule."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= 0 or ((dot == base or "__" in name) and _IGNORED(name)):
        return None
    # A hidden file has no stem. webdataset then takes its folder for the key, unless that has a dot too.
    if dot == base and "." in name[name.rfind("/", 0, base - 1) + 1 : base]:
        return None
    return name[:dot], name[dot + 1 :].lower()


def refuse_special(shard: str, member: Member) -> ShardError:
    name, start, _, _, special = member
    return ShardError(
        f'{shard}: at byte {start:,}: "{name}" is {special}, so its bytes are not here; '
        "pack the shard again with `tar --dereference --hard-dereference`, and without --sparse"
    )


def refuse_large(shard: str, key: str, size: int, limits: Limits) -> ShardError:
    return ShardError(f"{shard}: " + refusal(limits, "member", f'sample "{key}" has at least {size:,} bytes'))


def _gather(members: Iterable[Member], shard: str, limits: Limits) -> Iterator[Sample | Run]:
    sample: Sample | None = None
    largest = limits.member + limits.header  # a sample's length counts its headers
    for member in members:
        name, start, offset, data, special = member
        key, dot, field = name.partition(".")
        if not (key and dot) or key[-1] == "/" or "/" in field or "__" in name:  # the first dot may not be the one
            if special is RUN:
                yield from [sample] if sample is not None else ()
                sample = None
                yield cast(Run, data)
                continue
            if not (parts := split_name(name)):
                continue
            key, field = parts
        if special:
            if special != ANNOUNCED:
                raise refuse_special(shard, member)
            if sample is not None and key != sample.key:
                yield sample
                sample = None
            continue
        field = field.lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield sample
            sample = Sample(key, start)
        if field in sample.fields or field in RESERVED:
            cause = "the field's name is reserved" if field in RESERVED else "the member appears twice in a row"
            sample.failure = Failure(shard, key, field, cause, offset)
        else:
            sample.fields[field] = data
            sample.offsets.append(offset)
        end = offset + len(data)
        sample.end = end
        if end - sample.start > largest:
            raise refuse_large(shard, key, end - sample.start, limits)
    if sample is not None:
        yield sample


def samples_of(run: Run) -> Iterator[Sample]:
    """Without the members' offsets, which only indexing needs."""
    at = 0
    for key, start, end, sizes in zip(run.keys, run.starts.tolist(), run.ends.tolist(), run.sizes.tolist()):
        sample = Sample(key, start)
        sample.end = end
        for field, size in zip(run.fields, sizes):
            sample.fields[field] = bytes(run.data[at : at + size])
            at += size
        yield sample


def group(members: Iterable[Member], shard: str, limits: Limits = DEFAULT_LIMITS) -> Iterator[Sample]:
    """A sample is given only once the next member, or the end marker, shows that it is whole."""
    return cast(Iterator[Sample], group_runs(members, shard, limits))


def group_runs(members: Iterable[Member], shard: str, limits: Limits) -> Iterator[Sample | Run]:
    """The same for members among which there may be runs."""
    keys = _Keys(shard)
    for found in _gather(members, shard, limits):
        if isinstance(found, Run) and keys.add_run(found):
            yield found
            continue
        for sample in samples_of(found) if isinstance(found, Run) else (found,):
            keys.add(sample)
            yield sample


class _Keys:
    """Those of one shard so far. One that comes again with none of its earlier fields is a sample torn apart."""

    def __init__(self, shard: str) -> None:
        self._shard = shard
        self._seen: dict[str, frozenset[str]] = {}
        self._layout: frozenset[str] = frozenset()  # shared from sample to sample, so that `_seen` stays small
        self._all_alike = True  # then nothing can be wrong yet, and the keys of runs need not be looked at
        self._put_off: list[list[str]] = []

    def _change_layout(self, fields: Iterable[str]) -> None:
        for keys in self._put_off:
            self._seen |= dict.fromkeys(keys, self._layout)
        self._put_off = []
        self._all_alike = self._all_alike and not self._layout and not self._seen
        self._layout = frozenset(fields)

    def add_run(self, run: Run) -> bool:
        """False if its samples must be added one by one."""
        if self._layout != set(run.fields):
            self._change_layout(run.fields)
        if self._all_alike:
            self._put_off.append(run.keys)
        elif self._seen.keys().isdisjoint(run.keys):
            self._seen |= dict.fromkeys(run.keys, self._layout)
        else:
            return False
        return True

    def add(self, sample: Sample) -> None:
        if sample.fields.keys() != self._layout:
            self._change_layout(sample.fields)
        earlier = self._seen.setdefault(sample.key, self._layout)
        if earlier is not self._layout and earlier.isdisjoint(self._layout):
            raise ShardError(
                f'{self._shard}: at byte {sample.start:,}: the members of sample "{sample.key}" are not next to each '
                f"other ({', '.join(sorted(earlier))} came earlier, {', '.join(sample.fields)} here); "
                "`shardflow write SRC DEST` regroups them"
            )
