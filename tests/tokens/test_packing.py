"""Packing on the fly, the collate for packed rows, and buckets that ranks draw alike."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from tests.support.data import jpeg, plain
from tests.support.resuming import check_every_step, run_elastic
from tests.support.tokens import counting, pieces, token_set

FIELDS = ["input_ids", "labels"]


def labelled(lengths):
    return [document | {"labels": [-token for token in document["input_ids"]]} for document in counting(lengths)]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(any), st.sampled_from(["split", "fit"]))
def test_fields_stay_aligned(lengths, overflow):
    rows = list(sf.from_dataset(labelled(lengths)).pack(8, FIELDS, overflow=overflow, pad=7))
    assert sorted(token for row in rows for piece in pieces(row) for token in piece) == list(range(1, sum(lengths) + 1))
    for row in rows:
        is_padding = row["segment_ids"] == 0
        assert row["labels"].tolist() == torch.where(is_padding, -100, -row["input_ids"]).tolist()
        assert (row["input_ids"][is_padding] == 7).all()


def test_eos_and_floats():
    documents = [
        {"ids": [1, 2], "labels": [-100, 2], "weight": [0.5, 2.0]},
        {"ids": [3], "labels": [-100], "weight": [1]},
    ]
    source = sf.from_dataset(documents)
    (row,) = plain(list(source.pack(6, ["ids", "labels", "weight"], eos=9, pad={"weight": 0.0})))
    assert (row["labels"], row["weight"]) == ([-100, 2, 9, -100, -100, -100], [0.5, 2, 2, 1, 1, 0])
    with pytest.raises(sf.ShardflowError, match=r'for floats, pass pad={"weight": 0\.0}'):
        list(source.pack(6, ["ids", "labels", "weight"]))


def test_fields_of_other_lengths_name_their_sample():
    with pytest.raises(sf.ShardflowError, match=r'sample "a": pack needs fields of one length'):
        list(sf.from_dataset([{"__key__": "a", "input_ids": [1, 2], "labels": [1]}]).pack(4, FIELDS))


@pytest.mark.parametrize(("too_long", "lengths", "lost"), [("drop", [2, 3], 11), ("truncate", [2, 3, 4, 4], 3)])
def test_too_long_is_counted(too_long, lengths, lost, caplog):
    pipe = sf.from_dataset(labelled([2, 5, 3, 6])).pack(4, FIELDS, overflow="fit", too_long=too_long, buffer=2)
    with sf.Loader(pipe, workers=0) as loader:  # or the counts would include the epochs that are read ahead
        assert sorted(len(piece) for row in loader for piece in pieces(row)) == lengths
        assert (loader.stats()["too_long_documents"], loader.stats()["too_long_tokens"]) == (2, lost)
    assert caplog.text.count("stats() counts them") == 1
    check_every_step(pipe)


def cost(sample):
    return 1 + int(sample["cls"]) * 7 % 10


def numbers(**layout):
    return sf.from_dataset([{"cls": number} for number in range(60)], **layout).shuffle()


def test_pack_samples_fills_its_budget_with_whole_samples():
    with sf.Loader(numbers().pack_samples(cost, 20), workers=0) as loader:
        lists = list(loader)
        assert loader.stats()["pack_fill"] == pytest.approx(330 / 20 / len(lists), abs=1e-4)
    assert sorted(sample["cls"] for each in lists for sample in each) == list(range(60))
    assert max(sum(map(cost, each)) for each in lists) == 20 and len(lists) == 17
    with pytest.raises(sf.ShardflowError, match="costs 10, over the budget of 9"):
        list(numbers().pack_samples(cost, 9))


GROUPINGS = {
    "pack_samples": lambda pipe: pipe.pack_samples(cost, 20, buffer=7),
    "synced by cost": lambda pipe: pipe.bucket(cost, 20, buffer=15, sync=True, collate=list),
    "synced by key": lambda pipe: pipe.bucket(
        key=lambda s: str(s["cls"] % 3), size=4, buffer=9, sync=True, collate=list
    ),
}


@pytest.mark.parametrize("name", GROUPINGS)
def test_restores_at_every_step_and_at_other_world_sizes(name):
    check_every_step(GROUPINGS[name](numbers()))

    def make(rank, world_size):
        return GROUPINGS[name](numbers(rank=rank, world_size=world_size, uneven="keep"))

    batches = run_elastic(make, [(3, 1), (2, 1)], 4)
    assert sorted(sample["cls"] for batch in batches for sample in batch) == list(range(60))


def test_decode_after_pack_samples_takes_patterns(tmp_path):
    conversations = [{"cls": count, **{f"{place}.jpg": jpeg(place) for place in range(count)}} for count in range(4)]
    sf.write(conversations, tmp_path)
    pipe = sf.shards(tmp_path).pack_samples(lambda sample: 1, 4)
    (samples,) = sf.Loader(pipe.decode({"*.jpg": sf.image.CenterCrop(8), "2.jpg": None}))
    shapes = [[getattr(sample[f"{place}.jpg"], "shape", None) for place in range(sample["cls"])] for sample in samples]
    assert shapes == [[], [(3, 8, 8)], [(3, 8, 8)] * 2, [(3, 8, 8), (3, 8, 8), None]]
    (samples,) = pipe.decode(only="*.jpg")
    assert samples[1]["cls"] == b"1" and samples[1]["0.jpg"].ndim == 3


def seconds(number):
    return 1 + number * 7919 % 1009 / 35


@pytest.mark.parametrize("repeats", [False, True])
def test_synced_ranks_draw_batches_of_like_length_in_every_round(repeats, caplog):
    def waiting(sync):
        ranks = []
        for rank in range(4):
            source = sf.from_dataset(range(6000), rank=rank, world_size=4).shuffle()
            pipe = source.bucket(seconds, 200, buffer=2000, sync=sync, collate=list)
            loader = sf.Loader(pipe.repeat() if repeats else pipe, workers=0, steps_per_epoch=700)
            ranks.append([max(map(seconds, batch)) for batch in loader][400:])
        return 1 - np.mean(ranks) / np.max(ranks, axis=0).mean()

    assert waiting(True) < 0.07 and waiting(False) > 0.2
    assert "raise buffer" not in caplog.text


def test_a_buffer_that_is_too_small_to_sync_is_reported(caplog):
    list(sf.from_dataset(range(5000)).bucket(seconds, 200, buffer=201, sync=True))
    assert "raise buffer" in caplog.text


def test_the_collate_marks_documents(tmp_path):
    documents = [each | {"loss_mask": [token % 3 > 0 for token in each["input_ids"]]} for each in counting([3, 4, 2])]
    collate = sf.packed_collate()
    (batch,) = sf.tokens(token_set(tmp_path, documents), 6).batch(2, collate=collate)
    assert plain(batch) == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 9, 0, 0, 0]],
        "labels": [[-100, 2, -100, -100, 5, -100], [-100] * 6],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 0, 1, 0, 1, 2]],
        **{name: [0, 3, 6, 7, 9, 12] for name in ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")},
        **dict.fromkeys(("max_seqlen", "max_length_q", "max_length_k"), 3),
        "use_cache": False,
    }
    assert batch["cu_seqlens"].dtype == torch.int32
    rows = list(sf.from_dataset(documents).pack(6, ["input_ids", "loss_mask"]))
    assert plain(collate(rows)) == plain(batch)
    assert sf.packed_collate(flatten=True)(rows)["labels"].shape == (1, 12)


def test_the_collate_takes_lists_of_samples():
    lists = sf.from_dataset(labelled([2, 3, 4])).pack_samples(lambda sample: len(sample["labels"]), 6)
    (batch,) = plain(list(lists.batch(2, collate=sf.packed_collate())))
    assert batch["labels"] == [[-100, -2, -100, -7, -8, -9], [-100, -4, -5, -100, -100, -100]]
    assert batch["samples"] == [{"__key__": key} for key in "163"]
    assert sf.packed_collate()(next(iter(lists)))["cu_seqlens"].tolist() == [0, 2, 6]
    with pytest.raises(sf.ShardflowError, match='needs "input_ids"'):
        list(sf.from_dataset([[1]]).pack(2).batch(1, collate=sf.packed_collate()))


def test_transformers_gives_packed_documents_the_loss_that_they_have_alone():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=1.0, **sizes))
    documents = [each | {"attention_mask": [1] * len(each["input_ids"])} for each in counting([5, 3, 6, 4])]
    rows = sf.from_dataset(documents).pack(11, ["input_ids", "attention_mask"], overflow="fit")
    (batch,) = rows.batch(2, collate=sf.packed_collate())
    alone = [torch.tensor([document["input_ids"]]) for document in documents]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, total / 14)


def test_a_blend_of_chats_and_plain_text_keeps_the_mask(tmp_path):
    token_set(tmp_path / "chats", [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}])
    token_set(tmp_path / "plain", [{"input_ids": [4, 5, 6]}])
    blend = sf.mix({name: sf.tokens(tmp_path / name, 4) for name in ("chats", "plain")}, max_epochs=1)
    (batch,) = blend.batch(2, collate=sf.packed_collate())
    assert sorted(batch["labels"].tolist()) == [[-100, -100, 3, -100], [-100, 5, 6, -100]]


def test_rows_without_segments_are_refused(tmp_path):
    rows = sf.tokens(token_set(tmp_path, counting([3, 3])), 4, fields=["input_ids", "position_ids"])
    with pytest.raises(ValueError, match="segment_ids"):
        sf.mix({"rows": rows}).batch(2, collate=sf.packed_collate())
    with pytest.raises(sf.ShardflowError, match="segment_ids"):
        sf.packed_collate()(list(rows))


def test_fields_takes_patterns_too(tmp_path):
    sf.write([{"cls": 1, "0.txt": "a", "1.txt": "b"}], tmp_path)
    for index in (True, False):
        (sample,) = sf.shards(tmp_path, fields="*.txt", index=index)
        assert [field for field in sample if field[0] != "_"] == ["0.txt", "1.txt"]
