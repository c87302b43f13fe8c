"""`shardflow locate`: the samples of one training step."""

import copy
import json
import os
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from shardflow.cli.options import Json
from shardflow.errors import ShardflowError, printable

if TYPE_CHECKING:
    from shardflow.catalog.dataset import ShardSet
    from shardflow.graph.node import Located
    from shardflow.loader import Loader


class _Batch(NamedTuple):
    """One rank's samples at the step."""

    rank: int
    epoch: int
    step: int
    samples: "list[Located]"


def locate(
    pipeline: Annotated[
        str, Argument(metavar="MODULE:NAME", help="A pipeline, a Loader, or a function that makes one.")
    ],
    step: Annotated[int, Option(min=0, metavar="N", help="From 0. It counts on into later epochs.")],
    world_size: Annotated[int, Option(min=1, metavar="N", help="The job's number of ranks.")] = 1,
    epoch: Annotated[int | None, Option(min=0, metavar="N", help="Count the steps from this epoch's start.")] = None,
    rank: Annotated[int | None, Option(min=0, metavar="N", help="Only this rank's batch.")] = None,
    lanes: Annotated[int | None, Option(min=1, metavar="N", help="For a pipeline: its Loader's lanes.")] = None,
    sheet: Annotated[str | None, Option(metavar="FILE", help="Draw the images into this picture.")] = None,
    as_json: Json = False,
) -> None:
    """List the samples that a job trains on at one step, or draw them.

    The module is imported, so it must train only under `if __name__ == "__main__"`. RANK and WORLD_SIZE are set for
    each rank in turn. Where the length is known, only indexes are read; otherwise the pipeline runs up to that step.

    \b
    Examples:
      shardflow locate train:make_loader --step 81200 --world-size 64
      shardflow locate train:pipe --step 5 --epoch 3 --world-size 8 --sheet spike.png
    """
    from shardflow.cli.importing import import_loader, names_python

    if not names_python(pipeline):
        raise ValueError(f"give the pipeline as module:name, such as train:make_loader, not {pipeline!r}")
    if rank is not None and rank >= world_size:
        raise ValueError(f"--rank {rank} needs a --world-size above it")
    if sheet and as_json:
        raise ValueError("give either --sheet or --json")
    batches = []
    for number in range(world_size) if rank is None else [rank]:
        os.environ.update(RANK=str(number), WORLD_SIZE=str(world_size))
        loader = copy.copy(import_loader(pipeline, {"lanes": lanes} if lanes else {}))
        with loader:
            batches.append(_batch_at(loader, number, world_size, epoch, step))
    if sheet:
        _draw(loader, batches, sheet)
    elif as_json:
        rows = [batch._asdict() | {"samples": [each._asdict() for each in batch.samples]} for batch in batches]
        print(json.dumps(rows, indent=2))
    else:
        _print(batches)


def _batch_at(loader: "Loader", rank: int, world_size: int, epoch: int | None, step: int) -> _Batch:
    from shardflow.passes.end_policy import needs_agreement

    program = loader._program
    layout = program.options.layout()
    if layout != (rank, world_size):
        raise ShardflowError(
            f"the pipeline names rank {layout.rank} of {layout.world_size} itself, so it cannot be run as rank {rank} "
            f"of {world_size}; give a function that reads RANK and WORLD_SIZE"
        )
    if needs_agreement(program, layout):
        raise ShardflowError(
            "this pipeline's length depends on the data, so only the ranks together know where its epochs end. In the "
            "job, call loader.skip(step), next(iter(loader)) and loader.locate(); or with lanes, use --world-size 1 "
            "and the whole global batch"
        )
    if epoch is not None and loader._steps and epoch > loader.epoch:  # the job's epochs are cut from one stream
        loader.skip((epoch - loader.epoch) * loader._steps - loader._cursor.position.step)
    elif epoch is not None:
        loader.set_epoch(epoch)
    loader.skip(step)
    position = loader._cursor.position
    if program.counted[-1]:
        return _Batch(rank, position.epoch, position.step, loader.locate(position.step))
    loader.skip(1)
    return _Batch(rank, position.epoch, position.step, loader.locate())


def _print(batches: list[_Batch]) -> None:
    for batch in batches:
        print(f"rank {batch.rank}, epoch {batch.epoch}, step {batch.step:,}:")
        for sample in batch.samples:
            print(printable("  " + "  ".join(filter(None, (sample.key, sample.source, sample.url)))))


def _draw(loader: "Loader", batches: list[_Batch], path: str) -> None:
    from shardflow.cli import contact_sheet, sample_lookup
    from shardflow.sources.shards import ShardSource

    sources = {member.label: member.source for member in loader._program.family()}
    wanted: dict[tuple[str | None, str | None], set[str]] = {}
    samples = [sample for batch in batches for sample in batch.samples]
    contact_sheet.refuse_too_many(len(samples))
    for sample in samples:
        wanted.setdefault((sample.source, sample.url), set()).add(sample.key)
    found: dict[tuple[Any, ...], tuple[dict[str, Any], ShardSet]] = {}
    for (name, url), keys in wanted.items():
        source = sources[name]
        if not url or not isinstance(source, ShardSource):
            raise ShardflowError("a sheet shows samples of shards, and some of these are from a dataset")
        if source.tokenizer:
            raise ShardflowError("a sheet shows images, and these are tokens; `shardflow show` prints a document")
        for each in sample_lookup.in_shard(source.shards, url, keys):
            found[each["__key__"], url, name] = each, source.shards
    contact_sheet.draw([found[sample] for sample in samples], path)
