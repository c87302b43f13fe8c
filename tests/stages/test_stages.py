import collections
import json
import random

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

import shardflow as sf
from shardflow.batches import columns
from shardflow.graph.segment import _seeding
from tests.support.data import flat, ids, jpeg, numbered, picture, plain, saved, write_tar

Point = collections.namedtuple("Point", "x y")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    makers = {"txt": lambda i: f"text {i}", "json": lambda i: {"tags": ["a"] * i, "note": None}, "jpg": jpeg}
    return numbered(tmp_path_factory.mktemp("stages"), 12, 5, **makers, npy=lambda i: np.full(3, i, np.uint16))


def first(pipe):
    return next(iter(pipe))


def test_stages_return_new_pipelines_and_show_in_the_repr(folder):
    base = sf.shards(folder)
    pipe = base.shuffle().decode().map(len).batch(4, drop_last=True)
    assert repr(pipe) == f"shards({str(folder)!r}).shuffle().decode().map(len).batch(4, drop_last=True)"
    assert [sample["__key__"] for sample in base] == [f"{i:06d}" for i in range(12)]
    assert first(base)["__url__"] == f"{folder}/shard-000000.tar"


def test_batches_have_tensors_lists_and_whole_json(folder):
    batch = first(sf.shards(folder).decode().batch(3))
    assert (batch["jpg"].shape, batch["jpg"].dtype) == ((3, 3, 64, 96), torch.uint8)
    assert (batch["cls"].dtype, batch["npy"].dtype, batch["npy"].shape) == (torch.int64, torch.uint16, (3, 3))
    assert batch["txt"] == ["text 0", "text 1", "text 2"]
    assert batch["json"] == [{"tags": ["a"] * i, "note": None} for i in range(3)]


@pytest.mark.parametrize("mode", ["thread", "process"])
def test_json_stays_a_list_through_a_map(folder, mode):
    pipe = sf.shards(folder).decode().map(lambda s: (s["json"], {"count": len(s["json"]["tags"])})).batch(3)
    again = pipe.map(lambda batch: batch).unbatch().batch(3)
    for each in (pipe, again):
        objects, made = first(sf.Loader(each, workers=1, mode=mode))
        assert [type(one) for one in objects] == [dict] * 3 and objects[2]["tags"] == ["a", "a"]
        assert made["count"].tolist() == [0, 1, 2]


VALUES = [
    lambda i: i,
    lambda i: i / 2,
    lambda i: i % 2 == 0,
    lambda i: np.float32(i),
    lambda i: np.array(i, np.int16),
    lambda i: np.full((2, 2), i, np.int8),
    lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    lambda i: torch.tensor(i),
    lambda i: f"s{i}",
    lambda i: b"%d" % i,
    lambda i: [i, i / 2],
    lambda i: Point(i, {"deep": np.ones(2)}),
    lambda i: {"a": i, "b": "x"} if i else {"b": "x", "a": i},
]


@pytest.mark.parametrize("make", VALUES)
def test_collates_as_torch_does(make):
    items = [{"value": make(i)} for i in range(3)]
    ours, theirs = first(sf.from_dataset(items).batch(3))["value"], default_collate(items)["value"]
    assert type(ours) is type(theirs) and plain(ours) == plain(theirs)
    assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
    assert plain(list(sf.from_dataset(items).batch(2).map(dict).unbatch().batch(3))) == plain([{"value": theirs}])


@given(st.lists(st.tuples(st.sampled_from(VALUES), st.integers(0, 5)), min_size=1, max_size=4), st.integers(0, 4))
def test_columns_hold_exactly_the_items(choices, cut):
    items = [(make(i), {"x": make(i)}) for make, i in choices]
    parts = [columns.compact(part) for part in (items[:cut], items[cut:]) if part]
    assert repr(columns.rows(columns.concatenate(parts))) == repr(items)


def test_a_mismatch_in_a_batch_names_the_samples():
    with pytest.raises(sf.ShardflowError, match=r"\"0\" and \"1\".*shapes \(1,\) and \(2,\) at sample\['x'\]"):
        list(sf.from_dataset([{"x": np.ones(1)}, {"x": np.ones(2)}]).batch(2))


