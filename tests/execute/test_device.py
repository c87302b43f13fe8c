import collections
import dataclasses
import time

import pytest
import torch

import shardflow as sf
from tests.recipes.task import make_language_model
from tests.support.data import jpeg, numbered
from tests.support.ranks import python

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device, and -m gpu"),
]
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]
Pair = collections.namedtuple("Pair", "left right")


def on_gpu(test):
    return needs_gpu[0](needs_gpu[1](test))


@dataclasses.dataclass(frozen=True)
class Box:
    content: torch.Tensor


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_cuda_is_an_error_and_auto_falls_back():
    pipe = sf.from_dataset(range(4)).batch(2)
    with pytest.raises(sf.ShardflowError, match=r'needs CUDA.*device="auto"'):
        sf.Loader(pipe, device="cuda")
    assert next(iter(sf.Loader(pipe, device="auto", workers=0))).tolist() == [0, 1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", DEVICES)
def test_nested_batches_reach_the_device(device, workers):
    pipe = sf.from_dataset(range(4), uneven="mask").batch(2).map(lambda x: {"a": [x, Pair(x, "text")], "b": Box(x)})
    for batch, valid in sf.Loader(pipe, device=device, workers=workers, mode="thread"):
        tensors = batch["a"][0], batch["a"][1].left, batch["b"].content, valid
        assert {tensor.device.type for tensor in tensors} == {device} and batch["a"][1].right == "text"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_images_are_normalized_on_the_device(tmp_path, device, dtype):
    pipe = sf.shards(numbered(tmp_path, 4, jpg=jpeg)).decode().to_tuple("jpg", "cls").batch(4)
    normalize = sf.image.Normalize((0.5, 0.4, 0.3), (0.2, 0.25, 0.3), dtype)
    ((images, labels),), ((raw, _),) = sf.Loader(pipe, device=device, normalize=normalize), pipe
    expected = (raw / 255 - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)
    assert (images.device.type, labels.dtype) == (device, torch.int64)
    torch.testing.assert_close(images.cpu(), expected.to(dtype))


@on_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_busy_gpu_sees_every_batch_intact(own_stream):
    """The loop runs far ahead of the GPU, so each batch is freed long before its kernels read it."""
    pipe = sf.from_dataset(range(800)).map(lambda i: torch.full((1 << 18,), i, dtype=torch.int32)).batch(4)
    weights, extremes = torch.randn(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in sf.Loader(pipe, device="cuda", mode="thread"):
            for _ in range(8):
                weights @ weights
            extremes.append(torch.stack(batch.aminmax(dim=1), 1))
    torch.cuda.synchronize()
    assert torch.cat(extremes).tolist() == [[i, i] for i in range(800)]


@pytest.fixture
def photos(tmp_path):
    pipe = sf.shards(numbered(tmp_path, 512, 128, jpg=jpeg)).shuffle().decode(jpg=sf.image.RandomResizedCrop(224))
    return pipe.to_tuple("jpg").batch(32)


@on_gpu
@pytest.mark.parametrize("mode", ["thread", "process"])
def test_photos_that_were_decoded_into_pinned_memory_arrive_intact(photos, mode):
    weights = torch.randn(4096, 4096, device="cuda")
    with sf.Loader(photos, device="auto", mode=mode, workers=16) as loader:
        arrived = [((weights @ weights).sum(), images.clone())[1] for (images,) in loader]
    assert all(images.cpu().equal(expected) for images, (expected,) in zip(arrived, photos, strict=True))


@on_gpu
def test_restarts_take_no_more_memory_on_the_gpu(photos):
    reserved = []
    with sf.Loader(photos, device="cuda") as loader:
        for _ in range(40):
            next(iter(loader))
            torch.cuda.synchronize()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[0] + 12 * 32 * 3 * 224 * 224


@on_gpu
def test_objects_and_odd_tensors_reach_the_gpu():
    def make(_):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        return packed, torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), torch.arange(3).expand(4, 3)

    ((packed, *tensors),) = sf.Loader(sf.from_dataset([0]).map(make), device="cuda", mode="thread")
    assert packed.data.is_cuda and not packed.batch_sizes.is_cuda
    assert all(
        found.is_cuda and found.cpu().to_dense().equal(own.to_dense()) for found, own in zip(tensors, make(0)[1:])
    )


@on_gpu
def test_a_graph_can_be_captured_while_the_loader_works(photos):
    with sf.Loader(photos.repeat(), device="cuda", prefetch=64, memory="4GiB") as loader:
        batches = iter(loader)
        (images,) = next(batches)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = images.sum()
            time.sleep(0.5)
        graph.replay()
        assert total.item() == images.sum().item() and next(batches)[0].is_cuda


@on_gpu
def test_a_loader_leaves_cuda_unstarted_and_its_workers_do_not_mind_if_it_is():
    script = """
import os, torch, shardflow as sf
loader = sf.Loader(sf.from_dataset(range(8)).map(lambda n: n + 1).batch(4), device="auto", workers=2)
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
torch.ones(1, device="cuda")
assert [batch.sum().item() for batch in loader if batch.is_cuda] == [10, 26]
"""
    python("-c", script)


@on_gpu
def test_the_trainer_resumes_on_the_gpu(tmp_path):
    transformers = pytest.importorskip("transformers")
    pipe = (
        sf.from_dataset(range(40)).shuffle().map(lambda n: dict.fromkeys(["input_ids", "labels"], torch.full([8], n)))
    )

    def train(checkpoint):
        arguments = transformers.TrainingArguments(str(tmp_path), max_steps=8, save_steps=3, report_to=[])
        trainer = sf.hf.Trainer(make_language_model(), arguments, None, pipe.batch(4), pipe.batch(3))
        trainer.train(checkpoint)
        return trainer.evaluate()["eval_loss"]

    assert train(None) == pytest.approx(train(str(tmp_path / "checkpoint-3")), rel=1e-5)
