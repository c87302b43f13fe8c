"""Sources with a view, side sets, a large member that stays unread, or a disk cache: their files, and what they hold.

Each folder is written at its first use. Views and side sets name their source by content, and flipping a byte leaves
its index alone, so the sound and the damaged shards share them.
"""

import functools
import json
import math
import shutil
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

import shardflow as sf
from tests.model.data import MOST_SOURCES, Data, scatter

_LARGE = bytes(9000)  # enough to be left unread in a local file
_STRANGER = 10**6 * MOST_SOURCES  # a leaf that no data has

# The weights that each kind of view draws from.
VIEWS = {"subset": (0, 1, 1), "whole": (0, 1, 1, 2, 3), "fractional": (0, 0.25, 0.75, 1, 1.5, 2.25)}


def _may_be_bad(number):
    return Data(0, 0, True).is_bad(number)


def _weight(view, number):
    """Sample 0 is always chosen. Bad samples have whole weights, so that the number of sound ones is known."""
    weight = VIEWS[view][scatter(number, 1) % len(VIEWS[view])] if view else 1
    return math.ceil(max(weight, 1)) if not number or _may_be_bad(number) else weight


def _side_fields(side, number):
    """The side set "labels" replaces "cls". "notes" adds a field, and replaces "cls" too. Both lack some samples."""
    fields = {}
    if side == "notes" and number % 4 != 2:
        fields["note.txt"] = f"of {number}"
    if _may_be_bad(number) or number % (3 if side == "labels" else 5) == 0:
        fields["cls"] = (number + (1000 if side == "labels" else 2000)) * MOST_SOURCES
    return fields


def _flip_bytes(folder, names):
    """Bit rot in the members with these names. A digit stays a digit, so only a checksum can tell."""
    for path in folder.glob("*.tar"):
        content = bytearray(path.read_bytes())
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name in names:
                    content[member.offset_data] ^= 1
        path.write_bytes(content)


def _write_table(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass(frozen=True)
class Files:
    """The folders of one sound data set. If `large`, most samples have a large member between their other two."""

    root: str | Path
    data: Data
    large: bool

    def _folder(self, name):
        return Path(self.root, f"derived-{self.data.size}-{self.data.per_shard}-{self.large}-{name}")

    def shards(self):
        folder = self._folder("shards")
        if not folder.exists():
            with sf.ShardWriter(folder, max_samples=self.data.per_shard) as writer:
                for number in range(self.data.size):
                    large = {"data": _LARGE} if self.large and number % 5 != 3 else {}
                    sample = self.data.sample(number)
                    writer.write({"cls": sample["cls"]} | large | sample)
            _flip_bytes(folder, {f"{self.data.key(0)}.data"})  # damage in an unread member must go unseen
        return folder

    def view(self, name):
        folder = self._folder(name)
        if not folder.exists():
            rows = [{"key": self.data.key(i), "weight": float(_weight(name, i))} for i in range(self.data.size)]
            sf.select(self.shards(), folder, table=_write_table(self._folder("table.jsonl"), rows), weight="weight")
        return folder

    def side(self, name):
        folder = self._folder(name)
        if not folder.exists():
            # Backwards, since rows are matched by key.
            rows = [{"key": self.data.key(i)} | _side_fields(name, i) for i in reversed(range(self.data.size))]
            sf.attach(self.shards(), folder, _write_table(self._folder("table.jsonl"), rows), missing="keep")
        return folder

    def damaged(self, sound, field):
        """A copy of the folder `sound`, in which that field of each bad sample has rotted."""
        folder = sound.with_name(f"{sound.name}-damaged")
        if not folder.exists():
            shutil.copytree(sound, folder)
            _flip_bytes(folder, {f"{self.data.key(i)}.{field}" for i in range(self.data.size) if _may_be_bad(i)})
        return folder


@dataclass(frozen=True)
class Derived:
    """What is laid over a data set. As it stands, nothing."""

    view: str | None = None
    join: tuple = ()
    large: bool = False  # and `fields` leaves that member out
    cached: bool = False
    damage_in_side: bool = False  # in the last one, and not in the source
    inspected: bool = False  # a `map` looks at every value. Without it, columns go straight into the batch.

    def weight(self, number):
        return _weight(self.view, number)

    def sample(self, data, number):
        sample = data.sample(number)
        for side in self.join:
            sample |= _side_fields(side, number)
        return sample

    def _inspect(self, data, sample):
        """A sample with any value that is not its own becomes a leak, since `errors` could swallow an exception."""
        wanted = self.sample(data, int(sample["__key__"][1:])) | {"__url__": sample["__url__"]}
        common = {field: sample[field] for field in ("__key__", "__url__", "cls", "txt")}
        return common if sample == wanted else common | {"cls": _STRANGER}

    def build(self, data, root, options):
        files = Files(root, replace(data, damaged=False), self.large)
        source = files.shards()
        sides = [files.side(name) for name in self.join]
        if data.damaged and self.damage_in_side:
            sides[-1] = files.damaged(sides[-1], "cls")
        elif data.damaged:
            source = files.damaged(source, "txt")
        pipe = sf.shards(
            source,
            view=self.view and files.view(self.view),
            join=sides,
            fields=["cls", "txt", "note.txt"] if self.large else None,
            cache_dir=Path(root, "cache") if self.cached else None,
            **options,
        ).decode()
        return pipe.map(functools.partial(self._inspect, data)) if self.inspected else pipe


PLAIN = Derived()


def draw_derived(rng):
    view = rng.choice([None, *VIEWS])
    join = rng.choice([(), (), (), ("labels",), ("notes",), ("labels", "notes"), ("notes", "labels")])
    large = rng.random() < 0.35 or not (view or join)
    cached = rng.random() < 0.4
    damage_in_side = bool(join) and rng.random() < 0.6
    inspected = "notes" in join or rng.random() < 0.5  # a field that some samples lack would not collate
    return Derived(view, join, large, cached, damage_in_side, inspected)
