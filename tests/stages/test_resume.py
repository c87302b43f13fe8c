"""Every stage, restored at every step and at other world sizes."""

import gzip
from collections import Counter

import pytest

import shardflow as sf
from tests.support.chains import CHAINS, documents, numbers
from tests.support.data import damage, flat, jpeg, numbered, plain
from tests.support.resuming import advance, check_every_step, run_elastic

COUNT = 23


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("resume"), COUNT, 5, jpg=jpeg)


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("large"), 700, 200)


def source(folder, kind, **options):
    if kind == "dataset":
        return sf.from_dataset([{"cls": i} for i in range(COUNT)], **options).shuffle()
    sizes = {"block_size": 5000, "window_size": 25_000}
    return sf.shards(folder, index=kind == "indexed", fields="cls", **sizes, **options).shuffle().decode()


@pytest.mark.parametrize("kind", ["indexed", "streamed", "dataset"])
@pytest.mark.parametrize("name", CHAINS)
def test_restores_at_every_step(folder, name, kind):
    check_every_step(CHAINS[name](source(folder, kind)))


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
@pytest.mark.parametrize("name", ["batch", "filter", "pack", "shuffle buffer", "bucket by key"])
def test_restores_an_endless_stream_on_one_of_several_ranks(folder, name, kind):
    batches = check_every_step(CHAINS[name](source(folder, kind, rank=1, world_size=2)), epochs=3, steps_per_epoch=4)
    assert len(batches) == 12


@pytest.mark.parametrize("uneven", ["pad", "drop", "mask", "keep"])
def test_restores_each_way_of_evening_out(folder, uneven):
    check_every_step(numbers(source(folder, "indexed", rank=2, world_size=3, uneven=uneven)).batch(3))


def test_restores_random_crops_and_decoding_after_bucket(folder):
    crop = sf.image.RandomResizedCrop(4, flip=True)
    check_every_step(sf.shards(folder).shuffle().decode(jpg=crop).batch(6))
    check_every_step(sf.shards(folder).shuffle().bucket(key=lambda s: int(s["cls"]) % 2, size=5).decode(jpg=crop))


def test_restores_in_order_and_after_a_take_that_is_shuffled(folder):
    check_every_step(numbers(sf.shards(folder, fields="cls").decode()).batch(4))
    check_every_step(numbers(sf.shards(folder, fields="cls", index=False).decode()).batch(4))
    check_every_step(numbers(sf.shards(folder, fields="cls").decode()).take(9).shuffle().batch(4))


def test_restores_streams_that_cannot_seek(folder, tmp_path):
    for path in folder.glob("*.tar"):
        (tmp_path / f"{path.stem}.tgz").write_bytes(gzip.compress(path.read_bytes()))
    for where in (tmp_path, f"pipe:cat {folder}/shard-00000{{0..4}}.tar"):
        check_every_step(CHAINS["filter"](source(where, "streamed")), epochs=1)


@pytest.mark.parametrize("errors", ["skip", "replace"])
def test_restores_around_a_damaged_sample(tmp_path, errors):
    damage(numbered(tmp_path, COUNT, txt=lambda i: f"text {i}."), b"text 7.")
    check_every_step(numbers(source(tmp_path, "indexed", errors=errors)).batch(4))


def test_restores_a_mix(folder):
    sources = {"a": numbers(source(folder, "indexed")), "b": numbers(source(folder, "streamed").flat_map(documents))}
    check_every_step(sf.mix(sources, {"a": 2, "b": 1}).batch(7), epochs=3, steps_per_epoch=4)
    check_every_step(
        sf.mix({"inner": sf.mix(sources), "c": numbers(source(folder, "dataset"))}).shuffle(5).batch(7).take(6)
    )


ELASTIC = ["filter", "filter, unbatched", "split", "rebatch", "flat_map", "shuffle buffer", "shuffled batches"]
ELASTIC += ["pack", "pack whole", "shuffled rows", "bucket by cost", "bucket by key", "skip", "repeat"]


@pytest.mark.parametrize("kind", ["indexed", "dataset"])
@pytest.mark.parametrize("name", ELASTIC)
def test_another_world_size_gets_the_same_remaining_items(folder, name, kind):
    def make(rank, world_size):
        return CHAINS[name](source(folder, kind, rank=rank, world_size=world_size, uneven="keep"))

    def content(batches):
        values = Counter(flat([batch["tokens"] if isinstance(batch, dict) else batch for batch in batches]))
        return values - Counter({0: values[0]}) if "pack" in name or "rows" in name else values

    expected = content(run_elastic(make, [], 1))
    for steps in range(1, 5):
        assert content(run_elastic(make, [(2, steps)], 3)) == expected
        assert content(run_elastic(make, [(2, steps), (4, 1), (1, 1)], 2)) == expected


def test_a_mix_loses_and_repeats_nothing_across_world_sizes(tmp_path):
    """The last job has one rank, so it ends the rounds in order, and each sample has come once for each round."""
    folders = {"big": numbered(tmp_path / "big", 400), "small": numbered(tmp_path / "small", 5, first=1000)}
    seen = []
    states = None
    for world_size, steps in ((2, 5), (8, 2), (3, 4), (1, 70)):
        saved = []
        for rank in range(world_size):
            layout = {"rank": rank, "world_size": world_size}
            pipe = sf.mix({name: numbers(source(folder, "indexed", **layout)) for name, folder in folders.items()})
            loader = sf.Loader(pipe.batch(8), workers=0)
            if states:
                loader.load_state_dict(states)
            batches, state = advance(loader, steps)
            seen += flat(batches)
            saved.append(state)
        states = saved
    big = [number for number in seen if number < 400]
    assert len(big) > 400 and sorted(big[:400]) == list(range(400))
    small_counts = [seen.count(number) for number in range(1000, 1005)]
    assert min(small_counts) > 25 and max(small_counts) - min(small_counts) <= 1


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
@pytest.mark.parametrize("name", CHAINS)
def test_restores_in_data_larger_than_a_chunk(large_folder, name, kind):
    pipe = sf.shards(large_folder, index=kind == "indexed", block_size=50_000, window_size=300_000, max_errors=0.5)
    pipe = CHAINS[name](pipe.shuffle().decode())
    with sf.Loader(pipe, workers=2, mode="thread") as loader:
        steps = [(plain(batch), loader.state_dict()) for batch in loader]
    for done in sorted({1, len(steps) // 3, len(steps) * 3 // 4}):
        with sf.Loader(pipe, workers=0) as loader:
            loader.load_state_dict(steps[done - 1][1])
            assert plain(list(loader)) == [batch for batch, _ in steps[done:]]
