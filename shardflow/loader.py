"""The Loader: passes over a pipeline, run ahead of the training loop."""

import functools
import logging
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from shardflow.compiler import compile_recipe
from shardflow.errors import Failure, ShardflowError
from shardflow.execute.device import map_tensors, resolve
from shardflow.execute.settings import MEMORY, Settings
from shardflow.execute.stats import Stats
from shardflow.graph.recipe import group_layout
from shardflow.graph.states import decode, encode
from shardflow.image import Normalize
from shardflow.limits import check_int, one_of, parse_size
from shardflow.passes import growth, saving
from shardflow.passes.agreement import Agreement, gather
from shardflow.passes.caller import Asked, asked_by
from shardflow.passes.cursor import Cursor
from shardflow.passes.end_policy import WAYS_OUT, AgreedEnd, EndPolicy, needs_agreement
from shardflow.passes.position import Position
from shardflow.passes.restoring import in_step, restore
from shardflow.passes.running import run_pass
from shardflow.pipeline import Pipeline, known_length
from shardflow.plan.split import Layout
from shardflow.pools.cores import cores_per_rank
from shardflow.stages.fields import KeyRange

log = logging.getLogger("shardflow")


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
        self._program = compile_recipe(pipe._recipe, endless=bool(self._steps))
        self._settings = Settings(
            workers=count,
            mode=one_of(mode, "mode", ("auto", "thread", "process")),
            device=resolve(device),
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
        self._open_cursor(Position(self._program.endless[-1]))

    def _open_cursor(self, position: Position) -> None:
        self._cursor = Cursor(self._program, self._settings, position)
        weakref.finalize(self, self._cursor.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position but nothing running, for trainers that spawn their ranks."""
        eras = growth.saved_eras(self._program)
        return self.__dict__ | {"_cursor": self._cursor.position, "_program": None, "eras": eras}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        program = compile_recipe(self._pipe._recipe, endless=bool(self._steps))
        self._program = growth.with_eras(program, self.__dict__.pop("eras"))
        self._open_cursor(attributes["_cursor"])

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r}, workers={self._settings.workers}, device={self._settings.device})"

    def __len__(self) -> int:
        """Batches in a whole epoch, also after a resume. TypeError where that depends on the data."""
        return self._steps or known_length(self._program, self._program.options.layout(), self.epoch)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End all threads and processes. The position is kept, and iterating starts them again."""
        self._cursor.move(self._cursor.position.closed())
        self._cursor.close()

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
        """Move on by this many batches without reading them, into later epochs if need be. The count must be fixed."""
        batches = check_int(batches, "batches", 0)
        if not self._program.counted[-1]:
            raise TypeError(
                "this pipeline's length depends on the data, so it cannot skip; resume with load_state_dict"
            )
        layout = self._look_up_layout()
        position = self._cursor.position.settled()
        if self._steps:
            left: int | float = max(0, self._steps - position.step)
        else:
            left = saving.open_at(position.point, self._program, layout).left() or 0
        while batches >= left and not self._steps and position.epoch + 1 < self._program.first_whole_epoch():
            batches -= int(left)
            left = known_length(self._program, layout, position.epoch + 1)
            position = position.at_epoch(position.epoch + 1, None)
        length = self._steps or (known_length(self._program, layout, position.epoch + 1) if batches >= left else 0)
        self._cursor.move(position.skipped(batches, left, length))

    def __iter__(self) -> Iterator[Any]:
        """Nothing starts, and the epoch does not move, until the first batch is asked for."""
        layout = self._look_up_layout()
        agreed = needs_agreement(self._program, layout)
        if agreed and not group_layout():
            raise ShardflowError(
                "this pipeline's length depends on the data, so the ranks must agree on where a pass ends. "
                f"Call torch.distributed.init_process_group first, or {WAYS_OUT}"
            )
        self._cursor.move(self._cursor.position.iterated())
        return self._run(layout, agreed)

    def _run(self, layout: Layout, agreed: bool) -> Generator[Any, None, None]:
        cursor = self._cursor
        asked = asked_by(sys._getframe().f_back)
        spent = cursor.position.settled().spent
        cursor.move(cursor.position.begun(asked))
        if spent:
            return
        policy = self._agreed_end(layout, asked) if agreed else EndPolicy(self._program, cursor, layout)
        yield from run_pass(cursor, policy, self._steps, self._normalized if self._normalize else None)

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
        return AgreedEnd(self._program, self._cursor, layout, asked, agree)

    def state_dict(self) -> dict[str, str]:
        """The position after the batches handed out so far. Small, plain strings, and made without communication."""
        started = self._cursor.position.settled().started
        layout = self._layout if started and self._layout else self._look_up_layout()
        return saving.dump(self._cursor.position, self._program, layout, bool(self._steps))

    def gather_states(self) -> list[dict[str, str]]:
        """Every rank's state, for `load_state_dict` on any rank at any world size. Call it on all ranks."""
        own = self.state_dict()
        assert self._layout
        if self._layout.world_size == 1:
            return [own]
        texts = gather(self._topic(), self._layout, encode(own), self._rank_timeout)
        states = list(map(decode, texts))
        if self._program.shared and not in_step(*saving.parse(states, self._program, bool(self._steps))):
            return saving.name_ranks(states)
        return states

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on at the next batch. Takes one rank's state or a list of all, and refuses what does not fit."""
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
        self._layout = layout

    def stats(self) -> Stats:
        """Where the time went, since the loader was made. Prints as a table; `dict()` of it is flat."""
        nodes = self._cursor.position.point.nodes
        state = nodes.source_state() if nodes else None
        own = self._program.source.stats(self._program, state, self._layout or Layout(0, 1), self._cursor.counts)
        return Stats(self._cursor.meter.values() | own)

    @property
    def failures(self) -> list[Failure]:
        """The latest 10,000 samples that were skipped or replaced, each with `shard`, `key`, `field` and `cause`."""
        return list(self._cursor.record.failures)
