"""Running steps on the Loader of each rank: one rank after the other in this process, or on real ranks."""

import contextlib
import json
import logging
import traceback
from dataclasses import dataclass, field

import torch.distributed as dist

import shardflow as sf
from tests.model.data import Batch, read
from tests.model.item_stages import FUSE, OneOffError
from tests.model.oracle import Mismatch, require

RANK_TIMEOUT = 10
_MOST_BATCHES = 20_000  # in a pass that should end


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def open_loader(scenario, job, rank, root, loader_class=sf.Loader):
    options = job.options | scenario.loader_options(job) | {"rank_timeout": RANK_TIMEOUT}
    return loader_class(scenario.pipeline(root, job, rank), **options)


@contextlib.contextmanager
def warnings_to(messages):
    """Meanwhile the library's warnings go into this list, and nowhere else."""
    logger = logging.getLogger("shardflow")
    level = logger.level

    def note(record):
        messages.append(record.getMessage())
        return False

    logger.setLevel(logging.WARNING)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)


@dataclass
class Outcome:
    """What one rank did in one job. It crosses from a real rank's process, so an error is only text."""

    batches: list = field(default_factory=list)  # a list for each step that was done
    padded: list = field(default_factory=list)  # for each step, how many batches stats() counted as padding
    warnings: list = field(default_factory=list)
    length: int | None = None
    state: dict | list | None = None
    error: str | None = None
    error_kind: str | None = None  # "refused" at loading, the "library"'s own, a "mismatch", or "other"


class Trainer:
    """One rank's training script. Each method is an action of `script.Step`, and returns the batches that it got."""

    def __init__(self, loader, scenario, job, real_ranks):
        self._loader = loader
        self._job = job
        self._masked = scenario.uneven == "mask"
        self._real_ranks = real_ranks
        self.state = None

    def _iterate(self, step, at_break=None):
        loader = self._loader
        if self._job.counts_epochs:
            loader.set_epoch(step.epoch)
        elif step.may_be_over and loader.epoch == step.epoch + 1:
            return []
        else:
            require(loader.epoch == step.epoch, f"epoch: loader.epoch is {loader.epoch}, and not {step.epoch}")
        batches = []
        while step.count != 0:
            try:
                for item in loader:
                    batches.append(read(item, self._masked))
                    require(len(batches) < _MOST_BATCHES, "length: the pass does not end")
                    if len(batches) == step.count:
                        if at_break:
                            at_break()
                        break
            except OneOffError:
                continue
            break
        return batches

    def _save(self):
        gathers = self._real_ranks and self._job.saves == "gathered"
        self.state = json.loads(json.dumps(self._loader.gather_states() if gathers else self._loader.state_dict()))

    def loop(self, step):
        return self._iterate(step)

    def save(self, step):
        batches = self._iterate(step, self._save if self._job.saves_in_loop else None)
        if self.state is None:
            self._save()
        return batches

    def peek(self, step):
        try:
            return [read(next(iter(self._loader)), self._masked)]
        except OneOffError:
            return self.peek(step)

    def wait(self, step):
        if self._real_ranks:
            dist.barrier()

    def skip(self, step):
        self._loader.skip(step.count)

    def set_epoch(self, step):
        self._loader.set_epoch(step.epoch)

    def arm(self, step):
        FUSE.arm(step.count)

    def close(self, step):
        self._loader.close()


def run_rank(scenario, job, rank, root, state, steps, real_ranks=False, loader_class=sf.Loader):
    outcome = Outcome()
    loading = False
    try:
        with warnings_to(outcome.warnings), open_loader(scenario, job, rank, root, loader_class) as loader:
            if state is not None:
                loading = True
                loader.load_state_dict(state)
                loading = False
            outcome.length = length_of(loader)
            trainer = Trainer(loader, scenario, job, real_ranks)
            for step in steps:
                outcome.batches.append(getattr(trainer, step.action)(step) or [])
                total = dict(loader.stats()).get("padded_batches", 0) if real_ranks else 0
                outcome.padded.append(total - sum(outcome.padded))
            outcome.state = trainer.state
    except Mismatch as error:
        outcome.error = str(error)
        outcome.error_kind = "mismatch"
    except sf.ShardflowError as error:
        outcome.error = str(error)
        outcome.error_kind = "refused" if loading else "library"
    except Exception as error:
        outcome.error = f"{error!r}\n{traceback.format_exc()}"
        outcome.error_kind = "other"
    finally:
        FUSE.arm(-1)
    return outcome


def without_padding(batches, padded):
    """The batches of a pass whose last `padded` were a dry rank's, going round its share again."""
    real = len(batches) - padded
    return batches[:real] + [Batch([], batch.leaves + batch.fillers, batch.noise) for batch in batches[real:]]
