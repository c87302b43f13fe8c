"""The shortcuts around seeding the global generators for each sample never change what is drawn."""

import random

import numpy as np
import pytest
import torch

import shardflow as sf
from shardflow.graph import segment
from shardflow.stages.purity import cannot_draw
from tests.support.data import numbered

WORDS = {"a", "b"}
HOOKS = {"draw": [random.random]}


def test_functions_that_only_look_at_their_sample():
    least = 3
    for function in (
        lambda sample: (sample[0].lower(), sample[1]),
        lambda sample: sample["json"].get("score", 0) > least and sample["txt"] in WORDS,
        lambda sample, n=2: [word for word in sample["txt"].split() if len(word) > n],
    ):
        assert cannot_draw(function)


def test_functions_that_may_draw():
    draw = random.random

    def imports(sample):
        import random

        return random

    for function in (
        lambda sample: random.random(),
        lambda sample: draw(),
        lambda sample, draw=draw: draw(),
        lambda sample: HOOKS["draw"][0](),
        lambda sample: sample["jpg"].float().uniform_(),
        lambda sample: [np.random.rand() for _ in sample],
        lambda sample: getattr(sample, "norm" + "al_")(),
        lambda sample: eval(sample),
        lambda sample: later(sample),
        imports,
        str.lower,
    ):
        assert not cannot_draw(function)

    def later(sample):
        return sample


class Noisy:
    def __getitem__(self, index):
        return random.random()

    def __len__(self):
        return 3


def test_only_items_that_are_known_to_be_plain_go_without(tmp_path, monkeypatch):
    """In line, as in a worker process."""
    seeded = []
    monkeypatch.setattr(segment, "_seeding", lambda calls, seeds: seeded.append(1) or calls)

    def seedings(pipe):
        seeded.clear()
        program = sf.Loader(pipe, workers=0)._program
        for each in program.segments():
            for stage in each.stages[-1:]:
                stage.apply([[0]], segment.Context(np.zeros(1, np.uint64), ["a"], sf.Limits(), True))
        return len(seeded)

    def first(item):
        return item[0]

    shards = sf.shards(numbered(tmp_path, 2))
    assert not seedings(shards.decode().to_tuple("cls").filter(first).map(first))
    for pipe in (
        shards.map(lambda sample: Noisy()),
        shards.decode(cls=lambda data: Noisy()),
        shards.decode(allow_pickle=True),
        sf.from_dataset([Noisy()]),
    ):
        assert seedings(pipe.map(first))


class Rows:
    def __init__(self, fetch_many, draws=False):
        self._fetch_many = fetch_many
        self._draws = draws

    def __len__(self):
        return 200

    def __getitem__(self, number):
        if number == 77 and not self._draws:
            raise KeyError(number)
        return number, "alone", torch.rand(()).item() if self._draws and number % 9 == 8 else 0

    def __getitems__(self, numbers):
        return self._fetch_many(self, numbers)


def together(rows, numbers):
    return [(number, "together", value) for number, _, value in map(rows.__getitem__, numbers)]


def test_a_dataset_is_asked_for_many_samples_at_once():
    loader = sf.Loader(sf.from_dataset(Rows(together), errors="skip", batched=True), workers=0)
    samples = list(loader)
    assert [number for number, _, _ in samples] == [number for number in range(200) if number != 77]
    assert samples[1][1] == "together" and [failure.key for failure in loader.failures] == ["77"]


def test_only_on_request_and_for_lists_of_samples():
    assert list(sf.from_dataset(Rows(together)).take(20)) == [(number, "alone", 0) for number in range(20)]
    with pytest.raises(TypeError, match="no batch"):
        list(sf.from_dataset(Rows(lambda rows, numbers: {"numbers": numbers}), batched=True))
    with pytest.raises(TypeError, match="needs __getitems__"):
        sf.from_dataset([1], batched=True)


def test_a_generators_method_that_was_imported_by_name_is_seeded():
    methods = random.uniform, np.random.rand, torch.default_generator

    def by_name(_):
        return methods[0](0, 1), methods[1](), torch.rand((), generator=methods[2]).item()

    def by_module(_):
        return random.uniform(0, 1), np.random.rand(), torch.rand(()).item()

    pipe = sf.from_dataset(range(9))
    with sf.Loader(pipe.map(by_name), workers=1) as first, sf.Loader(pipe.map(by_module), workers=1) as second:
        assert list(first) == list(second)


def test_but_not_once_it_draws():
    def draws(dataset, workers, batched):
        with sf.Loader(sf.from_dataset(dataset, batched=batched), workers=workers, mode="process") as loader:
            return [value for _, _, value in loader]

    assert draws(Rows(together, draws=True), 2, True) == draws(Rows(together, draws=True), 1, False)
