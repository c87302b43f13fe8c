import numpy as np
import pytest

from shardflow.batches.sizes import weigh


class Plain:
    """A user's sample, with data of its own and a reference to what all samples share."""

    def __init__(self, shared):
        self.data = np.zeros(100_000, np.uint8)
        self.shared = shared


class Slotted:
    """The same without a `__dict__`."""

    __slots__ = ("data", "shared")
    __init__ = Plain.__init__


class Inheriting(Slotted):
    """Its data is in a slot of its base."""

    __slots__ = ("label",)


class Aliasing(Plain):
    """It has two names for its data."""

    def __init__(self, shared):
        super().__init__(shared)
        self.target = self.data


@pytest.mark.parametrize("kind", [Plain, Slotted, Inheriting, Aliasing])
def test_an_object_weighs_what_it_alone_holds(kind):
    shared = np.zeros(10_000_000, np.uint8)
    assert weigh([kind(shared) for _ in range(3)]) == pytest.approx(300_000, rel=0.05)


def test_a_large_field_counts_after_many_small_ones():
    row = {f"column{number}": number for number in range(100)} | {"image": bytes(1_000_000)}
    assert weigh(row) == pytest.approx(1_000_000, rel=0.05)
