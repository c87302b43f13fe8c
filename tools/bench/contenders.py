"""Every case, with its contenders. shardflow always runs with its defaults: shuffled, and with checksums on."""

import functools
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardflow as sf
from shardflow.fields.decode import decoder_for
from tools.bench import data, peers
from tools.bench.work import BATCH, WORK

OURS, WEBDATASET = "shardflow", "webdataset"
READS, DECODING = "floor: bare reads", "floor: bare decoding"
_RANGE = 4 << 20
USERS_LAMBDA = lambda sample: (sample[0].lower(), sample[1])  # noqa: E731
# The same, but it might draw random numbers for all that can be told, so the generators are seeded for each sample.
LIBRARY_LAMBDA = lambda sample: (os.fspath(sample[0].lower()), sample[1])  # noqa: E731


class Done(tuple):
    """Stands for samples that were handled but not made into a batch."""


def pipeline(workload, source, extra=None, **options):
    decoders = {"jpg": sf.image.RandomResizedCrop(224, flip=True)} if workload == "photos" else {}
    pipe = sf.shards(source, **options).shuffle().decode(**decoders).to_tuple(*WORK[workload].fields)
    return (pipe.map(extra) if extra else pipe).batch(BATCH[workload])


def ours(workload, root, **options):
    return sf.Loader(pipeline(workload, root / "shards", **options)).__iter__


def bare_reads(workload, root):
    def read(path):
        with open(path, "rb", buffering=0) as file:
            buffer = bytearray(_RANGE)
            while file.readinto(buffer):
                pass
        return Done((data.PER_SHARD[workload], None))

    return lambda: ThreadPoolExecutor(data.CORES).map(read, data.shard_paths(root))


def bare_decoding(workload, root):
    """From memory, with shardflow's decoders. Photos use all cores; the others hold the GIL, and use one."""
    samples, size = list(sf.shards(root / "shards").take(4000)), 32 if workload == "photos" else 250
    decoders = {field: decoder_for(field) for field in WORK[workload].fields}
    decoders |= {"jpg": sf.image.RandomResizedCrop(224, flip=True)} if workload == "photos" else {}
    fields = {field: [sample[field] for sample in samples] for field in decoders}

    def decode(at):
        for field, decoder in decoders.items():
            decoder.column(fields[field][at % len(samples) :][:size], range(at, at + size), sf.Limits())
        return Done((size, None))

    run = ThreadPoolExecutor(data.CORES).map if workload == "photos" else map
    return lambda: run(decode, range(0, data.COUNTS[workload], size))


def _writing(open_writer, workload, root):
    samples = [{"__key__": f"{i:08d}", **data.record(i)} for i in range(data.COUNTS[workload] // 4)]

    def one_pass():
        folder = tempfile.mkdtemp(dir=root)
        with open_writer(folder) as out:
            for sample in samples:
                out.write(sample)
        yield Done((len(samples), None))
        shutil.rmtree(folder)

    return one_pass


def _remote(root, endpoint="BENCH_ENDPOINT"):
    """The shards' URLs with their sizes, and the storage options."""
    url, paths = os.environ["BENCH_URL"], map(Path, data.shard_paths(root))
    return {f"{url}/{path.name}": path.stat().st_size for path in paths}, {"endpoint_url": os.environ[endpoint]}


def remote_ours(workload, root, endpoint="BENCH_ENDPOINT"):
    pipe = (
        sf.shards(os.environ["BENCH_URL"], storage_options=_remote(root, endpoint)[1]).shuffle().to_tuple("jpg", "cls")
    )
    loader = sf.Loader(pipe.batch(BATCH[workload]))
    return lambda: (Done((len(labels), sum(map(int, labels)))) for _, labels in loader)


def remote_files(workload, root):
    import s3fs

    sizes, options = _remote(root)

    class Shards(IterableDataset):
        def __iter__(self):
            fs = s3fs.S3FileSystem(**options)
            for url in list(sizes)[get_worker_info().id :: 2]:
                with fs.open(url) as file:
                    while file.read(1 << 20):
                        pass
                yield data.PER_SHARD[workload]

    loader = DataLoader(Shards(), batch_size=None, num_workers=2, persistent_workers=True)
    return lambda: (Done((count, None)) for count in loader)


def remote_ranges(workload, root, endpoint="BENCH_ENDPOINT"):
    import s3fs

    sizes, options = _remote(root, endpoint)
    fs = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 16})
    ranges = [(url, at, min(at + _RANGE, size)) for url, size in sizes.items() for at in range(0, size, _RANGE)]

    def one_pass():
        with ThreadPoolExecutor(16) as pool:
            assert sum(pool.map(lambda r: len(fs.cat_file(r[0], start=r[1], end=r[2])), ranges)) == sum(sizes.values())
        yield Done((data.COUNTS[workload], None))

    return one_pass


_PEERS = {
    WEBDATASET: peers.webdataset,
    "DataLoader, files": peers.files,
    "DataLoader, LMDB": peers.lmdb,
    "LitData": peers.litdata,
    "SPDL": peers.spdl,
    "Energon": peers.energon,
}
_FLOORS = {READS: bare_reads, DECODING: bare_decoding}
LAMBDA, STREAMED, PLUG_IN = "shardflow, lambda in map", "shardflow, index=False", "webdataset, accelerated"
SEEDED = "shardflow, lambda that calls a library"
OPEN, RANGES = "2 workers, s3fs.open", "floor: 16 ranged reads"
_RECORDS = {
    LAMBDA: functools.partial(ours, extra=USERS_LAMBDA),
    SEEDED: functools.partial(ours, extra=LIBRARY_LAMBDA),
    STREAMED: functools.partial(ours, index=False),
    PLUG_IN: peers.webdataset_accelerated,
}

# case -> (workload, contenders)
CASES = {
    "photos": ("photos", {OURS: ours, **_PEERS, "DALI, CPU": peers.dali, **_FLOORS}),
    "records": ("records", {OURS: ours, **_RECORDS, **_PEERS, **_FLOORS}),
    "tokens": ("tokens", {OURS: ours, **_PEERS, **_FLOORS}),
    "writing": (
        "records",
        {
            OURS: functools.partial(_writing, sf.ShardWriter),
            WEBDATASET: functools.partial(_writing, lambda folder: wds.ShardWriter(f"{folder}/%06d.tar", verbose=0)),
        },
    ),
    "remote": ("photos", {OURS: remote_ours, OPEN: remote_files, RANGES: remote_ranges}),
}

# Those that measure shardflow. They need only its shards, and can run on another commit.
OWN = frozenset((OURS, *_RECORDS))


def chosen(case, pattern):
    return [name for name in CASES[case][1] if re.search(pattern, name)]
