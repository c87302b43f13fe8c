"""Reading a token set as rows."""

import itertools
import json
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow import native
from shardflow.plan import fitting, hashing
from tests.support.data import damage, numbered, plain
from tests.support.lanes import run_elastic
from tests.support.resuming import advance, check_every_step
from tests.support.tokens import counting, pieces, token_set

LENGTHS = [1 + number * number % 19 for number in range(90)]
SMALL = {"block_size": 1500, "window_size": 6000}

some_lengths = st.lists(st.integers(1, 40), min_size=1, max_size=30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return token_set(tmp_path_factory.mktemp("rows"), counting(LENGTHS), max_samples=25)


def tokens_of(rows):
    return [token for row in rows for piece in pieces(row) for token in piece]


@given(some_lengths, st.integers(1, 50), st.integers(1, 12), st.sampled_from([1, 5, 16, 1000]))
def test_rows_are_those_of_pack(scratch, lengths, length, per_shard, sample_tokens):
    documents = counting(lengths, first=250)  # so that samples differ in their type
    folder = token_set(scratch(), documents, sample_tokens, max_samples=per_shard)
    shards = [documents[first : first + per_shard] for first in range(0, len(documents), per_shard)]
    expected = [row for shard in shards for row in sf.from_dataset(shard).pack(length)]
    pipe = sf.tokens(folder, length)
    assert plain(list(pipe)) == plain(expected)
    assert len(pipe) == len(expected)


@given(some_lengths, st.integers(2, 30), st.data())
def test_rows_overlap(scratch, lengths, length, data):
    overlap = data.draw(st.integers(1, length - 1))
    rows = [tokens_of([row]) for row in sf.tokens(token_set(scratch(), counting(lengths)), length, overlap=overlap)]
    assert rows[0] + [token for row in rows[1:] for token in row[overlap:]] == list(range(1, sum(lengths) + 1))
    assert all(before[-overlap:] == row[:overlap] != row for before, row in itertools.pairwise(rows))


@given(some_lengths, st.integers(20, 60), st.sampled_from(["split", "drop", "truncate"]))
def test_fit_keeps_documents_whole(scratch, lengths, length, too_long):
    documents = counting([*lengths, 3])
    pipe = sf.tokens(token_set(scratch(), documents, max_samples=11), length, overflow="fit", too_long=too_long)
    expected = []
    for ids in (document["input_ids"] for document in documents):
        cuts = [ids[first : first + length] for first in range(0, len(ids), length)]
        expected += cuts if len(cuts) == 1 else {"split": cuts, "drop": [], "truncate": cuts[:1]}[too_long]
    with sf.Loader(pipe.shuffle(), workers=0) as loader:
        rows = list(loader)
        stats = loader.stats()
    assert sorted(piece for row in rows for piece in pieces(row)) == expected
    assert all(piece == list(range(len(piece))) for row in rows for piece in pieces(row, "position_ids"))
    assert len(rows) == len(pipe)
    assert stats["too_long_documents"] == sum(each > length for each in lengths)
    assert stats["too_long_tokens"] == sum(lengths) + 3 - sum(map(len, expected))


@pytest.mark.parametrize(("shortest", "longest"), [(1, 400), (150, 250), (300, 500), (50, 1000)])
def test_fit_fills_rows_of_short_documents(shortest, longest):
    lengths = shortest + (hashing.keys(0, np.arange(5000)) % np.uint64(longest - shortest)).astype(np.int64)
    rows = fitting.fit(np.append(0, lengths.cumsum()), 2048, "split")
    assert lengths.sum() >= 0.99 * 2048 * (len(rows.edges) - 1)


def test_the_packing_is_cached_and_survives_its_cache(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = {"overflow": "fit", "too_long": "drop"}
    expected = plain(list(sf.tokens(folder, 15, **options)))
    assert 'too_long="drop" leaves out' in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit", None)
        pipe = sf.tokens(folder, 15, **options)
    for path in (tmp_path / "shardflow/rows").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert plain(list(pipe)) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert plain(list(sf.tokens(folder, 15, **options))) == expected


def test_aligned_fields_and_their_padding(tmp_path):
    documents = [
        {"input_ids": [5, 70_000], "labels": [-100, 70_000], "mask": [False, True], "weight": [0.5, 1.5]},
        {"input_ids": [7], "labels": [-100], "mask": [False], "weight": [2]},
    ]
    token_set(tmp_path, documents, 2, eos=9)
    assert plain(list(sf.tokens(tmp_path, 6, pad={"input_ids": 1, "weight": -1}))) == [
        {
            "input_ids": [5, 70_000, 9, 7, 9, 1],
            "labels": [-100, 70_000, 9, -100, -100, -100],
            "mask": [0, 1, 1, 0, 0, 0],
            "weight": [0.5, 1.5, 1.5, 2, 2, -1],
            "position_ids": [0, 1, 2, 0, 1, 0],
            "segment_ids": [1, 1, 1, 2, 2, 0],
        }
    ]
    (row,) = sf.tokens(tmp_path, 6, fields=["weight", "mask"])
    assert {name: value.dtype for name, value in row.items()} == {"weight": torch.float32, "mask": torch.int64}


def test_plain_text_is_its_own_labels(folder):
    row = next(iter(sf.tokens(folder, 1000, fields=["input_ids", "labels"])))
    assert row["labels"].tolist() == [token or -100 for token in row["input_ids"].tolist()]


@pytest.mark.parametrize("overflow", ["split", "fit"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_each_token_comes_once_in_a_new_order(folder, overflow, world_size):
    epochs = [[], []]
    for rank in range(world_size):
        pipe = sf.tokens(folder, 20, overflow=overflow, rank=rank, world_size=world_size, uneven="mask", **SMALL)
        with sf.Loader(pipe.shuffle()) as loader:
            for tokens in epochs:
                tokens += tokens_of(row for row, valid in loader if valid)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1, sum(LENGTHS) + 1))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("overflow", ["split", "fit"])
def test_the_order_follows_from_the_seed_alone(folder, overflow, minio, tmp_path, monkeypatch):
    def order(source=folder, loading=(), **options):
        pipe = sf.tokens(source, 20, overflow=overflow, **SMALL, **options).shuffle().batch(4)
        return [batch["input_ids"].tolist() for batch in sf.Loader(pipe, **dict(loading))]

    expected = order()
    remote = {"source": minio.upload(folder), "storage_options": minio.options}
    assert order(fields="input_ids") == order(**remote) == expected
    assert order(**remote, cache_dir=tmp_path) == order(**remote, cache_dir=tmp_path) == expected
    assert order(loading={"mode": "process", "workers": 1}) == expected
    monkeypatch.setattr(native, "extension", None)
    assert order() == expected


@pytest.mark.parametrize("overflow", ["split", "fit"])
def test_restores_at_every_step(folder, overflow):
    pipe = sf.tokens(folder, 50, overflow=overflow, **SMALL).shuffle()
    check_every_step(pipe.batch(3))
    check_every_step(pipe.filter(lambda row: row["input_ids"][0] % 3).shuffle(4).batch(3), epochs=1)


@pytest.mark.parametrize("other", [{"length": 21}, {"overlap": 1}, {"overflow": "fit"}])
def test_a_state_of_other_rows_is_refused(folder, other):
    _, state = advance(sf.Loader(sf.tokens(folder, 20), workers=0), 2)
    with pytest.raises(sf.ShardflowError, match="rows of 20 tokens"):
        sf.Loader(sf.tokens(folder, **{"length": 20} | other)).load_state_dict(state)


def test_a_state_loads_after_the_set_has_grown(tmp_path):
    token_set(tmp_path, counting([8] * 4))
    _, state = advance(sf.Loader(sf.tokens(tmp_path, 8), workers=0), 1)
    token_set(tmp_path, counting([8] * 2, first=33), append=True)
    with sf.Loader(sf.tokens(tmp_path, 8, growing=True)) as loader:
        loader.load_state_dict(state)
        assert [tokens_of(loader) for _ in range(2)] == [list(range(9, 33)), list(range(1, 49))]


def test_a_blend_by_tokens_is_the_same_at_any_world_size(tmp_path):
    for name, first, length in (("a", 10_000, 2), ("b", 20_000, 300), ("c", 30_000, 31)):
        token_set(tmp_path / name, counting([length] * (3000 // length), first), max_samples=400)

    def blend(**layout):
        sources = {name: sf.tokens(tmp_path / name, 10, **SMALL, **layout).shuffle() for name in "abc"}
        return sf.mix(sources, {"a": 6, "b": 3, "c": 1}, schedule={240: {"a": 0, "b": 1, "c": 1}})

    batches = run_elastic(blend, 24, [(1, 1, 20)], lanes=12)
    assert run_elastic(blend, 24, [(4, 1, 7), (3, 2, 6), (2, 1, 7)], lanes=12) == batches
    for half, expected in ((batches[:10], [144, 72, 24]), (batches[10:], [0, 120, 120])):
        counts = Counter(row["input_ids"][0] // 10_000 for batch in half for row in batch)
        assert all(abs(counts[number] - count) <= 3 for number, count in enumerate(expected, 1))


@pytest.mark.parametrize("overflow", ["split", "fit"])
@pytest.mark.parametrize("lanes", [None, 2])
def test_locate_names_a_rows_documents(folder, overflow, lanes):
    firsts = [1, *(1 + total for total in itertools.accumulate(LENGTHS))]
    pipe = sf.mix({"web": sf.tokens(folder, 17, overflow=overflow, **SMALL).shuffle()}, max_epochs=1).batch(
        2, collate=list
    )
    with sf.Loader(pipe, lanes=lanes) as loader:
        for step, rows in enumerate(loader):
            expected = [
                str(max(first for first in firsts if first <= piece[0])) for row in rows for piece in pieces(row)
            ]
            assert [each.key for each in loader.locate()] == [each.key for each in loader.locate(step, 0)] == expected
        assert loader.locate()[0].source == "web"


@pytest.mark.parametrize("overflow", ["split", "fit"])
def test_damage_spoils_the_rows_that_it_touches(tmp_path, overflow):
    token_set(tmp_path, counting([10] * 200, first=1000), 100)
    sf.tokens(tmp_path, 30, overflow=overflow)  # which reads where the documents start
    damage(tmp_path, np.arange(1150, 1154, dtype="<u2").tobytes())
    with pytest.raises(sf.ShardflowError, match=r"shard-000000\.tar.*shard-000000-000001.*checksum"):
        list(sf.tokens(tmp_path, 30, overflow=overflow))
    with sf.Loader(sf.tokens(tmp_path, 30, overflow=overflow, errors="skip")) as loader:
        assert tokens_of(loader) == [*range(1000, 1090), *range(1210, 3000)]
        assert len(loader.failures) == 4
    assert len(list(sf.tokens(tmp_path, 30, overflow=overflow, errors="replace").shuffle())) == 67


@pytest.mark.parametrize(
    "change", [{"count": 31}, {"count": 99}, {"fields": {}}, {"version": 2}, {"sample_tokens": "a"}]
)
def test_a_manifest_that_does_not_fit_is_an_error(tmp_path, change):
    path = token_set(tmp_path, counting([10] * 3)) / "shardflow.json"
    manifest = json.loads(path.read_text())
    manifest["shards"][0]["tokens"] |= change
    path.write_text(json.dumps(manifest))
    with pytest.raises(sf.ShardflowError, match=r"shard-000000\.tar"):
        list(sf.tokens(tmp_path, 8))


def test_what_cannot_be_read_as_rows_is_refused(folder, tmp_path):
    with pytest.raises(sf.ShardflowError, match="not a token set"):
        sf.tokens(numbered(tmp_path, 3), 8)
    with pytest.raises(sf.ShardflowError, match='no field "mask"; they have input_ids'):
        sf.tokens(folder, 8, fields="mask")
    with pytest.raises(sf.ShardflowError, match="needs an index"):
        sf.tokens(folder, 8, index=False)
    with pytest.raises(ValueError, match=r"before sf\.tokenize"):
        sf.tokens(folder, 8).split(0.5, 0.5)
    for options in ({"overlap": 8}, {"overlap": 1, "overflow": "fit"}, {"too_long": "drop"}, {"pad": {"other": 1}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            sf.tokens(folder, 8, **options)


def test_under_torchs_dataloader(folder):
    loader = torch.utils.data.DataLoader(
        sf.tokens(folder, 20, overflow="fit").shuffle(), batch_size=None, num_workers=2
    )
    assert sorted(tokens_of(loader)) == list(range(1, sum(LENGTHS) + 1))


def test_rows_among_long_documents_are_read_a_little_at_a_time(tmp_path):
    documents = [{"input_ids": np.full(length, 1000 + number)} for number, length in enumerate([200_000, 3] * 60)]
    token_set(tmp_path, documents, 1 << 16)
    pipe = sf.tokens(tmp_path, 8, overflow="fit", too_long="truncate", errors="skip", max_errors=1.0)
    tracemalloc.start()
    try:
        found = sorted(piece for row in pipe for piece in pieces(row))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == [document["input_ids"][:8].tolist() for document in documents]
    assert peak < 4 << 20
    damage(tmp_path, np.array([1021, 1022], "<u2").tobytes())
    assert {piece[0] for row in pipe for piece in pieces(row)} == set(range(1000, 1120)) - {1021, 1022, 1023}


def test_fitting_a_long_row_takes_little_memory():
    tracemalloc.start()
    try:
        fitting.fit(np.arange(5000) * 200, 131_072, "split")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_packing_is_never_made_from_damaged_starts(tmp_path):
    token_set(tmp_path, counting([77, 78, 79], first=1000), 1000)
    damage(tmp_path, bytes([77, 155]))
    with pytest.raises(sf.ShardflowError, match="checksum"):
        sf.tokens(tmp_path, 100, overflow="fit", verify=False)


def test_pads_and_labels_that_would_be_wrong_are_refused(tmp_path):
    token_set(tmp_path, [{"input_ids": [1], "loss_mask": [0]}])
    for pad in (2**70, {"loss_mask": 0.5}):
        with pytest.raises(ValueError, match="pad"):
            sf.tokens(tmp_path, 4, pad=pad)
    with pytest.raises(sf.ShardflowError, match="would not heed"):
        sf.tokens(tmp_path, 4, fields=["input_ids", "labels"])
