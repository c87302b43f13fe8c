"""shardflow.hf.Trainer: a resumed run is the unbroken one, and evaluation counts each sample once."""

import json
import os
import runpy
import shutil

import numpy as np
import pytest
import torch

import shardflow as sf
from tests.recipes import task
from tests.support.data import numbered
from tests.support.docs import titled
from tests.support.ranks import run_ranks

COUNT = 37


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("trainer"), COUNT)


def as_inputs(sample):
    """Its first token is its number, and it has a label count of its own."""
    number = sample["cls"]
    tokens = torch.tensor([number, *((number * step) % 100 for step in range(2, 9))])
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(8) > 1 + number % 7, -100)}


def rows(folder, sized=True, **options):
    pipe = sf.shards(folder, **options).shuffle().decode()
    return (pipe if sized else pipe.filter(lambda sample: sample["cls"] % 5)).map(as_inputs)


def loader(pipe, size=2, **options):
    return sf.Loader(pipe.batch(size), workers=0, **options)


def arguments(output, **options):
    from transformers import TrainingArguments

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    return TrainingArguments(str(output), **quiet | {"save_steps": 1, "learning_rate": 0.01} | options)


def train(data, output, resume=None, callbacks=(), **options):
    """The samples of each batch, by optimizer step, and the final weights."""
    steps = {}

    class Logging(sf.hf.Trainer):
        def training_step(self, model, inputs, *rest):
            steps.setdefault(self.state.global_step, []).append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *rest)

    model = task.make_language_model()
    trainer = Logging(model, arguments(output, **options), train_dataset=data, callbacks=list(callbacks))
    trainer.train(resume and str(resume))
    return steps, torch.cat([weights.detach().flatten() for weights in model.parameters()]).tolist()


def samples(steps):
    return [number for batches in steps.values() for batch in batches for number in batch]


RUNS = {
    "epochs": (True, {}, {"num_train_epochs": 2}),
    "max_steps": (True, {}, {"max_steps": 11}),
    "no len": (False, {}, {"max_steps": 11}),
    "no len, saved by epoch": (False, {}, {"max_steps": 11, "save_strategy": "epoch"}),
    "steps_per_epoch": (False, {"steps_per_epoch": 7}, {"num_train_epochs": 3}),
}


def check_resuming(folder, output, name):
    """From each checkpoint in the first epoch, at its end, and in the next."""
    sized, loader_options, options = RUNS[name]
    options = options | {"gradient_accumulation_steps": 3}
    steps, weights = train(loader(rows(folder, sized), **loader_options), output / "unbroken", **options)
    plain = loader(rows(folder, sized), **loader_options)
    expected = [batch["input_ids"][:, 0].tolist() for _ in range(6) for batch in plain]
    trained = [batch for batches in steps.values() for batch in batches]
    assert trained == expected[: len(trained)] and len(steps) >= 8
    epoch = -(-len(list(loader(rows(folder, sized), **loader_options))) // 3)
    for done in sorted({2, epoch, epoch + 1}):
        if (checkpoint := output / f"unbroken/checkpoint-{done}").exists():
            data = loader(rows(folder, sized), **loader_options)
            rest = train(data, output / "resumed", checkpoint, **options | {"save_strategy": "no"})
            assert rest == ({step: batches for step, batches in steps.items() if step >= done}, weights), done
        else:
            assert done != epoch


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_unbroken_one(folder, tmp_path, name):
    check_resuming(folder, tmp_path, name)


@pytest.mark.parametrize("event", ["on_train_begin", "on_epoch_begin", "on_step_end"])
def test_a_callback_that_reads_the_training_data_changes_nothing(folder, tmp_path, event):
    from transformers import TrainerCallback

    def look(*_, train_dataloader, **__):
        assert len(list(train_dataloader)) == len(train_dataloader) == 5
        next(iter(train_dataloader))

    callback = TrainerCallback()
    setattr(callback, event, look)
    expected, _ = train(loader(rows(folder), 8), tmp_path, num_train_epochs=3, save_strategy="no")
    options = {"callbacks": [callback], "num_train_epochs": 3, "save_steps": 7}
    assert train(loader(rows(folder), 8), tmp_path, **options)[0] == expected
    rest, _ = train(loader(rows(folder), 8), tmp_path / "resumed", tmp_path / "checkpoint-7", **options)
    assert rest == {step: batches for step, batches in expected.items() if step >= 7}


def test_ignore_data_skip_does_not_repeat_a_finished_epoch_of_unknown_length(folder, tmp_path):
    options = {"max_steps": 6, "save_strategy": "epoch"}
    steps, _ = train(loader(rows(folder, False), 8), tmp_path, **options)
    rest, _ = train(
        loader(rows(folder, False), 8), tmp_path, tmp_path / "checkpoint-4", ignore_data_skip=True, **options
    )
    assert rest == {4: steps[4], 5: steps[5]}


def evaluate(data, output, **options):
    """The loss, and the samples whose predictions were seen, with one of those."""
    seen = {}

    def note(found, compute_result=True):
        inputs = found.inputs["input_ids"] if options else found.inputs
        for number, scores in zip(inputs[:, 0].tolist(), found.predictions):
            seen.setdefault(number, []).append(float(scores[-1, 0]))
        return {"seen": len(seen)} if compute_result else None

    settings = arguments(output, include_for_metrics=["inputs"], **options)
    trainer = sf.hf.Trainer(task.make_language_model(), settings, eval_dataset=data, compute_metrics=note)
    metrics = trainer.evaluate()
    return metrics, seen, trainer


def expected_evaluation(numbers):
    batch = torch.utils.data.default_collate([as_inputs({"cls": number}) for number in numbers])
    result = task.make_language_model().eval()(**batch)
    return result.loss.item(), {
        n: [pytest.approx(s, abs=1e-5)] for n, s in zip(numbers, result.logits[:, -1, 0].tolist())
    }


def check_evaluation(folder, output):
    cases = [
        (rows(folder, uneven="drop"), 6, range(COUNT)),
        (rows(folder, uneven="mask"), 18, range(COUNT)),
        (rows(folder, rank=0, world_size=1), 5, range(COUNT)),
        (rows(folder, sized=False), 2, [number for number in range(COUNT) if number % 5]),
    ]
    for pipe, size, numbers in cases:
        metrics, seen, trainer = evaluate(sf.Loader(pipe.batch(size, drop_last=True), workers=0), output)
        loss, scores = expected_evaluation(numbers)
        assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5) and seen == scores
    assert trainer.evaluate()["eval_loss"] == metrics["eval_loss"]
    predicted = trainer.predict(loader(rows(folder), 6))
    assert len(predicted.predictions) == COUNT and "test_loss" in predicted.metrics


