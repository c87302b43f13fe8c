"""The folder being written: what is there already, how far this write has come, and the final manifest."""

import re
from dataclasses import asdict, dataclass, field

import orjson

from shardflow.archive.index import SUFFIX
from shardflow.catalog import manifest
from shardflow.catalog.manifest import Entry, Manifest, read_manifest
from shardflow.catalog.patterns import is_tar_name
from shardflow.errors import NotFound, ShardflowError
from shardflow.limits import DEFAULT_LIMITS, check_int
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer import claim

Part = tuple[int, int]

SKIPPED = ".skipped.jsonl"
INDEXED = "shardflow.indexed"  # a finished part of `shardflow index`


@dataclass
class Journal:
    """Stored after each shard. The next shard starts at output `child` of the source's item `position`."""

    job: str
    part: Part | None = None
    classes: list[str] | None = None
    shards: list[Entry] = field(default_factory=list)
    position: int = 0
    child: int = 0
    content: str = ""  # a hash of the items before `position`, where the job cannot describe them in advance
    skipped: int = 0
    done: bool = False

    def name(self, prefix: str) -> str:
        return prefix + (f"-{self.part[0]}-of-{self.part[1]}" if self.part else "")

    def record(self) -> str:
        """How the manifest remembers the job."""
        return f"{self.job}:{self.content}".rstrip(":")

    def dumps(self) -> bytes:
        return orjson.dumps({"version": 1, **asdict(self)})


def check_part(part: Part | None) -> Part | None:
    if part is not None and not check_int(part[0], "part", 0) < check_int(part[1], "the number of parts"):
        raise ValueError(
            f"parts count from 0, so {part[0]}/{part[1]} must be one of 0/{part[1]} to {part[1] - 1}/{part[1]}"
        )
    return part


def read_journal(storage: Storage, url: str) -> Journal:
    try:
        content = orjson.loads(storage.read(url, DEFAULT_LIMITS))
        if content.pop("version") != 1:
            raise ValueError
        journal = Journal(**content)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ShardflowError(f"{urls.redact(url)}: this record of a write is damaged; overwrite the folder") from None
    journal.part = journal.part and (journal.part[0], journal.part[1])
    return journal


def existing_manifest(storage: Storage, folder: str) -> Manifest | None:
    try:
        return read_manifest(storage, urls.join(folder, manifest.NAME), DEFAULT_LIMITS)
    except NotFound:
        return None


