"""The contenders of the decoders case: timm's recipe, DINO's crops, and clips of video."""

import functools
import io
import random
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import shardflow as sf
from tools.bench import data, peers, videos
from tools.bench.contenders import OURS, WEBDATASET, Done
from tools.bench.work import Photos

THROUGH_PILLOW = "shardflow, RandAugment on Pillow images"
_BATCH = 64
_DINO = [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 8
_FRAMES = 16
_STRIDE = 4
_SIDE = 224
_SCALED = (398, 224)  # 720p, as width and height
_LEFT = (_SCALED[0] - _SIDE) // 2
_CLIPS_IN_A_BATCH = 4


def _photos(root, decoder, augment=None):
    pipe = sf.shards(root / "shards").shuffle().decode(jpg=decoder)
    return sf.Loader((pipe.map_dict(jpg=augment) if augment else pipe).to_tuple("jpg", "cls").batch(_BATCH))


def _webdataset(root, transform):
    def work(fields):
        return transform(Image.open(io.BytesIO(fields[0])).convert("RGB")), int(fields[1])

    dataset = wds.WebDataset(data.shard_paths(root), shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls").map(work)
    return DataLoader(dataset.batched(_BATCH, collation_fn=Photos.collate), batch_size=None, **peers.WORKERS)


def our_timm(through_pillow, workload, root):
    from torchvision.transforms import v2

    augment = v2.RandAugment()
    augment = v2.Compose([v2.ToPILImage(), augment, v2.PILToTensor()]) if through_pillow else augment
    return _photos(root, sf.image.RandomResizedCrop(224, flip=True, interpolation="bicubic"), augment).__iter__


def _crop_and_flip(size, scale):
    from torchvision.transforms import v2

    return [v2.RandomResizedCrop(size, scale, interpolation=v2.InterpolationMode.BICUBIC), v2.RandomHorizontalFlip()]


def webdataset_timm(workload, root):
    from torchvision.transforms import v2

    return _webdataset(root, v2.Compose([*_crop_and_flip(224, (0.08, 1)), v2.RandAugment(), v2.PILToTensor()])).__iter__


def _checked_views(loader):
    for views, labels in loader:
        assert [view.shape for view in views] == [(len(labels), 3, size, size) for size, _ in _DINO]
        yield Done((len(labels), int(labels.sum())))


def our_dino(workload, root):
    crops = [sf.image.RandomResizedCrop(size, scale, flip=True, interpolation="bicubic") for size, scale in _DINO]
    return functools.partial(_checked_views, _photos(root, sf.image.Views(crops)))


def webdataset_dino(workload, root):
    from torchvision.transforms import v2

    crops = [v2.Compose([*_crop_and_flip(size, scale), v2.PILToTensor()]) for size, scale in _DINO]
    return functools.partial(_checked_views, _webdataset(root, lambda image: [crop(image) for crop in crops]))


class _Clips:
    """A pass over a loader of clips and their labels."""

    expected = videos.COUNT, sum(range(videos.COUNT))

    def __init__(self, loader):
        self._loader = loader

    def __call__(self):
        for clips, labels in self._loader:
            assert clips.shape[1:] == (_FRAMES, 3, _SIDE, _SIDE) and clips.dtype == torch.uint8
            yield Done((len(labels), int(labels.sum())))


def our_clips(workload, root):
    pipe = sf.shards(root / "shards").shuffle().decode(mp4=sf.video.Clip(_FRAMES, stride=_STRIDE, size=_SIDE))
    return _Clips(sf.Loader(pipe.to_tuple("mp4", "cls").batch(_CLIPS_IN_A_BATCH)))


def _numbers(total):
    start = random.randrange(total - (_FRAMES - 1) * _STRIDE)
    return list(range(start, start + _FRAMES * _STRIDE, _STRIDE))


def _torchcodec(path):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate", transforms=[Resize(_SCALED[::-1])])
    return decoder.get_frames_at(_numbers(len(decoder))).data


def _decord(path):
    import decord

    reader = decord.VideoReader(path, width=_SCALED[0], height=_SCALED[1], num_threads=1)
    return torch.from_numpy(reader.get_batch(_numbers(len(reader))).asnumpy()).permute(0, 3, 1, 2)


def _pyav(path):
    import av

    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        ticks = round(1 / (stream.average_rate * stream.time_base))
        times = [number * ticks + stream.start_time for number in _numbers(stream.frames)]
        container.seek(times[0], stream=stream)
        scaler = av.video.reformatter.VideoReformatter()
        frames = []
        for frame in container.decode(stream):
            if frame.pts in times:
                frames.append(scaler.reformat(frame, *_SCALED, format="rgb24", threads=1).to_ndarray())
            if len(frames) == _FRAMES:
                break
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


class _Videos(Dataset):
    """Each is scaled by its decoder, and then cut to its middle."""

    def __init__(self, read, root):
        self._read = read
        self._folder = Path(root, "files")

    def __len__(self):
        return videos.COUNT

    def __getitem__(self, number):
        frames = self._read(str(self._folder / f"{number % videos.DISTINCT}.mp4"))
        return frames[..., _LEFT : _LEFT + _SIDE], number


def peer_clips(read, workload, root):
    return _Clips(DataLoader(_Videos(read, root), _CLIPS_IN_A_BATCH, shuffle=True, **peers.WORKERS))


VIDEO_PEERS = {
    f"{name}, on files": functools.partial(peer_clips, read)
    for name, read in {"torchcodec": _torchcodec, "decord": _decord, "PyAV": _pyav}.items()
}
_OUR_TIMM = {OURS: functools.partial(our_timm, False), THROUGH_PILLOW: functools.partial(our_timm, True)}

# As contenders.CASES
CASES = {
    "timm": ("photos", {**_OUR_TIMM, WEBDATASET: webdataset_timm}),
    "dino": ("photos", {OURS: our_dino, WEBDATASET: webdataset_dino}),
    "video": (videos.WORKLOAD, {OURS: our_clips, **VIDEO_PEERS}),
}
