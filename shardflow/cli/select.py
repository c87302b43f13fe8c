"""`shardflow select`: a view of indexed shards."""

from typing import Annotated

from typer import Option

from shardflow.cli import parsing
from shardflow.cli.options import (
    Anonymous,
    Delimiter,
    Dest,
    Digits,
    Encoding,
    Endpoint,
    Index,
    IndexedShards,
    Join,
    Limit,
    Memory,
    NoHeader,
    On,
    Overwrite,
    Profile,
    Quoting,
    SkipMissing,
)
from shardflow.cli.wording import plural


def select(
    source: IndexedShards,
    dest: Dest,
    where: Annotated[str | None, Option(metavar="SQL", help="Keep the samples for which this is true.")] = None,
    table: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Parquet, CSV or JSON Lines. Default: the samples' key, cls and json."),
    ] = None,
    on: On = "key",
    keys: Annotated[str | None, Option(metavar="FILE", help="Keep only these: a key on each line, or a table.")] = None,
    exclude: Annotated[str | None, Option(metavar="FILE", help="Leave out these keys.")] = None,
    fraction: Annotated[float | None, Option(metavar="SHARE", help="Keep a random share, such as 0.05.")] = None,
    weight: Annotated[str | None, Option(metavar="SQL", help="How often a sample comes in an epoch.")] = None,
    balance: Annotated[str | None, Option(metavar="COLUMN", help="Give this column's values equal shares.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The fraction's seed.")] = 0,
    digits: Digits = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip samples whose own metadata is bad.")] = "raise",
    format: Annotated[str | None, Option(help="Of the table: parquet, csv, tsv or jsonl.")] = None,
    no_header: NoHeader = False,
    delimiter: Delimiter = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    memory: Memory = "1GiB",
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write a view: which samples to read, and how often. The shards stay as they are.

    \b
    Examples:
      shardflow select s3://b/laion views/pretty --table 's3://b/laion/*.parquet' --where 'aesthetic > 6'
      shardflow select shards/ views/small --fraction 0.05 --exclude duplicates.txt
      shardflow select shards/ views/even --balance cls
    """
    from shardflow.derived.select import select

    selected = select(
        source,
        dest,
        where=where,
        table=parsing.one_or_many(table) if table else None,
        on=on,
        keys=keys,
        exclude=exclude,
        fraction=fraction,
        weight=weight,
        balance=balance,
        seed=seed,
        digits=digits,
        join=join,
        errors=errors,
        overwrite=overwrite,
        memory=memory,
        index=index or "auto",
        skip_missing=skip_missing,
        storage_options=parsing.storage_options(endpoint, profile, anonymous),
        limits=parsing.limits(limit),
        format=format,
        **parsing.given(header=False if no_header else None, delimiter=delimiter, quoting=quoting, encoding=encoding),
    )
    for option, matches in selected.matches.items():
        print(f"--{option}: {matches}")
    epoch = f"; an epoch has {selected.epoch:,}" if selected.epoch != selected.samples else ""
    print(f"chose {selected.samples:,} of {plural(selected.of, 'sample')}{epoch}")
