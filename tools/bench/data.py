"""The workloads: shards written by webdataset and then indexed, and the same samples in each peer's own format."""

import functools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import webdataset as wds

CORES = len(os.sched_getaffinity(0))
COUNTS = {"photos": 8000, "records": 200_000, "tokens": 100_000}
PER_SHARD = {"photos": 500, "records": 12_500, "tokens": 6250}
TOKENS = 2048
_WORDS = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz     ", k=1 << 16))


def photo_files(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        sys.exit(f"{folder}: no JPEG files")
    return files


def key(i):
    return f"{i:08d}"


def caption(i):
    start = i * 7919 % (len(_WORDS) - 60)
    return f"photo {i} {_WORDS[start : start + 60]}."


def photo(files, i):
    return {"jpg": files[i % len(files)].read_bytes(), "cls": i % 1000}


def record(i):
    start = i * 7919 % (len(_WORDS) - 800)
    return {"txt": _WORDS[start : start + 800], "json": {"id": i % 1000, "source": "web", "score": i % 97 / 97}}


def tokens(i):
    row = (np.arange(TOKENS) * 31 + i) % 50_000
    row[0] = i % 1000
    return {"npy": row.astype(np.uint16)}


def expected(workload):
    """The count, and the sum of the number that every sample carries."""
    return COUNTS[workload], sum(i % 1000 for i in range(COUNTS[workload]))


def shard_paths(root):
    return sorted(map(str, (root / "shards").glob("*.tar")))


def _index(folder):
    subprocess.run([sys.executable, "-m", "shardflow", "index", folder], check=True)


def _has_member_checksums(root):
    return all("member_checksums" in msgpack.unpackb(Path(f"{path}.sfi").read_bytes()) for path in shard_paths(root))


def write_shards(folder, make, count, per_shard):
    with wds.ShardWriter(str(folder / "%06d.tar"), maxcount=per_shard, verbose=0) as out:
        for i in range(count):
            out.write({"__key__": key(i), **make(i)})
    _index(folder)


def _files(folder, make, count, per_shard):
    for i in range(count):
        for field, data in wds.writer.encode_based_on_extension(make(i), wds.writer.default_handlers).items():
            (folder / f"{i}.{field}").write_bytes(data)


def _lmdb(folder, make, count, per_shard):
    import lmdb
    import orjson

    plain = {"json": orjson.dumps, "npy": np.ndarray.tobytes}
    with lmdb.open(str(folder), map_size=1 << 36) as store, store.begin(write=True) as writing:
        for i in range(count):
            sample = {field: plain.get(field, lambda v: v)(value) for field, value in make(i).items()}
            writing.put(b"%08d" % i, msgpack.packb(sample))


def _for_litdata(make, i):
    import orjson
    import torch

    sample = make(i)
    if "npy" in sample:
        return torch.from_numpy(sample["npy"])
    return sample | ({"json": orjson.dumps(sample["json"])} if "json" in sample else {})


def _litdata(folder, make, count, per_shard):
    import litdata

    options = {"chunk_bytes": "64MB"}
    if "npy" in make(0):
        options = {"chunk_size": TOKENS * per_shard, "item_loader": litdata.TokensLoader()}
    litdata.optimize(functools.partial(_for_litdata, make), list(range(count)), str(folder), num_workers=1, **options)


def _energon(folder, make, count, per_shard):
    from megatron.energon.flavors import BaseWebdatasetFactory

    for path in shard_paths(folder.parent):
        os.link(path, folder / Path(path).name)
    names = sorted(path.name for path in folder.glob("*.tar"))
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1.0)], workers=CORES)
    (folder / ".nv-meta/dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")


def build(root, workload, photos, forms=None):
    """Makes what is not there yet."""
    make = {"photos": photos and functools.partial(photo, photo_files(photos)), "records": record, "tokens": tokens}[
        workload
    ]
    for name, write in {
        "shards": write_shards,
        "files": _files,
        "lmdb": _lmdb,
        "litdata": _litdata,
        "energon": _energon,
    }.items():
        folder, done = root / name, root / f"{name}.done"
        if not done.exists() and (forms is None or name in forms):
            if not make:
                sys.exit(f"building {workload} as {name} needs --photos")
            print(f"building {workload} as {name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write(folder, make, COUNTS[workload], PER_SHARD[workload])
            done.touch()
    if workload == "photos" and not _has_member_checksums(root):  # the other workloads' samples are too small for them
        print("indexing the photos again, for checksums of single members", file=sys.stderr)
        _index(root / "shards")
