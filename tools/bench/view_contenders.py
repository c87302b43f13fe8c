"""The contenders of the views case: the photos through a view, through a filter, and with joined captions."""

import functools
import http.client
import os
import random
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shardflow as sf
from tools.bench import contenders, data
from tools.bench.work import BATCH, Photos

ONE_IN = 20
EVERY_PHOTO = range(data.COUNTS["photos"])
CHOSEN = sorted(random.Random(0).sample(EVERY_PHOTO, len(EVERY_PHOTO) // ONE_IN))
_GAP = 256 << 10
_REMOTE_EPOCHS = 4  # in each of them, a filter downloads every photo


def totals(numbers, epochs=1):
    """The count of these photos, and the sum of their labels."""
    return epochs * len(numbers), epochs * sum(i % 1000 for i in numbers)


class Epochs:
    """A pass of several consecutive epochs of one loader. Each epoch is checked for the photos that it should have."""

    def __init__(self, loader, numbers, check, epochs=1):
        self.loader = loader
        self.expected = totals(numbers, epochs)
        self._in_an_epoch = totals(numbers)
        self._check = check
        self._epochs = epochs

    def __call__(self):
        for _ in range(self._epochs):
            found = []
            for batch in self.loader:
                found.append(self._check(batch))
                yield contenders.Done(found[-1])
            assert tuple(map(sum, zip(*found))) == self._in_an_epoch, "an epoch had other samples"


def _check_labels(batch):
    (labels,) = batch
    return len(labels), int(labels.sum())


def _labels_in(captions):
    return [int(caption.split()[1]) % 1000 for caption in captions]


def _check_captions(batch):
    (captions,) = batch
    return len(captions), sum(_labels_in(captions))


def _check_captioned(batch):
    images, labels, captions = batch
    assert _labels_in(captions) == labels.tolist(), "a photo has another's caption"
    return Photos.check((images, labels))


def _check_raw(batch):
    images, labels = batch
    assert len(images) == len(labels) and all(images)
    return len(labels), sum(map(int, labels))


def _loader(pipe, *fields, **options):
    return sf.Loader(pipe.to_tuple(*fields).batch(BATCH["photos"]), **options)


def all_photos(workload, root):
    return Epochs(sf.Loader(contenders.pipeline(workload, root / "shards")), EVERY_PHOTO, Photos.check)


def viewed(workload, root, epochs=ONE_IN):
    pipe = contenders.pipeline(workload, root / "shards", view=root / "view")
    return Epochs(sf.Loader(pipe), CHOSEN, Photos.check, epochs)


def captioned(workload, root):
    pipe = sf.shards(root / "shards", join=root / "captions").shuffle()
    pipe = pipe.decode(jpg=sf.image.RandomResizedCrop(224, flip=True))
    return Epochs(_loader(pipe, "jpg", "cls", "txt"), EVERY_PHOTO, _check_captioned)


def only_labels(workload, root):
    pipe = sf.shards(root / "shards", fields=["cls"]).shuffle().decode()
    return Epochs(_loader(pipe, "cls"), EVERY_PHOTO, _check_labels)


def only_captions(workload, root):
    pipe = sf.shards(root / "shards", join=root / "captions", fields=["txt"]).shuffle().decode()
    return Epochs(_loader(pipe, "txt"), EVERY_PHOTO, _check_captions)


def _remote(**options):
    storage_options = {"endpoint_url": os.environ["BENCH_ENDPOINT"]}
    return sf.shards(os.environ["BENCH_URL"], storage_options=storage_options, **options).shuffle()


def remote_viewed(workload, root):
    loader = _loader(_remote(view=os.environ["BENCH_VIEW_URL"]), "jpg", "cls")
    return Epochs(loader, CHOSEN, _check_raw, _REMOTE_EPOCHS)


def remote_filtered(workload, root, **options):
    keys = set(map(data.key, CHOSEN))
    pipe = _remote().filter(lambda sample: sample["__key__"] in keys)
    return Epochs(_loader(pipe, "jpg", "cls", **options), CHOSEN, _check_raw, _REMOTE_EPOCHS)


def remote_ranges(workload, root):
    """One request for each run of chosen photos, signed beforehand, with nothing done to the bytes."""
    import s3fs

    endpoint = os.environ["BENCH_ENDPOINT"]
    fs = s3fs.S3FileSystem(endpoint_url=endpoint, config_kwargs={"signature_version": "s3v4"})
    ranges = []
    for path in map(Path, data.shard_paths(root)):
        target = fs.sign(f"{os.environ['BENCH_URL']}/{path.name}", 3600).removeprefix(endpoint)
        ranges += [(target, start, end) for start, end in _chosen_ranges(path)]
    own = threading.local()

    def read(each):
        target, start, end = each
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
        own.connection.request("GET", target, headers={"Range": f"bytes={start}-{end - 1}"})
        assert len(own.connection.getresponse().read()) == end - start

    pool = ThreadPoolExecutor(64)  # enough to be bound by the CPU, and not by the latency

    def one_pass():
        list(pool.map(read, ranges * _REMOTE_EPOCHS))
        yield contenders.Done(one_pass.expected)

    one_pass.expected = totals(CHOSEN, _REMOTE_EPOCHS)
    return one_pass


def _chosen_ranges(path):
    """Photos that lie close together share a range, as they do in the loader."""
    keys = set(map(data.key, CHOSEN))
    ranges = []
    with tarfile.open(path) as shard:
        for member in shard:
            if member.name.partition(".")[0] in keys:
                if not ranges or member.offset - ranges[-1][1] >= _GAP:
                    ranges.append([member.offset, None])
                ranges[-1][1] = member.offset_data + member.size
    return ranges


ALL = "all photos"
VIEW = "a view"
JOIN = "a joined caption"
FLOOR = "floor: bare ranges of the chosen photos"
# The view is compared with the faster of these, so that the trip to worker processes cannot flatter it.
FILTERS = {"filter": remote_filtered, "filter, in threads": functools.partial(remote_filtered, mode="thread")}

# As contenders.CASES
CASES = {
    "local views": ("photos", {ALL: all_photos, VIEW: viewed, JOIN: captioned}),
    "remote views": ("photos", {VIEW: remote_viewed, **FILTERS, FLOOR: remote_ranges}),
}
