"""What a state survives, and what it refuses."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow.graph import states as codec
from tests.support.data import flat, ids, numbered, plain
from tests.support.ranks import run_ranks
from tests.support.resuming import advance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("state"), 60)


def odd(sample):
    return sample[0] % 2


def test_survives_torch_load_with_weights_only(folder, tmp_path):
    loader = sf.Loader(ids(folder).filter(odd).batch(4))
    taken, _ = advance(loader, 3)
    torch.save({"loader": loader.state_dict()}, tmp_path / "state.pt")
    loader.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True)["loader"])
    assert sorted(flat([taken, list(loader)])) == list(range(1, 60, 2))


@pytest.mark.parametrize("filtered", [False, True])
def test_survives_distributed_checkpoint(folder, tmp_path, filtered):
    def job(rank):
        pipe = (ids(folder).filter(odd) if filtered else ids(folder)).batch(3)
        loader, fresh = sf.Loader(pipe, mode="thread"), sf.Loader(pipe, mode="thread")
        batches = iter(loader)
        next(batches), next(batches)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path)
        rest = plain(list(batches))
        dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
        return rest, plain(list(fresh))

    for rest, resumed in run_ranks(job, 2):
        assert rest and rest == resumed


def test_is_small_at_4096_ranks_after_many_restarts():
    state = None
    for world_size in (4096, 4000, 1024, 4096, 17, 4096):
        loader = sf.Loader(
            sf.from_dataset(range(10**10), rank=world_size - 1, world_size=world_size).shuffle().batch(64), workers=0
        )
        if state:
            loader.load_state_dict(state)
        _, state = advance(loader, 3)
    assert len(json.dumps(state)) < 1024


def test_resuming_reads_about_a_window(tmp_path):
    folder, window = numbered(tmp_path, 1200, 100, bin=lambda i: bytes(3000)), 200_000
    size = sum(path.stat().st_size for path in folder.glob("*.tar"))

    def make(rank, world_size):
        return sf.Loader(
            ids(folder, rank=rank, world_size=world_size, block_size=20_000, window_size=window).batch(10), workers=0
        )

    _, state = advance(make(0, 2), 45)
    for world_size in (2, 3):
        for rank in range(world_size):
            loader = make(rank, world_size)
            loader.load_state_dict(state)
            assert len(flat(list(loader))) == 300 // world_size
            assert loader.stats()["bytes_read"] < size / 4 / world_size + 1.5 * window


def test_data_may_move_from_s3_to_disk(folder, minio, tmp_path):
    taken, state = advance(sf.Loader(ids(minio.upload(folder), storage_options=minio.options).batch(4)), 5)
    for path in folder.glob("*.tar"):  # the shards alone: their indexes come out the same
        shutil.copy(path, tmp_path)
    loader = sf.Loader(ids(tmp_path).batch(4))
    loader.load_state_dict(state)
    assert flat([taken, list(loader)]) == flat(list(ids(folder)))


def test_other_data_order_or_stages_are_refused_with_both_sides(folder, tmp_path):
    _, state = advance(sf.Loader(ids(folder).batch(4)), 2)
    others = {
        "other data.*60 samples.*61 samples": ids(numbered(tmp_path / "a", 61)).batch(4),
        "other data.*60 samples.*60 samples": ids(numbered(tmp_path / "b", 60, first=1)).batch(4),
        "another order.*seed 0.*seed 1": ids(folder, seed=1).batch(4),
        "another order.*268435456.*1000": ids(folder, window_size=1000).batch(4),
        r"other stages.*\[batch\].*\[batch, shuffle\(3\)\]": ids(folder).batch(4).shuffle(3),
    }
    for message, pipe in others.items():
        with pytest.raises(sf.ShardflowError, match=message):
            sf.Loader(pipe).load_state_dict(state)


def test_a_private_state_serves_only_its_rank(folder):
    def make(rank, world_size, **options):
        return sf.Loader(
            ids(folder, rank=rank, world_size=world_size, **options).filter(odd).batch(2),
            steps_per_epoch=5,
            mode="thread",
        )

    _, state = advance(make(0, 2), 2)
    for other in (make(1, 2), make(0, 3)):
        with pytest.raises(sf.ShardflowError, match=r"state of rank 0 of 2.*gather_states"):
            other.load_state_dict(state)
    with pytest.raises(sf.ShardflowError, match="same world size"):
        make(0, 3, index=False).load_state_dict([advance(make(rank, 2, index=False), 2)[1] for rank in (0, 1)])


junk = st.recursive(st.none() | st.integers(-2, 2**70) | st.text(max_size=3), lambda inner: st.lists(inner, max_size=3))


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_state_is_a_shardflow_error(folder, data):
    loader = sf.Loader(ids(folder).filter(odd).batch(4).take(5), workers=0)
    ((key, text),) = advance(loader, 2)[1].items()
    saved = json.loads(text)
    nodes, lap = codec.decode(saved["nodes"])
    place = data.draw(st.sampled_from([saved, *(node for node in nodes if "held" not in node)]))
    place[data.draw(st.sampled_from(sorted(place.keys() - {"held"})))] = data.draw(junk)
    if place is not saved:
        saved["nodes"] = codec.encode([nodes, lap])
    try:
        loader.load_state_dict({key: json.dumps(saved)})
        assert set(flat(list(loader))) <= set(range(60))
    except sf.ShardflowError as error:
        assert "state" in str(error) or "empty" in str(error)
