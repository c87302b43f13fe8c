"""A loader's state in the form that torch.distributed.checkpoint needs."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from shardflow.graph.states import reading
from shardflow.passes.saving import StateDict

_KEY = "shardflow/ranks"


class Stateful:
    """Has the states of all ranks under one key.

    A checkpoint keeps one rank's value for each key, and loads only the keys that it is asked for. So the key must not
    depend on the world size, and the value must be the same on every rank.
    """

    def __init__(self, gather: Callable[[], list[StateDict]], load: Callable[[list[StateDict]], None]) -> None:
        self._gather = gather
        self._load = load

    def state_dict(self) -> StateDict:
        return {_KEY: json.dumps(self._gather())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with reading():
            states = json.loads(state_dict[_KEY])
        self._load(states)
