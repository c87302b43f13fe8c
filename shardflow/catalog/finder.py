"""Finding the shards that a source names, with their manifests where there are any."""

import itertools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shardflow.archive.index import SUFFIX, digest
from shardflow.catalog import manifest, patterns, unfinished, view
from shardflow.catalog.manifest import Entry, Manifest, read_manifest
from shardflow.catalog.table import Listed, Shard
from shardflow.errors import Denied, NotFound, ShardError
from shardflow.limits import Limits
from shardflow.storage import urls
from shardflow.storage.backend import File
from shardflow.storage.services.local import HEAD_BYTES
from shardflow.storage.store import Storage

log = logging.getLogger("shardflow")

# Up to these counts a manifest's shards are looked for at the start: by listing, or else with a request each.
_LISTED = 10_000
_ASKED = 64
_UNSEEN = File(None)
_SEARCHED_FOLDERS = 100
_MOST_HEADS = 1024  # each costs a read at the start


def hash_head(path: str) -> str:
    """Of a local file's first bytes; empty if they cannot be read."""
    try:
        with open(path, "rb") as file:
            return digest(file.read(HEAD_BYTES))
    except OSError:
        return ""


def _note_heads(shards: list[Shard]) -> None:
    # A named pipe has no size, and so is not read from.
    local = [shard for shard in shards if shard.samples is None and shard.size and urls.scheme(shard.url) == "file"]
    if len(local) <= _MOST_HEADS:
        with ThreadPoolExecutor(16) as pool:
            for shard, head in zip(local, pool.map(hash_head, [shard.url for shard in local])):
                shard.head = head


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(map(urls.redact, names[:20])) + more