def test_evaluation_counts_each_sample_once(folder, tmp_path):
    check_evaluation(folder, tmp_path)
    metrics, seen, _ = evaluate(loader(rows(folder), 5), tmp_path, batch_eval_metrics=True)
    assert metrics["eval_seen"] == COUNT and seen == expected_evaluation(range(COUNT))[1]


def test_on_two_ranks_and_then_on_one(folder, tmp_path):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}

    def job(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the group is there already
        for name in ("epochs", "no len"):
            check_resuming(folder, tmp_path / name, name)
        check_evaluation(folder, tmp_path)
        return train(loader(rows(folder), lanes=4), tmp_path / "lanes", **options)[0]

    zero, one = run_ranks(job, 2)
    rest, _ = train(loader(rows(folder), 4, lanes=4), tmp_path / "alone", tmp_path / "lanes/checkpoint-3", **options)
    assert list(rest) == list(zero)[3:]
    for step in rest:
        assert sorted(samples({0: rest[step]})) == sorted(samples({0: zero[step] + one[step]}))


def test_a_save_within_a_step_does_not_lose_that_steps_batches(folder, tmp_path):
    from transformers import TrainerCallback

    class SavesAsOnASignal(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                trainer._save_checkpoint(trainer.model, None)

    settings = {"max_steps": 6, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    model = task.make_language_model()
    data = loader(rows(folder))
    trainer = sf.hf.Trainer(model, arguments(tmp_path, **settings), train_dataset=data, callbacks=[SavesAsOnASignal()])
    trainer.train()
    unbroken, _ = train(loader(rows(folder)), tmp_path / "unbroken", **settings)
    rest, _ = train(loader(rows(folder)), tmp_path / "rest", tmp_path / "checkpoint-3", **settings)
    assert rest == {step: unbroken[step] for step in (3, 4, 5)}


@pytest.mark.parametrize("sized", [True, False])
def test_epochs_that_a_callback_cuts_short(folder, tmp_path, sized):
    from transformers import TrainerCallback

    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step in (1, 4)

    options = {"callbacks": [Stops()], **({"num_train_epochs": 3} if sized else {"max_steps": 9})}
    steps, weights = train(loader(rows(folder, sized), 8), tmp_path, **options)
    plain = loader(rows(folder, sized), 8)
    epochs = [[batch["input_ids"][:, 0].tolist() for batch in plain] for _ in range(4)]
    assert [batch for (batch,) in steps.values()] == [*epochs[0][:1], *epochs[1][:3], *epochs[2], *epochs[3]][:9]
    for done in (1, 2, 4, 5, 9):
        data = loader(rows(folder, sized), 8)
        rest = train(data, tmp_path / "rest", tmp_path / f"checkpoint-{done}", **options, save_strategy="no")
        assert rest == ({step: batches for step, batches in steps.items() if step >= done}, weights)


def test_a_subclass_may_ask_for_the_dataloader_at_any_time(folder, tmp_path):
    class Curious(sf.hf.Trainer):
        def training_step(self, *arguments):
            assert len(self.get_train_dataloader()) == 19
            return super().training_step(*arguments)

    data = rows(folder).map(lambda row: {"input_ids": row["input_ids"], "label": row["labels"]})
    Curious(task.make_language_model(), arguments(tmp_path, max_steps=3), train_dataset=loader(data)).train()
    rest, _ = train(loader(data), tmp_path / "rest", tmp_path / "checkpoint-2", max_steps=3)
    assert rest == {2: [list(loader(data))[2]["input_ids"][:, 0].tolist()]}


def test_epochs_of_one_batch_differ_and_a_second_run_starts_anew(folder, tmp_path):
    data = loader(rows(folder), 40)
    steps, _ = train(data, tmp_path, num_train_epochs=3, save_strategy="no")
    assert len({tuple(batches[0]) for batches in steps.values()}) == 3
    trainer = sf.hf.Trainer(task.make_language_model(), arguments(tmp_path, max_steps=2), train_dataset=data)
    trainer.train()
    trainer.train()
    assert data.epoch == 2


def test_a_checkpoint_that_does_not_fit_is_refused(folder, tmp_path):
    train(loader(rows(folder)), tmp_path, max_steps=2)
    checkpoint = tmp_path / "checkpoint-1"
    with pytest.raises(sf.ShardflowError, match="had 19 steps and now has 10"):
        train(loader(rows(folder), 4), tmp_path, checkpoint, max_steps=2)
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["shardflow"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(sf.ShardflowError, match="ignore_data_skip"):
        train(loader(rows(folder)), tmp_path, checkpoint, max_steps=2)
    steps, _ = train(loader(rows(folder)), tmp_path, checkpoint, max_steps=2, ignore_data_skip=True)
    assert steps == {1: [next(iter(loader(rows(folder))))["input_ids"][:, 0].tolist()]}


def test_what_it_cannot_do_is_refused(folder, tmp_path):
    cases = {
        "end it with batch": rows(folder),
        'uneven="mask"': loader(rows(folder, uneven="mask")),
        "dict of the model's arguments": loader(rows(folder).to_tuple("input_ids")),
    }
    for message, data in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            train(data, tmp_path, max_steps=1)
    with pytest.raises(ValueError, match="endless"):
        evaluate(loader(rows(folder).repeat()), tmp_path)


def test_as_a_mixin_with_a_data_collator(folder, tmp_path):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    class Mine(sf.hf.Trainer, Seq2SeqTrainer):
        pass

    sizes = []

    def collate(samples):
        sizes.append(len(samples))
        return torch.utils.data.default_collate(samples)

    def make(data):
        settings = Seq2SeqTrainingArguments(str(tmp_path), max_steps=2, report_to=[], use_cpu=True, save_strategy="no")
        return Mine(task.make_language_model(), settings, collate, data, data)

    trainer = make(sf.Loader(rows(folder).batch(3, collate=list), workers=0))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected_evaluation(range(COUNT))[0], rel=1e-5)
    sizes.clear()
    trainer.train()
    assert sizes == [3, 3]
    with pytest.raises(ValueError, match="collate=list"):
        make(loader(rows(folder))).train()


def test_the_plain_trainer_is_told_of_ours(folder, tmp_path, caplog):
    from transformers import Trainer

    def plain(data, resume=None):
        Trainer(task.make_language_model(), arguments(tmp_path, max_steps=2), train_dataset=data).train(resume)

    plain(rows(folder))
    assert "shardflow.hf.Trainer" in caplog.text
    for data, resume in [(loader(rows(folder)), None), (rows(folder).batch(2), None), (rows(folder), "checkpoint-1")]:
        with pytest.raises(sf.ShardflowError, match=r"shardflow\.hf\.Trainer"):
            plain(data, resume and str(tmp_path / resume))
    with pytest.raises(sf.ShardflowError, match=r"shardflow\.hf\.Trainer"):
        Trainer(task.make_language_model(), arguments(tmp_path)).evaluate(loader(rows(folder)))


def test_the_manuals_recipe(tmp_path, monkeypatch, capsys):
    for name, count in {"train": 120, "val": 20}.items():
        sf.tokenize(range(count), tmp_path / name, lambda n: np.arange(n % 20 + 2) + 1, workers=0)
    shutil.copy(task.__file__, tmp_path)
    (tmp_path / "recipe.py").write_text(titled("docs/trainers.md", "with_trainer.py"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    first = runpy.run_path("recipe.py")["trainer"]
    shutil.rmtree(f"run/checkpoint-{first.state.global_step}")
    second = runpy.run_path("recipe.py")["trainer"]
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert second._initial_global_step and capsys.readouterr().out.count("eval_loss") >= 2


@pytest.mark.parametrize(("accumulation", "warns"), [(2, False), (3, True)])
def test_lanes_warn_only_of_an_accumulation_that_does_not_fit(folder, tmp_path, caplog, accumulation, warns):
    train(loader(rows(folder), 2, lanes=4), tmp_path, max_steps=1, gradient_accumulation_steps=accumulation)
    assert ("accumulate gradients" in caplog.text) == warns
