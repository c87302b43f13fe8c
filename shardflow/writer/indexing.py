"""Indexing shards that exist already, and merging the parts of a job."""

import contextlib
import os
from concurrent.futures import Executor
from dataclasses import dataclass

from shardflow.archive.index import SUFFIX, build_index
from shardflow.catalog import manifest
from shardflow.catalog.finder import Finder
from shardflow.catalog.manifest import Entry, Manifest, content_of, make_entry
from shardflow.catalog.patterns import Source
from shardflow.errors import Denied, ShardError, ShardflowError
from shardflow.limits import Limits
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer import side_set
from shardflow.writer.destination import INDEXED, Journal, Part, check_part, existing_manifest, finished_parts, publish
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.parallel import in_order

_WORTH_PROCESSES = 1 << 27


@dataclass
class _IndexShard:
    """Reads one shard at each call, stores its index, and gives its manifest entry. It is sent to the workers."""

    storage: Storage
    limits: Limits

    def __call__(self, job: tuple[str, str, str], report: Report) -> Entry:
        url, home, name = job
        with self.storage.open(url) as stream:
            data, samples, size = build_index(stream, urls.redact(url), self.limits)
        try:
            self.storage.write(urls.join(home, name + SUFFIX), data)
        except Denied as error:
            raise Denied(f"{error}. For read-only shards, --out keeps the index elsewhere") from None
        return make_entry(name, samples, size, data)


def _names(shards: list[str], out: str | None) -> list[tuple[str, str, str]]:
    """Each shard's URL, the folder of its manifest, and its name there."""
    if not out:
        return [(url, *urls.split(url)) for url in shards]
    paths = [urls.join(urls.redact(urls.split(url)[0]), "") + urls.split(url)[1] for url in shards]
    root = os.path.commonprefix(paths).rfind("/") + 1
    return [(url, out, path[root:]) for url, path in zip(shards, paths)]


def index(
    source: Source,
    storage: Storage,
    limits: Limits,
    *,
    out: str | None = None,
    skip_missing: bool = False,
    workers: int = 0,
    executor: Executor | None = None,
    part: Part | None = None,
) -> list[Entry]:
    """Write an index for each shard, and a manifest in each folder that holds some, or all of these in `out`."""
    sizes = {shard.url: shard.size or 0 for shard in Finder(storage, limits, False, skip_missing).find(source)}
    if not out and any(urls.is_http(url) for url in sizes):
        raise ShardflowError("HTTP cannot be written to; pass --out to keep the index elsewhere")
    if any(urls.scheme(url) == "pipe" for url in sizes):
        raise ShardflowError("a pipe: command can be streamed but not indexed")
    jobs = _names(list(sizes), out and urls.normalize(out))
    if unsafe := [name for _, _, name in jobs if not manifest.are_safe([name])]:
        raise ShardflowError(f"a manifest cannot hold the name {unsafe[0]!r}; rename the shard")
    identity = Fingerprint()
    identity.add(([name for _, _, name in jobs], list(sizes.values()), part and part[1]))
    # Every part reports in every folder, also where it has no shard.
    journals = {home: Journal(identity.hexdigest(), part, done=True) for _, home, _ in jobs}
    if check_part(part) and part:
        jobs = jobs[part[0] :: part[1]]

    total = sum(sizes[url] for url, _, _ in jobs)
    results = in_order(_IndexShard(storage, limits), jobs, min(workers, len(jobs)), total > _WORTH_PROCESSES, executor)
    with contextlib.closing(results), progress("Indexing", total) as advance:
        for (_, home, _), entry in zip(jobs, results):
            journals[home].shards.append(entry)
            advance(entry["size"])
    for home, journal in journals.items():
        if part:
            storage.write(urls.join(home, journal.name(INDEXED)), journal.dumps())
        else:
            _publish_index(storage, home, [journal])
    return [entry for journal in journals.values() for entry in journal.shards]


def _publish_index(storage: Storage, home: str, journals: list[Journal]) -> Manifest:
    """Shards that were not named keep their entries, if they are still there. So do the class names."""
    try:
        before = existing_manifest(storage, home)
    except ShardError:
        before = None  # damaged, and indexing again is the cure
    new = sorted((entry for journal in journals for entry in journal.shards), key=lambda entry: entry["name"])
    if before:
        listed = storage.list(home) or {}
        if any(entry["name"] in listed for entry in new):  # the shards are here, and not elsewhere
            before.shards = [entry for entry in before.shards if entry["name"] in listed]
        if set(map(content_of, new)) - set(map(content_of, before.shards)):
            before.jobs = []  # no longer what those writes made
        unchanged = {(entry["name"], content_of(entry)): entry for entry in before.shards}
        new = [unchanged.get((entry["name"], content_of(entry)), entry) | entry for entry in new]  # a side set's notes
    return publish(storage, home, before, [Journal("", shards=new)])


def merge(folder: str, storage: Storage) -> Manifest:
    """Write the manifest of a `write` or `index` job whose parts have all finished. Safe to run again."""
    folder = urls.normalize(folder)
    if finished := side_set.merge(storage, folder):
        return finished
    before = existing_manifest(storage, folder)
    journals, names = finished_parts(storage, folder, before)
    if not journals:
        if not before:
            raise ShardflowError(f"{urls.redact(folder)}: no parts to merge here")
        result = before
    elif names[0].startswith(INDEXED):
        result = _publish_index(storage, folder, journals)
    else:
        result = publish(storage, folder, before, journals)
    for name in names:
        storage.delete(urls.join(folder, name))
    return result