class Destination:
    """The folder of one write, or of one part of it. It owns the journal and the claim, and stores the manifest."""

    def __init__(self, storage: Storage, url: str, journal: Journal, append: bool, overwrite: bool) -> None:
        if append and overwrite:
            raise ValueError("append and overwrite exclude each other")
        if overwrite and journal.part:
            raise ValueError(
                "parts cannot overwrite, since they would delete each other's shards; empty the folder first"
            )
        self.storage = storage
        self.url = url
        self.name = urls.redact(url)
        self.journal = journal
        if is_tar_name(self.name) or re.search(r"%0?\d*d", self.name):
            raise ShardflowError(f"{self.name}: give a folder to write to; the shards in it are named for you")
        self._append = append
        self._overwrite = overwrite
        listed = storage.list(url)
        if listed is None:
            raise ShardflowError(f"{self.name}: this kind of URL cannot be written to")
        self._listed = listed
        self.before = existing_manifest(storage, url) if manifest.NAME in listed and not overwrite else None
        self._prefix = f"shard-{journal.part[0]:05d}-" if journal.part else "shard-"
        self._first = 0
        self.claim = claim.Claim(storage, url, journal.part[0] if journal.part else None)

    def finished(self, job: str) -> list[str]:
        """The manifest's records of that job: there are some if it has run to its end before."""
        found = [record for record in (self.before.jobs if self.before else []) if record.partition(":")[0] == job]
        if found and self.before:
            if gone := [e["name"] for e in self.before.shards if self._listed.get(e["name"]) != e["size"]]:
                raise ShardflowError(f"{self.name}: {gone[0]} is missing or changed since it was written; overwrite")
            self._forget_journal(job)  # a kill may have come between the manifest and this
        return found

    def _refuse(self, what: str) -> ShardflowError:
        return ShardflowError(f"{self.name}: {what}; choose another folder, or pass --overwrite (overwrite=True)")

    def begin(self, outline: str = "") -> None:
        """Go on from this job's journal if there is one, and otherwise make sure that the folder is ours to write.

        Version 0.1 named a job by its `outline`. A job that it began keeps that name, so that all its parts agree.
        """
        ours = self.journal.name(manifest.UNFINISHED)
        journals = sorted(
            (name for name in self._listed if name.startswith(manifest.UNFINISHED)), key=lambda n: n != ours
        )
        for name in journals[:1]:  # all parts of a job agree, so one speaks for them
            try:
                found = read_journal(self.storage, urls.join(self.url, name))
            except ShardflowError:
                if self._overwrite:
                    break
                raise
            if outline and found.job == outline and not self._overwrite:
                self.journal.job = outline
            if self.journal.job and found.job == self.journal.job:
                if name == ours:
                    self.journal = found
            elif not self._overwrite:
                raise self._refuse("an unfinished write of other data, or with other options, is here")
        if not self._overwrite:
            self._check_neighbours(bool(journals))
        for entry in self.journal.shards:
            if self._listed.get(entry["name"]) != entry["size"] or entry["name"] + SUFFIX not in self._listed:
                raise ShardflowError(
                    f"{self.name}: {entry['name']} was finished but is now missing or changed; empty the folder"
                )

        old = [entry["name"] for entry in self.before.shards] if self.before else []
        numbers = (re.fullmatch(self._prefix + r"(\d+)\.tar", name) for name in old)
        self._first = max((int(match[1]) + 1 for match in numbers if match), default=0)
        if self.journal.done:
            self.claim.remove()  # a kill may have come between the journal and this
            return
        self._take_folder(ours)
        self.save()
        self._clear({*old, *(entry["name"] for entry in self.journal.shards)}, ours)

    def _take_folder(self, journal: str) -> None:
        """Only once the write is allowed, since the claim stops whoever has it. They may have finished meanwhile."""
        self.claim.take()
        self._listed = self.storage.list(self.url) or {}
        if self._overwrite:
            return
        now = existing_manifest(self.storage, self.url) if manifest.NAME in self._listed else None
        finished = journal in self._listed and read_journal(self.storage, urls.join(self.url, journal)).done
        if now != self.before or (finished and self.journal.part):
            self.claim.release()
            raise self.claim.lost()

    def _check_neighbours(self, in_progress: bool) -> None:
        known = {entry["name"] for entry in self.before.shards} if self.before else set()
        strangers = [name for name in self._listed if is_tar_name(name) and name not in known]
        if in_progress:
            strangers = [name for name in strangers if not re.fullmatch(r"shard-[\d-]+\.tar", name)]
        if (self.before or strangers) and not self._append:
            raise self._refuse("it already holds other data. To add to that, pass --append (append=True)")
        if strangers:
            raise ShardflowError(
                f"{self.name}: no manifest lists {strangers[0]}; run `shardflow index` before appending"
            )
        if self.before and self.journal.classes and self.before.classes != self.journal.classes:
            raise self._refuse(
                "its class names differ from the new data's, so the labels would not agree. To use its names, pass "
                f"--classes {self.name}"
            )

    def _clear(self, keep: set[str], journal: str) -> None:
        """Remove what an overwrite replaces, and what a killed run left of its last shard."""
        leftover = re.compile(rf"\.?({self._prefix}\d+\.tar|{re.escape(journal)}\.).*").fullmatch
        for name in sorted(self._listed, key=lambda name: name != manifest.NAME):
            shard = name.removesuffix(SUFFIX).removesuffix(SKIPPED)
            data = is_tar_name(shard) or name == manifest.NAME or name.startswith((manifest.UNFINISHED, claim.PREFIX))
            if shard in keep or name in (journal, self.claim.name):
                continue
            if leftover(name) or (self._overwrite and data):
                self.storage.delete(urls.join(self.url, name))

    def shard_name(self, number: int) -> str:
        return f"{self._prefix}{self._first + number:06d}.tar"

    def save(self) -> None:
        with self.claim.held():
            self.storage.write(urls.join(self.url, self.journal.name(manifest.UNFINISHED)), self.journal.dumps())

    def _forget_journal(self, job: str) -> None:
        if (name := self.journal.name(manifest.UNFINISHED)) in self._listed:
            url = urls.join(self.url, name)
            if read_journal(self.storage, url).job == job:
                self.claim.remove()
                self.storage.delete(url)

    def abandon(self) -> None:
        """After an error. With no shard to go on from, the folder is left free for a corrected command."""
        if self.claim.is_held():
            if not self.journal.shards:
                self.storage.delete(urls.join(self.url, self.journal.name(manifest.UNFINISHED)))
            self.claim.remove()

    def finish(self) -> None:
        listed = self.storage.list(self.url) or {}
        self.claim.check()
        if gone := [entry["name"] for entry in self.journal.shards if listed.get(entry["name"]) != entry["size"]]:
            raise ShardflowError(f"{self.name}: {gone[0]} was removed or changed during the write; empty the folder")
        self.journal.done = True
        if self.journal.part:
            self.save()
            self.claim.release()
            return
        # Parts have claims of their own, so a merge may have added to the manifest since this write began.
        before = existing_manifest(self.storage, self.url) if manifest.NAME in listed and not self._overwrite else None
        publish(self.storage, self.url, before, [self.journal])
        self.claim.check()  # a writer that came just before the manifest takes our shards for leftovers
        self.claim.remove()
        self.storage.delete(urls.join(self.url, manifest.UNFINISHED))


