"""The Loader: passes over a pipeline, run ahead of the training loop."""

import functools
import logging
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from shardflow.batches.nested import map_tensors
from shardflow.compiler import Lanes, compile_recipe
from shardflow.errors import Failure, ShardflowError
from shardflow.execute import device as devices
from shardflow.execute.settings import MEMORY, Settings
from shardflow.execute.stats import Stats
from shardflow.graph.node import Located
from shardflow.graph.program import Program
from shardflow.graph.recipe import group_layout
from shardflow.graph.states import decode, encode
from shardflow.image import Normalize
from shardflow.lanes.agreed_end import AgreedLanes
from shardflow.lanes.base import LanesSource
from shardflow.lanes.compiling import compile_lanes
from shardflow.limits import check_int, one_of, parse_size
from shardflow.passes import growth, saving
from shardflow.passes.agreement import Agreement, gather
from shardflow.passes.caller import Asked, asked_by
from shardflow.passes.cursor import Cursor
from shardflow.passes.end_policy import WAYS_OUT, AgreedEnd, EndPolicy, needs_agreement
from shardflow.passes.lengths import known_length, position_after
from shardflow.passes.locating import Locator, Starts
from shardflow.passes.position import Position
from shardflow.passes.reporting import stats_of
from shardflow.passes.restoring import in_step, restore
from shardflow.passes.running import run_pass
from shardflow.passes.stateful import Stateful
from shardflow.passes.trainers import refuse_loader_as_dataset
from shardflow.pipeline import Pipeline
from shardflow.plan.split import Layout
from shardflow.pools.cores import cores_per_rank
from shardflow.stages.fields import KeyRange

log = logging.getLogger("shardflow")

_MOST_LANES = 65_536


