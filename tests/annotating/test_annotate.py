"""Side sets of a function's outputs: each value with its own sample, on any ranks, and after a kill."""

import os
import shutil
import signal
import types

import numpy as np
import pytest
import torch

import shardflow as sf
from tests.support.data import contents, damage, jpeg, numbered, write_tar
from tests.support.ranks import run_ranks
from tests.support.views import described, grow

SQUARES = [[i, i * i] for i in range(50)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return described(tmp_path_factory.mktemp("source"), 50, size=100)


def squares(batch):
    return {"square.npy": torch.stack([batch["cls"], batch["cls"] ** 2], 1)}


def samples(source, **options):
    return sf.shards(source, **options).decode()


def stored(source, side, field="square.npy"):
    values = [sample.get(field) for sample in samples(source, join=side)]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def without(*numbers):
    return [None if i in numbers else value for i, value in enumerate(SQUARES)]


def odd_or_even(sample):
    return sample["cls"] % 2


@pytest.mark.parametrize(
    "build",
    [
        lambda source: samples(source).batch(4),
        lambda source: samples(source, uneven="mask").shuffle().batch(7, drop_last=True),
        lambda source: sf.shards(source).batch(64).decode(),
        lambda source: samples(source).bucket(key=odd_or_even, size=3, drop_last=True),
    ],
)
def test_every_sample_gets_its_own_value(source, tmp_path, build):
    result = sf.annotate(build(source), tmp_path, squares, device="auto")
    assert (result.samples, result.missing, result.shards, result.finished) == (50, 0, 5, True)
    assert stored(source, tmp_path) == SQUARES


def test_values_of_any_kind_and_none(source, tmp_path):
    def describe(batch):
        (labels,) = batch
        return {"cls": -labels, "note.txt": [f"#{i}" if i % 2 else None for i in labels], "x.json": labels / 2}

    sf.annotate(samples(source).to_tuple("cls").batch(8), tmp_path, describe, workers=0)
    assert stored(source, tmp_path, "cls") == [-i for i in range(50)]
    assert stored(source, tmp_path, "note.txt")[:4] == [None, "#1", None, "#3"]
    assert stored(source, tmp_path, "x.json")[:2] == [0, 0.5]


def refuse_eleven(sample):
    assert sample["cls"] != 11
    return sample


@pytest.mark.parametrize("errors", ["replace", "skip"])
def test_a_stand_in_never_lends_its_value(tmp_path, errors):
    source = described(tmp_path / "data", 50, size=100)
    damage(source, b"<payload 23>")
    pipe = samples(source, errors=errors).map(refuse_eleven, errors=errors).batch(4)
    assert sf.annotate(pipe, tmp_path / "side", squares, mode="thread").missing == 2
    side = [sample.get("square.npy") for sample in samples(tmp_path / "side")]
    assert [value if value is None else value.tolist() for value in side] == without(11, 23)


def test_the_error_budget_is_for_the_whole_job(tmp_path):
    source = described(tmp_path / "data", 50, size=100)
    for number in (3, 13, 23):
        damage(source, b"<payload %d>" % number)
    with pytest.raises(sf.ShardflowError, match="max_errors=2"):
        sf.annotate(samples(source, errors="skip", max_errors=2).batch(4), tmp_path / "side", squares)
    assert sf.annotate(samples(source, errors="skip", max_errors=3).batch(5), tmp_path / "side", squares).missing == 3


def test_a_view_and_a_filter_leave_samples_without_a_value(source, tmp_path):
    sf.select(source, tmp_path / "view", where="cls >= 15", weight="0.5 + score")
    seen = []

    def counting(batch):
        seen.extend(batch["cls"].tolist())
        return squares(batch)

    pipe = samples(source, view=tmp_path / "view").filter(lambda sample: not 30 <= sample["cls"] < 42).batch(4)
    sf.annotate(pipe, tmp_path / "side", counting, workers=0)
    assert seen == [*range(15, 30), *range(42, 50)]
    assert stored(source, tmp_path / "side") == without(*range(15), *range(30, 42))


def test_a_collate_that_sorts_is_followed_by_key_or_warned_of(source, tmp_path, caplog):
    def backwards(items):
        return {
            "__key__": [item["__key__"] for item in items[::-1]],
            "cls": torch.tensor([i["cls"] for i in items[::-1]]),
        }

    sf.annotate(samples(source).batch(4, collate=backwards), tmp_path / "a", squares, workers=0)
    assert stored(source, tmp_path / "a") == SQUARES
    assert not caplog.text
    sf.annotate(samples(source).batch(4).map(lambda batch: {"cls": batch["cls"]}), tmp_path / "b", squares, workers=0)
    assert "keeps the order of a batch" in caplog.text


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"a.npy": torch.zeros(3)}, "3 values.*4 samples"),
        ({"txt": "four"}, "gave a str"),
        ({"a.npy": torch.tensor(1.0)}, "gave a Tensor"),
        ({"a.npy": torch.zeros(4, 2, dtype=torch.bfloat16)}, r"no bfloat16.*\.half"),
        ({"a.cls": [0.5] * 4}, 'sample "000000", field "a.cls"'),
        ({"__key__": ["a"] * 4}, "reserved"),
        (torch.zeros(4), "must return a dict"),
    ],
)
def test_results_that_do_not_fit_the_batch_are_refused(source, tmp_path, result, message):
    with pytest.raises((sf.ShardflowError, TypeError), match=message):
        sf.annotate(samples(source).batch(4), tmp_path, lambda batch: result)
    sf.annotate(samples(source).batch(4), tmp_path, squares)
    assert stored(source, tmp_path) == SQUARES


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.take(5).batch(2),
        lambda pipe: pipe.batch(2).repeat(2),
        lambda pipe: pipe.flat_map(lambda sample: [sample] * 2).batch(2),
        lambda pipe: pipe.batch(2).batch(2),
        lambda pipe: sf.mix({"a": pipe}).batch(2),
    ],
)
def test_pipelines_whose_items_are_not_the_samples_are_refused(source, tmp_path, build):
    with pytest.raises(sf.ShardflowError, match="annotate"):
        sf.annotate(build(samples(source)), tmp_path, squares)


