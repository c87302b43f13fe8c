"""Which kind of scenario a seed stands for. Those of lanes and exact mixes have the seeds from `LANES` on."""

from collections.abc import Callable
from typing import NamedTuple

from tests.model.check import LoaderCheck
from tests.model.lane_check import LaneCheck
from tests.model.lane_scenarios import draw_with_lanes
from tests.model.scenarios import draw, draw_with_exact_mix
from tests.model.share_check import ShareCheck
from tests.model.share_scenarios import draw_shares
from tests.model.torch_check import TorchCheck

LANES = 1_000_000_000


class Family(NamedTuple):
    """`draw` takes a seed. `check` takes the scenario, the data's folder and the pool of real ranks."""

    name: str
    draw: Callable
    check: Callable


def _plain_check(scenario, root, pool):
    return LoaderCheck(scenario, root, pool) if scenario.torch_workers is None else TorchCheck(scenario, root)


_PLAIN = Family("Loader", draw, _plain_check)
_IN_TURN = [
    *[Family("lanes", draw_with_lanes, LaneCheck)] * 6,
    *[Family("exact mix", draw_with_exact_mix, LoaderCheck)] * 1,
    *[Family("shares", draw_shares, lambda scenario, root, pool: ShareCheck(scenario, root))] * 3,
]


def family_of(seed):
    return _PLAIN if seed < LANES else _IN_TURN[seed % len(_IN_TURN)]


def seeds(first, count, only_lanes=False):
    """Every fourth is one of lanes or exact mixes."""
    if only_lanes:
        return range(LANES + first, LANES + first + count)
    return [LANES + number // 4 if number % 4 == 3 else number for number in range(first, first + count)]