class Loader:
    """Runs a pipeline ahead of the training loop. Each `for` over it is one epoch.

        loader = sf.Loader(pipe, device="auto")
        for epoch in range(loader.epoch, 90):
            for images, labels in loader:
                ...

    Args:
        pipe: The pipeline.
        workers: Threads or processes for the per-item stages. "auto" is this rank's share of the cores, and 0 runs them
            in the loop's own thread.
        mode: "thread", "process", or "auto": processes for stages with your own code, and threads for built-in ones.
        device: Where tensors are copied, ahead of the loop. "auto" is this rank's GPU, or else the CPU.
        normalize: An `sf.image.Normalize`, which is applied on the device.
        steps_per_epoch: Repeat the pipeline without end, and cut that into epochs of this many batches.
        lanes: Deal the data into this many parts, however many ranks there are. If the global batch (ranks x batch size
            x accumulation steps) is a multiple of it, each global batch is the same on any number of ranks.
        same_shards: With `lanes`, keep each on the same shards in every epoch, so that a node caches only its share.
        prefetch: The finished batches that are kept ready. "auto" is 8, or up to 64 light ones.
        memory: The budget for samples that are being read, worked on and queued.
        io_threads: The reads at once. "auto" is 32, or for local files one for each core.
        timeout: The seconds to wait for a batch, before an error that names the stuck stage.
        rank_timeout: The seconds to wait for other ranks, where they must agree on the end of an epoch.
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
        lanes: int | None = None,
        same_shards: bool = False,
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
        count = cores_per_rank() if workers == "auto" else check_int(workers, "workers", 0)
        if not rank_timeout > 0 or not (timeout is None or timeout > 0):
            raise ValueError("a timeout must be a positive number of seconds")
        if timeout and not count:
            raise ValueError("timeout needs workers, since with workers=0 nothing could interrupt a stuck stage")
        if pipe._epochs.chosen:
            log.warning(
                "pipe.set_epoch(%d) does not reach a Loader, which starts at epoch 0 and counts its own; "
                "keep one Loader for all epochs, or call loader.set_epoch",
                pipe._epochs.chosen,
            )
        self._pipe = pipe
        self._normalize = normalize
        self._rank_timeout = rank_timeout
        self._steps = None if steps_per_epoch is None else check_int(steps_per_epoch, "steps_per_epoch")
        self._lanes = _checked_lanes(lanes, same_shards)
        self._accumulation = 1  # steps for each of the optimizer's, where a trainer has said so
        self._program = self._compile()
        self._settings = Settings(
            workers=count,
            shares_cores=workers == "auto",
            mode=one_of(mode, "mode", ("auto", "thread", "process")),
            device=devices.check(device),
            memory=parse_size(memory, "memory"),
            prefetch=None if prefetch == "auto" else check_int(prefetch, "prefetch"),
            io_threads=None if io_threads == "auto" else check_int(io_threads, "io_threads"),
            timeout=timeout,
            steps_per_epoch=self._steps,
            snapshots=not self._program.counted[-1],
            reads_next_epoch=count > 0 or self._program.endless[-1],
        )
        self._layout: Layout | None = None
        self._fixed_steps = self._steps if self._program.counted[-1] else None
        # The last load, and the `set_epoch` calls since. They are made again if the layout changes before any batch.
        self._saved: list[saving.Saved] = []
        self._epochs_set: list[int] = []
        self._starts = Starts()
        self._open_cursor(Position(self._program.endless[-1]))

    def _compile(self) -> Program:
        if self._lanes:
            return compile_lanes(self._pipe._recipe, bool(self._steps), self._lanes)
        return compile_recipe(self._pipe._recipe, endless=bool(self._steps))

    def _open_cursor(self, position: Position) -> None:
        self._locator: Locator | None = None
        self._ended_loop: Position | None = None  # the last pass that was asked for a batch beyond its end
        self._cursor = Cursor(self._program, self._settings, position)
        weakref.finalize(self, self._cursor.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position but nothing running, for trainers that spawn their ranks."""
        eras = growth.saved_eras(self._program)
        return self.__dict__ | {"_cursor": self._cursor.position, "_program": None, "_locator": None, "eras": eras}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._program = growth.with_eras(self._compile(), self.__dict__.pop("eras"))
        self._open_cursor(attributes["_cursor"])

    def _with_pipeline(self, pipe: Pipeline) -> "Loader":
        """A fresh loader with the same options."""
        fresh: dict[str, Any] = {"_saved": [], "_epochs_set": [], "_starts": Starts(), "_layout": None, "eras": {}}
        start = Position(self._program.endless[-1])
        other = Loader.__new__(Loader)
        other.__setstate__(self.__getstate__() | fresh | {"_pipe": pipe, "_cursor": start})
        return other

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r}, workers={self._settings.workers}, device={self._settings.device})"

    def __len__(self) -> int:
        """Batches in a whole epoch, also after a resume. TypeError where that depends on the data."""
        refuse_loader_as_dataset(self)
        return self._steps or known_length(self._program, self._program.options.layout(), self.epoch)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End all threads and processes, as leaving a `with` block does. Iterating again goes on from the position."""
        self._cursor.move(self._cursor.position.closed())
        self._cursor.close()
        self._locator = None

    def _look_up_layout(self) -> Layout:
        layout = self._program.options.layout()
        old = self._layout
        if old and layout != old:
            position = self._cursor.position.settled()
            if position.started:
                raise ShardflowError(
                    f"this loader has been running as rank {old.rank} of {old.world_size}, and now finds itself rank "
                    f"{layout.rank} of {layout.world_size}; to go on, load its state into a new Loader"
                )
            if self._saved:
                position = restore(self._saved, self._program, layout)
                for epoch in self._epochs_set:
                    position = position.at_epoch(epoch, self._fixed_steps)
            self._cursor.close()
            self._cursor.move(position)
        self._layout = layout
        return layout

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. So it moves on as an epoch's last batch is handed out, if that is known."""
        return self._cursor.position.visible_epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Never needed, and no harm after `load_state_dict` if it is the saved one."""
        epoch = check_int(epoch, "epoch", 0)
        position = self._cursor.position.settled()
        if position.loaded and not position.continues_with(epoch):
            log.warning(
                "set_epoch(%d) starts that epoch afresh, and gives up the loaded state at step %d of epoch %d; "
                "to go on from the state, count epochs from loader.epoch",
                epoch,
                position.step,
                position.epoch,
            )
        if not position.started:
            self._epochs_set.append(epoch)
        self._cursor.move(position.at_epoch(epoch, self._fixed_steps))

    def skip(self, batches: int) -> None:
        """Move on by this many `batches`, into later epochs if need be.

        With a known length, nothing is read. Otherwise they are made and thrown away, so call it on all ranks.
        """
        batches = check_int(batches, "batches", 0)
        if not self._program.counted[-1]:
            self._run_on(batches)
            return
        layout = self._look_up_layout()
        position = self._cursor.position.settled()
        self._starts.note(position)
        self._cursor.move(position_after(position, batches, self._program, layout, self._steps))

    def _run_on(self, batches: int) -> None:
        while batches:
            batches -= sum(1 for _ in self._passing(batches))
            self._cursor.move(self._cursor.position.paused())  # or a pass of one batch might count as a peek

    def locate(self, step: int | None = None, epoch: int | None = None) -> list[Located]:
        """The `key`, `url` and `source` of each sample in one of this rank's batches. The loader does not move.

        Args:
            step: From 0. It needs a pipeline of known length, and only indexes are read. By default the last batch
                handed out, for any pipeline.
            epoch: By default that of the loop that is running or was broken off, or else the next.
        """
        if step is None:
            if epoch is not None:
                raise ValueError("locate needs a step as well as the epoch")
            taken = self._cursor.last_taken()
            if not taken or not self._layout:
                raise ShardflowError("this loader has not handed out a batch yet; for a later one, give its step")
            return self._locator_for(self._layout).samples(*taken)
        step = check_int(step, "step", 0)
        if not self._program.counted[-1]:
            raise TypeError(
                "this pipeline's length depends on the data, so a step's samples are known only by running to it: "
                "loader.skip(step), then next(iter(loader)), then loader.locate()"
            )
        locator = self._locator_for(self._look_up_layout())
        position = self._cursor.position
        latest = position.latest
        if epoch is None:
            epoch = latest.before.epoch if latest and latest.before is not self._ended_loop else self.epoch
        epoch = check_int(epoch, "epoch", 0)
        if latest and latest.dropped and (latest.is_peek or epoch > position.epoch):
            position = position.settled()
        return locator.samples_at(position, self._starts, epoch, step)

    def _locator_for(self, layout: Layout) -> Locator:
        if not self._locator or (self._locator.program, self._locator.layout) != (self._program, layout):
            self._locator = Locator(self._program, layout, self._steps)
        return self._locator

    def __iter__(self) -> Iterator[Any]:
        """Nothing starts, and the epoch does not move, until the first batch is asked for."""
        return self._passing(None)

    def _passing(self, skipped: int | None) -> Generator[Any, None, None]:
        layout = self._look_up_layout()
        if isinstance(self._program.source, LanesSource):
            self._program.source.warn_of_accumulation(layout.world_size, self._accumulation)
        agreed = needs_agreement(self._program, layout)
        if agreed and not group_layout():
            raise ShardflowError(
                "this pipeline's length depends on the data, so the ranks must agree on where a pass ends. "
                f"Call torch.distributed.init_process_group first, or {WAYS_OUT}"
            )
        self._cursor.move(self._cursor.position.iterated())
        return self._run(layout, agreed, skipped)

    def _run(self, layout: Layout, agreed: bool, skipped: int | None) -> Generator[Any, None, None]:
        cursor = self._cursor
        asked = Asked.OTHER if skipped else asked_by(sys._getframe().f_back)
        if self._program.counted[-1]:
            self._starts.note(cursor.position.settled())
        spent = cursor.position.settled().spent
        cursor.move(cursor.position.begun(asked))
        if spent:
            return
        policy = self._agreed_end(layout, asked) if agreed else EndPolicy(self._program, cursor, layout)
        finish = self._normalized if self._normalize and not skipped else None
        this = cursor.running
        yield from run_pass(cursor, policy, self._steps, finish, skipped)
        self._ended_loop = this

    def _normalized(self, item: Any) -> Any:
        assert self._normalize
        batch = item[0] if self._program.options.uneven == "mask" else item
        return map_tensors(self._normalize._for_item(batch, self._program.collated), item)

    def _topic(self) -> str:
        """Names this pipeline among the ranks. Their functions may differ, so of those stages only `split` counts."""
        splits = [repr(operation) for operation in self._pipe._recipe.operations if isinstance(operation, KeyRange)]
        return xxh3_64_hexdigest(repr((self._program.signature(), splits)).encode())

    def _agreed_end(self, layout: Layout, asked: Asked) -> AgreedEnd:
        user = weakref.ref(self)
        agree = functools.partial(Agreement, self._topic(), layout, self._rank_timeout, user, self.epoch)
        kind = AgreedLanes if self._lanes else AgreedEnd
        return kind(self._program, self._cursor, layout, asked, agree)

    def state_dict(self) -> dict[str, str]:
        """The position after the batches handed out so far. Small, plain strings, and made without communication."""
        return self._state_at(self._cursor.position)

    def _state_at(self, position: Position) -> dict[str, str]:
        started = position.settled().started
        layout = self._layout if started and self._layout else self._look_up_layout()
        return saving.dump(position, self._program, layout, bool(self._steps))

    def gather_states(self) -> list[dict[str, str]]:
        """Every rank's state, for `load_state_dict` on any rank at any world size. Call it on all ranks."""
        return self._gather(self.state_dict())

    def _gather(self, own: dict[str, str]) -> list[dict[str, str]]:
        assert self._layout
        if self._layout.world_size == 1:
            return [own]
        texts = gather(self._topic(), self._layout, encode(own), self._rank_timeout)
        states = list(map(decode, texts))
        if self._program.shared and not in_step(*saving.parse(states, self._program, bool(self._steps))):
            return saving.name_ranks(states)
        return states

    def stateful(self) -> Stateful:
        """For `torch.distributed.checkpoint`, which can then load it at any world size. All ranks save and load it."""
        return Stateful(self._states_for_all, self.load_state_dict)

    def _states_for_all(self, position: Position | None = None) -> list[dict[str, str]]:
        own = self._state_at(position or self._cursor.position)
        if self._program.shared and not (self._program.options.uneven == "keep" and group_layout()):
            return [own]
        return self._gather(own)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on at the next batch. `state_dict` is one rank's state or a list of all. What does not fit is refused."""
        saved, program = saving.parse(state_dict, self._program, bool(self._steps))
        layout = self._program.options.layout()
        position = restore(saved, program, layout)
        if layout != self._layout:
            self._cursor.close()
        if growth.saved_eras(program) != growth.saved_eras(self._program):
            self._program = program
            self._cursor.use(program)
        self._cursor.move(position)
        self._saved = saved
        self._epochs_set = []
        self._starts = Starts()
        self._layout = layout

    def stats(self) -> Stats:
        """Where the time went, since the loader was made. Prints as a table; `dict()` of it is flat."""
        return stats_of(self._program, self._cursor, self._layout or Layout(0, 1))

    @property
    def failures(self) -> list[Failure]:
        """The latest 10,000 skipped or replaced samples, each with `shard`, `key`, `field`, `cause` and `offset`."""
        return list(self._cursor.record.failures)


def _checked_lanes(lanes: int | None, same_shards: bool) -> Lanes | None:
    if one_of(same_shards, "same_shards", (False, True)) and lanes is None:
        raise ValueError("same_shards needs lanes=, such as the number of ranks")
    if lanes is not None and check_int(lanes, "lanes") > _MOST_LANES:
        raise ValueError(f"lanes may be at most {_MOST_LANES:,}, not {lanes:,}")
    return None if lanes is None else Lanes(int(lanes), same_shards)
