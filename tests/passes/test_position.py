"""The position as a state machine, against a model that only lists the batches that have been trained on."""

import itertools  # noqa: F401 (for the code in CALLERS)
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.execute.outputs import Point
from shardflow.passes.caller import Asked, asked_by
from shardflow.passes.position import Position

LENGTH = 4

actions = st.one_of(
    st.tuples(st.just("loop"), st.integers(1, LENGTH + 1)),
    st.tuples(st.just("fail"), st.integers(0, LENGTH - 1)),
    st.tuples(st.just("skip"), st.integers(0, 9)),
    st.tuples(st.just("set_epoch"), st.integers(0, 3)),
    st.tuples(st.sampled_from(["glance", "resume"]), st.none()),
)


def hand_out(position, asked, most):
    """Runs a pass as the loader would. Gives the position, and the batches as (origin, number in its stream)."""
    position = position.iterated().begun(asked)
    batches = []
    while len(batches) < most and position.latest and not position.latest.finished:
        point = position.point
        batches.append((point.origin, point.skip))
        position = position.advanced(1, Point(point.origin, skip=point.skip + 1))
        if position.step == LENGTH:
            position = position.finished()
    return position, batches


@settings(max_examples=400)
@given(st.booleans(), st.lists(actions, max_size=12))
def test_transitions_follow_the_rules(endless, script):
    position = Position(endless)
    epoch = step = streamed = 0
    for action, number in script:
        expected = [(0, streamed + i) if endless else (epoch, step + i) for i in range(LENGTH - step)]
        if action == "glance":
            position, batches = hand_out(position, Asked.GLANCE, 1)
            position = position.dropped()
            assert batches == expected[:1]
        elif action == "loop":
            position, batches = hand_out(position, Asked.LOOP, number)
            if len(batches) == number:
                position = position.dropped()
            assert batches == expected[:number]
            if step or number > 1:
                epoch, step, streamed = epoch + 1, 0, streamed + len(batches)
        elif action == "fail":
            position, batches = hand_out(position, Asked.LOOP, min(number, LENGTH - step - 1))
            position = position.failed()
            assert batches == expected[: len(batches)]
            step, streamed = step + len(batches), streamed + len(batches)
        elif action == "skip":
            position = position.settled().skipped(number, LENGTH - step, LENGTH)
            epoch, step, streamed = epoch + (step + number) // LENGTH, (step + number) % LENGTH, streamed + number
        elif action == "resume":
            saved = position.settled()
            position = Position(endless, saved.epoch, saved.step, saved.point, loaded=True)
        else:
            loaded = position.settled().loaded
            position = position.at_epoch(number, LENGTH if endless else None)
            if number != epoch:
                streamed = streamed if loaded and step and number == epoch + 1 else number * LENGTH
                epoch, step = number, 0
        assert position.visible_epoch == epoch


@pytest.mark.parametrize("endless", [False, True])
def test_the_epoch_that_a_state_had_finished_is_an_empty_pass_that_a_glance_does_not_use_up(endless):
    loaded = Position(endless, epoch=3, point=Point(3), follows=True, loaded=True).at_epoch(2, None)
    glanced, batches = hand_out(loaded, Asked.GLANCE, 1)
    assert not batches and glanced.settled() == loaded and loaded.visible_epoch == 2
    after, batches = hand_out(loaded, Asked.LOOP, LENGTH)
    assert not batches and after.visible_epoch == 3 and hand_out(after, Asked.LOOP, 1)[1] == [(3, 0)]


class Probe:
    """Gives how its first item was asked for."""

    def __iter__(self):
        yield asked_by(sys._getframe().f_back)


class Wrapper:
    """As a progress bar wraps a loader."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        for item in self.inner:  # noqa: UP028
            yield item


def glancing(inner):
    """As a training function that yields its progress looks at a batch first."""
    yield next(iter(inner))


def cycling(inner):
    while True:
        yield from inner


LONG = "probe.__class__.__name__; " * 200
CALLERS = {
    "found = next(iter(probe))": Asked.GLANCE,
    "found = next(iter(holder.probe), None)": Asked.GLANCE,
    "found = next(iter(probe), 0)": Asked.GLANCE,
    "found = [next(iter(probes['train']))][0]": Asked.GLANCE,
    "found = next(iter(Probe()))": Asked.GLANCE,
    "found = next(iter(each for each in probe))": Asked.OTHER,
    "found = next(iter(Wrapper(probe)))": Asked.GLANCE,
    "for found in probe: break": Asked.ONCE,
    "for _, found in enumerate(Wrapper(probe)): break": Asked.ONCE,
    "for found in probe: pass": Asked.LOOP,
    "for _, found in enumerate(Wrapper(probe)): pass": Asked.LOOP,
    f"for found in probe: {LONG}": Asked.LOOP,
    f"for _, found in enumerate(probe): {LONG} break": Asked.ONCE,
    "for found in glancing(probe): pass": Asked.GLANCE,
    "found = next(iter(cycling(probe)))": Asked.OTHER,
    "for found in cycling(Wrapper(probe)): break": Asked.OTHER,
    "for found in itertools.islice(cycling(probe), 1): pass": Asked.LOOP,
    "(found,) = [each for each in probe]": Asked.LOOP,
    "items = iter(probe); found = next(items)": Asked.OTHER,
    "next(iter(probe)); (found,) = list(iter(probe))": Asked.OTHER,
    "next(iter(probe)); (found,) = list(itertools.islice(probe, 1))": Asked.OTHER,
}


@pytest.mark.parametrize("source", CALLERS, ids=lambda source: source[:60])
@pytest.mark.parametrize("in_function", [False, True])
def test_the_calling_code_is_recognized(source, in_function):
    probe = Probe()
    names = {"probe": probe, "probes": {"train": probe}, "holder": SimpleNamespace(probe=probe)} | globals()
    text = f"def run():\n    global found\n    {source}\nfor _ in range(100): run()" if in_function else source
    exec(text, names)
    assert names["found"] is CALLERS[source]
