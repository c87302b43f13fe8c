"""Fuzz the TAR walk, the index and manifest readers, or JPEG decoding, with the C extension under AddressSanitizer.

python -m tools.fuzz tar|index|jpeg [SECONDS] [SEED]

Inputs are mutations of sound ones. A finding stops the run, and the input is left in .cache/fuzz/.
"""

import contextlib
import gzip
import importlib
import io
import os
import random
import subprocess
import sys
import sysconfig
import tarfile
import time
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
from PIL import Image

from shardflow import native
from shardflow.archive import block
from shardflow.archive.index import Index, build_index
from shardflow.archive.tar import walk
from shardflow.catalog import manifest
from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS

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


def index_cases(rng):
    """A damaged index or manifest is refused, or can be used without any other error."""
    shard = next(sound_tars())
    sound = build_index(io.BytesIO(shard), "fuzz", DEFAULT_LIMITS)[0]
    listing = manifest.Manifest(
        [{"name": "a.tar", "samples": 3, "size": len(shard), "index": "0f"}], ["c"], ["j"]
    ).dumps()
    odd = [
        None,
        -1,
        2**64 - 1,
        1.5,
        "",
        b"",
        [],
        {},
        [1, b""],
        [8, b"\xff" * 24],
        [4, b"\xff" * 12],
        [[0, 1, 2]],
        [[9, None, ""]],
    ]
    while True:
        content = msgpack.unpackb(sound)
        name = rng.choice(list(content))
        if rng.random() < 0.3:
            content[name] = rng.choice(odd)
        elif isinstance(content[name], list) and content[name][1:] and isinstance(content[name][1], bytes):
            content[name][1] = bytes(mutate(content[name][1], rng))
        data = bytes(mutate(sound, rng)) if rng.random() < 0.4 else msgpack.packb(content)
        yield data
        with contextlib.suppress(ShardflowError):
            index = Index(data, "fuzz")
            samples = read_all(index, shard, rng.randrange(len(index) or 1))
            [samples.row(i) for i in range(len(samples))]
        yield (data := bytes(mutate(listing, rng)))
        with contextlib.suppress(ShardflowError):
            for entry in manifest.parse(data, "fuzz").shards:
                assert os.path.normpath(f"/root/{entry['name']}").startswith("/root")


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
    while True:
        data = rng.choice(seeds)
        yield (data := data if rng.random() < 0.2 else bytes(mutate(data, rng, rng.choice([None, 200]))))
        width, height = native.extension.measure(data) or (0, 0)
        if 0 < width * height <= 4_000_000:
            (left, right), (top, bottom) = (
                sorted(rng.choice([0, side, rng.uniform(0, side)]) for _ in "ab") for side in (width, height)
            )
            size = rng.choice([1, 8, rng.randint(1, 300)]), rng.choice([1, rng.randint(1, 100)])
            outs, flip = [np.zeros(3 * size[0] * size[1], np.uint8) for _ in "ab"], rng.random() < 0.5
            errors = [
                native.extension.decode(((data, (left, top, right, bottom), flip, *size, out.ctypes.data),), simd)
                for simd, out in enumerate(outs)
            ]
            assert errors[0] == errors[1] and np.array_equal(*outs)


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