def publish(storage: Storage, folder: str, before: Manifest | None, journals: list[Journal]) -> Manifest:
    """Write the manifest: what it listed `before`, and then the journals' shards."""
    result = before or Manifest()
    first = journals[0]
    entries = {entry["name"]: entry for entry in result.shards}
    entries |= {entry["name"]: entry for journal in journals for entry in journal.shards}
    result.shards = list(entries.values())
    result.classes = result.classes or first.classes
    if first.job:
        result.jobs.append(first.record())
    storage.write(urls.join(folder, manifest.NAME), result.dumps())
    return result


def finished_parts(storage: Storage, folder: str, before: Manifest | None) -> tuple[list[Journal], list[str]]:
    """The journals of a job that ran in parts, and their names. An error unless all parts are done."""
    names = [
        name for name in storage.list(folder, "shardflow.") or {} if re.fullmatch(r"shardflow\.\w+-\d+-of-\d+", name)
    ]
    journals = sorted(
        (read_journal(storage, urls.join(folder, name)) for name in names), key=lambda j: j.part or (0, 0)
    )
    if before and journals and all(journal.record() in before.jobs for journal in journals):
        return [], names  # merged already, by a run that was killed while it removed them
    if journals:
        if len({(journal.job, journal.content) for journal in journals if journal.done}) > 1:
            raise ShardflowError(f"{urls.redact(folder)}: its parts come from different data or options")
        count = max(journal.part[1] for journal in journals if journal.part)
        if waiting := sorted(set(range(count)) - {j.part[0] for j in journals if j.part and j.done}):
            parts = ", ".join(f"{number}/{count}" for number in waiting[:20])
            raise ShardflowError(f"{urls.redact(folder)}: {len(waiting)} of {count} parts have not finished: {parts}")
    return journals, names
