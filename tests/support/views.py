"""Data sets with metadata, tables that go with them, and ways to look at what is read."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

import shardflow as sf
from tests.support.data import numbered


def key(number):
    return f"{number:06d}"


def payload(number, size=20_000):
    """Bytes that no other sample has."""
    return (b"<payload %d>" % number).ljust(size, b".")


def described(folder, count=60, per_shard=10, first=0, size=20_000):
    """Sample i has cls i, a txt, a json with its score and group, and a large `bin`."""
    return numbered(
        folder,
        count,
        per_shard,
        first,
        bin=lambda i: payload(i, size),
        txt=lambda i: f"old {i}",
        json=lambda i: {"score": i % 10, "group": "rare" if i % 6 == 0 else "common"},
    )


def grow(folder, first, count, per_shard=10, size=20_000):
    with sf.ShardWriter(folder, max_samples=per_shard, append=True) as out:
        for i in range(first, first + count):
            meta = {"score": i % 10, "group": "rare" if i % 6 == 0 else "common"}
            out.write({"__key__": key(i), "cls": i, "bin": payload(i, size), "txt": f"old {i}", "json": meta})


def write_table(path, rows):
    """As Parquet, CSV or JSON Lines, by the path's extension."""
    rows = list(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path


def captions(path, numbers, word="new"):
    return write_table(path, ({"key": key(i), "txt": f"{word} {i}"} for i in numbers))


def numbers_in(source, **options):
    """The samples of an unshuffled pass."""
    return [int(sample["__key__"]) for sample in sf.shards(source, **options)]


def read_all(pipe, **options):
    """A pass's items, and the loader's statistics."""
    with sf.Loader(pipe, **{"workers": 0} | options) as loader:
        return list(loader), dict(loader.stats())


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))
