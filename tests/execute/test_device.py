import collections
import dataclasses

import pytest
import torch

import shardflow as sf
from tests.support.data import jpeg, numbered

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]
Pair = collections.namedtuple("Pair", "left right")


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


@needs_gpu[0]
@needs_gpu[1]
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