def test_ranks_share_the_work_and_go_on_after_a_kill_at_another_size(source, tmp_path):
    def job(rank, dest=tmp_path / "side"):
        seen = []

        def fn(batch):
            seen.extend(batch["cls"].tolist())
            if 44 in seen and os.environ.get("DIE"):
                os.kill(os.getpid(), signal.SIGKILL)
            return squares(batch)

        result = sf.annotate(samples(source).batch(4), dest, fn, workers=0)
        return seen, result.finished

    def dying(rank):
        os.environ["DIE"] = "1"
        return job(rank)

    assert run_ranks(dying, 1) == [None]
    with pytest.raises(sf.ShardflowError, match="did not finish"):
        sf.shards(source, join=tmp_path / "side")
    results = run_ranks(job, 3)
    assert all(finished for _, finished in results)
    assert sorted(number for seen, _ in results for number in seen) in ([*range(40, 50)], [*range(30, 50)])
    shares = run_ranks(lambda rank: job(rank, tmp_path / "two")[0], 2)
    assert sorted(shares[0] + shares[1]) == list(range(50))
    assert len(shares[1]) == 20
    assert stored(source, tmp_path / "side") == stored(source, tmp_path / "two") == SQUARES


def test_one_ranks_error_does_not_leave_the_others_waiting(source, tmp_path):
    def job(rank):
        try:
            sf.annotate(samples(source).batch(4), tmp_path, lambda batch: 1 / (1 - rank) and squares(batch), workers=0)
        except Exception as error:
            return str(error)

    assert run_ranks(job, 2) == ["rank 1 failed; its own error says why", "division by zero"]


def test_parts_divide_among_their_ranks(source, tmp_path):
    finished = [
        sf.annotate(samples(source, rank=rank, world_size=3).batch(4), tmp_path, squares, part=(part, 2)).finished
        for part in range(2)
        for rank in range(3)
    ]
    assert finished == [False] * 4 + [True] * 2
    assert stored(source, tmp_path) == SQUARES


def test_each_rank_may_be_a_part(source, tmp_path):
    for rank in range(2):
        sf.annotate(samples(source, rank=rank, world_size=2).batch(4), tmp_path, squares, part=(rank, 2))
    assert stored(source, tmp_path) == SQUARES


def test_other_code_weights_or_stages_are_not_taken_for_the_same_job(source, tmp_path):
    model = torch.nn.Linear(1, 1)

    def fn(batch):
        return {"y.npy": model(batch["cls"][:, None].float())}

    pipe = samples(source)
    sf.annotate(pipe.batch(4), tmp_path, fn)
    before = contents(tmp_path)
    assert sf.annotate(pipe.batch(9), tmp_path, fn).already_done
    for other_pipe, other_fn in ((pipe, squares), (pipe.map(refuse_eleven), fn)):
        with pytest.raises(sf.ShardflowError, match="overwrite"):
            sf.annotate(other_pipe.batch(4), tmp_path, other_fn)
    model.weight.data += 1
    with pytest.raises(sf.ShardflowError, match="overwrite"):
        sf.annotate(pipe.batch(4), tmp_path, fn)
    assert contents(tmp_path) == before
    run_ranks(lambda rank: sf.annotate(pipe.batch(4), tmp_path, squares, overwrite=True), 2)
    assert stored(source, tmp_path) == SQUARES


