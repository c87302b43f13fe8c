"""Fuzz the TAR walk, the index, manifest and view readers, or JPEG decoding, with the C extension sanitized.

python -m tools.fuzz tar|index|jpeg [SECONDS] [SEED]

Inputs are mutations of sound ones. A finding stops the run, and the input is left in .cache/fuzz/.
"""

import contextlib
import gzip
import importlib
import io
import json
import os
import random
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
from PIL import Image

import shardflow as sf
from shardflow import native
from shardflow.archive import block
from shardflow.archive.gathering import Gathering
from shardflow.archive.index import Index, build_index, narrow, read_array
from shardflow.archive.tar import walk
from shardflow.catalog import manifest, view
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.derived.view_writer import ViewWriter
from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS
from shardflow.plan.copies import UNIT
from shardflow.plan.order import Order, Shuffling
from tests.support.media import sampled_jpeg

ROOT = Path(__file__).parents[1]
OUT = ROOT / ".cache/fuzz"
TELLING = [
    b"\0",
    b"\xff",
    b"\x80",
    b"\x7f",
    b"7" * 11,
    b" ",
    b"-1",
    b"/",
    b".",
    b"\n",
    b"x",
    b"L",
    b"g",
    b"5",
    b"\xff\xd9",
    b"\xff\xda",
]
TELLING += [b"10 size=1\n", b"9 path=a\n", b"../"]
ODD = [None, True, -1, 2**64 - 1, 1.5, "", "0f", [], {}, [[0, 1, 2]], [[9, None, ""]]]
ODD_ARRAYS = [b"", [1, b""], [8, b"\xff" * 24], [4, b"\xff" * 12]]