def test_a_kept_batch_is_never_overwritten(folder):
    pipe = sf.shards(folder).shuffle().decode(jpg=sf.image.RandomResizedCrop(80)).batch(4)
    with sf.Loader(pipe, mode="process", workers=1) as loader:
        kept = [(batch, plain(batch)) for _ in range(3) for batch in loader]
    assert all(plain(batch) == copy for batch, copy in kept)


def test_decode_per_field_and_only(folder):
    sample = first(sf.shards(folder).decode({"nope;txt": bytes.upper}, json="txt", npy=None))
    assert (sample["txt"], sample["json"], sample["cls"]) == (b"TEXT 0", '{"tags":[],"note":null}', 0)
    assert type(sample["npy"]) is bytes
    sample = first(sf.shards(folder).decode(only="cls"))
    assert (sample["cls"], sample["txt"]) == (0, b"text 0")
    assert first(sf.shards(folder).decode(only="cls").decode())["txt"] == "text 0"
    with pytest.raises(sf.ShardflowError, match=r'"jpeg".*the sample has cls, txt'):
        first(sf.shards(folder).decode(jpeg=sf.image.CenterCrop(8)))


def test_decode_takes_webdataset_handlers(folder):
    sample = first(sf.shards(folder).decode(wds.handle_extension("txt", bytes.title), "pil"))
    assert (sample["txt"], sample["jpg"].size, sample["cls"]) == (b"Text 0", (96, 64), 0)


def test_samples_with_different_fields(tmp_path):
    write_tar(
        tmp_path / "a.tar", [("a.jpg", jpeg()), ("a.txt", b"x"), ("b.png", saved(picture(), "PNG")), ("c.jpg", jpeg())]
    )
    assert [list(sample)[2:] for sample in sf.shards(tmp_path)] == [["jpg", "txt"], ["png"], ["jpg"]]
    pipe = sf.shards(tmp_path).decode({"jpg;png": sf.image.CenterCrop(8)})
    assert first(pipe.to_tuple("jpg;png").batch(3))[0].shape == (3, 3, 8, 8)
    assert list(first(pipe.rename(image="jpg;png", keep=False).batch(3))) == ["__key__", "__url__", "image"]


def test_a_missing_field_lists_those_seen_and_explains_the_dot_rule(tmp_path):
    write_tar(tmp_path / "a.tar", [("take 2.0.mp3", b"x")])
    with pytest.raises(sf.ShardflowError, match=r'sample "take 2", field "mp3".*has 0\.mp3.*first dot'):
        list(sf.shards(tmp_path).to_tuple("mp3"))


def test_fields_leaves_the_others_out(folder):
    for index in (True, False):
        assert list(first(sf.shards(folder, fields=["cls", "png;txt"], index=index))) == [
            "__key__",
            "__url__",
            "cls",
            "txt",
        ]


def test_take_and_shuffle(folder):
    plain_ids = sf.shards(folder, rank=1, world_size=2).decode().to_tuple("cls")
    dataset = sf.from_dataset(range(12), rank=1, world_size=2)
    for base in (plain_ids, dataset):
        loader = sf.Loader(base.take(4).shuffle(), workers=0)
        passes = [tuple(flat(list(loader))) for _ in range(5)]
        assert len(loader) == 4 and {tuple(sorted(each)) for each in passes} == {(6, 7, 8, 9)} and len(set(passes)) > 1
    assert flat(list(plain_ids.map(list).shuffle())) == flat(list(ids(folder, rank=1, world_size=2)))


def test_repeat_shuffles_each_round(folder):
    numbers = flat(list(ids(folder).repeat(2)))
    assert sorted(numbers[:12]) == sorted(numbers[12:]) == list(range(12)) and numbers[:12] != numbers[12:]
    assert [len(flat(batch)) for batch in ids(folder).batch(5).repeat().take(5)] == [5, 5, 2, 5, 5]


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.filter(lambda s: False).repeat(),
        lambda p: p.repeat().filter(lambda s: False).batch(2),
        lambda p: p.repeat().flat_map(lambda s: []),
        lambda p: p.repeat().map(lambda s: []).pack(4),
        lambda p: p.batch(99, drop_last=True).repeat(),
        lambda p: sf.mix({"a": p, "b": p.filter(lambda s: False)}).batch(50),
        lambda p: sf.mix({"a": p, "b": p}).filter(lambda s: False),
    ],
)
def test_an_endless_stream_that_gives_nothing_is_an_error(folder, build):
    with pytest.raises(sf.ShardflowError, match="gave nothing"):
        first(build(sf.shards(folder, fields="cls")))


