"""`shardflow index`: indexes and a manifest for shards that exist."""

from typing import Annotated

from typer import Option

from shardflow.cli import parsing
from shardflow.cli.options import Anonymous, Endpoint, Limit, Part, Profile, Scheduler, SkipMissing, Sources, Workers
from shardflow.cli.wording import MERGE_HINT, describe_entries


def index(
    sources: Sources,
    out: Annotated[str | None, Option(metavar="URL", help="Keep the index here, for read-only shards.")] = None,
    skip_missing: SkipMissing = False,
    workers: Workers = None,
    part: Part = None,
    scheduler: Scheduler = None,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write indexes and a manifest for existing shards, which stay as they are.

    \b
    Examples:
      shardflow index 's3://bucket/train-{0000..0999}.tar'
      shardflow index s3://public/data --anonymous --out ~/indexes/data
    """
    from shardflow.storage.store import Storage
    from shardflow.writer import indexing

    storage = Storage(parsing.storage_options(endpoint, profile, anonymous))
    with parsing.pool_options(workers, scheduler) as pool:
        entries = indexing.index(
            sources, storage, parsing.limits(limit), out=out, skip_missing=skip_missing, part=parsing.part(part), **pool
        )
    hint = MERGE_HINT if part else ""
    print(f"indexed {describe_entries(entries)}{hint}")
