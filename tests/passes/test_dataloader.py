"""The same pipelines under torch's DataLoader and torchdata's StatefulDataLoader."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from shardflow.passes.shared_epoch import SharedEpoch
from tests.support.data import damage, flat, ids, numbered, numbered_tars, plain
from tests.support.ranks import python, run_ranks
from tests.support.torch_workers import check_pass_fails

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("dataloader"), 61)


def under(pipe, workers, kind=DataLoader, **options):
    return kind(pipe, batch_size=None, num_workers=workers, **options)


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=4).filter(sum),
    st.integers(1, 3),
    st.integers(1, 7),
    st.integers(0, 3),
)
def test_each_sample_once_in_len_steps(scratch, sizes, world_size, batch, workers):
    folder, seen = numbered_tars(scratch(), sizes), []
    for rank in range(world_size):
        loader = under(ids(folder, rank=rank, world_size=world_size, uneven="mask").batch(batch), workers)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-sum(sizes) // (world_size * batch))
        seen += flat([numbers[valid] for (numbers,), valid in batches])
    assert sorted(seen) == list(range(sum(sizes)))


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (2, "spawn", True), (1, "spawn", False)],
)
def test_epochs_move_on_by_themselves_but_not_at_a_peek(folder, workers, context, persistent):
    pipe = ids(folder, rank=0, world_size=2).map(lambda sample: sample).batch(2)
    reference = sf.Loader(pipe, workers=0)
    expected = [set(flat(list(reference))) for _ in range(6)]
    loader = under(pipe, workers, multiprocessing_context=context, persistent_workers=persistent)
    next(iter(loader))
    assert [set(flat(list(loader))) for _ in range(2)] == expected[:2]
    pipe.set_epoch(5)
    assert set(flat(list(loader))) == expected[5]


def test_a_persistent_worker_that_starts_after_a_peek_stays_in_step():
    early = SharedEpoch()
    late = SharedEpoch(name=early._name)
    early.join("seed", 0)
    tickets = early.join("seed", 0), late.join("seed", 1), late.join("seed", 1)
    early.count(tickets[0], 0), late.count(tickets[2], 0)
    assert early.join("seed", 0).epoch == late.join("seed", 1).epoch == 1


def test_a_break_moves_on(folder):
    loader = under(ids(folder).batch(2), 2)
    passes = [flat([batch for _, batch in zip(range(10), loader)]) for _ in range(2)]
    assert passes[0] != passes[1]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("workers", [2, 9])
def test_workers_split_pipelines_of_unknown_length(folder, index, workers):
    pipe = ids(folder, index=index).filter(lambda s: s[0] % 2)
    assert sorted(flat(list(under(pipe.batch(4), workers)))) == list(range(1, 61, 2))
    assert len(set(flat(list(under(pipe.take(5), 2))))) == 5


def test_workers_split_an_endless_stream(folder):
    numbers = Counter(flat([batch for _, batch in zip(range(61), under(ids(folder).repeat().batch(4), 2))]))
    assert len(numbers) == 61 and set(numbers.values()) <= {3, 4, 5}


def test_unknown_length_on_several_ranks_is_refused(folder):
    check_pass_fails(under(ids(folder, rank=0, world_size=2).filter(bool), 1), 'uneven="keep"')


def test_errors_cross_from_workers(tmp_path):
    damage(numbered(tmp_path, 8, txt=lambda i: f"text {i}."), b"text 3.")
    check_pass_fails(under(ids(tmp_path), 2), "000003")
    check_pass_fails(under(ids(tmp_path, errors="skip").filter(lambda s: False), 2), "empty")


def test_spawned_workers_learn_the_rank_from_the_process_group(folder):
    pipe = ids(folder, uneven="keep")
    passes = run_ranks(lambda rank: flat(list(under(pipe, 1, multiprocessing_context="spawn"))), 2)
    assert sorted(flat(passes)) == list(range(61))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("filtered", [False, True])
def test_stateful_dataloader_resumes_at_every_step(folder, workers, filtered):
    def make():
        pipe = ids(folder).filter(lambda s: s[0] % 4) if filtered else ids(folder)
        return under(pipe.batch(12), workers, StatefulDataLoader)

    loader = make()
    list(loader)
    steps = [(plain(batch), loader.state_dict()) for batch in loader]
    finished, following = loader.state_dict(), plain(list(loader))
    for done, (_, state) in enumerate(steps, 1):
        loader = make()
        loader.load_state_dict(state)
        assert plain(list(loader)) == [batch for batch, _ in steps[done:]]
        assert plain(list(loader)) == following
    loader = make()
    loader.load_state_dict(finished)
    assert plain(list(loader)) == following


@pytest.mark.parametrize("endless", [False, True])
def test_workers_split_rounds_of_unequal_length(folder, endless):
    seen = Counter()
    for rank in range(2):
        pipe = ids(folder, rank=rank, world_size=2, uneven="keep")
        seen.update(flat(list(under((pipe.repeat().take(183) if endless else pipe.repeat(6)).filter(bool), 2))))
    assert seen == dict.fromkeys(range(61), 6)


def test_a_guessed_epoch_on_several_ranks_names_set_epoch(folder, caplog):
    pipe = ids(folder, rank=0, world_size=2)
    loader = DataLoader(pipe, batch_size=4)
    list(loader), list(loader), next(iter(loader))
    pipe.set_epoch(2)
    next(iter(loader))
    assert not caplog.records
    next(iter(loader)), next(iter(loader))
    assert len(caplog.records) == 1 and "pipe.set_epoch(epoch)" in caplog.text


def test_workers_warn_of_a_guessed_epoch_too(folder):
    code = f"""
import shardflow as sf, torch
loader = torch.utils.data.DataLoader(sf.shards({str(folder)!r}, rank=0, world_size=2), batch_size=None, num_workers=2)
for _ in range(3):
    next(iter(loader))
"""
    assert python("-c", code).stderr.count("pipe.set_epoch(epoch)") == 1
