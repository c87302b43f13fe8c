"""The hand-over to a GPU, against a stand-in. test_device.py has the tests that need a real one."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shardflow as sf
from tests.support.cuda import RecordingCuda
from tests.support.data import jpeg, numbered, plain

IMAGE_BYTES = 3 * 96 * 96


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return RecordingCuda(monkeypatch)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = numbered(tmp_path_factory.mktemp("photos"), 96, 32, jpg=jpeg)
    return sf.shards(folder).shuffle().decode(jpg=sf.image.RandomResizedCrop(96))


def test_a_batch_is_pinned_copied_and_waited_for_in_that_order(gpu):
    loader = sf.Loader(sf.from_dataset(range(6)).batch(2), device="cuda", workers=0)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]
    one_batch = [("pin", 16), ("copy", "side 0"), ("event", "side 0"), ("wait", "loop's"), ("record", "loop's")]
    assert [call[:2] for call in gpu.calls] == one_batch * 3


@pytest.mark.parametrize("way", ["threads", "processes", "lanes", "aspect buckets"])
def test_images_are_written_into_pinned_memory_and_it_is_held_until_the_copy_has_run(photos, tmp_path, gpu, way):
    pipe = photos.to_tuple("jpg").batch(16)
    if way == "aspect buckets":
        buckets = sf.image.AspectBuckets([(96, 96)])
        pipe = (
            sf.shards(numbered(tmp_path, 96, jpg=jpeg), fields="jpg").bucket(key=buckets, size=16).decode(jpg=buckets)
        )
    options = {"mode": "process" if way == "processes" else "thread", "lanes": 4 if way == "lanes" else None}
    expected = plain(list(sf.Loader(pipe, workers=0, lanes=options["lanes"])))
    with sf.Loader(pipe.take(6), device="cuda", workers=2, **options) as loader:
        assert plain(list(loader)) == expected
    pins = [thread for call, size, thread in gpu.calls if call == "pin" and size == 16 * IMAGE_BYTES]
    assert len(pins) >= 6 and not [thread for thread in pins if "prefetch" in thread]
    assert not gpu.subjects("blocking copy")
    assert {thread for call, _, thread in gpu.calls if call in ("wait", "record")} == {"MainThread"}


def test_restarts_and_other_loaders_use_one_stream(gpu):
    for _ in range(2):
        loader = sf.Loader(sf.from_dataset(range(6)).batch(2), device="cuda:1", mode="thread")
        for _ in range(3):
            assert gpu.device_of(next(iter(loader))) == 1
    assert len(gpu.side_streams) == 1


@pytest.mark.parametrize(
    ("chosen", "model_on", "expected"),
    [(None, None, 3), (None, 3, 3), (2, None, 2), (2, 3, 2), (0, None, 0), (0, 0, 0)],
)
def test_auto_follows_set_device_and_otherwise_the_local_rank(gpu, monkeypatch, chosen, model_on, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    loader = sf.Loader(sf.from_dataset(range(2)).batch(2), device="auto", workers=0)
    sf.Loader(sf.from_dataset(range(2)), device="cuda:2")
    assert not gpu.calls and not gpu.is_initialized  # so ranks can still be forked
    if chosen is not None:
        gpu.set_device(chosen)
    if model_on is not None:
        gpu.is_initialized = True
        gpu.reserved[model_on] = 1
    assert gpu.device_of(next(iter(loader))) == expected


def test_objects_sparse_tensors_and_expanded_ones(gpu):
    class Graph:
        def __init__(self, edges):
            self.edges = edges

        def to(self, device):
            return Graph(self.edges.to(device))

    class Length:
        def to(self, unit):
            raise AssertionError("this is no device")

    def make(number):
        packed = pack_sequence([torch.ones(3), torch.ones(2)])
        wide = torch.arange(3).expand(4, 3)
        turned = torch.arange(6).view(2, 3).T
        return Graph(torch.arange(3)), packed, torch.eye(3).to_sparse(), wide, turned, Length()

    ((graph, packed, sparse, wide, turned, _),) = sf.Loader(sf.from_dataset([0]).map(make), device="cuda", workers=0)
    assert [gpu.device_of(each) for each in (graph.edges, packed.data, sparse, wide, turned)] == [0] * 5
    assert gpu.device_of(packed.batch_sizes) is None
    assert wide.tolist() == [[0, 1, 2]] * 4 and turned.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert len(gpu.subjects("record")) >= 6


def test_what_waits_on_the_device_is_bounded_in_bytes(gpu):
    class Small:
        def to(self, device):
            return torch.zeros(1 << 20, dtype=torch.uint8).to(device)

    pipe = sf.from_dataset(range(40)).map(lambda _: Small())
    with sf.Loader(pipe, device="cuda", mode="thread", memory="16MiB", prefetch=30) as loader:
        for taken, _ in enumerate(loader, 1):
            assert len(gpu.subjects("blocking copy")) <= taken + 4
