"""The Loader: passes over a pipeline, run ahead of the training loop."""

import functools
import math
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from shardflow.errors import Failure, ShardflowError
from shardflow.image import Normalize
from shardflow.limits import one_of, parse_size, whole
from shardflow.pipeline import Pipeline, known_length
from shardflow.plan.split import Layout
from shardflow.pools.cores import cores_per_rank
from shardflow.runtime import agreement, chain, state
from shardflow.runtime.cursor import Cursor, Settings
from shardflow.runtime.device import map_tensors, resolve
from shardflow.runtime.ending import AgreedEnding, Ending, require_store
from shardflow.runtime.lane import mix_progress
from shardflow.runtime.meter import Stats
from shardflow.runtime.program import compile_recipe
from shardflow.runtime.runner import MEMORY
from shardflow.runtime.state import Position


@dataclass
class _Pass:
    start: Position
    handed: int = 0
    finished: bool = False
    left: bool = False  # its iterator was dropped before StopIteration

    @property
    def peeked(self) -> bool:
        """A finished pass of one batch looks like a peek only if it was fresh and was dropped at once."""
        return self.handed <= 1 and (not self.finished or (self.left and not self.start.step))


class Loader:
    """Runs a pipeline ahead of the training loop. Each `for` over it is one epoch.

        loader = sf.Loader(pipe, device="cuda")
        for epoch in range(loader.epoch, 90):
            for images, labels in loader:
                ...

    workers: threads or processes for the per-item stages; "auto" is this rank's share of the cores, 0 runs in line.
    mode: "thread", "process", or "auto": processes for stages with your own code, threads for built-in ones.
    device: where tensors are copied, ahead of the loop. "auto" is CUDA if there is one.
    normalize: an `sf.image.Normalize`, applied on the device.
    steps_per_epoch: cut the endless stream into passes of this many batches.
    prefetch: finished batches kept ready; "auto" is 8, or up to 64 light ones.
    memory: the budget for samples being read, worked on and queued.
    io_threads: ranged reads at once; "auto" is 32, or for local files, one for each core.
    timeout: seconds to wait for a batch before raising an error that names the stuck stage.
    rank_timeout: seconds to wait for other ranks, where they must agree on the end of a pass.
    """

    def __init__(
        self,
        pipe: Pipeline,
        *,
        workers: int | str = "auto",
        mode: str = "auto",
        device: Any = None,
        normalize: Normalize | None = None,
        steps_per_epoch: int | None = None,
        prefetch: int | str = "auto",
        memory: int | str = MEMORY,
        io_threads: int | str = "auto",
        timeout: float | None = None,
        rank_timeout: float = 600.0,
    ) -> None:
        if not isinstance(pipe, Pipeline):
            raise TypeError(
                f"Loader takes a Pipeline, not a {type(pipe).__name__}; sf.from_dataset wraps a map-style dataset"
            )
        if not isinstance(normalize, Normalize | None):
            raise TypeError(f"normalize takes an sf.image.Normalize, not {normalize!r}")
        count = cores_per_rank() if workers == "auto" else whole(workers, "workers", 0)
        if not rank_timeout > 0 or not (timeout is None or timeout > 0):
            raise ValueError("a timeout must be a positive number of seconds")
        if timeout and not count:
            raise ValueError("timeout needs workers, since with workers=0 nothing could interrupt a stuck stage")
        self._steps = None if steps_per_epoch is None else whole(steps_per_epoch, "steps_per_epoch")
        self._pipe, self._normalize, self._rank_timeout = pipe, normalize, rank_timeout
        self._program = compile_recipe(pipe._recipe, repeat=bool(self._steps))
        self._settings = Settings(
            count,
            one_of(mode, "mode", ("auto", "thread", "process")),
            resolve(device),
            parse_size(memory, "memory"),
            None if prefetch == "auto" else whole(prefetch, "prefetch"),
            None if io_threads == "auto" else whole(io_threads, "io_threads"),
            timeout,
        )
        self._open_cursor(Position())
        self._pass: _Pass | None = None  # the latest, until the position has been set for the next
        self._layout: Layout | None = None
        self._ran = False
        self._loaded: list[state.Saved] | None = None  # until the first batch, since the layout may yet change
        self._empty_pass = False

    def _open_cursor(self, position: Position) -> None:
        self._cursor = Cursor(self._program, self._settings)
        self._cursor.move(position)
        weakref.finalize(self, self._cursor.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position but nothing running, for trainers that spawn their ranks."""
        return self.__dict__ | {"_cursor": self._cursor.position, "_program": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._program = compile_recipe(self._pipe._recipe, repeat=bool(self._steps))
        self._open_cursor(attributes["_cursor"])

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r}, workers={self._settings.workers}, device={self._settings.device})"

    def __len__(self) -> int:
        """Batches in a whole epoch, also after a resume. TypeError where that depends on the data."""
        return self._steps or known_length(self._program, self._program.options.layout())

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End all threads and processes. The position is kept, and iterating starts them again."""
        if self._pass and not self._pass.finished:
            self._pass.left = True
        self._cursor.close()

    def _look_up_layout(self) -> Layout:
        layout, old = self._program.options.layout(), self._layout
        if layout != old:
            if old and self._ran:
                raise ShardflowError(
                    f"this loader has been running as rank {old.rank} of {old.world_size}, and now finds itself rank "
                    f"{layout.rank} of {layout.world_size}; to go on, load its state into a new Loader"
                )
            self._settle()
            self._cursor.move(
                state.position_for(self._loaded, self._program, layout) if self._loaded else self._cursor.position
            )
            self._layout = layout
        return layout

    def _after(self, position: Position) -> Position:
        if self._program.endless[-1]:
            return replace(position, epoch=position.epoch + 1, step=0)
        return Position(position.epoch + 1, origin=position.epoch + 1)

    def _settle(self) -> None:
        """Move to where the next pass starts: back after a peek, and on to the next epoch after a `break`."""
        latest, self._pass = self._pass, None
        if latest and latest.peeked:
            self._cursor.move(latest.start)
        elif latest and not latest.finished:
            self._cursor.move(self._after(self._cursor.position), keep_feed=self._program.endless[-1])

    @property
    def epoch(self) -> int:
        """The epoch that is running, or else the one that the next `iter()` runs."""
        latest = self._pass
        if latest and latest.left:
            return latest.start.epoch + (not latest.peeked)
        return self._cursor.position.epoch - self._empty_pass

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Never needed, and no harm after `load_state_dict` if it is the saved one."""
        epoch = whole(epoch, "epoch", 0)
        self._settle()
        position = self._cursor.position
        # The state was saved after that epoch's last batch, so nothing is left of it.
        self._empty_pass = bool(self._loaded) and position.follows and epoch == position.epoch - 1
        if epoch == position.epoch or self._empty_pass:
            return
        self._loaded = None
        if self._steps and self._program.counted[-1]:
            self._cursor.move(Position(epoch, skip=epoch * self._steps))
        else:
            self._cursor.move(Position(epoch, origin=epoch))

    def skip(self, batches: int) -> None:
        """Move on by this many batches without reading them, into later epochs if need be. The count must be fixed."""
        batches = whole(batches, "batches", 0)
        if not self._program.counted[-1]:
            raise TypeError(
                "this pipeline's length depends on the data, so it cannot skip; resume with load_state_dict"
            )
        layout = self._look_up_layout()
        self._settle()
        position = self._cursor.position
        left = self._steps - position.step if self._steps else state.left(position, self._program, layout)
        step, epoch = position.step + batches, position.epoch
        if batches >= left:
            epochs, step = divmod(batches - int(left), max(1, len(self)))
            epoch += 1 + epochs
        if epoch == position.epoch or self._steps:
            self._cursor.move(replace(position, epoch=epoch, step=step, skip=position.skip + batches, follows=False))
        else:
            self._cursor.move(Position(epoch, step, epoch, skip=step))
        self._ran, self._loaded, self._empty_pass = True, None, False

    def __iter__(self) -> Iterator[Any]:
        """Nothing starts, and the epoch does not move, until the first batch is asked for."""
        layout = self._look_up_layout()
        agreed = (
            layout.world_size > 1
            and self._program.options.uneven != "keep"
            and chain.length(self._program, layout) is None
        )
        if agreed:
            require_store()
        if self._pass and self._pass.finished and not self._pass.left:
            self._pass = None  # its iterator is still held, as Lightning holds it, so it was no peek
        return self._run(layout, agreed)

    def _topic(self) -> str:
        return xxh3_64_hexdigest(repr(self._program.signature()).encode())

    def _run(self, layout: Layout, agreed: bool) -> Generator[Any, None, None]:
        cursor, program = self._cursor, self._program
        self._settle()
        if self._empty_pass:
            self._empty_pass, self._loaded = False, None
            return
        this = self._pass = _Pass(cursor.position)
        ending = (
            AgreedEnding(program, cursor, layout, self._topic(), self._rank_timeout)
            if agreed
            else Ending(program, cursor, layout)
        )
        most = self._steps - this.start.step if self._steps else math.inf
        finish = self._normalize and functools.partial(map_tensors, self._normalize)
        cursor.meter.start()
        try:
            while not this.finished:
                if self._pass is not this or this.left:
                    raise RuntimeError("this pass is over: the loader has since been closed, moved, or iterated again")
                if this.handed >= most or not ending.more(this.handed):
                    self._finish(this, ending)
                    break
                *item, last = cursor.take(finish)
                this.handed += 1
                cursor.meter.batches += 1
                if this.handed == 2:
                    self._ran, self._loaded = True, None
                if (last and not agreed) or this.handed == most:  # now, since some trainers never ask for more
                    self._finish(this, ending)
                yield item.pop()  # kept here, it would live on while the loop waits for the next
        except BaseException as error:
            if self._pass is this and not this.left:
                self._leave(this, ending, error)
            raise

    def _finish(self, this: _Pass, ending: Ending) -> None:
        cursor, this.finished = self._cursor, True
        self._ran, self._loaded = True, None
        runs_ahead = self._settings.workers > 0 or self._program.endless[-1]
        cursor.move(replace(self._after(cursor.position), follows=True), keep_feed=ending.feed_follows and runs_ahead)
        cursor.meter.stop()

    def _leave(self, this: _Pass, ending: Ending, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            this.left = True
            if not this.peeked and this.finished:
                return
        else:
            self._pass = None  # the next pass goes on from here, so that trying again loses nothing
            if not isinstance(error, agreement.RankError):
                ending.fail()
        self._cursor.meter.stop()
        self._cursor.close()

    def state_dict(self) -> dict[str, str]:
        """The position after the batches handed out so far. Small, plain strings, and made without communication."""
        layout = self._layout if self._ran and self._layout else self._look_up_layout()
        return state.dump(self._cursor.position, self._program, layout, bool(self._steps))

    def gather_states(self) -> list[dict[str, str]]:
        """Every rank's state, for `load_state_dict` on any rank at any world size. Call it on all ranks."""
        own = self.state_dict()
        assert self._layout
        if self._layout.world_size == 1:
            return [own]
        return [
            state.unpack(text)
            for text in agreement.gather(self._topic(), self._layout, state.pack(own), self._rank_timeout)
        ]

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on at the next batch. Takes one rank's state or a list of all, and refuses what does not fit."""
        loaded, layout = state.parse(state_dict, self._program, bool(self._steps)), self._program.options.layout()
        self._cursor.move(state.position_for(loaded, self._program, layout))
        self._pass, self._layout, self._loaded, self._ran, self._empty_pass = None, layout, loaded, False, False

    def stats(self) -> Stats:
        """Where the time went, since the loader was made. Prints as a table; `dict()` of it is flat."""
        return Stats(
            self._cursor.meter.snapshot() | mix_progress(self._program, self._cursor.position.nodes, self._layout)
        )

    @property
    def failures(self) -> list[Failure]:
        """The latest 10,000 samples that were skipped or replaced, each with `shard`, `key`, `field` and `cause`."""
        return list(self._cursor.record.failures)
