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


@pytest.mark.parametrize("name", ["out/{}", "out{}", "out-{:02d}", "{}-of-2", "rank{}/train"])
def test_folders_named_after_the_ranks_hold_their_shares(source, tmp_path, become, caplog, name):
    folders = [tmp_path / name.format(rank) for rank in range(2)]
    for rank, folder in enumerate(folders):
        become(rank)
        sf.write(sf.shards(source).shuffle(), folder)
    assert sorted(stored(folders[0]) + stored(folders[1])) == list(range(COUNT))
    assert "only its share" in caplog.text


def test_a_loader_writes_its_share_to_its_ranks_folder(source, tmp_path, become):
    become(1)
    assert sf.write(sf.Loader(sf.shards(source, uneven="keep"), workers=0), tmp_path / "1").samples in (11, 12)


@pytest.mark.parametrize("name", ["v0", "tokens-1.0", "out-10", "0/out", "2024-06-01_12-30-00", "run_09_00_00"])
def test_other_numbers_do_not_name_a_rank(source, tmp_path, become, name):
    become(0)
    assert sf.write(sf.shards(source), tmp_path / name).samples == COUNT


def test_later_ranks_do_not_each_write_everything(source, tmp_path, become):
    become(1)
    with pytest.raises(ValueError, match="its share or all"):
        sf.write(sf.shards(source), tmp_path / "mine")
    for rank in range(2):
        become(rank)
        sf.write(sf.shards(source), tmp_path / "out", append=True)
    assert stored(tmp_path / "out") == list(range(COUNT))


@pytest.mark.parametrize("epoch", [None, 3])
@pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: DataLoader(pipe, batch_size=None)])
def test_a_pipeline_that_is_built_anew_is_the_same_job(source, tmp_path, wrap, epoch):
    base = sf.shards(source)
    if epoch:
        base.set_epoch(epoch)
    done = [sf.write(wrap(base.shuffle()), tmp_path / "out", append=True).already_done for _ in range(3)]
    assert done == [False, True, True]
    assert stored(tmp_path / "out") == list(range(COUNT))


def test_the_parts_of_pipelines_that_are_built_anew_add_up(source, tmp_path):
    base = sf.shards(source)
    for part in range(3):
        sf.write(base.shuffle(), tmp_path / "out", part=(part, 3))
    merge(tmp_path / "out", Storage())
    assert stored(tmp_path / "out") == list(range(COUNT))


def test_each_write_of_one_pipeline_is_a_new_epoch(source, tmp_path):
    base = sf.shards(source)
    epochs = [[sample["__key__"] for sample in base.shuffle()] for _ in range(3)]
    pipe = base.shuffle()
    for epoch, keys in enumerate(epochs):
        sf.write(pipe, tmp_path / f"epoch{epoch}")
        assert [sample["__key__"] for sample in sf.shards(tmp_path / f"epoch{epoch}")] == keys
    assert len(set(map(tuple, epochs))) == 3
    assert [sample["__key__"] for sample in base.shuffle()] == epochs[0]  # another line builds it, so it starts anew