def test_after_the_source_grew_only_the_new_shards_are_run(tmp_path):
    source = described(tmp_path / "data", 40, size=100)
    seen = []

    def fn(batch):
        seen.extend(batch["cls"].tolist())
        return squares(batch)

    sf.annotate(samples(source).batch(4), tmp_path / "side", fn)
    grow(source, 40, 10, size=100)
    sf.annotate(samples(source).batch(4), tmp_path / "side", fn)
    assert seen == list(range(50))
    assert stored(source, tmp_path / "side") == SQUARES


def flipped(batch):
    return {"__key__": batch["__key__"][::-1], "cls": batch["cls"].flip(0)}


def test_keys_are_followed_in_any_form_or_the_batch_is_refused(source, tmp_path):
    batches = samples(source).batch(4).map(flipped)
    as_array = batches.map(lambda batch: batch | {"__key__": np.array(batch["__key__"])})
    sf.annotate(as_array, tmp_path / "array", squares, workers=0)
    sf.annotate(batches.to_tuple("__key__", "cls"), tmp_path / "tuple", lambda b: squares({"cls": b[1]}), workers=0)
    assert stored(source, tmp_path / "array") == stored(source, tmp_path / "tuple") == SQUARES
    renamed = samples(source).map(lambda sample: sample | {"__key__": "x" + sample["__key__"]}).batch(4).map(flipped)
    write_tar(tmp_path / "twice/0.tar", [("a.cls", b"1"), ("b.cls", b"2"), ("a.cls", b"3"), ("c.cls", b"4")])
    for pipe in (renamed, samples(tmp_path / "twice").batch(4).map(flipped)):
        with pytest.raises(sf.ShardflowError, match="cannot tell which samples"):
            sf.annotate(pipe, tmp_path / "refused", squares, workers=0, overwrite=True)


HOLDER = types.SimpleNamespace(model=torch.nn.Embedding(50, 100, padding_idx=0))


def embed(label):
    return HOLDER.model(label)


def test_weights_are_seen_through_helpers_comprehensions_and_holders(source, tmp_path):
    def run(limit=50):
        pipe = samples(source).filter(lambda sample: sample["cls"] < limit).batch(9)
        return sf.annotate(pipe, tmp_path, lambda batch: {"e.npy": [embed(each) for each in batch["cls"]]}, workers=0)

    run()
    assert run().already_done
    with pytest.raises(sf.ShardflowError, match="overwrite"):
        run(limit=40)
    HOLDER.model.weight.data[1:] += 1
    with pytest.raises(sf.ShardflowError, match="overwrite"):
        run()


def test_another_normalize_or_pooling_is_not_taken_for_the_same_job(tmp_path):
    source = numbered(tmp_path / "photos", 6, jpg=jpeg)

    def run(pooling, mean):
        model = torch.nn.Sequential(pooling)
        pipe = sf.shards(source).decode(jpg=sf.image.CenterCrop(8)).batch(3)
        normalize = mean and sf.image.Normalize([mean] * 3, [1] * 3)
        return sf.annotate(
            pipe, tmp_path / "side", lambda batch: {"y.npy": model(batch["jpg"].float())}, normalize=normalize
        )

    run(torch.nn.AvgPool2d(2), 0.5)
    assert run(torch.nn.AvgPool2d(2), 0.5).already_done
    for pooling, mean in [
        (torch.nn.AvgPool2d(2), 0.4),
        (torch.nn.AvgPool2d(2), None),
        (torch.nn.AvgPool2d(4), 0.5),
        (torch.nn.MaxPool2d(2), 0.5),
    ]:
        with pytest.raises(sf.ShardflowError, match="overwrite"):
            run(pooling, mean)


def test_aspect_buckets_keep_each_value_with_its_sample(tmp_path):
    shapes = [(40, 42), (70, 30), (33, 60)]
    source = numbered(tmp_path / "photos", 25, jpg=lambda i: jpeg(i, shapes[i % 3]))
    sizes = [(8, 8), (6, 12), (12, 6)]

    def run(sizes, **options):
        buckets = sf.image.AspectBuckets(sizes, **options)
        pipe = sf.shards(source).bucket(key=buckets, size=2).decode(jpg=buckets)
        return sf.annotate(pipe, tmp_path / "side", lambda batch: {"crop.npy": batch["jpg"]})

    assert run(sizes).samples == 25
    for i, crop in enumerate(stored(source, tmp_path / "side", "crop.npy")):
        assert crop == sf.image.CenterCrop(sizes[i % 3])(jpeg(i, shapes[i % 3])).tolist()
    assert run(sizes).already_done
    with pytest.raises(sf.ShardflowError, match="overwrite"):
        run(sizes[:2])
    shutil.rmtree(tmp_path / "side")
    run(sizes, dimensions=lambda sample: (1, 1))
    assert run(sizes, dimensions=lambda sample: (1, 1)).already_done
    with pytest.raises(sf.ShardflowError, match="overwrite"):
        run(sizes, dimensions=lambda sample: (2, 1))
