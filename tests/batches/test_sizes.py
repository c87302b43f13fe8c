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


@pytest.mark.parametrize("kind", [Plain, Slotted])
def test_an_object_weighs_what_it_alone_holds(kind):
    shared = np.zeros(10_000_000, np.uint8)
    assert weigh([kind(shared) for _ in range(3)]) == pytest.approx(300_000, rel=0.05)