def test_len_is_known_only_where_the_data_cannot_change_it(folder):
    base = sf.shards(folder)
    assert [len(p) for p in (base.batch(5), base.batch(5).unbatch(), base.filter(bool).repeat().take(7))] == [3, 12, 7]
    for pipe in (
        base.filter(bool),
        base.flat_map(list),
        base.repeat(),
        sf.shards(folder, errors="skip"),
        sf.shards(folder, index=False),
    ):
        with pytest.raises(TypeError, match="steps_per_epoch"):
            len(sf.Loader(pipe))


def test_map_returning_none_names_filter(folder):
    with pytest.raises(TypeError, match="use filter"):
        first(sf.shards(folder).map(lambda s: None))


def test_seeding_equals_the_libraries_own_calls():
    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()  # each keeps a second value for later

    seeds, expected = [0, 7, 2**64 - 1], []
    for seed in seeds:
        random.seed(seed), np.random.seed(seed >> 32), torch.manual_seed(seed)
        expected.append(draw())
    assert [draw() for _ in _seeding(seeds, seeds)] == expected


def test_global_generators_are_seeded_in_processes_and_untouched_here(folder):
    pipe = ids(folder).map(lambda s: (random.random(), np.random.rand(), torch.rand(()).item())).batch(4)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    runs = []
    for workers in (1, 2):
        with sf.Loader(pipe, workers=workers) as loader:
            runs.append(flat([list(loader), list(loader)]))
    assert runs[0] == runs[1] and len(set(runs[0])) == 72
    list(
        sf.shards(folder).shuffle().decode(jpg=sf.image.RandomResizedCrop(8)).map(lambda s, rng: rng.random(), rng=True)
    )
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_split_is_stable_under_seed_and_sharding(tmp_path):
    def parts(folder, seed):
        return [
            set(flat(list(part.decode().to_tuple("cls"))))
            for part in sf.shards(folder, seed=seed).shuffle().split(0.8, 0.2)
        ]

    train, val = parts(numbered(tmp_path / "a", 500, 50), 0)
    assert train | val == set(range(500)) and not train & val and 70 < len(val) < 130
    assert parts(numbered(tmp_path / "b", 600, 7), 1)[1] & set(range(500)) == val


def test_jsonl_and_flat_map(tmp_path):
    lines = "\ufeff" + "".join(json.dumps({"n": i}) + "\r\n" for i in range(3)) + "\n"
    write_tar(tmp_path / "a.tar", [("a.jsonl", lines.encode())])
    assert first(sf.shards(tmp_path).decode().flat_map(lambda s: s["jsonl"]).batch(3))["n"].tolist() == [0, 1, 2]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(1, 9), st.sampled_from(["split", "fit"]))
def test_pack_keeps_every_token_and_marks_documents(lengths, length, overflow):
    documents = [[100 * d + i + 2 for i in range(count)] for d, count in enumerate(lengths)]
    loader = sf.Loader(
        sf.from_dataset([{"ids": d} for d in documents]).pack(length, "ids", eos=1, overflow=overflow, pad=-1),
        workers=0,
    )
    rows, pieces = list(loader), []
    for row in rows:
        assert {(part.dtype, part.shape) for part in row.values()} == {(torch.int64, (length,))}
        assert (row["ids"][row["segment_ids"] == 0] == -1).all()
        for segment in range(1, row["segment_ids"].max() + 1):
            pieces.append(row["ids"][row["segment_ids"] == segment].tolist())
            assert row["position_ids"][row["segment_ids"] == segment].tolist() == list(range(len(pieces[-1])))
    expected = [[*d, 1] for d in documents]
    if overflow == "split":
        assert flat(pieces) == flat(expected)
    else:
        assert sorted(pieces) == sorted(d[at : at + length] for d in expected for at in range(0, len(d), length))
    assert loader.stats()["pack_fill"] == len(flat(expected)) / (len(rows) * length)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(2, 50))
