"""Sharing the work of an `annotate` among ranks and parts, and going on after a kill."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardflow.annotating.annotator import Annotator
from shardflow.catalog.dataset import Location
from shardflow.derived.side_jobs import Attached, check_replacing, jobs_for, summarize
from shardflow.errors import ShardflowError
from shardflow.graph.recipe import Grouped, Recipe, Shuffle, group_layout
from shardflow.graph.segment import Stage
from shardflow.loader import Loader
from shardflow.passes.agreement import meeting
from shardflow.pipeline import Pipeline
from shardflow.plan.split import Layout
from shardflow.sources.indexed import IndexedSource
from shardflow.sources.shards import ShardSource
from shardflow.stages.aspect import ChooseSize
from shardflow.stages.collate import Unbatch
from shardflow.stages.functions import Expand
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.destination import Part, check_part
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import add_function
from shardflow.writer.method_fingerprint import add_method, add_stage
from shardflow.writer.side_set import Job, SideSet

log = logging.getLogger("shardflow")

_LOADER_OPTIONS = ("workers", "mode", "normalize", "prefetch", "memory", "io_threads", "timeout")


def annotate(
    pipe: Pipeline,
    dest: Location,
    fn: Callable[[Any], Mapping[str, Any]],
    *,
    device: Any = None,
    part: Part | None = None,
    append: bool = False,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Attached:
    """Write a side set to the folder `dest`, by calling `fn` on each batch of `pipe`, for `sf.shards(join=dest)`.

        sf.annotate(images.batch(64), "sides/latents", lambda batch: {"latent.npy": vae(batch["jpg"])}, device="auto")

    `fn` runs in the calling process, and sees each sample once, in the stored order. Ranks and parts share the shards.
    After a kill the same call goes on from the finished ones, on any number of ranks.

    Args:
        fn: Returns a dict from field names to a tensor, array or list, with one value for each sample of the batch.
        device: As for `Loader`.
        part: `(i, n)` writes every n-th shard. The last part or rank to end writes the manifest.
        append: Keep what another `fn` made for the source's old shards, and write only for its new ones.
        overwrite: Start afresh, whatever `dest` holds.
        storage_options: For `dest`, and by default those of the source.
        **options: The Loader's `workers`, `mode`, `normalize`, `prefetch`, `memory`, `io_threads` and `timeout`.
    """
    if not isinstance(pipe, Pipeline) or not callable(fn):
        raise TypeError("annotate takes a batched Pipeline, a folder and a function")
    if unknown := options.keys() - set(_LOADER_OPTIONS):
        raise TypeError(f"annotate() has no option {min(unknown)!r}")
    recipe = _in_stored_order(pipe._recipe)
    assert isinstance(recipe.source, IndexedSource)
    shards = recipe.source.shards
    layout = pipe._layout()
    together = not check_part(part) and layout.world_size > 1 and layout == group_layout()
    check_replacing(append, overwrite, shared=bool(part) or (layout.world_size > 1 and not together))
    jobs = _jobs(recipe, fn, options.get("normalize"), with_values=not part and layout.world_size == 1)
    storage = shards.storage if storage_options is None else Storage(storage_options)
    side_set = SideSet(shards, storage, urls.normalize(dest))

    all_ranks = functools.partial(meeting, "annotate", layout) if together else contextlib.nullcontext
    loader = Loader(Pipeline(recipe, repr(pipe)), device=device, **options)
    if overwrite:
        with all_ranks():
            if not layout.rank:
                side_set.clear()
    with all_ranks(), loader:
        own = _own_shards(len(jobs), part, layout)
        waiting, _ = side_set.survey(own, jobs, append)
        if len(waiting) < len(own):
            log.warning(
                "%s: %d of the %d shards that fall to this process are there already, and are kept. If fn now gives "
                "other values through anything but its own code or its model's parameters, such as a call of eval(), "
                "pass overwrite=True",
                side_set.name,
                len(own) - len(waiting),
                len(own),
            )
        written = Annotator(loader, fn, pipe._recipe.options.max_errors).run(side_set, waiting, jobs)
        manifest = side_set.finish()
    if together and not manifest:
        manifest = side_set.finish()
    return summarize(manifest, written)


def _in_stored_order(recipe: Recipe) -> Recipe:
    """The recipe with nothing that reorders, repeats or leaves out samples, or stands in for them."""
    source = recipe.source
    if not isinstance(source, ShardSource):
        raise ShardflowError("annotate takes a pipeline of sf.shards, since a side set belongs to one set of shards")
    source.shards.require_index("a side set")
    operations = [_skipping(operation) for operation in recipe.operations if not isinstance(operation, Shuffle)]
    batches = [operation for operation in operations if isinstance(operation, Grouped)]
    others = [operation for operation in operations if not isinstance(operation, Grouped)]
    if len(batches) != 1 or not all(
        isinstance(each, (Stage, ChooseSize)) and not isinstance(each, (Expand, Unbatch)) for each in others
    ):
        raise ShardflowError(
            "annotate needs to know each value's sample, so the pipeline must have one batch or bucket, and no take, "
            "repeat, flat_map, unbatch or pack. To try fn on a few samples, give the shards a view"
        )
    whole = batches[0]._replace(step=replace(batches[0].step, drop_last=False))  # type: ignore[type-var]
    errors = "raise" if recipe.options.errors == "raise" else "skip"
    return Recipe(
        IndexedSource(source.shards.without_weights(), source.shuffling.block_bytes, source.shuffling.window_bytes),
        replace(recipe.options, rank=0, world_size=1, uneven="keep", errors=errors, max_errors=1.0),
        tuple(whole if operation is batches[0] else operation for operation in operations),
    )


def _skipping(operation: Any) -> Any:
    """With no stand-ins, no sample can get another's value."""
    if isinstance(operation, Grouped):
        return operation._replace(before=tuple(map(_skipping, operation.before)))
    if isinstance(operation, Stage) and operation.errors == "replace":
        operation = copy.copy(operation)
        operation.errors = "skip"
    return operation


def _jobs(recipe: Recipe, fn: Any, normalize: Any, with_values: bool) -> list[Job]:
    """The batch size may change at a restart."""
    assert isinstance(recipe.source, IndexedSource)
    method = Fingerprint()
    values = Fingerprint()
    method.add((recipe.options.seed, recipe.source.shards.fields))
    if normalize:
        method.add(repr(normalize))
    for operation in recipe.operations:
        if isinstance(operation, ChooseSize):
            add_stage(method, values, operation.buckets)
        elif isinstance(operation, Grouped):
            for stage in (*operation.before, operation.collate):
                add_stage(method, values, stage)
        else:
            add_stage(method, values, operation)
    add_method(method, fn)
    add_function(values, fn, with_values=True)
    return jobs_for(recipe.source.shards, method.hexdigest(), values.hexdigest() if with_values else "")


def _own_shards(count: int, part: Part | None, layout: Layout) -> list[int]:
    shards = range(count)[part[0] :: part[1]] if part else range(count)
    own = list(shards[layout.rank :: layout.world_size])
    # With part=(rank, world_size), no other rank may share this part. So after its own shards it writes those of the
    # part that nobody has written by then.
    if part and tuple(part) == layout:
        own += sorted(set(shards) - set(own))
    return own
