"""`shardflow bench`: a pipeline's speed, and what limits it. The work is in `diagnosis`."""

from typing import Annotated, Any

from typer import Argument, Option

from shardflow.cli import parsing
from shardflow.cli.options import Anonymous, Endpoint, Index, Join, Json, Limit, Profile, View, Workers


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
    from shardflow.cli import diagnosis, importing

    access = parsing.storage_options(endpoint, profile, anonymous)
    options = parsing.given(workers=workers, mode=mode)
    if importing.names_python(source):
        if batch_size or view or join or index or limit or access["s3"]:
            raise ValueError("with module:name, only --seconds, --workers, --mode and --json apply")
        diagnosis.report(importing.import_loader(source, options), seconds, as_json)
    else:
        reading: dict[str, Any] = {"index": index or "auto", "storage_options": access, "limits": parsing.limits(limit)}
        reading |= {"view": view, "join": join}
        diagnosis.report_on_shards(source, batch_size or 128, reading, options, seconds, as_json)
