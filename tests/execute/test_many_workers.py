"""Workers that write straight into their batch, and that share one task, give what one thread gives."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow.batches.placing import Places
from shardflow.pools.crew import Crew
from shardflow.pools.threads import Threads
from tests.support.data import jpeg, numbered, picture, saved

CROP = sf.image.RandomResizedCrop(80, flip=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def image(i):
        return b"damaged" if i % 53 == 7 else saved(picture(i), "PNG") if i % 10 == 3 else jpeg(i, (320, 240))

    return numbered(tmp_path_factory.mktemp("photos"), 300, 100, jpg=image)


def digests(batches):
    def digest(value):
        if isinstance(value, (list, tuple)):
            return list(map(digest, value))
        return tuple(value.shape), hash(value.numpy().tobytes())

    return [digest(batch) for batch in list(batches)]  # all are made first, so that one overwritten later would show


@settings(max_examples=12)
@given(
    st.sampled_from([2, 48]),
    st.integers(2, 70),
    st.sampled_from(["skip", "replace"]),
    st.sampled_from([CROP, sf.image.Views([CROP, CROP])]),
    st.integers(0, 3),
)
def test_the_batches_are_the_same(folder, workers, size, errors, decoder, skipped):
    pipe = sf.shards(folder, errors=errors).shuffle().decode(jpg=decoder).to_tuple("jpg", "cls").batch(size)
    expected = digests(pipe.batch(1, collate=lambda batches: batches[0]))
    with sf.Loader(pipe, workers=workers, memory="64MiB") as loader:
        loader.skip(skipped)
        assert digests(loader) == expected[skipped:]


def test_worker_processes_fill_batches_too(folder):
    pipe = sf.shards(folder, errors="skip").decode(jpg=CROP).map(lambda sample: (sample["jpg"], sample["jpg"] + 1))
    with sf.Loader(pipe.batch(24), workers=2) as loader:
        assert digests(loader) == digests(pipe.batch(24))


def test_no_image_is_copied_on_its_way_into_the_batch(tmp_path, monkeypatch):
    copied = []
    concatenate = np.concatenate
    monkeypatch.setattr(
        np, "concatenate", lambda arrays, **rest: copied.append(np.ndim(arrays[0])) or concatenate(arrays, **rest)
    )
    pipe = sf.shards(numbered(tmp_path, 294, 100, jpg=jpeg)).shuffle().decode(jpg=CROP).to_tuple("jpg")
    with sf.Loader(pipe.batch(98), workers=4, mode="thread") as loader:
        assert [len(images) for (images,) in loader] == [98] * 3
    assert 4 not in copied


@pytest.mark.parametrize("size", [4, 40])
def test_a_field_that_is_taken_twice_is_two_tensors(folder, size):
    pipe = sf.shards(folder, errors="replace").decode(jpg=CROP).to_tuple("jpg", "jpg").batch(size)
    for noisy, target in sf.Loader(pipe, workers=2):
        assert noisy.equal(target)
        noisy.zero_()
        assert target.any()


def test_a_batch_may_be_far_larger_than_the_data(folder):
    ((images,),) = sf.Loader(sf.shards(folder, errors="replace").take(5).decode(jpg=CROP).to_tuple("jpg").batch(10**9))
    assert len(images) == 5


def test_many_workers_share_tasks_of_a_good_size(folder, monkeypatch):
    helpers = []
    share = Crew.map
    monkeypatch.setattr(Crew, "map", lambda crew, *rest: helpers.append(crew.helpers) or share(crew, *rest))
    pipe = sf.shards(folder, errors="replace").decode(jpg=CROP).to_tuple("jpg").repeat(4).batch(64)
    for workers in (2, 48):
        list(sf.Loader(pipe, workers=workers, memory="256MiB"))
        assert any(helpers) == (workers == 48)


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3))))
def test_no_row_is_dealt_twice(batch, tasks):
    places = Places(batch, np.empty, 0)
    rows = []
    for count, dropped in tasks:
        if place := places.next(count):
            assert 0 <= place.start < place.stop <= batch
            rows += [(place.memory, row) for row in range(place.start, place.stop)]
        places.drop(min(dropped, count))
    assert len(set(rows)) == len(rows)


def test_a_crew_gives_the_first_error_and_needs_no_free_thread():
    def work(number):
        if number in (5, 9):
            raise ValueError(number)
        return -number

    stuck = threading.Event()
    pool = Threads(2, lambda _, call, task: call(), "test")
    assert Crew(pool.submit, 3).map(work, range(5)) == [0, -1, -2, -3, -4]
    with pytest.raises(ValueError, match="5"):
        Crew(pool.submit, 3).map(work, range(12))
    for _ in range(2):
        pool.submit(stuck.wait)
    assert Crew(pool.submit, 3).map(work, range(3)) == [0, -1, -2]
    stuck.set()
    pool.close()
