"""What is done to each sample of a workload, for the peers, and how every contender's batches are checked."""

import io
import operator

import numpy as np
import orjson
import torch

from tools.bench.data import TOKENS

BATCH = {"photos": 128, "records": 256, "tokens": 256}


class Photos:
    fields = ("jpg", "cls")

    def __init__(self, pillow=False):
        from torchvision.transforms import v2

        self._pillow = pillow
        self._crop = v2.Compose(
            [v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip(), v2.PILToTensor()]
        )

    def __call__(self, jpg, cls):
        from PIL import Image
        from torchvision.io import decode_jpeg

        if self._pillow:
            return self._crop(Image.open(io.BytesIO(jpg)).convert("RGB")), int(cls)
        return self._crop(decode_jpeg(torch.frombuffer(bytearray(jpg), dtype=torch.uint8), mode="RGB")), int(cls)

    collate = staticmethod(torch.utils.data.default_collate)

    @staticmethod
    def check(batch):
        images, labels = batch
        assert images.shape[1:] == (3, 224, 224) and images.dtype == torch.uint8 and len(images) == len(labels)
        return len(labels), int(labels.sum())


class Records:
    fields = ("txt", "json")

    def __call__(self, txt, json):
        return txt if isinstance(txt, str) else txt.decode(), orjson.loads(json)

    @staticmethod
    def collate(samples):
        return tuple(map(list, zip(*samples)))

    @staticmethod
    def check(batch):
        texts, objects = batch
        assert type(texts[-1]) is str and len(texts[-1]) == 800 and len(texts) == len(objects)
        return len(texts), sum(map(operator.itemgetter("id"), objects))


class Tokens:
    fields = ("npy",)

    def __call__(self, npy):
        # A file has NumPy's header. LMDB holds the bare values, as its users would store them.
        return np.frombuffer(npy, np.uint16) if len(npy) == 2 * TOKENS else np.load(io.BytesIO(npy))

    @staticmethod
    def collate(samples):
        return (torch.from_numpy(np.stack(samples)),)

    @staticmethod
    def check(batch):
        (rows,) = batch
        assert rows.shape[1:] == (TOKENS,) and rows.dtype == torch.uint16
        return len(rows), int(rows.numpy()[:, 0].sum())


WORK = {"photos": Photos, "records": Records, "tokens": Tokens}
