"""A Loader as the Trainer's training data, and the part of a checkpoint that is its own."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from shardflow.errors import StateError
from shardflow.loader import Loader
from shardflow.passes.position import Position

_WAY_OUT = "ignore_data_skip=True goes on with the model, and starts the epoch's data again"


class TrainingBatches:
    """It has no `set_epoch`, since the loader knows its epoch better than the Trainer's arithmetic does."""

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any], accumulation: int) -> None:
        self.loader = loader
        self._prepare = prepare
        self._accumulation = accumulation
        self._iterator: Iterator[Any] | None = None
        self._step_begun: tuple[int, Position] | None = None
        self.is_resumed = False

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # It is held, or a pass of one batch would count as a peek, and a save at the last step would see a break.
        self._iterator = iter(self.loader)
        return map(self._prepare, self._iterator)

    def begin_step(self, step: int) -> None:
        """The Trainer takes all of a step's batches at once, and may be told to save before it has trained on them."""
        self._step_begun = step, self.loader._cursor.position

    def _steps_an_epoch(self) -> int | None:
        try:
            return math.ceil(len(self) / self._accumulation)
        except TypeError:
            return None

    def save(self, steps_done: int) -> dict[str, Any]:
        """On all ranks."""
        unfinished = self._step_begun[1] if self._step_begun and self._step_begun[0] == steps_done else None
        return {"states": self.loader._states_for_all(unfinished), "steps_an_epoch": self._steps_an_epoch()}

    def resume(self, saved: dict[str, Any] | None) -> None:
        if not saved:
            raise StateError(f"the checkpoint was not saved by shardflow.hf.Trainer, so it has no loader; {_WAY_OUT}")
        self.loader.load_state_dict(saved["states"])
        if saved["steps_an_epoch"] != self._steps_an_epoch():
            raise StateError(
                f"an epoch had {saved['steps_an_epoch']} steps and now has {self._steps_an_epoch()}, so the Trainer "
                f"would miscount them. Keep ranks x batch size x accumulation steps as it was; {_WAY_OUT}"
            )
        self.is_resumed = True

    def close(self) -> None:
        self._iterator = None
        self.loader.close()
