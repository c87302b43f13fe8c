"""The commands that only read: info, verify, show and bench."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from shardflow.cli import common
from shardflow.cli.common import (
    Anonymous,
    Endpoint,
    Index,
    Join,
    Json,
    Limit,
    Profile,
    SkipMissing,
    Sources,
    View,
    Workers,
)

if TYPE_CHECKING:
    from shardflow.catalog.dataset import ShardSet


def _open(source: str | list[str], index: str | None, skip_missing: bool, **options: Any) -> "ShardSet":
    from shardflow.catalog.dataset import ShardSet

    return ShardSet(source, index=index or "auto", missing="skip" if skip_missing else "raise", quiet=True, **options)


def info(
    sources: Sources,
    as_json: Json = False,
    view: View = None,
    join: Join = None,
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Show counts, sizes, fields and class names, and warn of what would hurt training.

    \b
    Example:
      shardflow info s3://bucket/train
    """
    from shardflow.cli import summary

    access = common.storage_options(endpoint, profile, anonymous)
    found = summary.summarize(
        _open(
            common.one(sources),
            index,
            skip_missing,
            view=view,
            join=join,
            storage_options=access,
            limits=common.limits(limit),
        )
    )
    print(json.dumps(found, indent=2) if as_json else summary.render(found))


def verify(
    sources: Sources,
    decode: Annotated[bool, Option("--decode", help="Also decode every field. Pickles are left alone.")] = False,
    as_json: Json = False,
    workers: Workers = None,
    view: View = None,
    join: Join = None,
    index: Index = None,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Check structure and checksums, and list every bad sample. Exits with 1 if there is any.

    \b
    Example:
      shardflow verify shards/ --decode
    """
    from shardflow.cli import checking

    # No scan unless it is needed, since checksums made just now would prove nothing.
    # No check: a missing shard is a finding like any other.
    access = common.storage_options(endpoint, profile, anonymous)
    limits = common.limits(limit) if view or join else common.limits(limit, scan=1)
    shards = _open(
        common.one(sources), index, False, view=view, join=join, storage_options=access, limits=limits, check=False
    )
    if not checking.verify(shards, decode, common.worker_count(workers), as_json):
        raise Exit(1)


def show(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, manifest, file, brace pattern or glob.")],
    keys: Annotated[
        list[str] | None, Argument(metavar="[KEY]...", help="Keys; a number that is no key is a position.")
    ] = None,
    position: Annotated[list[int] | None, Option("--position", "-p", metavar="N", help="A position, from 0.")] = None,
    count: Annotated[
        int | None, Option("--count", "-n", min=1, metavar="N", help="Show the first N. Default: 5, or 24 on a sheet.")
    ] = None,
    field: Annotated[str | None, Option(help="Write this field's raw bytes to standard output.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="Token sets: show documents as text, by this tokenizer.")
    ] = None,
    sheet: Annotated[
        str | None, Option(metavar="FILE", help="Draw the images, with captions, into this picture.")
    ] = None,
    view: View = None,
    join: Join = None,
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Show samples in the terminal, as raw bytes, or on a contact sheet.

    \b
    Examples:
      shardflow show shards/ cat/001
      shardflow show shards/ -p 7 --field jpg > seven.jpg
      shardflow show shards/ --sheet look.png
      shardflow show tokens/web -p 7 --tokenizer openai-community/gpt2
    """
    from shardflow.catalog.tokens.format import is_token_set
    from shardflow.cli import showing, token_sets

    if (field and sheet) or (count and (keys or position)):
        raise ValueError("give either --field or --sheet, and either --count or keys and positions")
    access = common.storage_options(endpoint, profile, anonymous)
    shards = _open(
        source, index, skip_missing, view=view, join=join, storage_options=access, limits=common.limits(limit)
    )
    wanted: list[str | int] = [*(keys or ()), *(position or ())]
    if is_token_set(shards.table):
        if sheet or view or join:
            raise ValueError("--sheet, --view and --join do not apply to a token set")
        token_sets.show(shards, wanted, count or (1 if field else 5), field, tokenizer)
        return
    if tokenizer:
        raise ValueError("--tokenizer applies only to a token set")
    samples = (
        showing.choose(shards, wanted)
        if wanted
        else showing.first(shards, count or (24 if sheet else 1 if field else 5))
    )
    if field:
        showing.write_raw(samples, field)
    elif sheet:
        showing.draw_sheet([(sample, shards) for _, sample in samples], sheet)
    else:
        showing.print_samples(samples, shards)


def bench(
    source: Annotated[str, Argument(metavar="SRC", help="Shards, or module:name for a pipeline, Loader or function.")],
    seconds: Annotated[float, Option(min=0.1, help="How long to run.")] = 10,
    batch_size: Annotated[int | None, Option(min=1, metavar="N", help="For shards. Default: 128.")] = None,
    workers: Workers = None,
    mode: Annotated[str | None, Option(help="auto, thread or process.")] = None,
    as_json: Json = False,
    view: View = None,
    join: Join = None,
    index: Index = None,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Run a pipeline flat out, and say what limits it and what to change.

    Shards are shuffled and decoded, with images and 16 frames of a video cropped to 224 pixels.
    A token set is read as rows of 2,048.

    \b
    Examples:
      shardflow bench s3://bucket/train
      shardflow bench train:make_pipeline --workers 8
    """
    from shardflow.cli import diagnosis

    access = common.storage_options(endpoint, profile, anonymous)
    options = {name: value for name, value in (("workers", workers), ("mode", mode)) if value is not None}
    if diagnosis.names_python(source):
        if batch_size or view or join or index or limit or access["s3"]:
            raise ValueError("with module:name, only --seconds, --workers, --mode and --json apply")
        diagnosis.report(diagnosis.import_loader(source, options), seconds, as_json)
    else:
        reading: dict[str, Any] = {"index": index or "auto", "storage_options": access, "limits": common.limits(limit)}
        reading |= {"view": view, "join": join}
        diagnosis.report_on_shards(source, batch_size or 128, reading, options, seconds, as_json)