class Finder:
    """`manifests` is True to look beside the shards, False to ignore them, or the URL of one kept elsewhere."""

    def __init__(self, storage: Storage, limits: Limits, manifests: bool | str, skip_missing: bool) -> None:
        self._storage = storage
        self._limits = limits
        self._beside = manifests is True
        self._skip_missing = skip_missing
        self._manifests: dict[str, Manifest | None] = {}
        self._entries: dict[str, dict[str, Entry]] = {}
        self._found: dict[str, File] = {}  # the shards that were seen to exist
        self._elsewhere: str | None = None
        if isinstance(manifests, str):
            url = urls.normalize(manifests)
            url = url if urls.split(url)[1].endswith(".json") else urls.join(url, manifest.NAME)
            self._elsewhere = urls.split(url)[0]
            self._manifests[self._elsewhere] = read_manifest(storage, url, limits)

    @property
    def classes(self) -> list[str] | None:
        """The class names, if all manifests that were read agree on them."""
        named = [found.classes for found in self._manifests.values() if found]
        return named[0] if named and all(classes == named[0] for classes in named) else None

    @property
    def class_lists(self) -> dict[str, list[str]]:
        """By manifest, of those that have one."""
        return {urls.redact(url): found.classes for url, found in self._manifests.items() if found and found.classes}

    def find(self, source: patterns.Source, check: bool = True) -> Sequence[Shard]:
        """Without `check`, shards that are missing or have the wrong size are returned too."""
        named = patterns.expand(source, self._limits)
        parts = [self._resolve(url) for url in named]
        if len(parts) == 1 and isinstance(parts[0], Listed) and not self._skip_missing:
            return parts[0]
        shards = [shard for part in parts for shard in part]
        if [shard.url for shard in shards[:2]] != named or len(named) > 1:  # one file does not pass for a whole set
            self._refuse_unfinished(shards)
        if check:
            shards = self._present(shards)
            _note_heads(shards)
        return shards

    def _refuse_unfinished(self, shards: list[Shard]) -> None:
        """A shard that its folder's manifest does not list may be part of a write that never got that far."""
        folders: dict[str, list[str]] = defaultdict(list)
        for shard in shards:
            if shard.samples is None and urls.scheme(shard.url) != "pipe":
                folder, name = urls.split(shard.url)
                if unfinished.is_written_name(name):
                    folders[folder].append(name)
        # Signed URLs give each shard's folder another query. One of them speaks for all.
        for folder in {urls.redact(folder): folder for folder in folders}.values():
            if unfinished.is_marked(self._storage, folder):
                found = self._manifest(folder)
                if not found or set(folders[folder]) - {entry["name"] for entry in found.shards}:
                    raise unfinished.refusal(folder)

    def _note(self, files: dict[str, File]) -> None:
        """A link to nothing is listed, but is not noted as existing."""
        self._found |= {url: file for url, file in files.items() if file.size is not None}

    def _resolve(self, url: str) -> Sequence[Shard]:
        name = urls.split(url)[1]
        if urls.scheme(url) == "pipe":
            self._found[url] = File(None)
            return [Shard(url)]
        if matches := patterns.glob(self._storage, url):
            self._note(matches)
            return [self._file(match) for match in matches]
        if urls.scheme(url) == "file" and os.path.isdir(url):
            return self._folder(url)
        if name.endswith(".json"):
            found = read_manifest(self._storage, url, self._limits)
            self._manifests[url] = found
            return self._listed_in(found, urls.split(url)[0])
        if urls.scheme(url) == "file" or patterns.is_tar_name(name):
            return [self._file(url)]
        if name and not (self._beside and self._manifest(url)) and self._size(url):
            return [self._file(url)]
        return self._folder(url)

    def _manifest(self, folder: str) -> Manifest | None:
        if folder not in self._manifests:
            try:
                self._manifests[folder] = read_manifest(self._storage, urls.join(folder, manifest.NAME), self._limits)
            # S3 answers "denied" for a missing object to those who may not list. An outage is neither, and is raised.
            except (NotFound, Denied):
                self._manifests[folder] = None
        return self._manifests[folder]

    def _file(self, url: str) -> Shard:
        shard = Shard(url)
        folder, name = urls.split(url)
        home = self._elsewhere or folder
        if not (self._elsewhere or self._beside) or not (found := self._manifest(home)):
            return shard
        if home not in self._entries:
            self._entries[home] = {entry["name"]: entry for entry in found.shards}
        entry = self._entries[home].get(name)
        while self._elsewhere and not entry and urls.split(folder)[1]:  # its names may reach into subfolders
            folder, part = urls.split(folder)
            name = f"{part}/{name}"
            entry = self._entries[home].get(name)
        return shard.described(entry, urls.join(home, name + SUFFIX)) if entry else shard

    def _listed_in(self, found: Manifest, folder: str) -> Sequence[Shard]:
        if urls.is_http(folder) or self._elsewhere:
            home = self._elsewhere or folder
            return [
                Shard(urls.join(folder, e["name"])).described(e, urls.join(home, e["name"] + SUFFIX))
                for e in found.shards
            ]
        shards = Listed(urls.join(folder, ""), found.shards)
        return shards if len(shards) > _LISTED else list(shards)

    def _folder(self, folder: str) -> Sequence[Shard]:
        found = self._manifest(self._elsewhere or folder) if self._beside or self._elsewhere else None
        if found and len(found.shards) > _LISTED:
            return self._listed_in(found, folder)
        try:
            listed = self._storage.files(folder)
        except Denied:
            if not found:
                raise
            listed = None
        tars = {
            urls.join(folder, name): file for name, file in sorted((listed or {}).items()) if patterns.is_tar_name(name)
        }
        self._note(tars)
        if found:
            shards = self._listed_in(found, folder)
            if extra := sorted(tars.keys() - {shard.url for shard in shards}):
                log.warning("not in the manifest, so not read: %s. `shardflow index` adds them", _some(extra))
            return shards
        if listed is None:  # the manifest is the only way in, so let its own error speak
            return self._listed_in(read_manifest(self._storage, urls.join(folder, manifest.NAME), self._limits), folder)
        if manifest.NAME in listed and self._beside:
            self._storage.info(urls.join(folder, manifest.NAME))  # it exists, so say why it could not be read
        if manifest.NAME not in listed and any(name.startswith(manifest.UNFINISHED) for name in listed):
            raise unfinished.refusal(folder)
        if not tars and view.NAME in listed:
            raise ShardError(f"{urls.redact(folder)}: this is a view; name its shards, and give it as view= (--view)")
        if not tars:
            raise self._no_shards(folder)
        return [Shard(url) for url in tars]

    def _no_shards(self, folder: str) -> NotFound:
        name = urls.redact(folder).rstrip("/")
        # Object storage is not searched, since below a wrong prefix may lie a whole bucket.
        below = itertools.islice(os.walk(folder), _SEARCHED_FOLDERS) if urls.scheme(folder) == "file" else ()
        for path, _, names in below:
            if any(map(patterns.is_tar_name, names)):
                return NotFound(f"{name}: no shards here, but {path} has some; name it, or all with '{name}/**'")
        return NotFound(
            f"{name}: no shards here (no {manifest.NAME}, and no .tar files); '{name}/**' looks in subfolders too"
        )

    def _size(self, url: str) -> bool:
        try:
            info = self._storage.info(url)
        except NotFound:
            return False
        self._found[url] = File(info.size, info.version)
        return True

    def _look_for(self, shards: list[Shard]) -> list[str]:
        """Note those that exist, and give the URLs of those that do not."""
        folders = defaultdict(list)
        for shard in shards:
            folders[urls.split(shard.url)[0]].append(shard)
        missing: list[str] = []
        to_ask: list[Shard] = []
        for folder, members in folders.items():
            names = [urls.split(shard.url)[1] for shard in members]
            try:
                listed = self._storage.files(folder, os.path.commonprefix(names)) if len(names) > 1 else None
            except Denied:
                listed = None
            if listed is None:
                to_ask += members
            else:
                self._note({shard.url: listed[name] for shard, name in zip(members, names) if name in listed})
                missing += [shard.url for shard in members if shard.url not in self._found]
        ask = [s.url for s in to_ask if s.samples is None or self._skip_missing or len(to_ask) <= _ASKED]
        return missing + self._ask_for(ask)

    def _ask_for(self, asked: list[str]) -> list[str]:
        """Those that do not exist. To whoever may not list, storage says "denied" of a missing object too."""
        denials: dict[str, Denied] = {}

        def exists(url: str) -> bool:
            try:
                return self._size(url)
            except Denied as error:
                if not self._skip_missing or urls.is_http(url) or urls.scheme(url) == "file":
                    raise
                denials[url] = error
                return False

        with ThreadPoolExecutor(16) as pool:
            missing = [url for url, found in zip(asked, pool.map(exists, asked)) if not found]
        readable = {urls.root(url) for url in asked if url in self._found}
        named = Counter(urls.split(url)[0] for url in asked)
        denied = Counter(urls.split(url)[0] for url in denials)
        for folder, (url, error) in {urls.split(url)[0]: (url, error) for url, error in denials.items()}.items():
            if urls.root(url) not in readable or denied[folder] == named[folder] > 1 or self._may_list(url):
                raise error
        if denials:
            log.warning("with no right to list, a denied shard cannot be told from a missing one, and counts as that")
        return missing

    def _may_list(self, url: str) -> bool:
        try:
            self._storage.files(*urls.split(url))
        except Denied:
            return False
        return True

    def _present(self, shards: list[Shard]) -> list[Shard]:
        trusted = len(shards) > _LISTED and not self._skip_missing
        missing = self._look_for([s for s in shards if not (trusted and s.digest) and s.url not in self._found])
        if missing:
            message = f"{len(missing):,} of {len(shards):,} shards not found: {_some(missing)}"
            if len(missing) == len(shards):
                raise NotFound(f"{message if len(shards) > 1 else _some(missing) + ': not found'}; check the path")
            if not self._skip_missing:
                raise NotFound(f'{message}. Pass missing="skip" or --skip-missing to go on without them')
            log.warning("%s; going on without them", message)
            gone = set(missing)
            shards = [shard for shard in shards if shard.url not in gone]
        if not self._found:
            return shards
        for shard in shards:
            size, shard.version = self._found.get(shard.url, _UNSEEN)
            if shard.size is None:
                shard.size = size
            elif size not in (None, shard.size):
                raise ShardError(
                    f"{urls.redact(shard.url)}: the shard has {size:,} bytes where the manifest says {shard.size:,}, "
                    "so it was cut short or replaced; restore it, or run `shardflow index` again"
                )
        return shards