def test_bucket_keeps_to_its_budget_and_pads(lengths, buffer):
    items = [{"x": np.full(length, i + 1), "i": i} for i, length in enumerate(lengths)]
    seen = []
    for batch in sf.from_dataset(items).bucket(
        lambda s: len(s["x"]), budget=50, buffer=buffer, collate=sf.pad_collate()
    ):
        padded, sizes = batch["x"]
        assert (padded.numel() <= 50 or len(padded) == 1) and sizes.max() <= 1.2 * sizes.min()
        assert sizes.tolist() == (padded > 0).sum(1).tolist() == [lengths[i] for i in batch["i"]]
        seen += batch["i"].tolist()
    assert sorted(seen) == list(range(len(lengths)))


def test_pad_collate_pads_lists_and_other_axes():
    (padded, lengths), text = sf.pad_collate(-1)([([1, 2], "a"), ([], "b")])
    assert (padded.tolist(), lengths.tolist(), text) == ([[1, 2], [-1, -1]], [2, 0], ["a", "b"])
    assert sf.pad_collate(dim=0)([torch.ones(2, 5), torch.ones(3, 5)])[0].shape == (2, 3, 5)


def test_decoding_after_bucket_runs_in_the_pool(folder):
    import os

    pipe = sf.shards(folder).bucket(key=lambda s: int(s["cls"]) % 2, size=3).decode(txt=lambda data: os.getpid())
    assert os.getpid() not in flat([batch["txt"] for batch in sf.Loader(pipe, workers=1)])


def test_mix_follows_its_weights_and_reports_them(tmp_path):
    big, small = numbered(tmp_path / "big", 100), numbered(tmp_path / "small", 5, first=1000)
    counts = collections.Counter()
    for rank in range(8):
        sources = {"big": ids(big, rank=rank, world_size=8), "small": ids(small, rank=rank, world_size=8)}
        with sf.Loader(sf.mix(sources, {"small": 1, "big": 3}).batch(50), steps_per_epoch=4) as loader:
            numbers = flat(list(loader))
            counts.update(numbers)
            assert loader.stats()["mix/small/share"] == sum(n >= 1000 for n in numbers) / 200
            assert loader.stats()["mix/big/epochs"] == pytest.approx(sum(n < 1000 for n in numbers) / 12.5, abs=1)
    assert len(counts) == 105 and 340 < sum(counts[n] for n in range(1000, 1005)) < 460


def test_mix_takes_new_weights_and_sources_at_a_restart(tmp_path):
    a, b, c = (ids(numbered(tmp_path / str(first), 50, first=first)) for first in (0, 100, 200))
    loader = sf.Loader(sf.mix({"a": a, "b": b}).batch(10), steps_per_epoch=3)
    before, state = flat(list(loader)), loader.state_dict()
    loader = sf.Loader(sf.mix({"c": c, "a": a, "b": b}, {"a": 3, "b": 0, "c": 1}).batch(10), steps_per_epoch=20)
    loader.load_state_dict(state)
    after = flat(list(loader))
    assert sorted([n for n in before + after if n < 100][:50]) == list(range(50))
    assert not any(100 <= n < 200 for n in after) and any(n >= 200 for n in after)
    for changed, message in (({"a": a}, "weight 0"), ({"a": a, "b": c}, 'other data for the source "b"')):
        with pytest.raises(sf.ShardflowError, match=message):
            sf.Loader(sf.mix(changed).batch(10), steps_per_epoch=3).load_state_dict(state)


def test_from_dataset_with_lists_of_inputs_and_targets():
    items = [([np.ones(2) * i, np.ones(3)], [i]) for i in range(10)]
    batches = [
        list(sf.Loader(sf.from_dataset(items, rank=r, world_size=2).shuffle().batch(5), workers=1)) for r in (0, 1)
    ]
    assert sorted(flat([targets for ((_, targets),) in batches])) == list(range(10))
    assert [part.shape for part in batches[0][0][0]] == [(5, 2), (5, 3)]


