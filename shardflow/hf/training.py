"""A Loader as the Trainer's training data, and the part of a checkpoint that is its own."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from shardflow.errors import StateError
from shardflow.loader import Loader
from shardflow.passes.position import Position

_WAY_OUT = "ignore_data_skip=True goes on with the model, and starts the epoch's data again"


class TrainingBatches:
    """For one call of `train`. It counts the Trainer's epochs, which a callback may cut short."""

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any], accumulation: int) -> None:
        self.loader = loader
        loader._accumulation = accumulation
        self._prepare = prepare
        self._accumulation = accumulation
        self._iterator: Iterator[Any] | None = None
        self._step_begun: tuple[int, Position] | None = None
        self._epoch = 0
        self._first_step: int | None = None  # of that epoch, among the optimizer's
        self.is_resumed = False

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        cursor = self.loader._cursor
        if self._step_begun:  # an epoch has been trained on, where otherwise someone may just have looked
            cursor.move(cursor.position.abandoned())
            self._epoch += 1
            self._first_step = None
        # It is held, or a save at the last step would see a break.
        self._iterator = iter(self.loader)
        return map(self._prepare, self._iterator)

    def spare(self) -> "TrainingBatches":
        """The same data from another loader, for whoever else reads it. A pass over this one would use up an epoch."""
        return TrainingBatches(self.loader._with_pipeline(self.loader._pipe), self._prepare, self._accumulation)

    def begin_step(self, step: int) -> None:
        """The Trainer takes all of a step's batches at once, and may be told to save before it has trained on them."""
        self._step_begun = step, self.loader._cursor.position
        if self._first_step is None:
            self._first_step = step

    def _steps_an_epoch(self) -> int | None:
        try:
            return math.ceil(len(self) / self._accumulation)
        except TypeError:
            return None

    def save(self, steps_done: int, epoch_is_stopped: bool) -> dict[str, Any]:
        """On all ranks."""
        position = self.loader._cursor.position
        steps = 0 if self._first_step is None else steps_done - self._first_step
        if epoch_is_stopped:
            position = position.abandoned()
        elif self._step_begun and self._step_begun[0] == steps_done:
            position = self._step_begun[1]
        has_run_out = bool(position.latest and position.latest.finished)
        has_ended = epoch_is_stopped or has_run_out or steps == self._steps_an_epoch()
        return {
            "states": self.loader._states_for_all(position),
            "steps_an_epoch": self._steps_an_epoch(),
            "epoch": self._epoch + has_ended,
            "steps": 0 if has_ended else steps,
        }

    def resume(self, saved: dict[str, Any] | None, steps_done: int) -> tuple[int, int]:
        """Gives the epochs and the batches of the next one that the Trainer is to take as done."""
        if not saved:
            raise StateError(f"the checkpoint was not saved by shardflow.hf.Trainer, so it has no loader; {_WAY_OUT}")
        self.loader.load_state_dict(saved["states"])
        if saved["steps_an_epoch"] != self._steps_an_epoch():
            raise StateError(
                f"an epoch had {saved['steps_an_epoch']} steps and now has {self._steps_an_epoch()}, so the Trainer "
                f"would miscount them. Keep ranks x batch size x accumulation steps as it was; {_WAY_OUT}"
            )
        self.is_resumed = True
        self._epoch = saved["epoch"]
        self._first_step = steps_done - saved["steps"]
        return self._epoch, saved["steps"] * self._accumulation

    def start_at(self, epoch: int) -> None:
        self._epoch = epoch
        self.loader.set_epoch(epoch)

    def close(self) -> None:
        cursor = self.loader._cursor
        if self._step_begun:  # a last epoch of one batch was no peek either
            cursor.move(cursor.position.iterated())
        self._iterator = None
        self.loader.close()
