"""`shardflow verify`: the bad samples of a data set. The work is in `verification`."""

from typing import Annotated

from typer import Exit, Option

from shardflow.cli import parsing
from shardflow.cli.options import Anonymous, Endpoint, Index, Join, Json, Limit, Profile, Sources, View, Workers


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
    from shardflow.cli import verification

    # No scan unless it is needed, since checksums made just now would prove nothing.
    # No check: a missing shard is a finding like any other.
    access = parsing.storage_options(endpoint, profile, anonymous)
    limits = parsing.limits(limit) if view or join else parsing.limits(limit, scan=1)
    shards = parsing.open_shards(
        parsing.one_or_many(sources),
        index,
        skip_missing=False,
        view=view,
        join=join,
        storage_options=access,
        limits=limits,
        check=False,
    )
    if not verification.verify(shards, decode, parsing.worker_count(workers), as_json):
        raise Exit(1)
