"""A pipeline is written whole, although it splits itself over the ranks."""

import pytest
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.storage.store import Storage
from shardflow.writer.indexing import merge
from tests.support.data import flat, ids, numbered
from tests.support.ranks import run_ranks

COUNT = 23  # which no world size divides


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "source", COUNT)


@pytest.fixture
def become(monkeypatch):
    def become(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")

    return become


def stored(folder):
    return sorted(flat(list(ids(folder, world_size=1))))


@pytest.mark.parametrize("options", [{}, {"uneven": "drop"}, {"index": False}])
def test_one_rank_writes_all(source, tmp_path, become, caplog, options):
    become(0)
    sf.write(sf.shards(source, **options).shuffle(), tmp_path / "out")
    assert stored(tmp_path / "out") == list(range(COUNT))
    assert "samples of all 2 ranks" in caplog.text


@pytest.mark.parametrize("own_rank", [False, True])
def test_the_ranks_parts_add_up(source, tmp_path, become, own_rank):
    for rank in range(2):
        become(rank)
        pipe = sf.shards(source, **({"rank": rank, "world_size": 2} if own_rank else {})).shuffle()
        sf.write(pipe, tmp_path / "out", part=(rank, 2))
    merge(tmp_path / "out", Storage())
    assert stored(tmp_path / "out") == list(range(COUNT))


def test_parts_in_a_process_group(source, tmp_path):
    run_ranks(lambda rank: sf.write(sf.shards(source), tmp_path / "out", part=(rank, 2)), 2)
    merge(tmp_path / "out", Storage())
    assert stored(tmp_path / "out") == list(range(COUNT))


def test_a_share_that_was_asked_for_is_not_padded(source, tmp_path):
    for rank in range(2):
        sf.write(sf.shards(source, rank=rank, world_size=2), tmp_path / "out", append=True)
    assert stored(tmp_path / "out") == list(range(COUNT))


def test_what_cannot_be_exact_is_refused(source, tmp_path, become):
    become(1)
    with pytest.raises(ValueError, match="leave out its rank="):
        sf.write(sf.shards(source, rank=1, world_size=2), tmp_path / "out", part=(0, 3))
    for loader in (sf.Loader(sf.shards(source)), DataLoader(sf.shards(source), batch_size=None)):
        with pytest.raises(ValueError, match="write the pipeline itself"):
            sf.write(loader, tmp_path / "out")
