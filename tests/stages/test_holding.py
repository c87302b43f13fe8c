"""The base of stages that hold items refuses the mistakes that would lose items in silence."""

from dataclasses import dataclass

import pytest

import shardflow as sf
from shardflow.batches.chunk import Chunk
from shardflow.stages.holding import HoldingNode, HoldingStep
from tests.support.data import flat
from tests.support.resuming import check_every_step


@dataclass(frozen=True)
class Custom(HoldingStep):
    """A step whose node's `emit` is the given function."""

    emit: object
    counters = ("seen",)

    def signature(self):
        return "custom"

    def open(self, upstream, state, setting):
        return type("Node", (HoldingNode,), {"emit": self.emit})(self, upstream, state, setting)


def with_step(emit):
    return sf.from_dataset(range(12))._then(Custom(emit))


def every_third(node, allowance):
    while item := node.incoming.next():
        node.counters["seen"] += 1
        if node.counters["seen"] % 3 == 0:
            return Chunk.of([item])
        node.dropped += 1
    return None


def test_a_step_with_only_a_counter_resumes_and_has_no_length():
    assert flat(check_every_step(with_step(every_third), epochs=1)) == [2, 5, 8, 11]
    with pytest.raises(TypeError, match="depends on the data"):
        len(with_step(every_third))


def pairs_without_derive(node, allowance):
    first, second = node.incoming.next(), node.incoming.next()
    return Chunk.of([first._replace(value=(first.value, second.value))])


def holds_under_one_key(node, allowance):
    while item := node.incoming.next():
        node.held.hold(0, item)


def counts_something_else(node, allowance):
    node.counters["other"] = 1


@pytest.mark.parametrize(
    ("emit", "message"),
    [(pairs_without_derive, "its own `derive`"), (holds_under_one_key, "lost"), (counts_something_else, "`counters`")],
)
def test_mistakes_are_errors(emit, message):
    with pytest.raises((RuntimeError, KeyError), match=message):
        list(with_step(emit))