def mutate(data, rng, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        at, kind = rng.randrange(min(len(data), reach or len(data)) + 1), rng.randrange(12)
        if kind < 10:
            new = rng.choice(TELLING) if kind < 5 else rng.randbytes(1)
            data[at : at + len(new)] = new
        elif kind == 10:
            del data[at : at + rng.choice([1, 512, len(data)])]
        else:
            data[at:at] = data[rng.randrange(len(data) + 1) :][: rng.choice([1, 20, 512])]
    return data


def sound_tars():
    for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
            for name in ("a.txt", "a.cls", "d" * 90 + "/" + "é" * 30 + ".txt", "b.bin"):
                info = tarfile.TarInfo(name)
                info.size, info.mtime = len(name), 1.5 if format == tarfile.PAX_FORMAT else 1
                archive.addfile(info, io.BytesIO(b"x" * len(name)))
        yield buffer.getvalue().rstrip(b"\0").ljust(-(-len(buffer.getvalue().rstrip(b"\0")) // 512) * 512 + 1024, b"\0")


def read_all(index, data, first=0):
    return block.cut(index, first, index.extents(first, len(index)), data, 0, "fuzz", None, True)


def walked(data, extension):
    with mock.patch.object(native, "extension", extension):
        try:
            return list(walk(io.BytesIO(data), "fuzz", DEFAULT_LIMITS))
        except ShardflowError as error:
            return str(error)


def tar_cases(rng):
    """Whatever the walk accepts holds every file that tarfile finds, and reads back through its own index."""
    seeds = list(sound_tars())
    while True:
        data = mutate(rng.choice(seeds), rng)
        for at in range(0, len(data) - 511, 512):  # with sound checksums, a mutation gets further
            if data[at + 257 : at + 262] == b"ustar" and rng.random() < 0.95:
                data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
        data = bytes(mutate(gzip.compress(data), rng) if rng.random() < 0.02 else data)
        yield data
        assert walked(data, native.extension) == walked(data, None)
        native.extension.run(data * 8, 0, 0)  # a seed by itself is too short for a run
        native.extension.json_array([data], np.array([0, 512, rng.randint(512, 600)]).clip(0, len(data)).tobytes(), 999)
        with contextlib.suppress(ShardflowError):
            index = Index(build_index(io.BytesIO(data), "fuzz", DEFAULT_LIMITS)[0], "fuzz")
            assert set(read_all(index, data).failures) == set(index.faults)
            ours = [(member[2], member[3]) for member in walk(io.BytesIO(data), "fuzz", DEFAULT_LIMITS)]
            theirs = []
            with (
                contextlib.suppress(tarfile.TarError, ValueError),
                tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive,
            ):
                theirs.extend(
                    (m.offset_data, archive.extractfile(m).read())
                    for m in archive
                    if m.isreg() and "." in m.name.rpartition("/")[2]
                )
            assert all(member in ours for member in theirs if member[1])


def tar_with_large_members(alike):
    """Its index has checksums of single members. Unless they are `alike`, samples differ in their fields."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number in range(3 if alike else 19):
            sizes = {"cls": 1, "bin": 9000 if number % 6 == 0 else 30, "txt": number}
            for field in list(sizes)[: None if alike else 3 - number % 3]:
                info = tarfile.TarInfo(f"{number}.{field}")
                info.size = sizes[field]
                archive.addfile(info, io.BytesIO(b"x" * info.size))
    return buffer.getvalue()


def mutate_array(stored, rng):
    """An array's stored form with one number changed, which mutating its bytes seldom does to the high ones."""
    values = read_array(stored).astype(np.uint64)
    at = rng.randrange(len(values))
    near = int(rng.choice(values)) + rng.choice([-512, -1, 0, 1, 512])
    values[at] = rng.choice([near, near, near, 0, 2**32, 2**62, 2**63, -1]) % 2**64
    return narrow(values)


def mutate_packed(sound, rng):
    """An index, or a view's record."""
    if rng.random() < 0.3:
        return bytes(mutate(sound, rng))
    content = msgpack.unpackb(sound)
    name = rng.choice(list(content))
    value = content[name]
    if rng.random() < 0.3:
        content[name] = rng.choice(ODD + ODD_ARRAYS)
    elif isinstance(value, list) and value[1:] and isinstance(value[1], bytes) and value[1]:
        content[name] = mutate_array(value, rng) if rng.random() < 0.5 else [value[0], bytes(mutate(value[1], rng))]
    return msgpack.packb(content)


def some_of(count, rng):
    return np.array(sorted(rng.sample(range(count), rng.randint(1, count))), np.int64)


def gather_some(index, shard, rng):
    """As a view with `fields=` reads: some members of some of the chosen samples, also out of a cached cell."""
    index = index.only(some_of(len(index), rng))
    rows = some_of(len(index), rng)
    wanted = np.array([[rng.random() < 0.6 for _ in index.fields] for _ in range(len(index))], bool)
    cell = Gathering(index, np.arange(len(index)), wanted)
    gathering = Gathering(index, rows, wanted[rows])
    assert all(0 <= low <= high <= index.size for low, high in cell.ranges)
    data, cached = (b"".join(shard[low:high] for low, high in each.ranges) for each in (gathering, cell))
    assert len(list(index.keys_of(rows))) == len(rows)
    gathering.present()
    gathering.member_sizes()
    if gathering.ranges:
        cell.part_for(gathering, cached)
    if not gathering.mismatches(data):
        for spans in gathering.columns(data).values():
            assert spans.highs.max() <= len(data)


def index_case(shard, sound, rng):
    yield (data := mutate_packed(sound, rng))
    with contextlib.suppress(ShardflowError):
        index = Index(data, "fuzz")
        samples = read_all(index, shard, rng.randrange(len(index) or 1))
        [samples.row(i) for i in range(len(samples))]
        if len(index) and index.size == len(shard):  # a reader refuses any other
            assert set(index.unskippable_fields) <= set(index.fields)
            gather_some(index, shard, rng)


def manifest_case(sound, rng):
    yield (data := bytes(mutate(sound, rng)))
    with contextlib.suppress(ShardflowError):
        for entry in manifest.parse(data, "fuzz").shards:
            assert os.path.normpath(f"/root/{entry['name']}").startswith("/root")


def mutate_view(about, records, rng):
    """The JSON file and the records. A changed record gets its right hash, so that it gets further."""
    content = json.loads(about)
    columns = content["shards"]
    records = list(records)
    shard = rng.randrange(len(records))
    kind = rng.randrange(10)
    if kind < 4:
        records[shard] = mutate_packed(records[shard], rng)
        columns["hash"][shard] = view.record_hash(records[shard])
        columns["length"][shard] = len(records[shard])
    name = view.records_name(columns["hash"])
    if kind in (4, 5):
        counts = columns[rng.choice(view.COUNTS)]
        counts[shard] = rng.choice([0, 1, 16, counts[shard] - 1, counts[shard] + 1, 2**20, 2**55, 2**63])
    elif kind in (6, 7):
        column = rng.choice(list(columns.values()))
        holder, key = rng.choice(
            [(content, rng.choice(list(content))), (columns, rng.choice(list(columns))), (column, shard)]
        )
        holder[key] = rng.choice(ODD)
    about = json.dumps(content).encode()
    joined = b"".join(records)
    return mutate(about, rng) if kind == 8 else about, name, mutate(joined, rng) if kind == 9 else joined


def use_view(shards, rng):
    """Plan an epoch, and read the first and last places of a shard."""
    shards.identity()
    portions = shards.portions()
    if portions.counts.any():
        Order(portions.counts, portions.sizes, Shuffling(deal=True, permute=True), 0, 0, 2).window_at(0)
    fetcher = Fetcher(shards)
    shard = rng.randrange(len(shards.table.shards))
    if count := int(shards.item_counts[shard]):
        fetcher.request(shard, fetcher.pick(shard, np.array([0, count - 1])).rows, 1).read()
    if shards.row_counts[shard]:
        list(Fetcher(shards.without_weights()).blocks(shard))


def sound_view(root):
    """Its JSON file and its records. The shards have a plain subset, whole weights, fractions, and nothing."""
    sf.write(({"cls": number} for number in range(16)), root / "shards", max_samples=4)
    numbers = np.array([0, 2, 3])
    parts = [
        (view.Chosen(numbers), 3),
        (view.Chosen(numbers, np.array([2, 1, 3]) * UNIT), 6),
        (view.Chosen(numbers, np.array([2, 5, 10]) * UNIT // 4), 4),
        (view.Chosen(numbers[:0]), 0),
    ]
    # Not with `select`, since DuckDB does not run under the sanitizer.
    ViewWriter(ShardSet(root / "shards"), str(root / "view"), {}, False).write(parts)
    about = (root / "view" / view.NAME).read_bytes()
    columns = json.loads(about)["shards"]
    records = io.BytesIO((root / "view" / view.records_name(columns["hash"])).read_bytes())
    return about, list(map(records.read, columns["length"]))


def view_case(root, sound, rng):
    about, name, records = mutate_view(*sound, rng)
    yield bytes(about + b"\n" + records)
    (root / "view" / view.NAME).write_bytes(about)
    (root / "view" / name).write_bytes(records)
    with contextlib.suppress(ShardflowError):
        use_view(ShardSet(root / "shards", view=root / "view", missing=rng.choice(["raise", "skip"])), rng)
    (root / "view" / name).unlink()


def index_cases(rng):
    """A damaged index, manifest or view is refused, or can be used without any other error."""
    shards = [next(sound_tars()), tar_with_large_members(True), tar_with_large_members(False)]
    indexes = [build_index(io.BytesIO(shard), "fuzz", DEFAULT_LIMITS)[0] for shard in shards]
    listing = manifest.Manifest([{"name": "a.tar", "samples": 3, "size": 10240, "index": "0f"}], ["c"], ["j"]).dumps()
    with tempfile.TemporaryDirectory(dir=OUT) as root:
        sound = sound_view(Path(root))
        while True:
            for shard, index in zip(shards, indexes):
                yield from index_case(shard, index, rng)
            yield from manifest_case(listing, rng)
            yield from view_case(Path(root), sound, rng)


def any_crop(rng, width, height):
    left, right = sorted(rng.choice([0, width, *(rng.uniform(0, width) for _ in "abcd")]) for _ in "ab")
    top, bottom = sorted(rng.choice([0, height, *(rng.uniform(0, height) for _ in "abcd")]) for _ in "ab")
    size = rng.choice([1, 8, rng.randint(1, 300)]), rng.choice([1, rng.randint(1, 100)])
    return (left, top, right, bottom), rng.random() < 0.5, *size, rng.randrange(3)


def jpeg_cases(rng):
    """No memory error, and both resize kernels give the same."""
    seeds = []
    for _ in range(60):
        image = Image.fromarray(np.frombuffer(rng.randbytes(75), np.uint8).reshape(5, 5, 3))
        image = image.resize((rng.randint(1, 160), rng.randint(1, 160))).convert(
            rng.choice(["RGB", "RGB", "L", "CMYK"])
        )
        options = {
            "progressive": rng.random() < 0.3,
            "subsampling": rng.randrange(3),
            "restart_marker_blocks": rng.choice([0, 3]),
        }
        image.save(buffer := io.BytesIO(), "JPEG", **options)
        seeds.append(buffer.getvalue())
    seeds += [sampled_jpeg(across, down) for across, down in ((4, 2), (2, 4), (4, 1), (1, 4), (3, 1), (3, 2))]
    while True:
        data = rng.choice(seeds)
        yield (data := data if rng.random() < 0.2 else bytes(mutate(data, rng, rng.choice([None, 200]))))
        width, height = native.extension.measure(data) or (0, 0)
        if 0 < width * height <= 4_000_000:
            crops = [any_crop(rng, width, height) for _ in range(rng.choice([1, 1, 2, 5]))]
            results = []
            for simd in (False, True):
                outs = [np.zeros(3 * crop[2] * crop[3], np.uint8) for crop in crops]
                job = data, tuple((*crop, out.ctypes.data) for crop, out in zip(crops, outs))
                results.append((native.extension.decode((job,), simd), [out.tobytes() for out in outs]))
            assert results[0] == results[1]


def restart_under_sanitizer(folder):
    folder.mkdir(exist_ok=True)
    sources = sorted((ROOT / "shardflow/native").glob("*.c"))
    flags = ["-g", "-O2", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    subprocess.run(
        ["gcc", *flags, "-I", sysconfig.get_path("include"), *sources, "-ljpeg", "-lm", "-o", folder / "_c.so"],
        check=True,
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(folder),
    }
    os.execve(sys.executable, [sys.executable, "-m", "tools.fuzz", *sys.argv[1:]], os.environ | settings)


def main(target, seconds=180, seed=0):
    OUT.mkdir(parents=True, exist_ok=True)
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_under_sanitizer(OUT / target)
    native.extension = importlib.import_module("_c")
    cases = {"tar": tar_cases, "index": index_cases, "jpeg": jpeg_cases}[target](random.Random(int(seed)))
    deadline = time.monotonic() + float(seconds)
    with open(OUT / f"{target}.input", "wb", buffering=0) as latest:
        for count, data in enumerate(cases):  # each is written before it runs, since a finding may be a crash
            os.pwrite(latest.fileno(), data, 0)
            latest.truncate(len(data))
            if time.monotonic() > deadline:
                print(f"{target}: {count:,} inputs, nothing found")
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
