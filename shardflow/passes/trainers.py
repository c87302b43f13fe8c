"""Noticing trainers that would misuse a pipeline or a loader, by who is calling."""

import logging
import sys
import traceback
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.plan.split import Layout

log = logging.getLogger("shardflow")

_USE_OURS = "use shardflow.hf.Trainer in its place, with a pipeline that ends in batch(n)"


def callers(package: str) -> list[Any]:
    """The objects of a package whose methods are on the stack."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if package in frame.f_code.co_filename]
    return [frame.f_locals.get("self") for frame in frames]


def _plain_trainer() -> Any:
    """transformers' Trainer, if it is calling and makes its own DataLoader."""
    if not (module := sys.modules.get("transformers.trainer")) or not hasattr(module, "Trainer"):
        return None
    trainer = next((each for each in callers("transformers") if isinstance(each, module.Trainer)), None)
    is_plain = trainer is not None and type(trainer).get_train_dataloader is module.Trainer.get_train_dataloader
    return trainer if is_plain else None


def refuse_loader_as_dataset(loader: object) -> None:
    if "transformers.trainer" not in sys.modules:
        return
    for frame, _ in traceback.walk_stack(None):
        is_trainers = frame.f_code.co_name == "_get_dataloader" and "transformers" in frame.f_code.co_filename
        if is_trainers and frame.f_locals.get("dataset") is loader:
            raise ShardflowError(f"transformers' Trainer would wrap this Loader in a DataLoader; {_USE_OURS}")


def check_dataloaders_trainer(layout: Layout, is_batched: bool) -> None:
    """Before a pass that may be a DataLoader's."""
    trainer = _plain_trainer()
    if layout.world_size > 1 and "accelerate" in sys.modules:
        names = {type(caller).__name__ for caller in callers("accelerate")}
        if names & {"DataLoaderDispatcher", "IterableDatasetShard"}:
            way_out = _USE_OURS if trainer else "use sf.Loader and do not prepare it, or pass rank=0, world_size=1"
            raise ShardflowError(
                f"Accelerate would split this pipeline over the ranks a second time, and lose data; {way_out}"
            )
    if not trainer:
        return
    # The user's own collator may be one that takes a single batch out of its list.
    if is_batched and getattr(trainer.data_collator, "__module__", "").startswith("transformers"):
        raise ShardflowError(f"transformers' Trainer would batch these batches again; {_USE_OURS}")
    evaluates = any(frame.f_code.co_name == "evaluation_loop" for frame, _ in traceback.walk_stack(None))
    if trainer.is_in_train and not evaluates and not trainer.args.ignore_data_skip:
        if getattr(trainer, "_initial_global_step", 0):
            raise ShardflowError(
                f"transformers' Trainer does not save a pipeline's place, so cannot resume; {_USE_OURS}"
            )
        log.warning("transformers' Trainer will not be able to resume this pipeline; %s", _USE_OURS)
