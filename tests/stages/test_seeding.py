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
    loader = sf.Loader(sf.from_dataset(Rows(together), errors="skip"), workers=0)
    samples = list(loader)
    assert [number for number, _, _ in samples] == [number for number in range(200) if number != 77]
    assert samples[1][1] == "together" and [failure.key for failure in loader.failures] == ["77"]


@pytest.mark.parametrize("collated", [lambda rows, numbers: [numbers, numbers], lambda rows, numbers: {"n": numbers}])
def test_but_not_if_it_collates_them(collated):
    assert list(sf.from_dataset(Rows(collated)).take(20)) == [(number, "alone", 0) for number in range(20)]


def test_nor_if_it_draws():
    def draws(dataset, workers):
        with sf.Loader(sf.from_dataset(dataset), workers=workers, mode="process") as loader:
            return [value for _, _, value in loader]

    assert draws(Rows(together, draws=True), 2) == draws(Rows(lambda rows, numbers: None, draws=True), 1)