@pytest.mark.parametrize(
    ("name", "replacement"), [("batched", "batch"), ("select", "filter"), ("with_epoch", "steps_per_epoch")]
)
def test_webdataset_methods_name_their_replacement(folder, name, replacement):
    with pytest.raises(AttributeError, match=f"in shardflow use.*{replacement}"):
        getattr(sf.shards(folder), name)(1)


def keys_of(pipe):
    return {sample["__key__"] for _ in range(2) for sample in pipe}


def test_split_goes_by_each_samples_own_key(tmp_path):
    folder = numbered(tmp_path, 200)
    expected = [keys_of(part) for part in sf.shards(folder).split(0.8, 0.2)]
    rebatched = sf.shards(folder).shuffle().batch(8).map(dict).unbatch()
    dataset = sf.from_dataset(sf.Samples(folder)).shuffle().flat_map(lambda sample: [sample])
    for pipe in (rebatched, dataset):
        assert [keys_of(part) for part in pipe.split(0.8, 0.2)] == expected


def test_split_refuses_items_whose_key_is_not_known(folder):
    for grouped in (ids(folder).batch(2), ids(folder).pack(4), sf.mix({"a": ids(folder).batch(2)})):
        with pytest.raises(ValueError, match="put split before batch"):
            grouped.split(0.5, 0.5)
    with pytest.raises(sf.ShardflowError, match="put split before batch"):
        list(ids(folder).batch(2).map(tuple).unbatch().split(0.5, 0.5)[0])


def test_what_has_no_effect_or_is_left_out_is_said(folder, caplog):
    sf.mix({"a": ids(folder).repeat(2).take(3), "b": ids(folder).repeat()})
    list(sf.from_dataset([{"ids": [1, 2]}]).pack(4))
    assert not caplog.records
    sf.mix({"capped": ids(folder).repeat(2)})
    list(sf.from_dataset([{"ids": [1, 2], "loss_weights": [3, 4]}] * 3).pack(4, "ids"))
    first_message, second_message = caplog.messages
    assert 'repeat(2) does not cap the source "capped"' in first_message and "'loss_weights'" in second_message


@pytest.mark.parametrize("filter_first", [False, True])
def test_rare_matches_do_not_stop_an_endless_stream(tmp_path, filter_first, caplog):
    pipe = ids(numbered(tmp_path, 2400, 150), rank=0, world_size=8)
    pipe = (pipe if filter_first else pipe.repeat()).filter(lambda sample: sample[0] < 15)
    assert len(list(sf.Loader(pipe.batch(4), workers=0, steps_per_epoch=12))) == 12
    assert "reads on into the next" in caplog.text


def test_a_light_source_that_alone_passes_a_filter_does_not_stop_a_mix():
    sources = {"common": sf.from_dataset([0] * 10), "rare": sf.from_dataset([1])}
    assert first(sf.mix(sources, {"common": 2000, "rare": 1}).filter(bool).batch(3)).tolist() == [1, 1, 1]


def test_a_buffer_that_mixes_epochs_does_not_pass_for_an_empty_epoch():
    pipe = sf.mix({"a": sf.from_dataset(range(2000))}).shuffle(6000).filter(lambda i: i % 200 == 0)
    assert len(first(pipe.batch(60))) == 60


def test_a_field_that_is_there_in_another_format_is_pointed_out(tmp_path):
    sf.write([{"jpg": b"1", "txt": "a"}, {"png": b"2", "txt": "b"}], tmp_path)
    with pytest.raises(sf.ShardflowError, match=r'rename\(jpg="jpg;png"\)'):
        list(sf.shards(tmp_path).to_tuple("jpg"))
    with pytest.raises(sf.ShardflowError, match=r"cannot share a batch.*Keep only the fields that all samples have"):
        list(sf.shards(tmp_path).batch(2))
    assert list(sf.shards(tmp_path).rename(jpg="jpg;png").to_tuple("jpg")) == [(b"1",), (b"2",)]
