"""`shardflow info`: what a data set holds. The work is in `summary`."""

import json

from shardflow.cli import parsing
from shardflow.cli.options import (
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
)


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

    access = parsing.storage_options(endpoint, profile, anonymous)
    shards = parsing.open_shards(
        parsing.one_or_many(sources),
        index,
        skip_missing,
        view=view,
        join=join,
        storage_options=access,
        limits=parsing.limits(limit),
    )
    found = summary.summarize(shards)
    print(json.dumps(found, indent=2) if as_json else summary.render(found))
