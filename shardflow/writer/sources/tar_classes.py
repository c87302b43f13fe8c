"""Class folders inside TARs."""

import posixpath
from collections.abc import Callable, Iterator

from shardflow.catalog import patterns
from shardflow.storage import urls
from shardflow.writer.recognition import listing
from shardflow.writer.sources.base import Context, Skip
from shardflow.writer.sources.tree import FileTree

Place = tuple[str, str, int | None]  # a member's key, field and label


class ClassFolders:
    """Takes the members of TARs for the files of one folder. It holds all their names."""

    def __init__(
        self,
        name: str,
        shards: list[str],
        members_of: Callable[[int], Iterator[str]],
        classes: list[str] | None,
        context: Context,
    ) -> None:
        home = listing.common_folder(shards)
        self._paths: list[dict[str, str]] = []  # for each TAR, by member
        for number, shard in enumerate(shards):
            paths = {member: posixpath.normpath("/" + member)[1:] for member in members_of(number)}
            folder = listing.common_folder([shard.removeprefix(home)])
            if not folder and len(shards) > 1 and not any("/" in path for path in paths.values()):
                folder = patterns.without_tar_suffix(urls.split(shard)[1]) + "/"  # a TAR for each class
            self._paths.append({member: folder + path for member, path in paths.items()})
        self._wrapper = self._find_wrapper(context.split)
        every = [path for number in range(len(shards)) for path in self._members(number)]
        self._tree = FileTree(name, lambda: listing.of_names(every), True, classes, "--format tar", context)
        self.classes = self._tree.classes

    def _find_wrapper(self, split: str | None) -> str:
        """The folders that hold everything, which archives usually have."""
        wrapper = ""
        for directory in listing.of_names(path for paths in self._paths for path in paths.values()):
            if not directory.subfolders:
                break
            wrapper = directory.path
            if len(directory.subfolders) > 1 or split in directory.subfolders:
                break
        return wrapper

    def _members(self, number: int) -> dict[str, list[str]]:
        """By path below the wrapper. Two spellings of a name have one path."""
        members: dict[str, list[str]] = {}
        for member, path in self._paths[number].items():
            if path.startswith(self._wrapper):
                members.setdefault(path.removeprefix(self._wrapper), []).append(member)
        return members

    def places(self, number: int) -> Callable[[str], Place | str]:
        """For one TAR, a function from a member's name to its place, or to the reason why it has none."""
        members = self._members(number)
        found: dict[str, Place | str] = {}
        for item in self._tree.items(listing.of_names(members)):
            if isinstance(item, Skip):
                found |= dict.fromkeys(members.get(item.name, ()), item.reason)
                continue
            key, folder, files, label = item
            for field, name in files.items():
                found |= dict.fromkeys(members[folder + name], (key, field, label))
        return lambda member: found.get(member, "hidden, or not in a class folder of the chosen split")
