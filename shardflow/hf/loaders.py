"""From what the user gave the Trainer to the loaders that it runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from shardflow.archive.grouping import RESERVED
from shardflow.graph.recipe import Grouped
from shardflow.graph.step import Form
from shardflow.loader import Loader
from shardflow.pipeline import Pipeline
from shardflow.stages.batch import Batch

_LABELS = ("label", "label_ids")  # transformers' collators rename these


def is_ours(data: Any) -> bool:
    return isinstance(data, (Pipeline, Loader))


def batch_size(loader: Loader) -> int | None:
    """None for batches of varying size."""
    steps = [operation.step for operation in loader._pipe._recipe.operations if isinstance(operation, Grouped)]
    return steps[-1].size if steps and isinstance(steps[-1], Batch) else None


def _as_loader(data: Pipeline | Loader, args: Any) -> Loader:
    workers = args.dataloader_num_workers or "auto"
    loader = data if isinstance(data, Loader) else Loader(data, device=args.device, workers=workers)
    if loader._program.form is not Form.BATCHES:
        raise ValueError("shardflow.hf.Trainer takes a pipeline that makes its own batches; end it with batch(n)")
    return loader


def for_training(data: Pipeline | Loader, args: Any) -> Loader:
    loader = _as_loader(data, args)
    uneven = loader._program.options.uneven
    if uneven == "mask" or (uneven == "keep" and args.world_size > 1 and not loader._program.endless[-1]):
        raise ValueError(f'the Trainer cannot train with uneven="{uneven}"; use "pad" or "drop"')
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change the batch size, which is the pipeline's own")
    return loader


def _keeping_last(operation: Any) -> Any:
    if isinstance(operation, Grouped) and getattr(step := cast(Any, operation.step), "drop_last", False):
        return operation._replace(step=replace(step, drop_last=False))
    return operation


def for_evaluation(data: Pipeline | Loader, args: Any) -> Loader:
    """Another loader, whose ranks neither repeat nor drop a sample."""
    loader = _as_loader(data, args)
    if loader._program.endless[-1] and not loader._steps:
        raise ValueError("this pipeline is endless, and so would its evaluation be; end it with take(n)")
    recipe = loader._pipe._recipe
    uneven = recipe.options.uneven
    if recipe.source.recipes and (uneven == "mask" or (uneven != "keep" and args.world_size > 1)):
        raise ValueError('to evaluate each sample of a mix once, give its sources uneven="keep"')
    kept = replace(
        recipe, operations=tuple(map(_keeping_last, recipe.operations)), options=replace(recipe.options, uneven="keep")
    )
    return loader._with_pipeline(Pipeline(kept, repr(loader._pipe)))


def preparing(collator: Callable[[list[Any]], Any], is_the_users: bool) -> Callable[[Any], Any]:
    """What turns a loader's batch into a model's inputs."""

    def prepare(batch: Any) -> Any:
        if isinstance(batch, list) and all(isinstance(sample, Mapping) for sample in batch):
            return collator([_without_names(sample) for sample in batch])
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch must be a dict of the model's arguments, not a {type(batch).__name__}")
        if is_the_users:
            raise ValueError("data_collator needs lists of samples; pass batch collate=list, or that collator itself")
        return {"labels" if name in _LABELS else name: value for name, value in _without_names(batch).items()}

    return prepare


def _without_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in RESERVED}
