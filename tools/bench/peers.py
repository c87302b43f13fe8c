"""The other loaders. Each takes a workload and its folder, and gives a function that makes one shuffled pass."""

import random

import msgpack
import torch
import webdataset as wds
from torch.utils.data import DataLoader, Dataset

from tools.bench.data import CORES, COUNTS, TOKENS, shard_paths
from tools.bench.work import BATCH, WORK, Photos

WORKERS = {"num_workers": CORES, "persistent_workers": True}


def _as_is(batch):
    return batch


def webdataset(workload, root):
    work = Photos(pillow=True) if workload == "photos" else WORK[workload]()
    dataset = wds.WebDataset(shard_paths(root), shardshuffle=100).shuffle(1000)
    dataset = dataset.to_tuple(*work.fields).map(lambda fields: work(*fields))
    dataset = dataset.batched(BATCH[workload], collation_fn=work.collate)
    # Without collate_fn, the DataLoader would walk through every decoded JSON object once more.
    return DataLoader(dataset, batch_size=None, collate_fn=_as_is, **WORKERS).__iter__


def webdataset_accelerated(workload, root):
    from shardflow import compat

    compat.accelerate_webdataset()
    return webdataset(workload, root)


class _Files(Dataset):
    def __init__(self, workload, root):
        self._work, self._folder, self._count = WORK[workload](), root / "files", COUNTS[workload]

    def __len__(self):
        return self._count

    def _read(self, i, field):
        with open(f"{self._folder}/{i}.{field}", "rb", buffering=0) as file:
            return file.read()

    def __getitem__(self, i):
        return self._work(*[self._read(i, field) for field in self._work.fields])


class _Lmdb(_Files):
    _reading = None

    def __getitem__(self, i):
        import lmdb

        if not self._reading:
            self._reading = lmdb.open(str(self._folder.parent / "lmdb"), readonly=True, lock=False).begin(buffers=True)
        return self._work(**msgpack.unpackb(self._reading.get(b"%08d" % i)))


def _map_style(kind, workload, root):
    return DataLoader(
        kind(workload, root), BATCH[workload], shuffle=True, collate_fn=WORK[workload].collate, **WORKERS
    ).__iter__


def files(workload, root):
    return _map_style(_Files, workload, root)


def lmdb(workload, root):
    return _map_style(_Lmdb, workload, root)


def litdata(workload, root):
    import litdata as ld

    work, options = WORK[workload](), {"item_loader": ld.TokensLoader(TOKENS)} if workload == "tokens" else {}

    def collate(samples):
        return (torch.stack(samples),) if options else work.collate([work(**sample) for sample in samples])

    dataset = ld.StreamingDataset(str(root / "litdata"), shuffle=True, drop_last=False, **options)
    return ld.StreamingDataLoader(dataset, batch_size=BATCH[workload], collate_fn=collate, **WORKERS).__iter__


def spdl(workload, root):
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    dataset, work, size = _Files(workload, root), WORK[workload], BATCH[workload]

    def one_pass():
        # A task for each batch: one for each sample would spend more on scheduling than on small samples.
        order = random.sample(range(len(dataset)), len(dataset))
        builder = PipelineBuilder().add_source(order[at : at + size] for at in range(0, len(order), size))
        builder = builder.pipe(lambda some: work.collate([dataset[i] for i in some]), concurrency=CORES)
        pipeline = builder.add_sink(4).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from pipeline

    return one_pass


def energon(workload, root):
    import dataclasses

    import megatron.energon as en

    work = WORK[workload]()

    @dataclasses.dataclass
    class Cooked(en.Sample):
        value: object

    @en.stateless
    def cook(sample):
        return Cooked(**en.basic_sample_keys(sample), value=work(*(sample[field] for field in work.fields)))

    class Encoder(en.TaskEncoder):
        cookers, decoder = (en.Cooker(cook),), None

        def batch(self, samples):
            return {"value": work.collate([sample.value for sample in samples])}

    dataset = en.get_train_dataset(
        root / "energon",
        worker_config=en.WorkerConfig(rank=0, world_size=1, num_workers=CORES),
        batch_size=BATCH[workload],
        shuffle_buffer_size=1000,
        max_samples_per_sequence=100,
        task_encoder=Encoder(),
        repeat=False,
    )
    loader = en.get_loader(dataset)
    return lambda: (batch["value"] for batch in loader)


def dali(workload, root):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH[workload], num_threads=CORES, device_id=None)
    def photos():
        jpg, cls = fn.readers.webdataset(
            paths=shard_paths(root), ext=["jpg", "cls"], random_shuffle=True, initial_fill=1000, pad_last_batch=True
        )
        images = fn.decoders.image_random_crop(jpg, device="cpu", output_type=types.RGB, random_area=[0.08, 1.0])
        images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.crop_mirror_normalize(
            images, mirror=fn.random.coin_flip(), dtype=types.UINT8, output_layout="CHW"
        ), cls

    pipeline = photos()
    pipeline.build()

    def one_pass():
        for left in range(COUNTS[workload], 0, -BATCH[workload]):
            images, labels = pipeline.run()
            numbers = torch.tensor([int(labels.at(i).tobytes()) for i in range(len(labels))])
            yield torch.from_numpy(images.as_array())[:left], numbers[:left]

    return one_pass
